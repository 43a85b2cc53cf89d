"""Where a method forgets: its three parts of forgetting, as a stacked bar and as a sentence."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from nc_extension.measure.parts import PARTS
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate, number
from nc_extension.report.runs.trial import Trial

NOT_SPLIT = "not split"
"""The name of a bar's only segment, when its forgetting can't be split into parts."""
SHOWN_AS_ZERO = 0.05

_GAINS = {
    "features": "Its features improve",
    "competition": "The later tasks help the probe",
    "head": "The head's gap to the probe narrows",
}


@dataclass(frozen=True)
class Segment:
    """One stretch of a stacked bar, in points. Losses stack right of 0, and gains left of it."""

    part: str
    value: float
    start: float

    @property
    def end(self) -> float:
        return self.start + abs(self.value)


def stacked(parts: dict[str, float]) -> list[Segment]:
    segments, left, right = [], 0.0, 0.0
    for part, value in parts.items():
        if value >= 0:
            segments.append(Segment(part, value, start=right))
            right += value
        else:
            left += value
            segments.append(Segment(part, value, start=left))
    return segments


@dataclass(frozen=True)
class Diagnosis:
    """A group's parts of forgetting. The bar and the sentence both come from these numbers."""

    group: Group
    parts: dict[str, float]
    """The mean of each part that is known, over the same seeds."""
    total: Estimate
    """The sum of those parts, or shallow forgetting if none is known."""
    n_tasks_left_out: int = 0
    """The number of past tasks that have no parts, and so do not count here."""

    @classmethod
    def of(cls, group: Group) -> Self:
        rows, left_out = zip(*map(_known_parts, group.trials), strict=True)
        known = max(rows, key=len).keys()
        if not known:
            return cls(group, {}, group.final("shallow_forgetting"))
        whole = [row for row in rows if row.keys() == known]
        means = {part: Estimate.of([row[part] for row in whole]).mean for part in known}
        return cls(group, means, Estimate.of([sum(row.values()) for row in whole]), max(left_out))

    @property
    def segments(self) -> list[Segment]:
        if not self.total.n:
            return []
        return stacked(self.parts or {NOT_SPLIT: self.total.mean})

    @property
    def sentence(self) -> str:
        """Return the diagnosis in words, as the text that follows the method's name."""
        if not self.parts:
            return self._without_parts()
        sentences = [self._losses(), *self._gains()]
        if self.parts["features"] >= SHOWN_AS_ZERO and self.group.may_have_shrunk:
            sentences.append(
                "With this probe, the feature part also counts features that only shrank."
            )
        if "head" not in self.parts:
            cause = PARTS["head"] if self.group.has("head_accuracy") else "head_accuracy"
            sentences.append(f"The head's part is undefined: {self.group.why(cause)}.")
        if self.n_tasks_left_out:
            counted = f"{self.n_tasks_left_out} of its {self.group['n_tasks'] - 1} past tasks"
            sentences.append(f"This leaves out {counted}, where the parts are undefined.")
        if self.total.n < (n_seeds := len(self.group.trials)):
            sentences.append(f"Only {self.total.n} of its {n_seeds} seeds have these parts.")
        return " ".join(sentences)

    def _losses(self) -> str:
        later = "domains" if self.group.scenario == "DIL" else "classes"
        places = {
            "features": "in the features",
            "competition": f"to competition from later {later}",
            "head": "in the head",
        }
        total = self.total.mean
        opening = f"{_change(total)} on past tasks"
        if "head" not in self.parts:
            opening += ", as measured by its probe"
        lost = [part for part, value in self.parts.items() if value >= SHOWN_AS_ZERO]
        lost.sort(key=lambda part: -self.parts[part])
        if not lost:
            return f"{opening}."
        amounts = [f"{number(self.parts[part])} {places[part]}" for part in lost]
        if total < SHOWN_AS_ZERO:
            return f"{opening}, although it loses {_listed(amounts)}."
        if min(self.parts.values()) <= -SHOWN_AS_ZERO:  # shares would add up to more than 100%
            return f"{opening}: {_listed(amounts)}."
        if len(lost) == 1:
            return f"{opening}, all {places[lost[0]]}."
        shares = [f"({self.parts[part] / total:.0%})" for part in lost]
        return f"{opening}: {_listed([*map(' '.join, zip(amounts, shares, strict=True))])}."

    def _gains(self) -> list[str]:
        sentences = [
            f"{_GAINS[part]}, which wins back {number(-value)} points."
            for part, value in self.parts.items()
            if value <= -SHOWN_AS_ZERO
        ]
        if abs(self.parts["features"]) < SHOWN_AS_ZERO:
            sentences.append("Its features lose nothing.")
        return sentences

    def _without_parts(self) -> str:
        """Describe forgetting that can't be split into parts.

        Deep forgetting includes competition, so it is called the probe's loss, and never damage.
        """
        group, deep = self.group, self.group.final("deep_forgetting")
        if not self.total.n and not deep.n:
            head, probe = group.final("head_accuracy"), group.final("probe_accuracy")
            accuracies = f"Final accuracy is {head} for its head and {probe} for its probe."
            return f"has no forgetting to split into parts. {accuracies}"
        if not self.total.n:
            amounts = f"{_change(deep.mean)} on past tasks, as measured by its probe."
        elif not deep.n:
            amounts = f"{_change(self.total.mean)} on past tasks."
        else:
            amounts = f"{_change(self.total.mean)} on past tasks, and its probe "
            amounts += f"{_change(deep.mean)}."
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


def _change(forgetting: float) -> str:
    if abs(forgetting) < SHOWN_AS_ZERO:
        return "loses nothing"
    return f"{'loses' if forgetting > 0 else 'gains'} {number(abs(forgetting))} points"


def _listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
