"""Where a method forgets: its three parts of forgetting, as a stacked bar and in words."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from nc_extension.measure.diagnosis import (
    SHOWN_AS_ZERO,
    TOTAL,
    Segment,
    change,
    listed,
    parts_in_words,
    stacked,
)
from nc_extension.measure.parts import PARTS
from nc_extension.report.findings.remarks import remarks
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate
from nc_extension.report.runs.trial import Trial

NOT_SPLIT = "not split"
"""The name of a bar's only segment, when its forgetting can't be split into parts."""
_NAMES = {"features": "the feature part", "competition": "competition", "head": "the head part"}


@dataclass(frozen=True)
class Diagnosis:
    """A group's parts of forgetting. The bar and the sentence both come from these numbers."""

    group: Group
    by_seed: list[dict[str, float]]
    """The parts that are known, for each seed that has all of those."""
    n_tasks_left_out: int = 0
    """The number of past tasks that have no parts, and so do not count here."""

    @classmethod
    def of(cls, group: Group) -> Self:
        rows, left_out = zip(*map(_known_parts, group.trials), strict=True)
        known = max(rows, key=len).keys()
        return cls(group, [row for row in rows if known and row.keys() == known], max(left_out))

    @property
    def parts(self) -> dict[str, float]:
        """The mean of each part that is known."""
        return {part: estimate.mean for part, estimate in self._estimates.items()}

    @property
    def total(self) -> Estimate:
        """The sum of those parts, or shallow forgetting if none is known."""
        if not self.by_seed:
            return self.group.final("shallow_forgetting")
        return Estimate.of([sum(row.values()) for row in self.by_seed])

    @property
    def segments(self) -> list[Segment]:
        if not self.total.n:
            return []
        return stacked(self.parts or {NOT_SPLIT: self.total.mean})

    @property
    def sentence(self) -> str:
        """Return the diagnosis in words, as the text that follows the method's name."""
        opening = self._with_parts() if self.parts else [self._without_parts()]
        return " ".join([*opening, *remarks(self.group)])

    @property
    def _estimates(self) -> dict[str, Estimate]:
        known = self.by_seed[0] if self.by_seed else {}
        return {part: Estimate.of([row[part] for row in self.by_seed]) for part in known}

    def _with_parts(self) -> list[str]:
        group, parts, total = self.group, self.parts, self.total
        margins = {part: each.margin for part, each in (self._estimates | {TOTAL: total}).items()}
        sentences = [parts_in_words(parts, group["scenario"], margins if total.n > 1 else None)]
        sentences += self._doubts() if total.n > 1 else ["One seed gives no interval."]
        if parts["features"] >= SHOWN_AS_ZERO and group.may_have_shrunk:
            sentences.append(
                "With this probe, the feature part also counts features that only shrank."
            )
        if "head" not in parts:
            cause = PARTS["head"] if group.has("head_accuracy") else "head_accuracy"
            sentences.append(f"The head's part is undefined: {group.why(cause)}.")
        if self.n_tasks_left_out:
            counted = f"{self.n_tasks_left_out} of its {group['n_tasks'] - 1} past tasks"
            sentences.append(f"This leaves out {counted}, where the parts are undefined.")
        if total.n < len(group.trials):
            sentences.append(f"Only {total.n} of its {len(group.trials)} seeds have these parts.")
        return sentences

    def _doubts(self) -> list[str]:
        """Name the parts whose interval holds 0, and say if another part may be the largest."""
        estimates, doubts = self._estimates, []
        unsettled = [
            _NAMES[part]
            for part, estimate in estimates.items()
            if not estimate.is_settled and estimate.margin >= SHOWN_AS_ZERO
        ]
        if unsettled:
            doubts.append(f"tell {listed(unsettled).replace(' and ', ' or ')} from 0")
        largest, *others = sorted(estimates, key=lambda part: -estimates[part].mean)
        leads = (Estimate.of([row[largest] - row[o] for row in self.by_seed]) for o in others)
        if estimates[largest].mean >= SHOWN_AS_ZERO and not all(x.is_settled for x in leads):
            doubts.append("settle which part is the largest")
        return [f"The seeds can't {', or '.join(doubts)}."] if doubts else []

    def _without_parts(self) -> str:
        """Describe forgetting that can't be split into parts.

        Deep forgetting includes competition, so it is called the probe's loss, and never damage.
        """
        group, shallow, deep = self.group, self.total, self.group.final("deep_forgetting")
        if not shallow.n and not deep.n:
            head, probe = group.final("head_accuracy"), group.final("probe_accuracy")
            accuracies = f"Final accuracy is {head} for its head and {probe} for its probe."
            return f"has no forgetting to split into parts. {accuracies}"
        of_head, of_probe = (change(each.mean, each.margin) for each in (shallow, deep))
        if not shallow.n:
            amounts = f"{of_probe} on past tasks, as measured by its probe."
        elif not deep.n:
            amounts = f"{of_head} on past tasks."
        else:
            amounts = f"{of_head} on past tasks, and its probe {of_probe}."
        if PARTS["features"] in group.metrics:
            reason = group.why(PARTS["features"])
            return f"{amounts} That cannot be split into the three parts: {reason}."
        return (
            f"{amounts} Its runs were stored without the three parts of forgetting, so they do not "
            "show why. To get the parts, run it again into a new folder."
        )


def _known_parts(trial: Trial) -> tuple[dict[str, float], int]:
    """Return one seed's parts that are defined, and how many past tasks they leave out.

    A first task of one class has no probe, so the head's overall part is undefined. The other
    tasks still have all three parts, and their means are used.
    """
    overall = {part: trial[metric] for part, metric in PARTS.items()}
    if math.isnan(overall["head"]):
        by_task = [
            {part: trial.at_ends(metric, task)[-1] for part, metric in PARTS.items()}
            for task in range(trial.n_tasks - 1)
        ]
        if whole := [parts for parts in by_task if not math.isnan(parts["head"])]:
            means = {part: fmean(parts[part] for parts in whole) for part in PARTS}
            return means, len(by_task) - len(whole)
    return {part: value for part, value in overall.items() if not math.isnan(value)}, 0
