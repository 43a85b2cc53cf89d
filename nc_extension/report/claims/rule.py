"""What a claim is, and how seeds give it a verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate, margin
from nc_extension.report.runs.study import Study

MOST_SEEDS = 1000

Verdict = Literal["holds", "fails", "unclear", "untested"]

Needs = Callable[[Study, Group], Sequence[Group | None]]
"""Finds the groups that an effect is computed from.

The result is empty, or holds a None, if the given group can't test the claim.
"""


@dataclass(frozen=True)
class Region:
    """The range in which the paper predicts an effect to lie."""

    low: float = -math.inf
    high: float = math.inf

    def verdict(self, effect: Estimate) -> Verdict:
        """Judge an effect: it holds if its whole 95% interval is inside, and fails if none is.

        >>> [Region(low=0).verdict(Estimate.of(v)) for v in ([5, 6, 7], [-1, 1, 3], [9])]
        ['holds', 'unclear', 'unclear']
        """
        if self.low < effect.low and effect.high < self.high:
            return "holds"
        if effect.high <= self.low or effect.low >= self.high:
            return "fails"
        return "unclear"

    def seeds_to_settle(self, effect: Estimate) -> int | None:
        """Count the seeds that would give a verdict, if the mean and the spread stayed as they are.

        It is None if even `MOST_SEEDS` would not, or if one seed has left the spread unknown.

        >>> Region(low=0).seeds_to_settle(Estimate.of([1, 2, 3]))
        4
        """
        counts = np.arange(effect.n, MOST_SEEDS + 1)
        margins = margin(effect.std, counts)
        to_nearest_limit = min(abs(effect.mean - self.low), abs(effect.mean - self.high))
        enough = counts[margins < to_nearest_limit]
        return int(enough[0]) if len(enough) else None

    def __str__(self) -> str:
        if self.low == -self.high:
            return f"within ±{self.high:g}"
        side = f"above {self.low:g}" if self.high == math.inf else f"below {self.high:g}"
        return side.replace("-", "−")


@dataclass(frozen=True)
class Claim:
    name: str
    statement: str
    figure: str
    """The figure, table or theorem in which the paper makes the claim."""
    needs: Needs
    effect: Callable[..., float]
    """Computes the effect for one seed, from one trial of each group that `needs` gives."""
    measured: str
    """The effect in words."""
    region: Region
    sweep: str
    """The script in sweeps/ whose runs test it, then any flags that it needs."""
    digits: int = 1

    @property
    def rule(self) -> str:
        return f"{self.measured} is {self.region}"
