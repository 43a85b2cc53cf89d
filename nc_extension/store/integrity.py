"""Checks a stored run. Its values are final only if all of its files agree."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

from nc_extension.errors import warn
from nc_extension.store.metrics_file import Row, read_rows
from nc_extension.store.releases import logs
from nc_extension.store.stored import Damaged, read_config, read_summary

Entry = tuple[int, str, int | None]
"""The task that was being trained, the metric, and the task that was measured."""


def is_complete(folder: Path) -> bool:
    """Return whether the run has finished. Raise `Damaged` if its files can't be trusted."""
    if not (folder / "config.json").exists():
        return False
    config, log = read_config(folder), folder / "metrics.csv"
    if not (folder / "summary.json").exists() and not has_rows(log):
        return False  # it was stopped as it began
    summary = read_summary(folder)
    if summary["status"] != "complete":
        return False
    check_final(folder, config["settings"], summary, read_rows(log))
    for path in broken_pictures(folder):
        warn(f"{path} can't be read. The run's values are intact, but reports omit its pictures.")
    return True


def check_final(
    folder: Path, settings: dict[str, Any], summary: dict[str, Any], rows: list[Row]
) -> None:
    """Raise `Damaged` unless metrics.csv has all the rows that a complete summary implies."""
    log, last = folder / "metrics.csv", settings["n_tasks"] - 1
    if len(rows) != (count := logs.final_row_count(log, rows, summary)):
        raise Damaged(log, f"has {len(rows)} rows, where the run wrote {count}")
    if not settings.get("measure", True):  # a user's own loop then logs no row at all
        return
    ends = {row.trained_task: row.step for row in rows}
    if missing := set(range(last + 1)) - ends.keys():
        raise Damaged(log, f"is truncated: it has no rows for task {min(missing)}")
    logged = {row[1:4]: row.value for row in rows if row.step == ends[row.trained_task]}
    for key, value in _summarised(folder, summary, last).items():
        if key not in logged:
            raise Damaged(log, f"is truncated: it has no {key[1]} after task {key[0]}")
        # Compare loosely, since a spreadsheet rounds what it saves.
        if value is not None and not math.isclose(logged[key], value, abs_tol=1e-3):
            raise Damaged(log, f"and summary.json disagree on {key[1]}")


def broken_pictures(folder: Path) -> list[Path]:
    """Return the run's picture files that can't be read."""
    return [path for path in sorted(folder.glob("pictures-*.npz")) if not _is_whole(path)]


def _summarised(folder: Path, summary: dict[str, Any], last: int) -> dict[Entry, float | None]:
    try:
        values: dict[Entry, Any] = {
            (trained, f"{readout}_accuracy", task): value
            for readout, matrix in summary["accuracy"].items()
            for trained, row in enumerate(matrix)
            for task, value in enumerate(row)
        }
        drops = [k for k in summary if k.endswith("_forgetting") or k.startswith("forgetting_")]
        values |= {(last, name, None): summary[name] for name in drops}
        return {key: None if value is None else float(value) for key, value in values.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Damaged(folder / "summary.json", "has no accuracy matrices") from error


def has_rows(log: Path) -> bool:
    return log.exists() and len(log.read_bytes().splitlines()) > 1


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error):
        return False
