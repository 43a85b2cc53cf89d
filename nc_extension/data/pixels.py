"""Converts pixels of any range to 8 bits, with one scale for a whole dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nc_extension.errors import InputError

SAMPLE_SIZE = 2**18
MISMATCH = 16
"""Splits whose ranges differ by this factor are on different scales."""
FLATTENED = "In 8 bits"
"""The start of the note on images that have lost their content. No run may learn from those."""


@dataclass(frozen=True)
class Extent:
    """The least and greatest of some values, and a sample of them."""

    low: float
    high: float
    sample: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, size: int = SAMPLE_SIZE) -> "Extent":
        places = np.random.default_rng(0).integers(values.size, size=min(size, values.size))
        return cls(float(values.min()), float(values.max()), values.flat[places].astype(float))

    @classmethod
    def joined(cls, parts: Sequence["Extent"]) -> "Extent":
        sample = np.concatenate([part.sample for part in parts])
        return cls(min(part.low for part in parts), max(part.high for part in parts), sample)

    @property
    def span(self) -> float:
        return self.high - self.low

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"


@dataclass(frozen=True)
class Scale:
    """A linear map of pixel values that takes `low` to 0 and `high` to 255."""

    low: float
    high: float

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        levels = (values.astype(np.float64) - self.low) * (255 / (self.high - self.low))
        return np.rint(levels).clip(0, 255).astype(np.uint8)


def usual_scale(extent: Extent, tops: Sequence[float]) -> Scale | None:
    """Return the first scale from 0 to one of `tops` that suits the values, or None.

    The values must lie within the range. They must also span at least a quarter of it, fall on its
    8-bit levels, or be constant.
    """
    for top in tops:
        if extent.low >= 0 and extent.high <= top:
            levels = np.append(extent.sample, [extent.low, extent.high]) * 255 / top
            exact = extent.span * 255 >= top and np.abs(levels - np.rint(levels)).max() < 0.1
            if exact or extent.span >= top / 4 or not extent.span:
                return Scale(0, top)
    return None


def own_scale(extent: Extent, name: str) -> tuple[Scale, str]:
    """Return the scale from the least value to the greatest, and a note that says so."""
    note = f"The values of {name} span {extent}, and that range is scaled to 8 bits."
    return Scale(extent.low, extent.high if extent.span else extent.low + 1), note


def losses(scale: Scale, splits: dict[str, Extent]) -> list[str]:
    """Return notes on the values that `scale` flattens or clips.

    A test split whose scale is very different from the training split's is refused. `splits` has
    the training split first.
    """
    notes, train = [], next(iter(splits.values()))
    for name, extent in splits.items():
        clipped = np.mean((extent.sample < scale.low) | (extent.sample > scale.high))
        narrow = 0 < extent.span * MISMATCH < train.span
        if narrow or (clipped > 0.01 and extent.span > train.span * MISMATCH):
            ranges = " but ".join(f"{key} spans {value}" for key, value in splits.items())
            raise InputError(f"{ranges}; put both splits on the same scale, and clip any outliers")
        if clipped > 0.01:
            notes.append(
                f"{clipped:.0%} of the values of {name} lie outside {scale.low:g} to "
                f"{scale.high:g}, and are clipped."
            )
        levels = len(np.unique(scale.to_bytes(extent.sample)))
        if levels < 16 and len(np.unique(extent.sample)) > 4 * levels:
            notes.append(
                f"{FLATTENED}, nearly all values of {name} fall on {levels} level(s). "
                "Clip any outliers, since they set the scale."
            )
    return notes
