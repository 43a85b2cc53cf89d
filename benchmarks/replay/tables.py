"""The tables of the runs with a buffer, from their summaries."""

from pathlib import Path

from benchmarks.markdown import table
from benchmarks.results.studies import whole_study
from nc_extension.measure.parts import PARTS
from nc_extension.report.runs.groups import Group, paired
from nc_extension.report.runs.intervals import Estimate, number
from nc_extension.report.runs.summarised import read_summaries

SUMMARIES = Path(__file__).with_name("summaries")


def tables(summaries: Path = SUMMARIES) -> dict[str, str]:
    groups = whole_study(*read_summaries(summaries)).groups
    whole = [group for group in groups if group["ablate"] == "nothing"]
    ablated = [group for group in groups if group["ablate"] != "nothing"]
    ours = {group.buffer: group for group in whole if _title(group) == "`er_keep`"}
    methods = [row for group in whole for row in _rows(group, ours[group.buffer])]
    methods.sort(key=lambda row: (row[0], -float(row[2].split()[0])))
    header = ["Buffer", "Method", "Accuracy", "`er_keep`'s lead", "Probe"]
    header += [part.capitalize() for part in PARTS]
    losses = [
        [f"`{group['ablate']}`", str(_lead(ours[group.buffer], group)), _probe(group)]
        for group in ablated
    ]
    return {
        "replay": table(header, methods),
        "ablations": table(["Left out", "Points lost", "Probe"], losses),
    }


def _title(group: Group) -> str:
    recipe = group.first.method_settings.get("recipe")
    return "`er_keep --recipe 1`" if recipe == 1 else f"`{group['model']}`"


def _rows(group: Group, ours: Group) -> list[list[str]]:
    """Return a method's row, and one more if it was also scored with the corrected head."""
    lead = "" if group is ours else str(_lead(ours, group))
    parts = [number(group.final(metric).mean) for metric in PARTS.values()]
    buffer, accuracy = group.buffer.label, str(group.final("head_accuracy"))
    rows = [[buffer, _title(group), accuracy, lead, _probe(group), *parts]]
    if group.has("corrected_accuracy"):
        scores = group.final("corrected_accuracy"), _lead(ours, group, "corrected_accuracy")
        title = f"{_title(group)}, corrected head"
        rows.append([buffer, title, *map(str, scores), "", *("" for _ in PARTS)])
    return rows


def _lead(ours: Group, other: Group, metric: str = "head_accuracy") -> Estimate:
    return paired(lambda a, b: a["head_accuracy"] - b[metric], ours, other)


def _probe(group: Group) -> str:
    return number(group.final("probe_accuracy").mean)
