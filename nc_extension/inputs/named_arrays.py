"""A dictionary of arrays, saved as .npz, .pt or .safetensors. Reading one runs no code."""

import argparse
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from nc_extension.errors import InputError, one_line
from nc_extension.inputs import npz
from nc_extension.inputs.labels import as_array
from nc_extension.inputs.limits import check_size
from nc_extension.inputs.numbering import Arrays
from nc_extension.measure.precision import HALF, name_of


def read_arrays(path: Path, keys: Collection[str]) -> tuple[Arrays, list[str]]:
    """Return the arrays for those of `keys` that the file has, and the names of all its keys."""
    read = {".pt": _torch, ".pth": _torch, ".safetensors": _safetensors}.get(path.suffix.lower())
    if read is None:
        return npz.read_npz(path, keys), npz.keys_of(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    check_size(path.stat().st_size, str(path), "save fewer or smaller rows")
    saved = {str(key): value for key, value in read(path).items() if value is not None}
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


def _torch(path: Path) -> Mapping[Any, Any]:
    text = [type(np.dtype(code)) for code in "SU"]
    try:
        with torch.serialization.safe_globals([*plain_data(), *text]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a truncated or foreign file fails in many ways
        refused = isinstance(error, pickle.UnpicklingError)
        cause = "it holds more than plain data" if refused else one_line(error)[:120]
        raise InputError(
            f"{path} can't be read ({cause}); save a dictionary of tensors, lists and text with "
            "torch.save"
        ) from error
    if not isinstance(saved, Mapping):
        raise InputError(
            f"{path} holds a {type(saved).__name__}; save a dictionary of named arrays with "
            "torch.save"
        )
    return saved


def _safetensors(path: Path) -> Mapping[str, Any]:
    """Read the tensors, and also text such as the scenario, which is kept in the metadata."""
    try:
        with safe_open(path, "pt") as file:
            words = {k: v for k, v in (file.metadata() or {}).items() if k != "format"}
            return words | {key: file.get_tensor(key) for key in list(file.keys())}
    except SafetensorError as error:
        raise InputError(
            f"{path} is not a complete .safetensors file ({error}); save it again"
        ) from error


def plain_data() -> list[Any]:
    """List the further types that `torch.load` may safely build.

    Training scripts often save these beside the weights: their arguments, and NumPy scores.
    """
    builders = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    before_numpy_2 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in "?bBhiIlLefd"}
    return [argparse.Namespace, np.ndarray, np.dtype, *builders, *before_numpy_2, *dtypes]
