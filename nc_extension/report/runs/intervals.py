"""Means over seeds, with their 95% intervals."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


def margin(std: ArrayLike, n: ArrayLike) -> np.ndarray:
    """Return half the width of Student's 95% interval for a mean.

    t(0.975, n − 1) · std / √n
    """
    count = np.asarray(n, dtype=float)
    return stdtrit(count - 1, 0.975) * np.asarray(std) / np.sqrt(np.maximum(count, 1))


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` seeds. One seed has no spread and no interval, so those are NaN.

    >>> str(Estimate.of([1.0, 2.0, 3.0, float("nan")])), str(Estimate.of([-1.0]))
    ('2.0 ± 2.5', '−1.0')
    """

    mean: float
    std: float
    n: int

    @classmethod
    def of(cls, values: ArrayLike) -> Self:
        """Estimate the mean from the values that are defined."""
        kept = np.asarray(values, dtype=float)
        kept = kept[np.isfinite(kept)]
        mean = float(kept.mean()) if len(kept) else math.nan
        return cls(mean, float(kept.std(ddof=1)) if len(kept) > 1 else math.nan, len(kept))

    @cached_property
    def margin(self) -> float:
        return float(margin(self.std, self.n))

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    def text(self, digits: int = 1) -> str:
        if not self.n:
            return "undefined"
        mean = number(self.mean, digits)
        return f"{mean} ± {number(self.margin, digits)}" if self.n > 1 else mean

    def __str__(self) -> str:
        return self.text()


def number(value: float, digits: int = 1) -> str:
    return f"{value:z.{digits}f}".replace("-", "−")
