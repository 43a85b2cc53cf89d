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
    """Return every run under `folder`, finished or not, and a list of the unreadable ones."""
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
    """Say whether a folder holds an earlier attempt at a run that was never finished."""
    try:
        return folder.name.startswith(ATTEMPT) and not says_complete(folder)
    except Damaged:
        return True


def find_runs(folder: str | Path) -> list[RunRecord]:
    """Return every run under `folder` whose settings can be read, and warn of damaged ones."""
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
    """Load the settings and final results of every run under a folder, as a pandas table.

    Only a complete run has final values. A damaged run is also named in a warning, and gets no
    row if even its settings can't be read. If the folder holds no readable run, this raises
    `InputError`. For the values at every step, or for single tasks, use `load_metrics`.

    Args:
        folder: A run folder, or a folder with run folders at any depth below it, such as the
            `--out` of a sweep. Symbolic links are followed.

    Returns:
        A DataFrame with one row per run. `run` is the path of the run's folder, and `status` is
        `complete`, `running`, `failed` or `damaged`. Each setting has a column, which is empty if
        the run doesn't record it, and each tag has a column `tags.NAME`. Each metric of
        docs/metrics.md that was measured has a column with its overall value after the last task.

    Example:
        >>> finals = load_runs(example_run)
        >>> finals["status"].tolist()
        ['complete']
        >>> finals[["scenario", "head_accuracy", "probe_accuracy"]].shape
        (1, 3)
    """
    return pd.DataFrame(
        {"run": str(run.path), "status": run.status}
        | run.settings
        | (run.final if run.status == "complete" else {})
        for run in find_runs(folder)
    )


def load_metrics(folder: str | Path) -> pd.DataFrame:
    """Load every logged value of every complete run under a folder, as one pandas table.

    The table holds all rows of those runs' metrics.csv files. To add the settings, join it to
    `load_runs` on the column `run`. A damaged run is skipped and named in a warning. If the folder
    holds no complete run, this raises `InputError`.

    Args:
        folder: A run folder, or a folder with run folders at any depth below it, such as the
            `--out` of a sweep. Symbolic links are followed.

    Returns:
        A DataFrame with one row per logged value. `step` is the training step, and `trained_task`
        is the task that was being learned, counted from 0. `metric` is a name from
        docs/metrics.md. `task` is the task that the value is about, and is missing for an overall
        value. `value` is NaN where the metric is undefined. `run` is the path of the run's folder.

    Example:
        >>> rows = load_metrics(example_run)
        >>> list(rows.columns)
        ['step', 'trained_task', 'metric', 'task', 'value', 'run']
        >>> overall = rows[(rows.metric == "head_accuracy") & rows.task.isna()]
        >>> with_settings = overall.merge(load_runs(example_run), on="run")
    """
    runs = find_runs(folder)
    tables = [run.metrics.assign(run=str(run.path)) for run in runs if run.status == "complete"]
    if not tables:
        raise none_usable(folder, [LeftOut(run.name, run.problem) for run in runs])
    return pd.concat(tables, ignore_index=True)
