"""A dictionary of arrays, saved as .npz, .pt or .safetensors. Reading one runs no code."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nc_extension.errors import InputError
from nc_extension.inputs import npz
from nc_extension.inputs.labels import as_array
from nc_extension.inputs.limits import check_size
from nc_extension.inputs.numbering import Arrays
from nc_extension.inputs.tensor_files import load_saved
from nc_extension.measure.precision import HALF, name_of

REMEDY = "save a dictionary of named tensors, lists and text"


def read_arrays(path: Path, keys: Collection[str]) -> tuple[Arrays, list[str]]:
    """Return the arrays for those of `keys` that the file has, and the names of all its keys."""
    if path.suffix.lower() not in (".pt", ".pth", ".safetensors"):
        return npz.read_npz(path, keys), npz.keys_of(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    check_size(path.stat().st_size, str(path), "save fewer or smaller rows")
    content = load_saved(path, REMEDY)
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}; {REMEDY}")
    saved = {str(key): value for key, value in content.items() if value is not None}
    return as_arrays({key: saved[key] for key in keys if key in saved}), list(saved)


def as_arrays(values: Mapping[str, Any]) -> Arrays:
    """Convert each value to NumPy.

    That turns half precision into float32, so the features' original precision is recorded as
    `feature_precision`.
    """
    arrays = {key: as_array(value, key) for key, value in values.items()}
    if (precision := getattr(values.get("train_features"), "dtype", None)) in HALF:
        arrays.setdefault("feature_precision", np.array(name_of(precision)))
    return arrays
