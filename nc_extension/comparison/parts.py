"""The four parts of forgetting: what each step wins back as the fine-tuning is undone."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.feature_map import FeatureMap
from nc_extension.comparison.pair import Blend, ModelPair
from nc_extension.comparison.reader import Answers
from nc_extension.comparison.scoring import ScoredTask, by_row, percent
from nc_extension.hosts.own_model import subject_of
from nc_extension.nets.undisturbed import undisturbed
from nc_extension.readouts.base import Weights

PARTS = ("head", "statistics", "drift", "deep")
STATISTICS_BATCH, STATISTICS_SAMPLES = 64, 4096
"""BatchNorm's statistics are the mean of those of such batches, up to this many samples."""


@dataclass(frozen=True)
class Undoing:
    """The later model on the old task, and the outcome of undoing its change."""

    after: Answers
    """The later model's answers for each old row, under the old head if its own was replaced."""
    parts: dict[str, float]
    """The points of forgetting in each of `PARTS`, on the scored split."""
    undone: Blend
    """The later backbone after the steps that helped."""


def undo(pair: ModelPair, old: ScoredTask) -> Undoing:
    """Put the old head back, then estimate the statistics again, then map the features."""
    examples = old.examples
    after = by_row(pair.on_old(pair.later, examples, examples.rows), examples)
    blend, answers = pair.later, after
    stages = [answers.predictions]

    if pair.places is not None:
        under_old_head = Answers(pair.before.predict(answers.features), answers.features)
        if min(_gains(old, under_old_head, answers)) >= 0:
            blend, answers = replace(blend, head=pair.earlier.head), under_old_head
    stages.append(answers.predictions)

    if statistics := _statistics_on(pair, examples):
        estimated = replace(blend, body=blend.body | statistics)
        with_statistics = by_row(pair.on_old(estimated, examples, examples.rows), examples)
        if _helps(old, with_statistics, answers):
            blend, answers = estimated, with_statistics
    stages.append(answers.predictions)

    back = FeatureMap.between(answers.features, old.features, examples)
    mapped = Answers(pair.before.predict(back(answers.features)), answers.features)
    if _helps(old, mapped, answers):
        old_head = back.folded_into(pair.before)
        blend, answers = Blend(blend.body, pair.as_later_head(old_head), old_head), mapped
    stages.append(answers.predictions)

    rows = examples.score
    scores = [old.score(predictions[rows], rows) for predictions in (*stages, old.predictions)]
    won_back = [later - earlier for earlier, later in pairwise(scores)]
    return Undoing(after, dict(zip(PARTS, won_back, strict=True)), blend)


def _gains(old: ScoredTask, with_step: Answers, without: Answers) -> tuple[float, float]:
    """Return what a step adds to agreement with `before` and to the score, when choosing."""
    rows = old.examples.choose
    first, second = with_step.predictions[rows], without.predictions[rows]
    earlier = old.predictions[rows]
    in_agreement = percent(first == earlier) - percent(second == earlier)
    return in_agreement, old.score(first, rows) - old.score(second, rows)


def _helps(old: ScoredTask, with_step: Answers, without: Answers) -> bool:
    """A fitted step must bring earlier answers back, so that luck alone can't earn it a part."""
    in_agreement, in_score = _gains(old, with_step, without)
    return in_agreement > 0 and in_score >= 0


def _statistics_on(pair: ModelPair, examples: Examples) -> Weights:
    """Estimate the running statistics of the later backbone's BatchNorm layers on old inputs."""
    names = [
        name
        for name, module in pair.after.net.named_modules()
        if isinstance(module, _BatchNorm) and f"{name}.running_mean" in pair.later.body
    ]
    if not names:
        return {}
    net = deepcopy(pair.after.net).eval()
    subject = subject_of(net, "", None, None)
    assert subject.call is not None
    rows = examples.fit[:STATISTICS_SAMPLES]
    n_batches = math.ceil(len(rows) / STATISTICS_BATCH)
    size = math.ceil(len(rows) / n_batches)
    with undisturbed(net, subject.device):
        for name in names:
            layer = net.get_submodule(name).train()
            layer.momentum = None  # type: ignore[assignment]  # a plain mean over the batches
            layer.get_buffer("num_batches_tracked").zero_()
        for inputs in examples.batches(rows, size):
            if len(inputs) > 1:
                subject.call(subject.preprocess(inputs.to(subject.device)), torch.empty(0))
        keys = [f"{name}.running_{moment}" for name in names for moment in ("mean", "var")]
        return {key: net.get_buffer(key).clone() for key in keys}
