"""One seed's training, and all that was measured of it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nc_extension.measure.matrices import learning_accuracy
from nc_extension.report.runs.record import RunRecord

SHRUNK = 0.5
"""Features have shrunk if their class means fall to this share of an earlier length."""


@dataclass(frozen=True, eq=False)
class Trial:
    """The runs of one seed that differ only in what they measure.

    Measuring never changes training, so their metrics are pooled. Each value comes from the first
    run that defines it. Rounding may still differ between the runs, so `measuring` gives the one
    run within which a further metric is to be compared.
    """

    runs: list[RunRecord]

    @property
    def first(self) -> RunRecord:
        return self.runs[0]

    @property
    def seed(self) -> int | None:
        return self.first.settings["seed"]

    @property
    def n_tasks(self) -> int:
        return self.first.settings["n_tasks"]

    @cached_property
    def final(self) -> dict[str, float]:
        """The overall values after the last task, in the order in which they were logged."""
        metrics = dict.fromkeys(metric for run in self.runs for metric in run.final)
        return {metric: self._source_of(metric).final[metric] for metric in metrics}

    def measuring(self, *metrics: str) -> "Trial":
        """Return the trial of the first run that defines all these metrics, or else this trial."""
        for run in self.runs:
            if not any(math.isnan(run.final.get(metric, math.nan)) for metric in metrics):
                return self if len(self.runs) == 1 else Trial([run])
        return self

    def learned(self, readout: str, n_tasks: int | None = None) -> float:
        """Return a readout's learning accuracy, on all the tasks or on the first `n_tasks`."""
        matrix = self.first.summary["accuracy"][readout][:n_tasks]
        return learning_accuracy([np.array(row, dtype=float).tolist() for row in matrix])

    def _source_of(self, metric: str) -> RunRecord:
        runs = [run for run in self.runs if metric in run.final]
        return next((run for run in runs if not math.isnan(run.final[metric])), runs[0])

    @property
    def probe_converged(self) -> bool:
        refits = self.first.summary.get("refits_converged", [])
        return all(refits) and not (self.curve("probe_converged") == 0).any()

    @cached_property
    def may_have_shrunk(self) -> bool:
        """Whether the probe may have taken features that only shrank for worse ones.

        Only the `converged` probe is independent of the features' scale.
        """
        if self.first.settings["probe"] == "converged":
            return False
        norms = [self.at_ends(f"mean_norm_{data}") for data in ("population", "observed")]
        has_shrunk = any((each[-1] < SHRUNK * each).any() for each in norms)
        return has_shrunk or not self.probe_converged

    def __getitem__(self, metric: str) -> float:
        """Return a metric's final value, or NaN if it wasn't measured."""
        return self.final.get(metric, math.nan)

    @cached_property
    def counts_steps(self) -> bool:
        """Whether steps were counted. Saved features have none, and a loop may not report them."""
        lengths = np.diff(self._last_steps, prepend=0)
        return bool(lengths.min() > 0 and lengths.max() > 1)

    @property
    def task_ends(self) -> list[int]:
        return self._last_steps if self.counts_steps else list(range(1, self.n_tasks + 1))

    def at_ends(self, metric: str, task: int | None = None) -> np.ndarray:
        """Return a metric's value at the end of each task, with shape (n_tasks,)."""
        values = self.by_step(metric, task)
        return np.array([values.get(step, math.nan) for step in self.task_ends])

    def curve(self, metric: str, task: int | None = None) -> pd.Series:
        """Return every logged value of a metric, indexed by step."""
        return pd.Series(dict(sorted(self.by_step(metric, task).items())), dtype=float)

    def pictures(self, task: int) -> dict[str, np.ndarray]:
        runs = reversed(self.runs)
        return {name: array for run in runs for name, array in run.pictures(task).items()}

    @cached_property
    def confusions(self) -> dict[str, np.ndarray]:
        """Each readout's task confusion after the last task. Only CIL has any."""
        prefix, arrays = "confusion_", self.pictures(self.n_tasks - 1)
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    @property
    def pooled_accuracies(self) -> list[float]:
        """The head's pooled accuracy at each task's end, or nothing if the run has no Last."""
        for run in self.runs:
            if "head_pooled_accuracy" in run.final and "pooled" in run.summary:
                return np.array(run.summary["pooled"]["head"], dtype=float).tolist()
        return []

    @property
    def classes_seen(self) -> np.ndarray:
        """The number of classes learned by the end of each task, with shape (n_tasks,)."""
        return np.cumsum(self.first.config.get("classes_per_task", [math.nan] * self.n_tasks))

    def by_step(self, metric: str, task: int | None = None) -> dict[int, float]:
        """Return every logged value, from the run that logged the most of them."""
        key = metric, -1 if task is None else task
        steps, values, places = max(self._tables, key=lambda table: len(table[2].get(key, ())))
        rows = places.get(key, [])
        return dict(zip(steps[rows].tolist(), values[rows].tolist(), strict=True))

    @cached_property
    def _last_steps(self) -> list[int]:
        return _last_steps(self.first)

    @cached_property
    def _tables(self) -> list[tuple[np.ndarray, np.ndarray, dict[Any, list[int]]]]:
        """Each run's steps and values, and the rows of each (metric, task or −1)."""
        tables = []
        for run in self.runs:
            rows, steps = run.metrics, run.metrics.step.to_numpy()
            if not self.counts_steps or _last_steps(run) != self._last_steps:
                rows = run.end_rows
                steps = np.array(self.task_ends)[rows.trained_task]
            places: dict[Any, list[int]] = defaultdict(list)
            keys = zip(rows.metric.tolist(), rows.task.fillna(-1).tolist(), strict=True)
            for place, key in enumerate(keys):
                places[key].append(place)
            tables.append((steps, rows.value.to_numpy(), places))
        return tables


def _last_steps(run: RunRecord) -> list[int]:
    return run.metrics.groupby("trained_task").step.max().tolist()
