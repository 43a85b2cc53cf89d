"""Reads a .safetensors file, or a file from `torch.save`, without running any code in it."""

import argparse
import pickle
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from nc_extension.errors import InputError, one_line


def load_saved(path: Path, remedy: str, *, mmap: bool = False) -> Any:
    """Return what the file holds, on the CPU. If it can't be read, the error ends with `remedy`."""
    try:
        if path.suffix.lower() == ".safetensors":
            return _tensors_and_metadata(path)
        return _unpickled(path, mmap)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} can't be read, since it holds more than plain data (which includes NumPy's "
            f"arrays and argparse's arguments only from torch 2.6); {remedy}"
        ) from error
    except Exception as error:  # a truncated or foreign file fails in many ways
        raise InputError(f"{path} can't be read ({one_line(error)[:120]}); {remedy}") from error


def _tensors_and_metadata(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        words = {key: text for key, text in (file.metadata() or {}).items() if key != "format"}
        return words | {key: file.get_tensor(key) for key in list(file.keys())}


def _unpickled(path: Path, mmap: bool) -> Any:
    has_allowlist = torch.__version__ >= "2.6"
    with torch.serialization.safe_globals(_plain_data()) if has_allowlist else nullcontext():
        # With mmap, torch 2.1 takes only a string as the path.
        return torch.load(str(path), map_location="cpu", weights_only=True, mmap=mmap)


def _plain_data() -> list[Any]:
    """List the further types that `torch.load` may safely build.

    Training scripts often save these beside the weights: their arguments, and NumPy's arrays.
    """
    builders = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    before_numpy_2 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in "?bBhiIlLefdSU"}
    return [argparse.Namespace, np.ndarray, np.dtype, *builders, *before_numpy_2, *dtypes]
