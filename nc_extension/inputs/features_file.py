"""The keys of a features file, and a reader for one that a run or a user has saved."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nc_extension.errors import InputError, some, warn
from nc_extension.inputs.ignored import without_ignored
from nc_extension.inputs.named_arrays import as_arrays, read_arrays
from nc_extension.inputs.numbering import Arrays

CHOICES = {
    "scenario": ("cil", "til", "dil"),
    "probe": ("converged", "paper", "authors"),
    "probe_classes": ("seen", "all"),
}
"""The keys that are words, with their choices. The first choice is the default."""
MAY_BE_UNKNOWN = ("observed", "head_weight", "test_predictions")
"""A file may have `<key>_unknown` in place of one of these keys. It holds the reason."""
_OF_EVERY_RUN = (
    *(f"{split}_{part}" for split in ("train", "test") for part in ("features", "labels", "tasks")),
    *("head_weight", "test_predictions", "current_task", *CHOICES),
)
"""The keys that every run saves."""
KEYS = (
    *_OF_EVERY_RUN,
    *("observed", "head_bias", "head_labels", "train_logits", "test_ids", "feature_precision"),
    *(f"{key}_unknown" for key in MAY_BE_UNKNOWN),
)
_ASSUMED = (
    "head_bias",
    "head_labels",
    "test_predictions",
    "train_tasks",
    "current_task",
    "scenario",
)
"""A value is assumed for each of these keys if it is missing, so a misspelt one is refused."""
_ALSO_CALLED = {
    "observed": ("buffer", "buffer_mask", "buffer_indices", "memory", "replay", "mask"),
    "train_features": ("features", "embeddings", "x", "x_train", "train_x"),
    "train_labels": ("labels", "targets", "y", "y_train", "train_y"),
    "train_tasks": ("tasks", "task_ids", "t_train"),
    "test_features": ("x_test", "test_x"),
    "test_labels": ("y_test", "test_y"),
    "test_predictions": ("predictions", "preds", "y_pred"),
    "head_weight": ("w", "weight", "fc.weight"),
    "head_bias": ("b", "bias", "fc.bias"),
}


def read_features(path: Path, keys: Collection[str] = KEYS) -> Arrays:
    """Read those of `keys` that a features file has, and warn about any unknown key."""
    arrays, found = read_arrays(path, keys)
    if not {"train_features", "train_labels"} & set(found):
        raise InputError(
            f"train_features is missing: {path} holds {some(found, 8)}; save arrays named "
            "train_features and train_labels, in a file that ends in .npz if np.savez writes it "
            "and in .pt if torch.save does"
        )
    for key in (key for key in found if key not in KEYS):
        meant = _meant(key, cutoff=0.85)
        if meant in _ASSUMED and meant not in found:
            raise InputError(
                f"{path} has the key {key!r} and no {meant!r}; rename it if that is what it "
                "holds, and otherwise leave it out"
            )
        warn(f"{path} has the key {key!r}, which is ignored. {_nearest(key)}")
    return arrays


def has_a_runs_keys(keys: Iterable[str]) -> bool:
    """Tell whether a file with these keys has everything that a run saves."""
    return {key.removesuffix("_unknown") for key in keys} >= set(_OF_EVERY_RUN)


def with_given(arrays: Arrays, given: Mapping[str, Any]) -> Arrays:
    """Return a file's arrays, with the values that the caller has given replacing its own.

    A given value also replaces the file's `<key>_unknown`. Keys that describe a replaced array are
    dropped, such as `head_labels` when `head_weight` is given.
    """
    given = {key: value for key, value in given.items() if value is not None}
    if others := [key for key in given if key not in KEYS]:
        raise InputError(f"{others[0]} is not a key of a features file. {_nearest(others[0])}")
    replaced = {f"{key}_unknown" for key in given} | {k.removesuffix("_unknown") for k in given}
    if given.keys() & {"head_weight", "train_features", "train_labels"}:
        replaced |= {"head_labels", "train_logits"}
    if "train_features" in given:
        replaced.add("feature_precision")
    kept = {key: value for key, value in arrays.items() if key not in replaced}
    return without_ignored(kept | as_arrays(given))


def _meant(key: object, cutoff: float) -> str | None:
    """Return the known key that an unknown one resembles at least this much, if there is one."""
    meant = {name: own for own, names in _ALSO_CALLED.items() for name in names}
    meant |= {name: name for name in KEYS}
    close = get_close_matches(str(key).lower(), meant, 1, cutoff)
    return meant[close[0]] if close else None


def _nearest(key: object) -> str:
    meant = _meant(key, cutoff=0.7)
    return f"Did you mean {meant!r}?" if meant else "docs/saved-features.md lists the keys."
