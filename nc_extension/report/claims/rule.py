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
"""The groups whose trials an effect takes. Empty, or with a None, if the group can't test it."""


@dataclass(frozen=True)
class Region:
    """Where the paper puts an effect."""

    low: float = -math.inf
    high: float = math.inf

    def verdict(self, effect: Estimate) -> Verdict:
        """It holds if the whole 95% interval is inside, and fails if none of it is.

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
    """Where the paper makes it."""
    needs: Needs
    effect: Callable[..., float]
    """Of one seed: it takes a trial of each group that `needs` gives."""
    measured: str
    """The effect in words."""
    region: Region
    sweep: str
    """The script in sweeps/ whose runs test it, then any flags that it needs."""
    digits: int = 1

    @property
    def rule(self) -> str:
        return f"{self.measured} is {self.region}"
