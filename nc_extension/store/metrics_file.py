"""Writes and reads metrics.csv, the primary record of a run's values.

The file can still be read after an editor or a spreadsheet has saved it again.
"""

import csv
import io
import math
import os
from collections.abc import Iterable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from nc_extension.files import appending, atomic
from nc_extension.store.stored import Damaged

Values = dict[tuple[str, int | None], float]


class Row(NamedTuple):
    step: int
    trained_task: int
    metric: str
    task: int | None
    value: float


class MetricsFile:
    def __init__(self, path: Path, rows: list[Row]) -> None:
        """Replace the file with one that holds only these rows."""
        self.path, self.n_rows = path, len(rows)
        with atomic(path) as file:
            file.write(encoded([Row._fields, *rows]))

    def append(self, step: int, trained_task: int, metrics: Values) -> None:
        rows = [Row(step, trained_task, *key, float(value)) for key, value in metrics.items()]
        with appending(self.path) as file:
            file.write(encoded(rows))
        self.n_rows += len(rows)

    def sync(self) -> int:
        """Flush every row to disk, and return their number for a checkpoint or summary."""
        with appending(self.path) as file:
            os.fsync(file.fileno())
        return self.n_rows


def read_rows(path: Path, *, may_be_torn: bool = False) -> list[Row]:
    """Return the file's rows in the order of their steps.

    With `may_be_torn`, an incomplete last row is dropped, as a killed run may leave one.
    """
    try:
        data = path.read_bytes()
        whole = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        if not data:
            raise Damaged(path, "is empty")
        if whole != data and not may_be_torn:
            raise Damaged(
                path,
                "ends within a row",
                "restore it, or add a final line break if the last row is complete",
            )
        text = io.StringIO(whole.decode("utf-8-sig"), newline="")
        lines = ([cell.strip() for cell in line] for line in csv.reader(text))
        header = [name.lower() for name in next(lines, [])]
        if not set(header) >= set(Row._fields):
            columns = ",".join(Row._fields)
            raise Damaged(
                path, f"does not start with {columns}", "restore it, or save it with commas"
            )
        cells = itemgetter(*map(header.index, Row._fields))
        return sorted((_row(*cells(line)) for line in lines if any(line)), key=itemgetter(0))
    except Damaged:
        raise
    except (OSError, ValueError, IndexError, OverflowError, csv.Error) as error:
        raise Damaged.by(path, error) from error


def by_step(rows: Iterable[Row]) -> dict[int, Values]:
    """Group rows by step, with each step's values keyed by (metric, task)."""
    steps: dict[int, Values] = {}
    for row in rows:
        steps.setdefault(row.step, {})[row.metric, row.task] = row.value
    return steps


def rows_before(path: Path, checkpoint: Mapping[str, Any], steps_per_task: int | None) -> list[Row]:
    """Return the rows that had been logged when the checkpoint with these notes was saved."""
    rows = rows_until(path, checkpoint, steps_per_task)
    if len(rows) != checkpoint["metrics_rows"]:
        step = checkpoint["step"]
        raise Damaged(path, f"does not have the rows of its checkpoint, at step {step}")
    return rows


def rows_until(path: Path, checkpoint: Mapping[str, Any], steps_per_task: int | None) -> list[Row]:
    """Do the same, without checking that none is missing."""
    logged = read_rows(path, may_be_torn=True)
    last = checkpoint["step"]
    if steps_per_task is not None:
        # A checkpoint of a task's last step comes before that step's rows, which end the task.
        last = min(last, (checkpoint["task"] + 1) * max(steps_per_task, 1) - 1)
    return [row for row in logged if row.step <= last]


def _row(step: str, trained_task: str, metric: str, task: str, value: str) -> Row:
    """Parse one row. pandas writes task 1 as 1.0, and NaN as an empty cell."""
    own, number = int(float(task)) if task else None, float(value) if value else math.nan
    return Row(int(float(step)), int(float(trained_task)), metric, own, number)


def encoded(rows: Iterable[tuple[Any, ...]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
