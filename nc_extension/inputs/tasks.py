"""A user's training and test data, as arrays or as one dataset for each task."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, one_line, some, warn
from nc_extension.inputs.batches import LazySplit, TaskDataset, TaskSource
from nc_extension.inputs.ignored import IGNORE, labelled
from nc_extension.inputs.iterables import IteratedDataset, is_iterated
from nc_extension.inputs.labels import as_array, column, distinct_tasks, encode, find, indices
from nc_extension.inputs.model_inputs import (
    AnyInputs,
    BatchFunction,
    ModelInputs,
    read_only_allowed,
)
from nc_extension.inputs.numbering import Numbering
from nc_extension.inputs.stream import Split, Stream

BLURRY = (
    "Some classes are in several tasks, so this is measured as blurry CIL: accuracy by task, and "
    "statistics by class. If it is not, give scenario='dil' or 'til'."
)


@dataclass(frozen=True)
class OwnStream(Stream):
    """A stream that is made from the data of a user's own training loop."""

    renumbered: bool = False
    """Whether labels started again in each task, and were renumbered to continue across tasks."""
    given_train: Split | None = None
    """The training split with its ignored samples, since a buffer's indices count those too."""


@dataclass(frozen=True)
class KeywordSplit(Split):
    """A split whose `store` is `ModelInputs`, with one array per keyword argument of the model."""

    def images(self, samples: Tensor) -> AnyInputs:
        return self.store[self.rows[samples]]


@read_only_allowed()
def as_tensor(values: Any, name: str) -> Tensor:
    try:
        if isinstance(values, set | range):
            values = sorted(values)
        if isinstance(values, list | tuple) and values and np.ndim(values[0]):
            return torch.stack([torch.as_tensor(value) for value in values]).detach()
        if isinstance(values, np.ndarray):
            # Torch takes neither negative strides nor another machine's byte order.
            values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        return torch.as_tensor(values if isinstance(values, Tensor | list) else np.asarray(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be numbers of one shape ({one_line(error)[:120]})"
        ) from error


def source_of(given: Any, name: str, batch: BatchFunction | None) -> TaskSource:
    if is_iterated(given):
        return IteratedDataset(given, name, batch)
    return TaskDataset.of(given, name, batch)


def is_list_of_items(value: Any) -> bool:
    """Tell a dataset that is a plain list from an array that is written as nested lists."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if not isinstance(first := value[0], list | tuple):
        return isinstance(first, Mapping)
    kinds = (Number | np.generic, list | tuple)
    return not any(all(isinstance(part, kind) for part in first) for kind in kinds)


def stream_of(
    train: Any, test: Any, scenario: str, batch: BatchFunction | None = None
) -> OwnStream:
    """Check a user's training and test data, and turn them into a stream of tasks."""
    given_train, ids = _split(train, "train", batch)
    splits = _labelled(given_train), _labelled(_split(test, "test", batch, ids)[0])
    for name, split in zip(("train", "test"), splits, strict=True):
        if split.tasks.unique().tolist() != list(range(len(ids))):
            raise InputError(f"{name} must have samples of each task: {some(ids)}")
    labels, tasks = splits[0].labels.numpy(), splits[0].tasks.numpy()
    keys = "train's labels", "train's tasks"
    numbering = Numbering(labels, tasks, scenario, may_recur=True, keys=keys)
    numbers = [_class_numbers(split, numbering) for split in splits]
    if numbering.restarts:
        for split, own in zip(splits, numbers, strict=True):
            split.labels.copy_(own)
    _, places = np.nonzero(numbering.numbers >= 0)
    names = [str(label) for label in numbering.labels[places]]
    if numbering.recurs:
        warn(BLURRY)
        names = [*dict.fromkeys(names)]
    order = list(range(len(names)))
    return OwnStream(*splits, order, names, renumbered=numbering.restarts, given_train=given_train)


def _class_numbers(split: Split, numbering: Numbering) -> Tensor:
    labels, tasks = split.labels.numpy(), split.tasks.numpy()
    numbers = numbering.numbers_of(find(labels, numbering.labels), tasks)
    if len(astray := np.flatnonzero(numbers < 0)):
        raise InputError(
            f"test has label {labels[astray[0]]} in task {tasks[astray[0]]}, but train does not; "
            "give both splits the same labels"
        )
    return torch.from_numpy(numbers)


def _labelled(split: Split) -> Split:
    kept = split.labels != IGNORE
    return replace(split, rows=split.rows[kept], labels=split.labels[kept], tasks=split.tasks[kept])


def _split(
    data: Any, name: str, batch: BatchFunction | None, ids: np.ndarray | None = None
) -> tuple[Split, np.ndarray]:
    """Return the split and its task ids, in order. For the test split, pass train's `ids`."""
    if not isinstance(data, list | tuple) or not data:
        raise InputError(
            f"{name} must be (inputs, labels, tasks), or a list with one dataset per task"
        )
    is_array = isinstance(data[0], Tensor | np.ndarray | list | tuple | Mapping)
    is_array |= hasattr(data[0], "to_numpy")  # a pandas table
    if not is_array or is_list_of_items(data[0]):
        return _of_datasets(data, name, batch), distinct_tasks(np.arange(len(data)), name)
    if len(data) != 3:
        raise InputError(f"{name} has {len(data)} parts; give (inputs, labels, tasks)")
    inputs = as_inputs(data[0], f"{name}'s inputs")
    n, key = len(inputs), f"{name}'s labels"
    labels = label_indices(column(as_array(data[1], key), key, n), key)
    key = f"{name}'s tasks"
    own = column(as_array(data[2], key), key, n)
    ids = distinct_tasks(own, key) if ids is None else ids
    tasks = torch.from_numpy(encode(own, ids, key, "train"))
    kind = KeywordSplit if isinstance(inputs, ModelInputs) else Split
    return kind(inputs, torch.arange(n), labels, tasks), ids


def as_inputs(given: Any, name: str) -> AnyInputs:
    if not isinstance(given, Mapping):
        return as_tensor(given, name)
    arrays = {key: as_tensor(given[key], f"{key} in {name}") for key in given}
    if len(lengths := {array.shape[:1] for array in arrays.values()}) != 1 or () in lengths:
        raise InputError(f"{name} differ in length; give each key a row for each sample")
    return ModelInputs(arrays, lengths.pop()[0])


def _of_datasets(data: Any, name: str, batch: BatchFunction | None) -> LazySplit:
    sources = [source_of(given, f"{name}[{task}]", batch) for task, given in enumerate(data)]
    first_read = [source.labels() for source in sources]
    columns = []
    for source, labels in zip(sources, first_read, strict=True):
        try:
            columns.append(column(labels, f"{source.name}'s labels", len(source)))
        except InputError as error:
            raise InputError(f"{error}, or say where the labels are with batch=") from error
    rows = torch.cat([torch.arange(len(source)) for source in sources])
    tasks = torch.cat([torch.full((len(own),), task) for task, own in enumerate(columns)])
    numbers = label_indices(np.concatenate(columns), f"{name}'s labels")
    return LazySplit(torch.empty(0), rows, numbers, tasks, sources, first_read)


def label_indices(values: np.ndarray, key: str) -> Tensor:
    """Turn a column of labels into columns of the logits, with −100 where a sample is ignored."""
    kept = labelled(values, key)
    labels = torch.full((len(values),), IGNORE)
    labels[torch.from_numpy(kept)] = indices(values[kept], key, int(kept.sum()))
    return labels
