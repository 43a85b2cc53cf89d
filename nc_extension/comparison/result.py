"""What `compare` returns, and its diagnosis in words."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import nn

from nc_extension.comparison.parts import PARTS
from nc_extension.report.runs.intervals import number

NO_REPAIR = "none"
CAUSES = {
    "head": "in the head",
    "statistics": "in BatchNorm's statistics",
    "drift": "in a linear drift of the features",
    "deep": "deeper in the features",
}


@dataclass(frozen=True)
class Comparison:
    """What a model forgot in one fine-tuning, and the repaired model. It prints as a diagnosis.

    [Before and after fine-tuning](compare.md#the-results) defines the keys and the columns.

    Attributes:
        summary: A flat dictionary of the scores, the four parts and the chosen repair.
        by_class: The accuracy of each old class before and after, with the worst class first.
        by_layer: The points that are lost up to each block of the backbone.
        repairs: Every repair that was tried, with its scores on the choosing split.
        samples: Every sample's row in your data, its split, its label and both models' answers.
        lost: The old samples that `before` got right and `after` gets wrong.
        repaired: A model of the class of `after`, in eval mode and with any PEFT adapter merged.
            With no repair worth making, it is a copy of `after`.
        for_old: The repaired backbone under a head for the old task. That is `repaired` itself,
            unless the head was replaced.
    """

    summary: dict[str, Any]
    by_class: pd.DataFrame
    by_layer: pd.DataFrame
    repairs: pd.DataFrame
    samples: pd.DataFrame
    lost: pd.DataFrame
    repaired: nn.Module
    for_old: nn.Module

    def __repr__(self) -> str:
        return f"{diagnosis(self.summary)} {outcome(self.summary)}"


def parts_of(summary: dict[str, Any]) -> dict[str, float]:
    return {part: summary[f"forgetting_{part}"] for part in PARTS}


def diagnosis(summary: dict[str, Any]) -> str:
    """Say in one sentence how much was forgotten, and where."""
    before, after = number(summary["old_before"]), number(summary["old_after"])
    what = "Accuracy on the old task"
    if not summary["old_is_labelled"]:
        what = "Agreement with the earlier model on the old data"
    if summary["head"] == "replaced":
        what += ", under the old head,"
    if summary["forgetting"] == 0:
        return f"{what} stayed at {after}%, so nothing was forgotten."
    if summary["forgetting"] < 0:
        return f"{what} rose from {before}% to {after}%, so nothing was forgotten overall."
    interval = f"{number(summary['forgetting_low'])} to {number(summary['forgetting_high'])}"
    fall = (
        f"{what} fell from {before}% to {after}%, by {number(summary['forgetting'])} points "
        f"(95% interval {interval})"
    )
    if summary["forgetting_low"] <= 0:
        return f"{fall}, which {summary['old_samples']:,} scored samples can't tell from chance."
    parts = sorted(parts_of(summary).items(), key=lambda item: -item[1])
    *others, last = [f"{number(value)} {CAUSES[part]}" for part, value in parts if value]
    if not others:
        return f"{fall}, all of it {CAUSES[parts[0][0]]}."
    return f"{fall}: {', '.join(others)} and {last}."


def outcome(summary: dict[str, Any]) -> str:
    """Say what the repair gives on the scored split, or why there is none."""
    if summary["repair"] == NO_REPAIR:
        return f"No repair was made, since {summary['why_no_repair']}."
    old_repaired = number(summary["old_repaired"])
    old = f"The repair ({summary['repair']}) brings the old task to {old_repaired}%"
    if not summary["new_samples"]:
        return f"{old}. It is for the old task alone, and may undo the new one: give new data too."
    new_after, new_repaired = number(summary["new_after"]), number(summary["new_repaired"])
    if not summary["new_is_labelled"]:
        return f"{old}, and keeps {new_repaired}% of the later model's answers on the new data."
    return f"{old}, and the new task goes from {new_after}% to {new_repaired}%."
