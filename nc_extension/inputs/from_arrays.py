"""Checks the arrays of a features file, and turns them into a snapshot."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, some
from nc_extension.inputs.features_file import CHOICES, MAY_BE_UNKNOWN
from nc_extension.inputs.head_rows import UNSURE_ORDER, has_usual_order, rows_of
from nc_extension.inputs.labels import column
from nc_extension.inputs.npz import numbers, require
from nc_extension.inputs.numbering import Arrays, Numbering
from nc_extension.measure.precision import PRECISIONS, coarsest, shown_by_values
from nc_extension.measure.samples import Samples, among
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Undefined

MAGNITUDES = (1e-30, 1e30)
"""The range allowed for an array's largest absolute value.

Some metrics sum fourth powers, which must fit into float64.
"""
IN_FLOAT32 = (1e-12, 1e12)
"""The range of an array's largest absolute value in which float32 can hold its sums of squares."""
NO_BUFFER = Undefined(
    "the file does not say which samples were replayed; add the mask `observed`, or give "
    "buffer_size=0 (--buffer_size 0) if none were"
)
NO_LOGITS = Undefined("head_weight does not give test_predictions; add the model's train_logits")
ROUNDED_OTHERWISE = 0.01
"""The share of a linear head's predictions that may differ from ours through rounding alone."""


def to_snapshot(
    arrays: Arrays, names: Numbering | None = None, *, without_replay: bool = False
) -> Snapshot:
    """Check the arrays of a features file, and build a snapshot from them.

    Labels and tasks are numbered from 0. Give `names` to use one numbering for several files.
    `without_replay` says what a file that lacks `observed` was trained on: its current task alone.
    """
    require(arrays, "train_features", "train_labels")
    options = {key: choice(arrays, key) for key in CHOICES}
    features = as_matrix(arrays["train_features"], "train_features")
    names = names or Numbering.of(arrays, len(features), options["scenario"])
    labels, tasks = names.encode(arrays, "train", len(features))
    train = Samples(features, labels, tasks, precision_in(arrays, features))
    current = names.current_task(arrays)
    snapshot = Snapshot(
        train,
        None,
        _observed(arrays, train, current, without_replay),
        options["scenario"],
        current,
        *_head(arrays, names, train, current),
        probe=options["probe"],
        probe_classes=options["probe_classes"],
        sequential="train_tasks" in arrays,
        train_logits=_logits(arrays, names, train, current),
        owned=torch.arange(names.n_classes),
    )
    if any(key.startswith("test_") for key in arrays):
        require(arrays, "test_features", "test_labels")
        features = as_matrix(arrays["test_features"], "test_features", features.shape[1])
        test = Samples(features, *names.encode(arrays, "test", len(features)))
        if not (seen := among(test.tasks, snapshot.seen_tasks)).any():
            raise InputError(
                "test_features has no row of a task up to current_task; add test rows of the "
                "tasks so far"
            )
        given = names.predictions(arrays, test)[seen] if "test_predictions" in arrays else None
        snapshot = replace(snapshot, test=test[seen], test_predictions=given)
    if snapshot.head_weight is UNSURE_ORDER:  # the logits' columns follow the same order
        own = snapshot.test_predictions
        predictions = UNSURE_ORDER if own is None else own
        snapshot = replace(snapshot, train_logits=None, test_predictions=predictions)
    if _predicts_otherwise(snapshot):
        snapshot = replace(snapshot, train_logits=NO_LOGITS)
    return replace(snapshot, **_unknown(arrays))


def _predicts_otherwise(snapshot: Snapshot) -> bool:
    """Tell whether logits from the head's weights would be wrong, as they are for a cosine head."""
    given = snapshot.test_predictions
    if not isinstance(given, Tensor) or snapshot.train_logits is not None:
        return False
    linear = replace(snapshot, test_predictions=None).predictions
    if not isinstance(linear, Tensor):
        return False
    differs = (linear != given) & (given >= 0)
    return int(differs.sum()) > max(1, ROUNDED_OTHERWISE * len(given))


def choice(arrays: Arrays, key: str) -> str:
    """Return the file's value for one of `CHOICES`, or the default if the file has none."""
    choices = CHOICES[key]
    value = _word(arrays, key).lower() if key in arrays else choices[0]
    if value not in choices:
        raise InputError(f"{key} is {value!r}; choose from {', '.join(choices)}")
    return value


def precision_in(arrays: Arrays, features: Tensor) -> torch.dtype:
    """Return the precision that a file states, or else infer it from the features."""
    if "feature_precision" in arrays:
        if (word := _word(arrays, "feature_precision").lower()) not in PRECISIONS:
            raise InputError(f"feature_precision is {word!r}; choose from {', '.join(PRECISIONS)}")
        return PRECISIONS[word]
    stored = torch.float16 if arrays["train_features"].dtype == np.float16 else torch.float32
    return coarsest(stored, shown_by_values(features))


def as_matrix(array: np.ndarray, key: str, width: int | None = None) -> Tensor:
    """Check an array and return it as a (rows, d) tensor.

    The shape (rows, d, 1, 1), which a pooling layer gives, is accepted too.
    """
    array = _in_range(array, key)
    if array.ndim > 2 and array[0].size in array.shape[1:]:
        array = array.reshape(len(array), -1)
    if array.ndim != 2 or array.shape[1] != (width or array.shape[1]):
        remedy = ", pooled or flattened" if array.ndim > 2 else ""
        raise InputError(f"{key} has shape {array.shape}; give (rows, {width or 'd'}){remedy}")
    is_narrow = array.dtype.kind == "f" and array.itemsize <= 4
    dtype = np.float32 if is_narrow and IN_FLOAT32[0] < largest_in(array) < IN_FLOAT32[1] else float
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def _in_range(array: np.ndarray, key: str) -> np.ndarray:
    array, (least, most) = numbers(array, key), MAGNITUDES
    if (largest := largest_in(array)) and not least <= largest <= most:
        raise InputError(
            f"{key}'s largest value is {largest:.3g}, outside the limits of {least:g} to {most:g}; "
            "multiply the array by a constant that brings it into that range"
        )
    return array


def largest_in(array: np.ndarray) -> float:
    return max(abs(float(array.min())), abs(float(array.max())))


def _word(arrays: Arrays, key: str) -> str:
    return str(column(arrays[key], key, 1)[0]).strip()


def _unknown(arrays: Arrays) -> dict[str, Any]:
    keys = [key for key in MAY_BE_UNKNOWN if f"{key}_unknown" in arrays]
    if both := [key for key in keys if key in arrays]:
        raise InputError(
            f"{both[0]}_unknown says that {both[0]} is unknown, but both are given; remove one of "
            "them"
        )
    return {key: Undefined(_word(arrays, f"{key}_unknown")) for key in keys}


def _observed(
    arrays: Arrays, train: Samples, current: int, without_replay: bool
) -> Tensor | Undefined:
    seen = train.tasks <= current
    if "observed" not in arrays:
        return train.tasks == current if without_replay or current == 0 else NO_BUFFER
    mask = arrays["observed"]
    if mask.size != len(train) or mask.dtype.kind not in "buif" or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"observed has shape {mask.shape} and holds {some(np.unique(mask))}; give True or "
            f"False for each of {len(train)} training rows"
        )
    observed = torch.from_numpy(column(mask, "observed", len(train)) == 1)
    if not observed.any() or (observed & ~seen).any():
        raise InputError(
            "observed must mark at least one row, and no row of a task after current_task"
        )
    return observed


def _head(
    arrays: Arrays, names: Numbering, train: Samples, current: int
) -> tuple[Tensor | Undefined | None, Tensor | None]:
    if "head_weight" not in arrays and "head_bias" not in arrays:
        return None, None
    require(arrays, "head_weight")
    weight = as_matrix(arrays["head_weight"], "head_weight", train.features.shape[1])
    given = _in_range(arrays.get("head_bias", np.zeros(len(weight))), "head_bias").ravel()
    if len(given) != len(weight):
        raise InputError(f"head_bias has {len(given)} values; give one for each row of head_weight")
    rows = rows_of(arrays, "head_weight", len(weight), names, train, current)
    weight, bias = weight[rows], torch.from_numpy(given.astype(np.float64))[rows]
    refuse = "test_predictions" not in arrays
    if "head_labels" in arrays or has_usual_order(
        weight, bias, names, train, current, refuse=refuse
    ):
        return weight, bias
    return UNSURE_ORDER, None


def _logits(arrays: Arrays, names: Numbering, train: Samples, current: int) -> Tensor | None:
    if (logits := arrays.get("train_logits")) is None:
        return None
    if logits.ndim != 2 or len(logits) != len(train) or logits.dtype.kind not in "if":
        raise InputError(
            f"train_logits holds {logits.dtype} of shape {logits.shape}; "
            f"give numbers of shape ({len(train)}, classes)"
        )
    if not (logits < np.inf).all():
        raise InputError("train_logits holds NaN or +inf; only -inf may stand for a masked class")
    columns = rows_of(arrays, "train_logits", logits.shape[1], names, train, current)
    wide = np.float32 if logits.itemsize <= 4 else np.float64
    return torch.from_numpy(logits.astype(wide))[:, columns]
