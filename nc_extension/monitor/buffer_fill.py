"""Detects a model that keeps far fewer samples than its buffer's size suggests."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

SHORT = 1 / 2
"""A buffer is short if it holds less than this share of what its size suggests."""
MIN_EXPECTED = 10
"""If fewer samples than this are expected, reservoir sampling can fall that short by chance."""


def short_buffer(observed: Tensor, is_past: Tensor, settings: Mapping[str, Any]) -> str:
    """Describe the shortfall, or return "" if there is none or the buffer's size is unknown.

    The two masks are over the training set. Past tasks are expected to fill only their share of
    the buffer, since many models keep the rest free for later tasks.

    >>> import torch
    >>> rows = torch.arange(1000)
    >>> short_buffer(rows < 32, rows < 800, {"buffer_size": 500, "buffer_percent": None})
    'it holds 32 samples of past tasks, where its size suggests 400'
    """
    if settings["buffer_percent"] is not None:
        share = settings["buffer_percent"] / 100
    else:
        share = min((settings["buffer_size"] or 0) / len(is_past), 1)
    held, expected = int((observed & is_past).sum()), round(share * int(is_past.sum()))
    if expected < MIN_EXPECTED or held >= SHORT * expected:
        return ""
    return f"it holds {held:,} samples of past tasks, where its size suggests {expected:,}"
