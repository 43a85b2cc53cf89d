"""What to change next in a method, and how much that could gain, from its own measurements.

Every possible gain is in points of final accuracy. The runs show that two of the gains are within
reach: the probe achieves the gain from a better head, and earlier features had what damaged ones
have lost. Nothing shows that 100% can be reached, so better features are advised only when the
other gains are small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.config.models import OUR_MODELS, method_class
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate, number

LEAST_POINTS, LEAST_SHARE = 3, 0.1
"""A gain is worth a change if it is at least this many points and this share of the errors."""
POOR_FEATURES = 10
"""The features count as poor if the best classifier on them stays this far below 100%."""


def _gain(group: Group, readout: str) -> float:
    """Return a readout's mean lead over the head, each seed's from the run that measured both."""
    metric = f"{readout}_accuracy"
    runs = [trial.measuring(metric) for trial in group.trials]
    return Estimate.of([run[metric] - run["head_accuracy"] for run in runs]).mean


@dataclass(frozen=True)
class Evidence:
    """The means over a group's seeds that the advice rests on. A missing value is NaN."""

    group: Group
    head: float
    probe: float
    corrected_gain: float
    feature_part: float
    """The feature part of forgetting. It is a mean over only some of the tasks."""
    n_scored_tasks: int
    """The number of those tasks: the past ones, except any that has no probe."""

    @classmethod
    def of(cls, group: Group) -> Self:
        lost = group.final("forgetting_features").mean if group["n_tasks"] > 1 else 0.0
        head, probe = group.final("head_accuracy"), group.final("probe_accuracy")
        by_task = [group.at_ends("forgetting_features", j)[-1] for j in range(group["n_tasks"])]
        n_scored_tasks = sum(part.n > 0 for part in by_task)
        return cls(group, head.mean, probe.mean, _gain(group, "corrected"), lost, n_scored_tasks)

    @property
    def gain_from_head(self) -> float:
        """Return the probe's lead over the head, or the corrected head's if that is larger."""
        return float(np.fmax(self.probe - self.head, self.corrected_gain))

    @property
    def gain_from_protection(self) -> float:
        """Return the feature part as a mean over all tasks, so that it is in final accuracy."""
        return self.feature_part * self.n_scored_tasks / self.group["n_tasks"]

    @property
    def gain_from_features(self) -> float:
        """Return how far the best classifier stays below 100%, apart from the known damage."""
        return float(100 - np.fmax(self.head, self.probe) - np.fmax(self.gain_from_protection, 0))

    @property
    def gain_from_unbiasing(self) -> float:
        """Return how much more often the head predicts the newest task than the probe, in points.

        The newest task's own samples count too, so a head that errs in all directions has no bias.
        """
        head, probe = (self.group.confusion(readout) for readout in ("head", "probe"))
        if head is None or probe is None:
            return math.nan
        return 100 * float(np.nanmean(head[:, -1] - probe[:, -1]))

    @property
    def least_gain(self) -> float:
        """Return the smallest possible gain that is worth a change."""
        errors = 100 - (self.probe if math.isnan(self.head) else self.head)
        return max(LEAST_POINTS, LEAST_SHARE * errors)

    @property
    def largest(self) -> Literal["head", "bias", "damage"] | None:
        """Name the fault with the largest possible gain, or return None if none is worth it."""
        head, damage = np.nan_to_num([self.gain_from_head, self.gain_from_protection])
        if max(head, damage) < self.least_gain:
            # A head that would beat the probe can be biased and still be level with it.
            return "bias" if self.gain_from_unbiasing >= self.least_gain else None
        if damage > head:
            return "damage"
        return "bias" if self.gain_from_unbiasing >= head / 2 else "head"

    @property
    def blames_features(self) -> bool:
        is_poor = self.largest is None and self.gain_from_features >= POOR_FEATURES
        return is_poor or self.largest == "damage"


def _weak_head(found: Evidence) -> str:
    return f"{_better_head(found)} {_corrected_head(found)}{_unknown_damage(found)}"


def _biased_head(found: Evidence) -> str:
    shares = []
    for readout in ("head", "probe"):
        confusion = found.group.confusion(readout)
        assert confusion is not None
        shares.append(np.nanmean(confusion[:-1, -1]))
    bias, points = "bias towards the newest task", number(found.gain_from_unbiasing)
    if found.gain_from_head < found.least_gain:
        finding = f"Removing the head's {bias} could gain up to {points} points of final accuracy"
    elif found.gain_from_unbiasing >= found.gain_from_head:
        finding = f"{_better_head(found)} A {bias} can explain all of that"
    else:
        finding = f"{_better_head(found)} A {bias} can explain up to {points} of those points"
    return (
        f"{finding}: the head assigns {shares[0]:.0%} of the past tasks' test samples to the "
        f"newest task, and the probe assigns {shares[1]:.0%}. "
        f"{_corrected_head(found)}{_unknown_damage(found)}"
    )


def _damaged_features(found: Evidence) -> str:
    return (
        f"Protecting the features could gain about {number(found.gain_from_protection)} points of "
        "final accuracy: even without competition from later tasks, the probe has lost "
        f"{number(found.feature_part)} points on the past tasks. Try a larger buffer, a lower "
        "learning rate or feature distillation."
    )


def _poor_features(found: Evidence) -> str:
    points = number(found.gain_from_features)
    opening = f"Better features could gain up to {points} points of final accuracy"
    if math.isnan(found.feature_part):
        return (
            f"{opening}: {_accuracies(found)}. These runs lack the three parts of forgetting, so "
            "they do not show whether the features were ever better."
        )
    remedy = "a pretrained or larger backbone, or longer training"
    if found.group.is_frozen:
        remedy = "features from a stronger pretrained model"
    return f"{opening}: {_accuracies(found)}. The features were never good enough, so try {remedy}."


def _unsure_features(found: Evidence) -> str:
    return (
        f"These runs can't show whether the features are at fault: {_accuracies(found)}, but "
        f"their `{found.group['probe']}` probe also loses accuracy when features only shrink, or "
        "when it runs out of iterations. Run them again without choosing a probe."
    )


def _no_large_gain(found: Evidence) -> str:
    return f"No single change is likely to gain much: {_accuracies(found)}."


def _no_probe(found: Evidence) -> str:
    return f"There is no advice without a probe: {found.group.why('probe_accuracy')}."


@dataclass(frozen=True)
class AdviceRule:
    name: str
    applies: Callable[[Evidence], bool]
    text: Callable[[Evidence], str]


RULES = (
    AdviceRule("no probe", lambda found: math.isnan(found.probe), _no_probe),
    AdviceRule("bias towards the newest task", lambda found: found.largest == "bias", _biased_head),
    AdviceRule("weak head", lambda found: found.largest == "head", _weak_head),
    AdviceRule(
        "unsure features",
        lambda found: found.blames_features and found.group.may_have_shrunk,
        _unsure_features,
    ),
    AdviceRule("damaged features", lambda found: found.largest == "damage", _damaged_features),
    AdviceRule("poor features", lambda found: found.blames_features, _poor_features),
    AdviceRule("no large gain", lambda found: True, _no_large_gain),
)
"""The first rule that applies gives the advice."""


@dataclass(frozen=True)
class Advice:
    rule: str
    text: str


def advise(group: Group) -> Advice:
    """Choose one piece of advice for a group, and put it into words."""
    found = Evidence.of(group)
    rule = next(rule for rule in RULES if rule.applies(found))
    return Advice(rule.name, rule.text(found))


def _accuracies(found: Evidence) -> str:
    probe = f"the probe reaches {number(found.probe)}%"
    return probe if math.isnan(found.head) else f"{probe} and the head {number(found.head)}%"


def _better_head(found: Evidence) -> str:
    beats_probe = found.corrected_gain > found.probe - found.head
    bound = "at least" if beats_probe else "up to"
    points = number(found.gain_from_head)
    opening = f"A better head could gain {bound} {points} points of final accuracy"
    if beats_probe:
        return f"{opening}: {_accuracies(found)}, and the corrected head beats both."
    return f"{opening}: {_accuracies(found)}."


def _unknown_damage(found: Evidence) -> str:
    """Warn that the features may offer a larger gain than the head, if the runs cannot tell."""
    deep = found.group.final("deep_forgetting").mean
    if not math.isnan(found.feature_part) or not deep > found.gain_from_head:
        return ""
    return (
        f" The features may offer a larger gain: the probe loses {number(deep)} points, but "
        "without the three parts of forgetting it is unknown how much of that is feature damage."
    )


def _corrected_head(found: Evidence) -> str:
    """Say what the corrected head gained, or how to run it."""
    group, gain = found.group, found.corrected_gain
    its_own = method_class(group["model"]).CLASSIFIER if group["model"] in OUR_MODELS else "head"
    if (group["classifier"] or its_own) == "corrected":
        return "This method already predicts with the corrected head."
    if group.is_frozen:
        return _other_classifiers(group)
    if not math.isnan(gain):
        return f"The corrected head {_gained(gain)} in these runs."
    if "corrected_accuracy" in group.metrics:
        return f"The corrected head is undefined here: {group.why('corrected_accuracy')}."
    if group.first.trained_here:
        return "To try the corrected head, run again with --corrected_head on."
    if group.first.config.get("host") == "attached":
        return (
            "To try the corrected head, run again with corrected_head=True in attach, and a new "
            "run folder beside this one."
        )
    return (
        "The corrected head needs the network itself; to try it, use attach(corrected_head=True)."
    )


def _other_classifiers(group: Group) -> str:
    """Say what the best of a frozen run's other classifiers gained, or how to run them."""
    others = [name for name in CLASSIFIERS if name != group["classifier"]]
    gains = {name: _gain(group, name) for name in others if group.has(f"{name}_accuracy")}
    if not gains:
        return "To compare other classifiers, add --readouts ridge,ranpac,gaussian to a new run."
    best = max(gains, key=gains.__getitem__)
    return f"The best other classifier in these runs, {best}, {_gained(gains[best])}."


def _gained(points: float) -> str:
    return f"{'gained' if points >= 0 else 'lost'} {number(abs(points))} points"
