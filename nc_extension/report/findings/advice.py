"""What to change next in a method. Each gain that it quotes was obtained on the method's own runs.

Every change is a classifier that was fitted to training data and scored on the test data. Those
that a continual learner can make come first. Changes to the training are named without a gain,
since the runs did not try them.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.config.models import OUR_MODELS, method_class
from nc_extension.report.findings.remarks import with_doubt
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate

LEAST_POINTS, LEAST_SHARE = 3, 0.1
"""A gain is worth a change if it is at least this many points and this share of the errors."""
POOR_FEATURES = 10
"""The features count as poor if the best classifier on them stays this far below 100%."""

WITHOUT_OLD_DATA = {
    "corrected_accuracy": "the corrected head",
    **{f"{n}_accuracy": f"the classifier {n}" for n in CLASSIFIERS if n != "corrected"},
    "lda_buffer": "an LDA of the buffer and the current task",
    "lda_buffer_means": "the nearest class mean of the buffer and the current task",
}
"""The classifiers that see no more than the method does, by their accuracy's name."""
PROBE, DEBIASED, INITIAL = "probe_accuracy", "debiased_accuracy", "initial_probe_accuracy"


@dataclass(frozen=True)
class Change:
    """Another way to predict, and the final accuracy that it gained over the model's own."""

    metric: str
    words: str
    gain: Estimate

    @property
    def outcome(self) -> str:
        size = self.gain if self.gain.mean >= 0 else -self.gain
        return f"{'gained' if self.gain.mean >= 0 else 'lost'} {size} points"


@dataclass(frozen=True)
class Advice:
    text: str
    first: Change | None = None
    """The change that it advises first, if any is worth making."""


@dataclass(frozen=True)
class Evidence:
    """The means over a group's seeds that the advice rests on. A missing value is NaN."""

    group: Group
    head: float
    probe: float
    damage: Estimate
    """The feature part of forgetting."""

    @classmethod
    def of(cls, group: Group) -> Self:
        damage = group.final("forgetting_features") if group["n_tasks"] > 1 else Estimate.of([0])
        return cls(group, group.final("head_accuracy").mean, group.final(PROBE).mean, damage)

    @property
    def least_gain(self) -> float:
        """The smallest gain that is worth a change."""
        errors = 100 - (self.probe if math.isnan(self.head) else self.head)
        return max(LEAST_POINTS, LEAST_SHARE * errors)

    def best_of(self, changes: dict[str, str]) -> Change | None:
        """Return the one of these changes that gained the most, if any was measured."""
        each = (Change(metric, words, self.group.gain(metric)) for metric, words in changes.items())
        return max((c for c in each if c.gain.n), key=lambda c: c.gain.mean, default=None)

    def if_worthwhile(self, change: Change | None) -> Change | None:
        return change if change and change.gain.mean >= self.least_gain else None

    def best_with_old_data(self) -> Change | None:
        """Return a worthwhile change. Another layer, or the initial network, needs a clear lead."""
        others = {f"{PROBE}@{layer}": f"a head on the layer {layer}" for layer in self.group.layers}
        others[INITIAL] = "a head on the network as it was before its first step"
        usual = {PROBE: "a refitted head (the probe)", DEBIASED: "an offset for each task's logits"}
        best, other = self.best_of(usual), self.best_of(others)
        best, other = self.if_worthwhile(best), self.if_worthwhile(other)
        if best and other:
            return other if other.gain.mean >= best.gain.mean + LEAST_POINTS else best
        return best or other


def advise(group: Group) -> Advice:
    """Put into words what gained on a group's runs, and what else to try."""
    found = Evidence.of(group)
    if math.isnan(found.probe):
        return Advice(f"There is no advice without a probe: {group.why(PROBE)}.")
    tried = found.best_of(WITHOUT_OLD_DATA)
    practical, ideal = found.if_worthwhile(tried), found.best_with_old_data()
    if not practical and not ideal:
        return Advice(_on_features(found, head_is_sound=True))

    sentences = []
    if practical:
        text = f"Predicting by {practical.words} {practical.outcome} of final accuracy"
        sentences.append(with_doubt(f"{text}, with no further old data", practical.gain))
    if ideal:
        text = f"With all the old training data, {ideal.words} {ideal.outcome}"
        sentences.append(with_doubt(text if practical else f"{text} of final accuracy", ideal.gain))
        sentences.append(_on_bias(found, ideal))
    if tried and not practical:
        best = f"{tried.words}, which {tried.outcome}"
        sentences.append(f"With no further old data, the best was {best}.")
    sentences += [_on_other_classifiers(group, tried), _on_features(found, head_is_sound=False)]
    return Advice(" ".join(filter(None, sentences)), practical or ideal)


def _on_bias(found: Evidence, ideal: Change) -> str:
    """Say what removing the bias between the tasks gained, and if that is much, show the bias."""
    offsets = found.best_of({DEBIASED: "An offset for each task's logits, fitted to it too,"})
    if offsets is None:
        return ""
    gain = with_doubt(f"{offsets.words} {offsets.outcome}", offsets.gain)
    if ideal.metric == DEBIASED:
        gain = ""
    head, probe = (found.group.confusion(readout) for readout in ("head", "probe"))
    if head is None or probe is None or offsets.gain.mean < ideal.gain.mean / 2:
        return gain
    by_head, by_probe = (np.nanmean(confusion[:-1, -1]) for confusion in (head, probe))
    return (
        f"{gain} The head assigns {by_head:.0%} of the past tasks' test samples to the newest "
        f"task, and the probe assigns {by_probe:.0%}."
    ).lstrip()


def _on_features(found: Evidence, *, head_is_sound: bool) -> str:
    group, damage = found.group, found.damage
    accuracies = f"the probe reaches {group.final(PROBE)}%"
    if not math.isnan(found.head):
        accuracies += f" and the head {group.final('head_accuracy')}%"
    is_damaged = damage.mean >= found.least_gain
    shortfall = 100 - np.fmax(found.head, found.probe) - np.fmax(damage.mean, 0)
    are_poor = head_is_sound and shortfall >= POOR_FEATURES

    if (is_damaged or are_poor) and group.may_have_shrunk:
        return (
            f"These runs can't show whether the features are at fault: {accuracies}, but their "
            f"`{group['probe']}` probe also loses accuracy when features only shrink, or when it "
            "runs out of iterations. Run them again without choosing a probe."
        )
    if is_damaged:
        loss = f"Protect the features: the feature part is {damage} points"
        remedies = "a larger buffer, a lower learning rate or feature distillation"
        return f"{with_doubt(loss, damage)} Try {remedies}, which these runs did not measure."
    if not head_is_sound:
        return _on_unknown_damage(found)
    opening = f"No change that was measured gains much: {accuracies}."
    if math.isnan(found.head):
        opening = f"These runs have no head to improve on, and {accuracies}."
    if not are_poor:
        return opening
    if not damage.n:
        return (
            f"{opening} These runs lack the three parts of forgetting, so they do not show whether "
            "the features were ever better."
        )
    remedy = "a pretrained or larger backbone, or longer training"
    if group.is_frozen:
        remedy = "features from a stronger pretrained model"
    return f"{opening} The features were never good enough, so try {remedy}."


def _on_unknown_damage(found: Evidence) -> str:
    deep = found.group.final("deep_forgetting")
    if found.damage.n or not deep.mean > found.probe - found.head:
        return ""
    return (
        f"The features may matter more: the probe loses {deep} points, but without the three parts "
        "of forgetting it is unknown how much of that is damage to them."
    )


def _on_other_classifiers(group: Group, best_tried: Change | None) -> str:
    """Say what the corrected head gained, unless that is said already, or how to run it."""
    its_own = method_class(group["model"]).CLASSIFIER if group["model"] in OUR_MODELS else "head"
    if (group["classifier"] or its_own) == "corrected":
        return "This method already predicts with the corrected head."
    if group.is_frozen:
        if any(group.has(f"{name}_accuracy") for name in CLASSIFIERS):
            return ""
        return "To compare other classifiers, add --readouts ridge,ranpac,gaussian to a new run."
    corrected = Change("corrected_accuracy", "The corrected head", group.gain("corrected_accuracy"))
    if corrected.gain.n:
        is_said = best_tried and best_tried.metric == corrected.metric
        return "" if is_said else f"{corrected.words} {corrected.outcome}."
    if corrected.metric in group.metrics:
        return f"The corrected head is undefined here: {group.why(corrected.metric)}."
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
