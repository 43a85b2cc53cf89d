"""Finds which row of a saved head, or column of saved logits, belongs to which class."""

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, some
from nc_extension.inputs import labels as rules
from nc_extension.inputs.numbering import Arrays, Numbering
from nc_extension.measure.samples import Samples
from nc_extension.measure.values import Undefined

CHECKED_ROWS = 512
UNSURE_ORDER = Undefined("the order of head_weight's rows is in doubt; name them in head_labels")
_BY_NUMBER = "as numbered, with 9 before 10"


def rows_of(
    arrays: Arrays, key: str, size: int, names: Numbering, train: Samples, current: int
) -> Tensor:
    """Return each class's index among the `size` rows or columns of the array `key`.

    A class that has not been seen yet may have no row. It gets index 0, which is never read. The
    indices that belong to no class come last.
    """
    seen, rows = names.classes_until(current), np.full(names.n_classes, -1)
    counted = (np.arange(names.n_classes), train.labels.unique().numpy(), seen)
    given = arrays.get("head_labels")
    if given is not None and (key == "head_weight" or given.size == size):
        own = rules.column(given, "head_labels", size)
        if names.restarts or len(np.unique(own)) < size:
            raise InputError(
                "head_labels needs each class to have a label of its own; give every class a "
                "different label, across all tasks, and list each label once"
            )
        rows = rules.find(names.labels, rules.by_value(own))
        if len(lacking := seen[rows[seen] < 0]):
            raise InputError(f"head_labels lacks {some(names.labels[lacking])}; add their rows")
    elif fitting := [classes for classes in counted if len(classes) == size]:
        rows[fitting[0]] = np.arange(size)
    elif not names.restarts:  # a wider head, whose rows the labels index
        rows = rules.find(names.labels, np.arange(size))
    if (rows[seen] < 0).any():
        raise InputError(
            f"{key} is for {size} classes, but the data have {names.n_classes}, of which "
            f"{len(seen)} have been seen; give one for each class in the order of the sorted "
            "labels, or give head_labels"
        )
    spare = np.setdiff1d(np.arange(size), rows)
    return torch.from_numpy(np.concatenate([rows.clip(min=0), spare]))


def has_usual_order(
    weight: Tensor, bias: Tensor, names: Numbering, train: Samples, current: int, *, refuse: bool
) -> bool:
    """Tell whether a head's rows follow the sorted labels, as is assumed without `head_labels`.

    They could also be in the order of learning, or with c9 before c10. If such an order makes the
    head far more accurate on the current task, `refuse` makes that an error. Names such as c9 and
    c10 are commonly put in either order, so there the sorted one must be clearly the better.
    """
    own = (train.tasks == current).nonzero().flatten()
    if names.restarts or not len(own):
        return True
    seen = names.classes_until(current)
    first_task = (names.numbers[:, seen] >= 0).argmax(0)
    orders = {"as they were learned": seen[first_task.argsort(kind="stable")]}
    if names.labels.dtype.kind == "U":
        orders[_BY_NUMBER] = seen[rules.counting_order(names.labels[seen])]
    own = own[:: len(own) // CHECKED_ROWS + 1]
    rows = torch.from_numpy(seen)
    best = (train.features[own].double() @ weight[rows].double().T + bias[rows]).argmax(1).numpy()

    def accuracy(order: np.ndarray) -> float:
        return float((order[best] == train.labels[own].numpy()).mean())

    for words, order in orders.items():
        if accuracy(order) > accuracy(seen) + 0.5:
            if not refuse:
                return False
            raise InputError(
                f"head_weight's rows should follow the sorted labels ({some(names.labels)}), but "
                f"they seem to be in order {words}; name each row's label in head_labels"
            )
    by_number = orders.get(_BY_NUMBER, seen)
    return bool((by_number == seen).all()) or accuracy(seen) > 2 * accuracy(by_number)
