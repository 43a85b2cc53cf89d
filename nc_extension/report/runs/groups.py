"""Which runs are averaged: those that differ in their seed and in nothing else."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nc_extension.config.data_kind import CROPPED
from nc_extension.config.models import trains
from nc_extension.report.runs.datasets import Datasets
from nc_extension.report.runs.facts import Facts, facts_of, split
from nc_extension.report.runs.intervals import Estimate, margin
from nc_extension.report.runs.load import LeftOut
from nc_extension.report.runs.record import RunRecord
from nc_extension.report.runs.trial import Trial
from nc_extension.store.releases.configs import differences

ROUNDING_POINTS = 5
"""Rounding is taken to move the final accuracy of a user's own loop by at most this many points."""


class BufferSize(NamedTuple):
    percent: float
    label: str

    @property
    def known(self) -> bool:
        return self != UNKNOWN


UNKNOWN = BufferSize(math.inf, "not given")


@dataclass(frozen=True, eq=False)
class Group:
    facts: Facts
    trials: list[Trial]

    def __getitem__(self, setting: str) -> Any:
        """Return the value of a setting, or None if it is unknown."""
        return self.facts.get(setting)

    @property
    def first(self) -> RunRecord:
        return self.trials[0].first

    @property
    def runs(self) -> list[RunRecord]:
        return [run for trial in self.trials for run in trial.runs]

    @property
    def scenario(self) -> str:
        return str(self["scenario"]).upper()

    @property
    def is_whole(self) -> bool:
        """Whether every run of the group was read from its folder, and none from a summary."""
        return all(run.IS_WHOLE for run in self.runs)

    @property
    def is_frozen(self) -> bool:
        return self.first.trained_here and not trains(self["model"])

    @property
    def may_have_shrunk(self) -> bool:
        """Whether its probe may have taken features that only shrank for worse ones."""
        return any(trial.may_have_shrunk for trial in self.trials)

    @cached_property
    def buffer(self) -> BufferSize:
        if (percent := self["buffer_percent"]) is not None:
            return BufferSize(percent, f"{percent:g}%")
        if (size := self["buffer_size"]) is None:
            return UNKNOWN
        if size == 0:
            return BufferSize(0, "0%")
        return BufferSize(100 * size / self.first.config["n_train"], f"{size} slots")

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the metrics that have a final value, even an undefined one."""
        return list(dict.fromkeys(metric for trial in self.trials for metric in trial.final))

    def has(self, metric: str) -> bool:
        return any(math.isfinite(trial[metric]) for trial in self.trials)

    def final(self, metric: str) -> Estimate:
        return Estimate.of([trial[metric] for trial in self.trials])

    def gain(self, metric: str, over: str = "head_accuracy") -> Estimate:
        """Estimate one final value minus another, each seed's from a run that measured both."""
        runs = [trial.measuring(metric, over) for trial in self.trials]
        return Estimate.of([run[metric] - run[over] for run in runs])

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the measured layers, in order of depth as they are logged."""
        prefix = "deep_forgetting@"
        return tuple(name.removeprefix(prefix) for name in self.metrics if name.startswith(prefix))

    def why(self, metric: str) -> str:
        """Give the reason that its runs recorded for an undefined final value."""
        reasons = ((run.summary.get("undefined") or {}).get(metric) for run in self.runs)
        return next(filter(None, reasons), "no reason is recorded")

    def confusion(self, readout: str) -> np.ndarray | None:
        """Average a readout's final task confusion over the seeds that have one."""
        matrices = [
            trial.confusions[readout] for trial in self.trials if readout in trial.confusions
        ]
        return np.mean(matrices, axis=0) if matrices else None

    def at_ends(self, metric: str, task: int | None = None) -> list[Estimate]:
        table = np.column_stack([trial.at_ends(metric, task) for trial in self.trials])
        return [Estimate.of(row) for row in table]

    def curve(self, metric: str, task: int | None = None) -> pd.DataFrame:
        """Return a metric's `mean` and `margin` at the steps that all its seeds have logged."""
        steps, means, margins = self.over_steps(metric, task)
        return pd.DataFrame({"mean": means, "margin": margins}, index=steps)

    def over_steps(
        self, metric: str, task: int | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps, means and margins of `curve` as arrays, which is far quicker."""
        curves = [self._at_the_first_seeds_steps(trial, metric, task) for trial in self.trials]
        curves = [curve for curve in curves if not np.isnan(list(curve.values())).all()]
        if not curves:
            return np.zeros(0, dtype=int), np.zeros(0), np.zeros(0)
        steps = np.array(sorted(set(curves[0]).intersection(*curves[1:])), dtype=int)
        table = np.array([[curve[step] for step in steps.tolist()] for curve in curves])
        is_defined = ~np.isnan(table).all(axis=0)
        steps, table = steps[is_defined], table[:, is_defined]
        counts = (~np.isnan(table)).sum(axis=0)
        with np.errstate(invalid="ignore"):  # one seed has no spread
            means = np.nansum(table, axis=0) / counts
            spreads = np.sqrt(np.nansum((table - means) ** 2, axis=0) / (counts - 1))
        return steps, means, margin(spreads, counts)

    def _at_the_first_seeds_steps(
        self, trial: Trial, metric: str, task: int | None
    ) -> dict[int, float]:
        """Line up the task ends, since a task's length may follow its classes, and so the seed."""
        ends = self.trials[0].task_ends
        moved = dict(zip(trial.task_ends, ends, strict=True))
        return {
            moved.get(step, step): value
            for step, value in trial.by_step(metric, task).items()
            if step in moved or step not in ends
        }


def paired(effect: Callable[..., float], *groups: Group) -> Estimate:
    """Estimate `effect` over the seeds that the groups share. It takes one trial of each group.

    The seed decides the class order, so pairing takes that out of a difference's spread.
    """
    return Estimate.of([effect(*trials) for trials in shared_seeds(*groups)])


def shared_seeds(*groups: Group) -> list[tuple[Trial, ...]]:
    if len(groups) == 1:
        return [(trial,) for trial in groups[0].trials]
    by_seed = [{trial.seed: trial for trial in group.trials} for group in groups]
    seeds = [s for s in by_seed[0] if s is not None and all(s in other for other in by_seed)]
    return [tuple(trials[seed] for trials in by_seed) for seed in seeds]


def group_by_seed(
    runs: list[RunRecord], datasets: Datasets | None = None
) -> tuple[list[Group], list[LeftOut]]:
    """Return the groups, and the runs that are not counted since they repeat another's seed."""
    groups, left_out, facts = [], [], _with_contents(runs)
    for run, number in (datasets or Datasets.of(runs)).numbers.items():
        facts[run]["set"] = number
    for alike in split(runs, lambda run: frozenset(facts[run].items())).values():
        trials: list[Trial] = []
        for run in sorted(alike, key=_precedence):
            if reason := _place(run, trials):
                left_out.append(LeftOut(run.name, reason))
        trials.sort(key=lambda trial: (trial.seed is None, trial.seed or 0))
        groups.append(Group(facts[alike[0]], trials))
    return groups, left_out


def _precedence(run: RunRecord) -> tuple[bool, int, str]:
    """Of two runs with one seed, prefer one with the three parts, and then one that logged more."""
    return "forgetting_features" not in run.final, -len(run.metrics), run.name


def _with_contents(runs: list[RunRecord]) -> dict[RunRecord, dict[str, Any]]:
    """Return each run's facts, with what tells it from others whose files have the same name."""
    facts = {run: dict(facts_of(run)) for run in runs}
    source = {run: tuple(map(facts[run].get, ("dataset", "data", "image_size"))) for run in runs}
    for namesakes in split(runs, source.get).values():
        images = {run: _images(run) for run in namesakes}
        if len(set(images.values()) - {None}) > 1:
            for run in namesakes:
                facts[run] |= {"images": images[run]} if images[run] else {}
        stored_otherwise = differences([run.config for run in namesakes])
        for run, own in zip(namesakes, stored_otherwise, strict=True):
            facts[run] |= own
    for run in runs:
        if (run.config.get("data_digest") or "").endswith(CROPPED):
            facts[run]["photos"] = "cropped"
    return facts


def _images(run: RunRecord) -> str | None:
    """Return the digest of a run's images. A folder's images may have been edited in place."""
    return (run.config.get("data_digest") or "").removesuffix(CROPPED) or None


def _place(run: RunRecord, trials: list[Trial]) -> str | None:
    """Add the run to its trial or to a new one, or give the reason why not."""
    seed = run.settings["seed"]
    for trial in (trial for trial in trials if trial.seed == seed):
        twins = [
            other for other in trial.runs if other.config["identity"] == run.config["identity"]
        ]
        if twins and run.has_results_of(twins[0]):
            return f"it repeats {twins[0].name}, with the same results"
        if not twins and (run.has_results_of(trial.first) or _is_rerun(run, trial.first)):
            trial.runs.append(run)
            return None
        if seed is not None:
            return (
                f"it has the settings and seed of {(twins or trial.runs)[0].name}, but other "
                "results; if it is another method, give it a name or tags of its own"
            )
    trials.append(Trial([run]))
    return None


def _is_rerun(a: RunRecord, b: RunRecord) -> bool:
    """Say whether rounding explains why two runs that only measure differently have other results.

    A user may have edited their own loop in between, so there the results must be close.
    """
    if a.settings["seed"] is None:
        return False
    metrics = "head_accuracy", "probe_accuracy"
    gaps = (abs(a.final.get(name, math.nan) - b.final.get(name, math.nan)) for name in metrics)
    return a.trained_here or not any(gap > ROUNDING_POINTS for gap in gaps)
