"""Works through the rows a few at a time, so that the memory needed does not grow with them."""

from collections.abc import Callable

import torch
from torch import Tensor

CHUNK = 2048
"""The number of rows that a product takes at a time."""
CACHED_VALUES = 2**16
"""This many float64 values stay in a CPU's cache between two operations."""
_is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)  # new in torch 2.3


def cached_rows(rows: Tensor) -> int:
    """Return how many of the (n, d) rows to take at a time, for work that is value by value."""
    return max(CACHED_VALUES // max(rows.shape[1], 1), 16) if rows.is_cpu else 8 * CHUNK


def in_chunks(
    function: Callable[[Tensor, Tensor | None], Tensor], rows: Tensor, tasks: Tensor | None = None
) -> Tensor:
    """Return `function(rows, tasks)`, for a function that treats each row on its own.

    >>> in_chunks(lambda rows, _: rows.sum(1), torch.ones(5000, 3)).sum()
    tensor(15000.)
    """
    # A graph that is being recorded must hold for any number of rows.
    if _is_compiling() or torch.jit.is_tracing() or len(rows) <= CHUNK:
        return function(rows, tasks)
    for start in range(0, len(rows), CHUNK):
        own = slice(start, start + CHUNK)
        part = function(rows[own], None if tasks is None else tasks.expand(len(rows))[own])
        if start == 0:
            whole = part.new_empty(len(rows), *part.shape[1:])
        whole[own] = part
    return whole
