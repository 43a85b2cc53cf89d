"""A small hash of each sample's input, by which runs can tell that they share their data."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from nc_extension.inputs.model_inputs import AnyInputs, as_given

MOST_VALUES = 2048
"""A larger input is hashed at evenly spaced places, about this many."""


def marks_of(inputs: AnyInputs) -> np.ndarray:
    """Return the (n,) hashes of a batch's samples. Masked padding and closing zeros don't count.

    >>> marks_of(torch.tensor([[7, 8, 0]])) == marks_of(torch.tensor([[7, 8]]))
    array([ True])
    """
    marks = [0] * len(inputs)
    for rows in _rows_of(as_given(inputs), len(inputs)):
        marks = [zlib.crc32(row, mark) for row, mark in zip(rows, marks, strict=True)]
    return np.array(marks, dtype=np.uint32)


def _rows_of(given: object, n: int) -> list[list[bytes]]:
    """Return the bytes of each sample, for every part of a batch that has a row for each."""
    if isinstance(given, Mapping):
        mask = given.get("attention_mask")
        parts = [_unmasked(given[key], mask) for key in sorted(given, key=str)]
        return _rows_of(parts, n)
    if isinstance(given, tuple | list):
        if len(given) == n and all(isinstance(item, str) for item in given):
            return [[text.encode(errors="replace") for text in given]]
        return [rows for part in given for rows in _rows_of(part, n)]
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        given = torch.from_numpy(given.astype(np.float32))
    if not isinstance(given, Tensor) or given.shape[:1] != (n,) or given.is_nested:
        return []
    flat = given.detach().to_dense().reshape(n, -1)
    stride = flat.shape[1] // MOST_VALUES | 1  # an odd one visits every channel and column
    values = flat[:, ::stride].real.float().cpu().numpy()
    return [[row.tobytes().rstrip(b"\0") for row in values]]


def _unmasked(part: object, mask: object) -> object:
    """Move each row's unmasked tokens to its start, and fill the rest with zeros."""
    if not (isinstance(part, Tensor) and isinstance(mask, Tensor) and part.shape == mask.shape):
        return part
    order = (mask == 0).argsort(dim=-1, stable=True)
    return (part * (mask != 0)).gather(-1, order)
