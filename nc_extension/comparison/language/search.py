"""Tries the repairs of a language model. Only the way to make the best one is kept."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from nc_extension.comparison.language.corpus import Corpus
from nc_extension.comparison.language.decoder import Decoder
from nc_extension.comparison.language.distillation import distil
from nc_extension.comparison.language.pair import LanguagePair
from nc_extension.comparison.language.parts import LossParts, undone
from nc_extension.comparison.language.weights import LowRank, ModelWeights, Updates
from nc_extension.comparison.progress import step
from nc_extension.comparison.repairs import attempts
from nc_extension.comparison.repairs.attempts import Attempts

SHARES = tuple(step / 20 for step in range(20))
"""The shares of the later model, among which the least that keeps the new text is looked for."""


class LossSearch:
    """The repairs of one pair of models, which are tried on the choosing splits."""

    def __init__(
        self, pair: LanguagePair, old: Corpus, new: Corpus | None, tried: Attempts
    ) -> None:
        self.pair, self.old, self.new, self.tried = pair, old, new, tried
        self.make_best: Callable[[], ModelWeights] = lambda: pair.after.weights
        self.why_none = attempts.NOT_ASKED

    def run(self, before: float, parts: LossParts, seed: int) -> None:
        """Try the cheap repairs first, and stop once the old loss is back at `before`."""
        self.why_none = attempts.NOTHING_LOST
        if self.tried.best.old <= before:
            return
        self.why_none = attempts.NEEDS_NEW_DATA
        if parts.matrix is not None:
            self._try("undoing", math.nan, partial(undone, self.pair, parts.matrix))
        if self.new is None:
            return
        self.why_none = attempts.NONE_ALLOWED
        # Distillation regains the old text more easily than the new, so it starts nearer after.
        share = (self.interpolate() + 1) / 2
        if self.tried.best.old > before:
            with step("Distilling both models into one"):
                updates = distil(self.pair, self.old, self.new, share, seed)
                distilled = partial(self._towards_after, share, updates)
                if updates and not self._try("distillation", 0.0, partial(distilled, 0.0)):
                    self._least_allowed("distillation", distilled, SHARES[1:])

    def interpolate(self) -> float:
        """Return the least share of the later model that keeps the new text."""
        with step("Interpolating the weights"):
            return self._least_allowed("interpolation", self.pair.mixed, SHARES)

    def _least_allowed(
        self, kind: str, mixture: Callable[[float], ModelWeights], shares: tuple[float, ...]
    ) -> float:
        def is_allowed(share: float) -> bool:
            return self._try(kind, share, partial(mixture, share))

        return (*shares, 1.0)[bisect_left(shares, True, key=is_allowed)]

    def _towards_after(self, start: float, updates: Updates, share: float) -> ModelWeights:
        """Move a distilled model back towards the later one. A LoRA adapter keeps its rank."""
        moved = {}
        for name, own in updates.items():
            end = self.pair.after.weights.updates.get(name, LowRank(own.down, 0 * own.up))
            down = torch.lerp(own.down, end.down.float(), share)
            moved[name] = LowRank(down, torch.lerp(own.up, end.up.float(), share))
        return self.pair.mixed(start + share * (1 - start), moved)

    def _try(self, kind: str, share: float, make: Callable[[], ModelWeights]) -> bool:
        model = Decoder(self.pair.after.net, make())
        on_old = float(model.losses(self.old.choose).mean())
        on_new = math.nan if self.new is None else float(model.losses(self.new.choose).mean())
        attempt = self.tried.add(kind, share, on_old, on_new)
        if attempt is self.tried.best:
            self.make_best = make
        return attempt.allowed
