"""A folder of runs, as records and as pandas tables."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nc_extension.errors import InputError
from nc_extension.report.runs.record import RunRecord
from nc_extension.store.stored import ATTEMPT, Damaged, says_complete

_SIGNS = {"config.json", "metrics.csv", "summary.json", "checkpoint.safetensors", ".lock"}
"""Two of these make a run folder. One alone is as likely to be another program's."""


@dataclass(frozen=True)
class LeftOut:
    run: str
    reason: str
    of: str = "the report"


def survey(folder: str | Path) -> tuple[list[RunRecord], list[LeftOut]]:
    """Every run under `folder`, finished or not, and those whose settings can't be read."""
    runs, unreadable = open_runs(folder)
    if not runs and not unreadable:
        raise InputError(f"{folder} holds no run; give the --out of a sweep, or a run folder")
    return runs, unreadable


def open_runs(folder: str | Path) -> tuple[list[RunRecord], list[LeftOut]]:
    """Do as `survey` does, but allow the folder to hold no run."""
    root, runs, unreadable = Path(folder).expanduser(), [], []
    for place in _run_folders(root):
        name = place.relative_to(root).as_posix() if place != root else root.resolve().name
        try:
            runs.append(RunRecord.open(place, name))
        except Damaged as damage:
            unreadable.append(LeftOut(name, damage.brief))
    return runs, unreadable


def _run_folders(root: Path) -> list[Path]:
    found, visited = [], set()
    for place, folders, files in os.walk(root, followlinks=True):  # people gather runs by links
        real = Path(place).resolve()
        folders[:] = [] if real in visited else sorted(folders)
        if real not in visited and len(_SIGNS.intersection(files)) > 1:
            found.append(Path(place))
            folders[:] = [name for name in folders if not _is_given_up(Path(place, name))]
        visited.add(real)
    return found


def _is_given_up(folder: Path) -> bool:
    """Whether it holds an earlier attempt at a run, which nobody has finished since."""
    try:
        return folder.name.startswith(ATTEMPT) and not says_complete(folder)
    except Damaged:
        return True


def find_runs(folder: str | Path) -> list[RunRecord]:
    """Every run under `folder` whose settings can be read. Damaged ones are named in warnings."""
    runs, unreadable = survey(folder)
    if not runs:
        raise none_usable(folder, unreadable)
    damaged = [LeftOut(run.name, run.problem) for run in runs if run.status == "damaged"]
    for note in (*unreadable, *damaged):
        warnings.warn(f"{note.run} is damaged: {note.reason}", stacklevel=3)
    return runs


def none_usable(folder: str | Path, left_out: list[LeftOut]) -> InputError:
    shown = "; ".join(f"{note.run}: {note.reason}" for note in left_out[:3])
    more = f"; and {len(left_out) - 3} more" if len(left_out) > 3 else ""
    return InputError(f"{folder} holds no complete, measured run ({shown}{more})")


def load_runs(folder: str | Path) -> pd.DataFrame:
    """A row for each run: its folder, status and settings, and its final overall values.

    Only a `complete` run has final values. A `damaged` one is also named in a warning. A setting
    that the run doesn't record is empty, and each tag has a column `tags.NAME`.
    """
    return pd.DataFrame(
        {"run": str(run.path), "status": run.status}
        | run.settings
        | (run.final if run.status == "complete" else {})
        for run in find_runs(folder)
    )


def load_metrics(folder: str | Path) -> pd.DataFrame:
    """Every row of every complete run's metrics.csv. Join it to `load_runs` on `run`."""
    runs = find_runs(folder)
    tables = [run.metrics.assign(run=str(run.path)) for run in runs if run.status == "complete"]
    if not tables:
        raise none_usable(folder, [LeftOut(run.name, run.problem) for run in runs])
    return pd.concat(tables, ignore_index=True)
