"""Tries the repairs of a classifier."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from nc_extension.comparison.pair import Blend, ModelPair, mixed
from nc_extension.comparison.parts import Undoing
from nc_extension.comparison.progress import step
from nc_extension.comparison.repairs import attempts
from nc_extension.comparison.repairs.attempts import Attempt, Attempts
from nc_extension.comparison.repairs.distillation import NEW_WEIGHT, distil
from nc_extension.comparison.scoring import ScoredTask
from nc_extension.nets.undisturbed import NotFinite

SHARES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.0)
"""The later model's shares in the interpolations that are tried."""
RETURNS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8)
"""If the distilled model loses too much on the new task, these shares of `after` are mixed in."""


@dataclass
class Search:
    """The repairs that have been tried. Only the best one's weights are kept."""

    pair: ModelPair
    old: ScoredTask
    new: ScoredTask | None
    undoing: Undoing
    tolerance: float
    seed: int
    tried: Attempts = field(init=False)
    best_weights: Blend = field(init=False)
    why_none: str = field(init=False, default=attempts.NOT_ASKED)

    def __post_init__(self) -> None:
        rows = self.old.examples.choose
        on_old = self.old.score(self.undoing.after.predictions[rows], rows)
        on_new = math.nan if self.new is None else self.new.own_score(self.new.examples.choose)
        self.tried = Attempts(on_old, on_new, on_new - self.tolerance, are_losses=False)
        self.best_weights = self.pair.later

    def run(self) -> None:
        """Try the cheap repairs first, and stop once nothing is left to win back."""
        if self._all_is_back():
            self.why_none = attempts.NOTHING_LOST
            return
        if self.undoing.undone is not self.pair.later:
            self._try(self.undoing.undone, "undoing")
        if self.new is None:
            self.why_none = attempts.NEEDS_NEW_DATA
            return
        self.why_none = attempts.NONE_ALLOWED
        if not self._all_is_back():
            self._interpolate()
        if not self._all_is_back():
            self._distil(self.new)

    def _all_is_back(self) -> bool:
        return self.tried.best.old >= self.old.own_score(self.old.examples.choose)

    def _interpolate(self) -> None:
        with step("Interpolating the weights"):
            for share in SHARES:
                self._try(mixed(self.pair.earlier, self.pair.later, share), "interpolation", share)

    def _distil(self, new: ScoredTask) -> None:
        pair = self.pair
        with step("Distilling both models into one"):
            start = mixed(pair.earlier, pair.later, self._starting_share())
            distilled = distil(pair, self.old.examples, new.examples, start, self.seed)
            for share in (0.0, *RETURNS):
                if self._try(mixed(distilled, pair.later, share), "distillation", share).allowed:
                    break

    def _starting_share(self) -> float:
        """Choose the interpolation that is best when the tasks count as they do in distillation."""
        merits = {
            attempt.share: attempt.old + NEW_WEIGHT * attempt.new
            for attempt in self.tried.all
            if attempt.kind == "interpolation" and not math.isnan(attempt.old)
        }
        return max(merits, key=merits.__getitem__, default=1.0)

    def _try(self, blend: Blend, kind: str, share: float = math.nan) -> Attempt:
        try:
            on_old, on_new = self._scores(blend)
        except NotFinite:  # weights between two sound models may still overflow
            on_old, on_new = math.nan, math.nan
        attempt = self.tried.add(kind, share, on_old, on_new)
        if attempt is self.tried.best:
            self.best_weights = blend
        return attempt

    def _scores(self, blend: Blend) -> tuple[float, float]:
        old, new = self.old, self.new
        rows = old.examples.choose
        on_old = old.score(self.pair.on_old(blend, old.examples, rows).predictions, rows)
        if new is None:
            return on_old, math.nan
        rows = new.examples.choose
        return on_old, new.score(self.pair.on_new(blend, new.examples, rows).predictions, rows)

    def right_on_old(self) -> Tensor:
        """Tell which of the scored old samples the chosen repair gets right."""
        examples, rows = self.old.examples, self.old.examples.score
        predictions = self.undoing.after.predictions[rows]
        if self.tried.has_repair:
            predictions = self.pair.on_old(self.best_weights, examples, rows).predictions
        return self.old.are_right(predictions, rows)

    def right_on_new(self, new: ScoredTask) -> Tensor:
        rows = new.examples.score
        predictions = new.predictions[rows]
        if self.tried.has_repair:
            predictions = self.pair.on_new(self.best_weights, new.examples, rows).predictions
        return new.are_right(predictions, rows)
