"""Computes every metric of any model's features, from a file or from arrays."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nc_extension.config import Settings
from nc_extension.errors import InputError, own_warnings
from nc_extension.hosts.arguments import says_no_replay
from nc_extension.inputs.features_file import read_features, with_given
from nc_extension.inputs.from_arrays import to_snapshot
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.readouts.base import Context
from nc_extension.readouts.scoring import measure_all
from nc_extension.readouts.table import chosen


@own_warnings()
def analyze(
    path: str | Path | None = None,
    /,
    *,
    readouts: str | Sequence[str] = (),
    buffer_size: int | None = None,
    buffer_percent: float | None = None,
    **arrays: Any,
) -> Metrics:
    """Compute every metric of one set of features, from a features file or from arrays.

    It reports whatever the given keys allow. `train_features` and `train_labels` are required.
    Accuracies also need `test_features` and `test_labels`, the head's metrics need `head_weight`,
    and values per task need `train_tasks`. docs/saved-features.md lists all of the keys,
    and docs/metrics.md the metrics. To measure forgetting, use `analyze_tasks`.

    Args:
        path: A features file, as `.npz`, `.pt`, `.pth` or `.safetensors`. It may be left out if the
            keywords give the arrays.
        readouts: Further readouts to score, such as `"knn"`, as a list of names or one
            comma-separated string.
        buffer_size: Give 0 if nothing was replayed. Features of several tasks need that or the
            mask `observed`, or else the metrics that depend on the buffer are undefined.
        buffer_percent: Another way to say the same, as 0.
        **arrays: Keys of a features file, such as the (n, d) `train_features` and the (n,)
            `train_labels`. They replace the file's own.

    Returns:
        A dictionary from (metric, task) to the value. The task is `None` for an overall value, and
        tasks are numbered from 0 in the order of their ids. A value that can't be computed is an
        `Undefined`.

    Example:
        >>> values = analyze(train_features=[[0], [2], [4], [6]], train_labels=[0, 0, 1, 1])
        >>> values["snr", None]
        8.0
    """
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(
            f"analyze takes a path or keywords, not a {type(path).__name__}; "
            "for one file per task, use analyze_tasks"
        )
    names = readouts if isinstance(readouts, str) else ",".join(readouts)
    given = Settings(
        model="saved", readouts=names, buffer_size=buffer_size, buffer_percent=buffer_percent
    )
    asked = chosen(given.further_readouts)
    content = {} if path is None else read_features(Path(path).expanduser())
    no_replay = says_no_replay(buffer_size, buffer_percent)
    snapshot = to_snapshot(with_given(content, arrays), without_replay=no_replay)
    context = Context(snapshot.scenario, snapshot.current_task, snapshot.probe)
    return measure_all(snapshot, asked, context).metrics


def as_table(metrics: Metrics) -> str:
    """Format the metrics as a table with a column per task, then say why any is undefined."""
    tasks = sorted({task for _, task in metrics if task is not None})
    columns: list[int | None] = [None, *tasks] if len(tasks) > 1 else [None]
    header = ["overall" if task is None else f"task {task}" for task in columns]
    lines = [f"{'metric':<24}" + "".join(f"{title:>11}" for title in header)]
    why: dict[str, dict[str, None]] = {}
    for name in dict.fromkeys(name for name, _ in metrics):
        values = [metrics.get((name, task)) for task in columns]
        lines.append((f"{name:<24}" + "".join(f"{_cell(v):>11}" for v in values)).rstrip())
        for value in values:
            if isinstance(value, Undefined):
                why.setdefault(value.reason, {})[name] = None
    notes = [f"Undefined where {reason}: {', '.join(names)}" for reason, names in why.items()]
    return "\n".join(lines + ([""] if notes else []) + notes)


def _cell(value: float | None) -> str:
    return "" if value is None else "undefined" if value != value else f"{value:.4g}"
