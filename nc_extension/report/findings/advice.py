"""What to change next in a method, and how much that could gain, from its own measurements.

Every room is in points of final accuracy. The runs show that the head's room and the features'
damage can be won: the probe reaches the one, and earlier features had the other. Nothing shows
that 100% can be reached, so better features are advised only when the other rooms are small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from nc_extension.config.models import OUR_MODELS, method_class
from nc_extension.report.runs.groups import Group, paired
from nc_extension.report.runs.intervals import number

LEAST_POINTS, LEAST_SHARE = 3, 0.1
"""A room is worth a change if it has this many points, and this share of the method's errors."""
POOR_FEATURES = 10
"""Features are not good enough if the best classifier on them stays this far below 100%."""


@dataclass(frozen=True)
class Evidence:
    """Means over a group's seeds. A value that the runs do not hold is NaN."""

    group: Group
    head: float
    probe: float
    corrected_gain: float
    feature_part: float
    """The feature part of forgetting, which is a mean over some tasks alone."""
    n_scored_tasks: int
    """The number of those tasks: the past ones, except any that has no probe."""

    @classmethod
    def of(cls, group: Group) -> Self:
        gain = paired(lambda trial: trial["corrected_accuracy"] - trial["head_accuracy"], group)
        lost = group.final("forgetting_features").mean if group["n_tasks"] > 1 else 0.0
        head, probe = group.final("head_accuracy"), group.final("probe_accuracy")
        by_task = [group.at_ends("forgetting_features", j)[-1] for j in range(group["n_tasks"])]
        n_scored_tasks = sum(part.n > 0 for part in by_task)
        return cls(group, head.mean, probe.mean, gain.mean, lost, n_scored_tasks)

    @property
    def head_room(self) -> float:
        """The probe's lead over the head, or the corrected head's if that is larger."""
        return float(np.fmax(self.probe - self.head, self.corrected_gain))

    @property
    def damage_room(self) -> float:
        """The feature part, spread over all tasks as final accuracy is."""
        return self.feature_part * self.n_scored_tasks / self.group["n_tasks"]

    @property
    def quality_room(self) -> float:
        """What the best classifier on the features misses, apart from the known damage."""
        return float(100 - np.fmax(self.head, self.probe) - np.fmax(self.damage_room, 0))

    @property
    def bias_room(self) -> float:
        """How many more of the test samples the head gives to the newest task than the probe does.

        The newest task's own samples count too, so a head that errs in all directions has no bias.
        """
        head, probe = (self.group.confusion(readout) for readout in ("head", "probe"))
        if head is None or probe is None:
            return math.nan
        return 100 * float(np.nanmean(head[:, -1] - probe[:, -1]))

    @property
    def least_room(self) -> float:
        """The smallest room that is worth a change."""
        errors = 100 - (self.probe if math.isnan(self.head) else self.head)
        return max(LEAST_POINTS, LEAST_SHARE * errors)

    @property
    def largest(self) -> Literal["head", "bias", "damage"] | None:
        """The finding with the most room, if that is worth a change."""
        head, damage = np.nan_to_num([self.head_room, self.damage_room])
        if max(head, damage) < self.least_room:
            # A head that would beat the probe can be biased and still be level with it.
            return "bias" if self.bias_room >= self.least_room else None
        if damage > head:
            return "damage"
        return "bias" if self.bias_room >= head / 2 else "head"


def _weak_head(found: Evidence) -> str:
    return f"{_better_head(found)} {_corrected_head(found)}{_unknown_damage(found)}"


def _biased_head(found: Evidence) -> str:
    shares = []
    for readout in ("head", "probe"):
        confusion = found.group.confusion(readout)
        assert confusion is not None
        shares.append(np.nanmean(confusion[:-1, -1]))
    bias, points = "bias towards the newest task", number(found.bias_room)
    if found.head_room < found.least_room:
        finding = f"Removing the head's {bias} could gain up to {points} points"
    elif found.bias_room >= found.head_room:
        finding = f"{_better_head(found)} A {bias} can explain all of that"
    else:
        finding = f"{_better_head(found)} A {bias} can explain up to {points} of those points"
    return (
        f"{finding}: the head gives that task {shares[0]:.0%} of a past task's test samples, and "
        f"the probe {shares[1]:.0%}. {_corrected_head(found)}{_unknown_damage(found)}"
    )


def _damaged_features(found: Evidence) -> str:
    return (
        f"Protecting the features could gain about {number(found.damage_room)} points of final "
        f"accuracy: with the same classes competing, the probe has lost "
        f"{number(found.feature_part)} points on the past tasks. Try a larger buffer, a lower "
        "learning rate or feature distillation."
    )


def _poor_features(found: Evidence) -> str:
    room = f"Better features could gain up to {number(found.quality_room)} points"
    if math.isnan(found.feature_part):
        return (
            f"{room}: {_accuracies(found)}. Without the three parts, these runs do not show "
            "whether the features were ever better."
        )
    remedy = "a pretrained or larger backbone, or longer training"
    if found.group.is_frozen:
        remedy = "features from a stronger pretrained model"
    return f"{room}, since these were never good enough: {_accuracies(found)}. Try {remedy}."


def _little_room(found: Evidence) -> str:
    return f"No single change has much room: {_accuracies(found)}."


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
    AdviceRule("damaged features", lambda found: found.largest == "damage", _damaged_features),
    AdviceRule("poor features", lambda found: found.quality_room >= POOR_FEATURES, _poor_features),
    AdviceRule("little room", lambda found: True, _little_room),
)
"""The first rule that applies gives the advice."""


@dataclass(frozen=True)
class Advice:
    rule: str
    text: str


def advise(group: Group) -> Advice:
    found = Evidence.of(group)
    rule = next(rule for rule in RULES if rule.applies(found))
    return Advice(rule.name, rule.text(found))


def _accuracies(found: Evidence) -> str:
    probe = f"the probe reaches {number(found.probe)}%"
    return probe if math.isnan(found.head) else f"{probe} and the head {number(found.head)}%"


def _better_head(found: Evidence) -> str:
    beats_probe = found.corrected_gain > found.probe - found.head
    bound = "at least" if beats_probe else "up to"
    opening = f"A better head could gain {bound} {number(found.head_room)} points"
    if beats_probe:
        return f"{opening}: {_accuracies(found)}, and the corrected head beats both."
    return f"{opening}: {_accuracies(found)}."


def _unknown_damage(found: Evidence) -> str:
    """Warn that the features may have more room than the head, where the runs cannot tell."""
    deep = found.group.final("deep_forgetting").mean
    if not math.isnan(found.feature_part) or not deep > found.head_room:
        return ""
    return (
        f" The features may have more room: the probe loses {number(deep)} points, and without "
        "the three parts it is unknown how much of that is damage."
    )


def _corrected_head(found: Evidence) -> str:
    """Say what the corrected head gained, or how to run it."""
    group, gain = found.group, found.corrected_gain
    its_own = method_class(group["model"]).CLASSIFIER if group["model"] in OUR_MODELS else "head"
    if (group["classifier"] or its_own) == "corrected":
        return "This method predicts by the corrected head already."
    if group.is_frozen:
        return "To compare other classifiers, add --readouts ridge,ranpac,gaussian to a new run."
    if not math.isnan(gain):
        return f"The corrected head {'gained' if gain >= 0 else 'lost'} {number(abs(gain))} here."
    if "corrected_accuracy" in group.metrics:
        return f"The corrected head is undefined here: {group.why('corrected_accuracy')}."
    if group.first.trained_here:
        return "To try the corrected head, add --corrected_head on to a new run."
    if group.first.config.get("host") == "attached":
        return "To try the corrected head, pass corrected_head=True to attach."
    return "The corrected head needs the network: use attach with corrected_head=True."
