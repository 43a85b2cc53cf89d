"""The 95% intervals of a mean over seeds, and of the accuracy lost on a set of samples."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

Z = 1.959964
"""The normal quantile of a 95% interval."""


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

    @property
    def is_settled(self) -> bool:
        """Whether it has an interval, and that lies to one side of 0."""
        return self.low > 0 or self.high < 0

    def __neg__(self) -> "Estimate":
        return Estimate(-self.mean, self.std, self.n)

    def text(self, digits: int = 1) -> str:
        if not self.n:
            return "undefined"
        mean = number(self.mean, digits)
        return f"{mean} ± {number(self.margin, digits)}" if self.n > 1 else mean

    def __str__(self) -> str:
        return self.text()


def paired_interval(
    n_lost: ArrayLike, n_gained: ArrayLike, n: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% interval, in points, for the accuracy that was lost on the same n samples.

    It is Bonett and Price's (2012): Wald's interval, with one sample added to the lost and one to
    the gained. That keeps it sound for small classes, and where no answer changed.

    >>> np.round(paired_interval(12, 2, 100), 1).tolist()
    [2.4, 17.3]
    """
    n = np.asarray(n) + 2
    lost, gained = (np.asarray(n_lost) + 1) / n, (np.asarray(n_gained) + 1) / n
    margin = Z * np.sqrt((lost + gained - (lost - gained) ** 2) / n)
    low, high = lost - gained - margin, lost - gained + margin
    return 100 * np.maximum(low, -1), 100 * np.minimum(high, 1)


def number(value: float, digits: int = 1) -> str:
    return f"{value:z.{digits}f}".replace("-", "−")
