"""The repairs that were tried, and the rule that chooses one: the best on the old task that keeps
the new one."""

import math
from dataclasses import dataclass

import pandas as pd

NO_REPAIR = "none"
NOT_ASKED = "none was asked for"
NOTHING_LOST = "nothing was lost on the samples that were set aside for choosing"
NEEDS_NEW_DATA = "no step wins anything back, and the other repairs need new data"
NONE_ALLOWED = "none helps the old task within the tolerance; try a larger one"


@dataclass(frozen=True)
class Attempt:
    """A repair, and its scores on the choosing split. They are NaN if they are unknown."""

    repair: str
    kind: str
    share: float
    old: float
    new: float
    allowed: bool


class Attempts:
    """Starts with no repair, whose scores are `old` and `new`.

    `limit` is the worst new score that is allowed, or NaN if there is no new data.
    """

    def __init__(self, old: float, new: float, limit: float, *, are_losses: bool) -> None:
        self.best = Attempt(NO_REPAIR, NO_REPAIR, math.nan, old, new, allowed=True)
        self.all, self.limit = [self.best], limit
        self._sign = -1 if are_losses else 1

    def add(self, kind: str, share: float, old: float, new: float) -> Attempt:
        """Record a repair that has this share of the later model, and take it if it is the best."""
        keeps_new = math.isnan(self.limit) or round(self._sign * (new - self.limit), 9) >= 0
        is_mixed = share > 0 or kind == "interpolation"
        name = f"{kind}, with {share:.0%} of after" if is_mixed else kind
        attempt = Attempt(name, kind, share, old, new, keeps_new and math.isfinite(old))
        self.all.append(attempt)
        helps = self._merit(attempt)[0] > self._merit(self.all[0])[0]
        if attempt.allowed and helps and self._merit(attempt) > self._merit(self.best):
            self.best = attempt
        return attempt

    @property
    def has_repair(self) -> bool:
        return self.best.kind != NO_REPAIR

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.all).assign(chosen=[own is self.best for own in self.all])

    def _merit(self, attempt: Attempt) -> tuple[float, float]:
        return self._sign * attempt.old, self._sign * attempt.new
