"""Writes a snapshot as features.npz, which inputs/features_file.py reads."""

from pathlib import Path
from typing import Any

import numpy as np

from nc_extension.files import atomic
from nc_extension.inputs.features_file import KEYS, MAY_BE_UNKNOWN
from nc_extension.inputs.labels import as_array
from nc_extension.measure.chunks import in_chunks
from nc_extension.measure.precision import HALF, name_of
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Undefined

_OF_SAMPLES = ("features", "labels", "tasks")


def save_features(snapshot: Snapshot, path: Path) -> None:
    values: dict[str, Any] = {key: getattr(snapshot, key, None) for key in KEYS}
    for split, samples in (("train", snapshot.train), ("test", snapshot.test)):
        values |= {f"{split}_{part}": getattr(samples, part) for part in _OF_SAMPLES}
    if callable(of_features := snapshot.train_logits):
        values["train_logits"] = in_chunks(lambda x, _: of_features(x), snapshot.train.features)
    values["test_ids"] = _test_ids(snapshot)
    if snapshot.train.precision in HALF:
        values["feature_precision"] = name_of(snapshot.train.precision)
    if isinstance(snapshot.train_logits, Undefined):  # without the head, they stay undefined
        values |= {"head_weight": values.pop("train_logits"), "head_bias": None}
    for key in MAY_BE_UNKNOWN:
        if isinstance(values[key], Undefined):
            values[f"{key}_unknown"] = values.pop(key).reason
    arrays: dict[str, Any] = {k: as_array(v, k) for k, v in values.items() if v is not None}
    if "head_weight" in arrays:  # a run's labels are its head's rows, even with gaps
        arrays["head_labels"] = np.arange(len(arrays["head_weight"]))
    elif "train_logits" in arrays:
        arrays["head_labels"] = np.arange(arrays["train_logits"].shape[1])
    with atomic(path) as file:
        np.savez(file, **arrays)


def _test_ids(snapshot: Snapshot) -> np.ndarray:
    """Number each task's test rows. Rows that can't be paired get ids that no other file has."""
    assert snapshot.test is not None
    tasks = as_array(snapshot.test.tasks, "test_tasks")
    ids = np.zeros(len(tasks), np.int64)
    for task in np.unique(tasks).tolist():
        first = snapshot.current_task << 32 if task in snapshot.unpaired else 0
        ids[tasks == task] = first + np.arange((tasks == task).sum())
    return ids
