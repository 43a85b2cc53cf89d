"""Measures a finished run from one features file per task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nc_extension.config import Settings
from nc_extension.errors import InputError, own_warnings
from nc_extension.hosts.arguments import NOT_GUESSED, says_no_replay, settings_of
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.series import FeatureSeries
from nc_extension.inputs.stream import Split, Stream
from nc_extension.measure.values import Undefined
from nc_extension.monitor.measurer import Measurer
from nc_extension.monitor.provenance import Origin
from nc_extension.monitor.recorder import Recorder
from nc_extension.monitor.states import States
from nc_extension.monitor.task_end import TaskEnd

NEED_A_NETWORK = ("layers", "corrected_head", "track_accuracy", "track_population")


@own_warnings()
def analyze_tasks(
    files: Sequence[str | Path | Mapping[str, Any]],
    run_dir: str | Path,
    *,
    tags: Mapping[str, Any] | None = None,
    **settings: Any,
) -> LocatedFolder:
    """Measure forgetting from features that were saved at the end of each task.

    The features may come from any framework. The result is an ordinary run folder, with the three
    parts of forgetting and every other metric that needs no network. The head's accuracy, and so
    shallow forgetting, needs `head_weight` or `test_predictions` in the files. The metrics of the
    buffer need the mask `observed`, or `buffer_size=0` if nothing was replayed, and `cka` needs
    `test_ids`.

    Args:
        files: One entry per task, in the order of training. Each is the path of a features file,
            or a dictionary with the same keys, which docs/saved-features.md lists. Entry i holds
            `train_features` (n, d), `train_labels` (n,), `test_features` (m, d) and `test_labels`
            (m,) for tasks 0 to i, computed at the end of task i.
        run_dir: The run folder to write. It must not hold the files or a complete run.
        tags: Your own hyperparameters, such as `{"alpha": 0.3}`. They tell runs apart in every
            table and figure.
        **settings: Settings from docs/flags.md. Some say how to measure, such as `scenario`,
            `probe` and `readouts`. Others only describe the run, such as `model` and `seed`.
            `layers`, `corrected_head`, `track_accuracy` and `track_population` need the network,
            and are refused.

    Returns:
        The run folder. Its `path` is where it is, and its `summary` is the content of
        `summary.json`.

    Example:
        >>> def saved(x):
        ...     y = range(len(x))
        ...     splits = {"train_features": x, "test_features": x}
        ...     return splits | {"train_labels": y, "test_labels": y}
        >>> first, collapsed = saved(np.eye(2)), saved(np.eye(4)[[0, 0, 2, 3]])
        >>> analyze_tasks([first, collapsed], "runs/over").summary["deep_forgetting"]
        50.0
    """
    series = FeatureSeries(files, settings)
    given = {"model": "saved", "dataset": "own"} | settings | series.choices
    chosen = settings_of(given, len(series), run_dir, given.get("layers") or (), tags)
    _check(chosen, series)
    folder = LocatedFolder(chosen, unknown=(NOT_GUESSED | {"backbone"}) - settings.keys())
    if folder.complete:
        raise InputError(f"{folder.path} holds a complete run; give another --run_dir")
    no_replay = says_no_replay(chosen.buffer_size, chosen.buffer_percent)
    measurer = _FromFiles(series, without_replay=no_replay)
    with Recorder(measurer, States(folder), _stream(series), Origin("saved")) as recorder:
        for _ in range(len(series)):
            recorder.end_task(Undefined("the files say which rows were stored"))
    return folder


@dataclass
class _FromFiles(Measurer):
    series: FeatureSeries
    without_replay: bool

    def at_task_end(self, task: int, stored: Stored) -> TaskEnd:
        return TaskEnd(self.series.snapshot(task, without_replay=self.without_replay))


def _check(settings: Settings, series: FeatureSeries) -> None:
    if any(getattr(settings, name) for name in NEED_A_NETWORK) or not settings.measure:
        raise InputError(f"{', '.join(NEED_A_NETWORK)} and measure need the network; use attach")
    on_all = settings.probe_classes == "all" or "probe_all" in settings.further_readouts
    if on_all and settings.scenario != "til" and not series.hold_every_class:
        raise InputError(
            "a probe on all classes needs the training features of every task in every file; "
            "save them, or do without --probe_classes all and --readouts probe_all"
        )
    home = Path(str(settings.run_dir)).expanduser().resolve()
    for source in series.sources:  # starting a run clears the feature files of its folder
        if isinstance(source.content, Path) and source.content.resolve().parent == home:
            raise InputError(f"{source.name} is in {home}; give a new folder as --run_dir")


def _stream(series: FeatureSeries) -> Stream:
    """Return a stream that has the rows' labels and tasks, but no inputs."""

    def split(name: str) -> Split:
        labels, tasks = series.last_rows(name)
        return Split(torch.empty(0), torch.arange(len(labels)), labels, tasks)

    own = np.nonzero(series.names.numbers[: len(series)] >= 0)[1]
    if series.names.recurs:
        own = np.array([*dict.fromkeys(own)])
    names = [str(name) for name in series.names.labels[own]]
    return Stream(split("train"), split("test"), list(range(len(own))), names)
