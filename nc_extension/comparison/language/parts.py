"""The parts of a language model's forgetting: what each step wins back as it is undone."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from nc_extension.comparison.feature_map import FeatureMap, FeatureSums
from nc_extension.comparison.language.corpus import Corpus, Window, first
from nc_extension.comparison.language.pair import LanguagePair
from nc_extension.comparison.language.scoring import Losses, check_finite, not_finite
from nc_extension.comparison.language.weights import ModelWeights

MAP_TOKENS = 32_768
"""The map is fitted to at most this many tokens. That is 8 for each feature of a large model."""


@dataclass(frozen=True)
class LossParts:
    """The later model on the old text, and the outcome of undoing its change."""

    after: Losses
    parts: dict[str, float]
    """The nats per token in the head, the statistics, the drift and the deep part."""
    matrix: Tensor | None
    """The linear map that does best in front of the old head, or None if no step helps."""


def split_forgetting(pair: LanguagePair, old: Corpus, before: Losses) -> LossParts:
    """Put the old head back, and then map the features. A step that doesn't help is skipped."""
    sums = _sums(pair, first(old.fit, MAP_TOKENS)), _sums(pair, old.choose)
    stages = partial(_losses_by_stage, pair, FeatureMap.from_sums(*sums, with_offset=True))
    choosing, scored = (pair.later.per_token(own, stages) for own in (old.choose, old.score))
    after = Losses(choosing[:, 0], scored[:, 0])
    check_finite(after, "after")

    on_choosing = choosing.mean(0)
    with_head = int(on_choosing[1] < on_choosing[0])
    with_map = 2 if on_choosing[2] < on_choosing[with_head] else with_head
    losses = [float(scored[:, stage].mean()) for stage in (0, with_head, with_head, with_map)]
    won_back = [worse - better for worse, better in pairwise([*losses, before.scored])]
    parts = dict(zip(("head", "statistics", "drift", "deep"), won_back, strict=True))
    # Most heads have no bias, so the map that a repair folds into the head can have no offset.
    matrix = FeatureMap.from_sums(*sums, with_offset=False).matrix if with_map else None
    return LossParts(after, parts, matrix)


def undone(pair: LanguagePair, matrix: Tensor) -> ModelWeights:
    """Return the later model under the old head, with the map folded into that head.

    Each added token gets the mean of the old rows, so it is less likely than the average token.
    """
    weight, bias = pair.head
    tensors, n_old = dict(pair.after.weights.tensors), min(pair.n_tokens)
    for name in {weight, bias} & tensors.keys():
        rows = pair.start_of(name).clone()
        rows[n_old:] = rows[:n_old].mean(0)
        for part in rows.split(4096) if name == weight else ():
            part.copy_(part.float() @ matrix.T.to(part.device, torch.float32))
        tensors[name] = rows
    return ModelWeights(tensors, pair.after.weights.updates)


def _sums(pair: LanguagePair, windows: list[Window]) -> FeatureSums:
    sums = FeatureSums()
    for batch in pair.later.batches(windows):
        features, targets = pair.later.features(batch), pair.earlier.features(batch)
        for name, own in (("after", features), ("before", targets)):
            if not own.isfinite().all():
                raise not_finite(name)
        sums.add(features, targets)
    return sums


def _losses_by_stage(pair: LanguagePair, back: FeatureMap, batch: list[Window]) -> Tensor:
    """Return each token's loss under the later head, the old head, and the map and the old head."""
    features = pair.later.features(batch)
    losses = (
        pair.later.losses_from(features, batch),
        pair.earlier.losses_from(features, batch),
        pair.earlier.losses_from(back(features.cpu()), batch),
    )
    return torch.stack(losses, 1)
