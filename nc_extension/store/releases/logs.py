"""The first release's metrics.csv, whose rows it did not count."""

import math
from pathlib import Path
from typing import Any

from nc_extension.store.metrics_file import Row, encoded, rows_until
from nc_extension.store.releases.configs import FIRST
from nc_extension.store.stored import Damaged


def upgraded(rows: list[Row], config: dict[str, Any]) -> list[Row]:
    """Make the spread of a lone pair of classes undefined, where it was logged as 0."""
    if config.get("release") != FIRST:
        return rows
    return [
        row._replace(value=math.nan) if row.metric.endswith("cos_std") and row.value < 1e-9 else row
        for row in rows
    ]


def final_row_count(log: Path, rows: list[Row], summary: dict[str, Any]) -> int:
    """Return the number of rows that a complete run wrote, even if its summary does not say.

    Every task's rows end with the same metric, so a truncated file lacks it.
    """
    if "metrics_rows" in summary:
        return summary["metrics_rows"]
    last = max((row.trained_task for row in rows), default=0)
    earlier = [row for row in rows if row.trained_task == last - 1 and row.metric != "train_loss"]
    if earlier:
        metric, task = earlier[-1].metric, earlier[-1].task
        ending = rows[-1].step, metric, None if task is None else min(task + 1, last)
        if ending not in {(row.step, row.metric, row.task) for row in rows}:
            raise Damaged(log, f"is truncated: it lacks a final {metric}")
    return len(rows)


def row_count(log: Path, notes: dict[str, Any], steps_per_task: int | None) -> int | None:
    """Count the rows before a checkpoint that counted bytes. If some are lost, return None."""
    rows = rows_until(log, notes, steps_per_task)
    if log.read_bytes().startswith(written := encoded([Row._fields, *rows])):
        is_whole = len(written) == notes["metrics_bytes"]
    else:  # it was saved again, perhaps with fewer digits, so its length proves nothing
        is_whole = max((row.step for row in rows), default=0) >= notes["logged_step"]
    return len(rows) if is_whole else None
