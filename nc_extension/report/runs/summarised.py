"""Runs of which only the summary is available, since their folders are on another machine."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nc_extension.errors import InputError
from nc_extension.report.runs.load import LeftOut, open_runs
from nc_extension.report.runs.record import RunRecord, rows_as_table
from nc_extension.store.stored import Damaged
from nc_extension.store.summaries import SUFFIX, RunSummary, read_run_summary


@dataclass(frozen=True, eq=False)
class SummarisedRun(RunRecord):
    kept: RunSummary

    IS_WHOLE = False

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self.kept.results

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return rows_as_table(self.kept.rows)

    @cached_property
    def broken_pictures(self) -> list[str]:
        return []

    def pictures(self, task: int) -> dict[str, np.ndarray]:
        return self.kept.pictures.get(task, {})

    @cached_property
    def _state(self) -> tuple[str, str]:
        return "complete", ""


def read_summaries(folder: Path) -> tuple[list[RunRecord], list[LeftOut]]:
    """Return the runs that `folder` has summaries of, and the summaries that can't be read."""
    runs: list[RunRecord] = []
    unreadable = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        name = path.name.removesuffix(SUFFIX)
        try:
            kept = read_run_summary(path)
        except Damaged as damage:
            unreadable.append(LeftOut(name, damage.brief))
        else:
            runs.append(SummarisedRun(path, name, kept.config, kept))
    if not runs and not unreadable:
        raise InputError(f"{folder} holds no summary of a run; give the --summaries of a sweep")
    return runs, unreadable


def survey_with_summaries(folder: Path, summaries: Path) -> tuple[list[RunRecord], list[LeftOut]]:
    """Take each run from its folder if that is complete, and otherwise from its summary."""
    whole, unreadable = open_runs(folder)
    summarised, damaged = read_summaries(summaries)
    complete = {_key(run) for run in whole if run.status == "complete"}
    added = [run for run in summarised if _key(run) not in complete]
    finished_elsewhere = {_key(run) for run in added}
    kept = [run for run in whole if _key(run) not in finished_elsewhere]
    return kept + added, unreadable + damaged


def _key(run: RunRecord) -> tuple[str, str | None]:
    return Path(run.name).name, run.config.get("data_digest")
