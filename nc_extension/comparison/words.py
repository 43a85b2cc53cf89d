"""A classifier's diagnosis and repair, in sentences."""

from typing import Any

from nc_extension.comparison.repairs.attempts import NO_REPAIR
from nc_extension.report.runs.intervals import number

DIGITS = 1
CAUSES = {
    "head": "in the head",
    "statistics": "in BatchNorm's statistics",
    "drift": "in a linear drift of the features",
    "deep": "deeper in the features",
}


def parts_of(summary: dict[str, Any]) -> dict[str, float]:
    return {part: summary[f"forgetting_{part}"] for part in CAUSES}


def causes(summary: dict[str, Any], digits: int) -> str:
    """Return the end of a sentence about the forgetting, which lists its parts by size."""
    parts = sorted(parts_of(summary).items(), key=lambda item: -item[1])
    shown = [
        f"{number(value, digits)} {CAUSES[part]}" for part, value in parts if round(value, digits)
    ]
    if len(shown) < 2:
        return f", all of it {CAUSES[parts[0][0]]}"
    return f": {', '.join(shown[:-1])} and {shown[-1]}"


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
    return f"{fall}{causes(summary, DIGITS)}."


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
