"""Samples with the label −100, which PyTorch's losses and Transformers take to mean "ignore"."""

import numpy as np

from nc_extension.errors import InputError, warn
from nc_extension.inputs.labels import column, find

IGNORE = -100

_ONE_FOR_EACH_ROW = {
    "train": ("train_features", "train_labels", "train_tasks", "train_logits", "observed"),
    "test": ("test_features", "test_labels", "test_tasks", "test_predictions", "test_ids"),
}


def labelled(labels: np.ndarray, key: str) -> np.ndarray:
    """Return a mask of the labels that are not −100, and warn about how many are left out.

    >>> labelled(np.array([0, -100, 1]), "labels").tolist()
    [True, False, True]
    """
    kept = find(labels, np.array([IGNORE])) < 0
    if not kept.any():
        raise InputError(f"{key} are all {IGNORE}, which means ignore; label some samples")
    if not kept.all():
        warn(
            f"{int((~kept).sum())} of {len(kept)} samples in {key} have the label {IGNORE}, "
            "which means ignore, so they are left out."
        )
    return kept


def without_ignored(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drop the samples with the label −100 from each array of a features file.

    Any other fault in the arrays is left for later checks to report.
    """
    arrays = dict(arrays)
    for split, keys in _ONE_FOR_EACH_ROW.items():
        labels = arrays.get(f"{split}_labels", np.empty(0))
        if not labels.size or labels.size not in labels.shape:  # absent, or one-hot
            continue
        name = f"{split}_labels"
        kept = labelled(column(labels, name, labels.size), name)
        for key in arrays.keys() & keys if not kept.all() else ():
            arrays[key] = _kept_rows(arrays[key], kept, key)
    return arrays


def _kept_rows(array: np.ndarray, kept: np.ndarray, key: str) -> np.ndarray:
    if array.size == len(kept) and not key.endswith("_features"):
        array = array.ravel()
    if array.shape[:1] != kept.shape:
        raise InputError(
            f"{key} has shape {array.shape}; give one row for each of {len(kept)} labels"
        )
    return array[kept]
