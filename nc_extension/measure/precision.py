"""The precision that features were computed in, which decides what counts as rounding noise."""

import torch
from torch import Tensor

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
HALF = (torch.bfloat16, torch.float16)
"""The half-precision formats, with the coarser one first."""
CHECKED_VALUES = 2**16
TELLING_VALUES = 100
"""This many different values are unlikely to all fit a half-precision format by chance."""


def name_of(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")


def coarsest(*precisions: torch.dtype) -> torch.dtype:
    """Return the half-precision format with the fewest bits among these, and else float32."""
    return next((half for half in HALF if half in precisions), torch.float32)


def shown_by_values(features: Tensor) -> torch.dtype:
    """Recognise features that were rounded to half precision and then stored in a wider type.

    Values on an even grid, such as whole numbers, fit those formats without any rounding, so
    they are taken to be exact.

    >>> x = torch.linspace(0.1, 9, 500)
    >>> shown_by_values(x.bfloat16().float()), shown_by_values(torch.arange(200.0))
    (torch.bfloat16, torch.float32)
    """
    rows = features[:: features.numel() // CHECKED_VALUES + 1]
    values = rows.detach().cpu().double().unique()
    if len(values) < TELLING_VALUES:
        return torch.float32
    for half in HALF:
        widest_step = torch.finfo(half).eps * 2 ** values.abs().max().log2().floor()
        is_on_grid = bool((values % widest_step == 0).all())
        if torch.equal(values, values.to(half).double()):
            return torch.float32 if is_on_grid else half
    return torch.float32
