"""The stored runs, sorted into the studies of sweeps/results.sh."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from nc_extension.errors import InputError
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import group_by_seed
from nc_extension.report.runs.load import LeftOut
from nc_extension.report.runs.record import RunRecord
from nc_extension.report.runs.study import Study
from nc_extension.report.runs.summarised import read_summaries

_BY_PRESET = {
    "cifar100-collapse": "collapse",
    "digits-collapse": "digits",
    "cifar100-finetune": "pretraining",
    "cifar100-bottleneck-cpu": "table4",
}


@dataclass(frozen=True)
class Studies:
    """The runs of each study. A study that has no runs yet has no groups."""

    collapse: Study
    digits: Study
    pretraining: Study
    table4: Study
    rates: Study
    other_methods: Study
    centring: Study
    """The runs without replay that were repeated to measure the authors' centring."""

    @classmethod
    def load(cls, summaries: Path) -> Self:
        runs, left_out = read_summaries(summaries)
        by_study = split(runs, _study_of)
        names = (field.name for field in fields(cls))
        return cls(**{name: whole_study(by_study.get(name, []), left_out) for name in names})


def whole_study(runs: list[RunRecord], unreadable: list[LeftOut]) -> Study:
    """Group the runs, and refuse to go on if any would be missing from a table."""
    groups, repeats = group_by_seed(runs)
    if left_out := unreadable + repeats:
        raise InputError(f"{left_out[0].run} can't be used: {left_out[0].reason}")
    return Study(groups, [])


def _study_of(run: RunRecord) -> str:
    if run.settings["holdout"]:
        return "rates"
    if run.settings["model"] != "er_nc":
        return "other_methods"
    if run.settings["nc_every"] == 0:
        return "centring"
    return _BY_PRESET[run.settings["preset"]]
