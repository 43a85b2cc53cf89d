"""A language model's diagnosis and repair, in sentences."""

from functools import partial
from typing import Any

from nc_extension.comparison.repairs.attempts import NO_REPAIR
from nc_extension.comparison.words import causes
from nc_extension.report.runs.intervals import number

DIGITS = 3
nats = partial(number, digits=DIGITS)


def diagnosis(summary: dict[str, Any]) -> str:
    """Say how much was forgotten and where, after naming any checkpoint that was chosen."""
    return f"{_choice(summary)} {_forgetting(summary)}".lstrip()


def outcome(summary: dict[str, Any]) -> str:
    """Say what the repair gives on the scored split, or why there is none."""
    if summary["repair"] == NO_REPAIR:
        return f"No repair was made, since {summary['why_no_repair']}."
    said = (
        f"The repair ({summary['repair']}) brings the old loss to {nats(summary['old_repaired'])}"
    )
    if summary["new_samples"]:
        after, repaired = nats(summary["new_after"]), nats(summary["new_repaired"])
        said += f", and the new loss goes from {after} to {repaired}."
    else:
        said += ". It is for the old text alone, and may undo the new one: give new data too."
    if summary["is_untied"]:
        said += " Its input and output embeddings were tied, and are now untied."
    return said


def _choice(summary: dict[str, Any]) -> str:
    if summary.get("checkpoints", 1) == 1:
        return ""
    if not summary["new_samples"]:
        return f"With no new data to choose by, this is for the last one, {summary['checkpoint']}."
    return f"Of the {summary['checkpoints']} checkpoints, take {summary['checkpoint']}."


def _forgetting(summary: dict[str, Any]) -> str:
    before, after = nats(summary["old_before"]), nats(summary["old_after"])
    what = "The loss on the old text"
    if summary["forgetting"] == 0:
        return f"{what} stayed at {after} nats per token, so nothing was forgotten."
    if summary["forgetting"] < 0:
        return f"{what} fell from {before} to {after} nats per token, so it was not forgotten."
    interval = f"{nats(summary['forgetting_low'])} to {nats(summary['forgetting_high'])}"
    rise = (
        f"{what} rose from {before} to {after} nats per token, by {nats(summary['forgetting'])} "
        f"(95% interval {interval})"
    )
    if summary["forgetting_low"] <= 0:
        return f"{rise}, which {summary['old_samples']:,} scored documents can't tell from chance."
    return f"{rise}{causes(summary, DIGITS)}."
