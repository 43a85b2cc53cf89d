"""Reads users' .npz files. Nothing is unpickled, and an error names the key that is wrong."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from nc_extension.errors import InputError, some
from nc_extension.inputs.limits import check_size

_OF_A_BROKEN_ARCHIVE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError)
"""What a broken archive raises. RuntimeError is for encryption or an unsupported compression."""


def read_npz(path: Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Read those of `keys` that the file has. Sizes are checked before anything is unpacked."""
    with _opened(path) as archive:
        present = [key for key in keys if f"{key}.npy" in archive.namelist()]
        n_bytes = sum(_unpacked_size(archive, key, path) for key in present)
        check_size(n_bytes, f"{', '.join(present)} in {path}", "save fewer or smaller rows")
        return {key: npy.read_array(archive.open(f"{key}.npy")) for key in present}


def keys_of(path: Path) -> list[str]:
    with _opened(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    if path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is in an unsupported format ({path.suffix or 'no suffix'}); save named arrays "
            "as .npz (features may also be saved as .pt or .safetensors)"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (InputError, PermissionError):
        raise
    except _OF_A_BROKEN_ARCHIVE as error:
        raise InputError(
            f"{path} is not a complete .npz file ({error}); write it with np.savez"
        ) from error


def _unpacked_size(archive: zipfile.ZipFile, key: str, path: Path) -> int:
    with archive.open(f"{key}.npy") as file:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{key} in {path} holds pickled objects, which are unsafe to load; "
            "save numbers, or text with .astype(str)"
        )
    return math.prod(shape) * dtype.itemsize


def require(arrays: dict[str, np.ndarray], *keys: str) -> None:
    if missing := [key for key in keys if key not in arrays]:
        raise InputError(
            f"{missing[0]} is missing, among the keys {some(arrays, 8)}; add an array with that "
            "name"
        )


def numbers(array: np.ndarray, key: str) -> np.ndarray:
    """Return the array, after checking that it is not empty and holds finite real numbers."""
    if array.dtype.kind not in "buif":
        raise InputError(f"{key} holds {array.dtype} values; give real numbers")
    if not array.size:
        raise InputError(f"{key} is empty; give at least one row")
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        raise InputError(f"{key} holds NaN or infinite values; remove those rows")
    return array
