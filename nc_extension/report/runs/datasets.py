"""Which runs of users' own loops, or of saved features, are on one dataset."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from nc_extension.inputs.data_record import DataRecord
from nc_extension.report.runs.facts import facts_of, split
from nc_extension.report.runs.record import RunRecord

SEED_POINTS = 15
"""Seeds of one method on one dataset are taken to end with probes at most this far apart."""


@dataclass(frozen=True)
class Datasets:
    """The runs that were trained elsewhere, sorted by their data."""

    numbers: dict[RunRecord, int] = field(default_factory=dict)
    """The number of each run's dataset, only where one dataset name covers several."""
    doubtful: list[RunRecord] = field(default_factory=list)
    """The runs that are kept apart only because nothing shows that they are seeds."""

    @classmethod
    def of(cls, runs: list[RunRecord], *, one_dataset: bool = False) -> Self:
        """Sort the runs. A name for the data, or `one_dataset`, vouches for their inputs."""
        found = cls()
        foreign = [run for run in runs if not run.trained_here]
        for name, namesakes in split(foreign, lambda run: run.settings["dataset"]).items():
            is_vouched_for = one_dataset or name not in (None, "own")
            sets = _sorted_into_sets(namesakes, is_vouched_for)
            doubtful = [] if is_vouched_for else [run for each in sets for run in _doubtful(each)]
            sets = [[run for run in each if run not in doubtful] for each in sets]
            sets = [*filter(None, sets), *([run] for run in doubtful)]
            found.doubtful.extend(doubtful)
            for number, each in enumerate(sets if len(sets) > 1 else [], start=1):
                found.numbers.update(dict.fromkeys(each, number))
        return found


def _sorted_into_sets(runs: list[RunRecord], is_vouched_for: bool) -> list[list[RunRecord]]:
    """Put each run with those that it agrees with. One that fits several sets joins none."""
    sets: list[list[RunRecord]] = []
    for run in sorted(runs, key=lambda run: (-_how_well_known(run), run.name)):
        fitting = [
            each
            for each in sets
            if all(_same_tasks(run, other) for other in each)
            and (is_vouched_for or all(_same_data(run, other) for other in each))
        ]
        if len(fitting) > 1:
            fitting = [each for each in fitting if _how_well_known(each[0]) == _how_well_known(run)]
        if len(fitting) == 1:
            fitting[0].append(run)
        else:
            sets.append([run])
    return sets


def _how_well_known(run: RunRecord) -> int:
    """Count what the run recorded beyond its classes' names: their sizes, and their inputs."""
    return (run.data is not None) + (_with_inputs(run) is not None)


def _with_inputs(run: RunRecord) -> DataRecord | None:
    return run.data if run.data and run.data.samples else None


def _same_tasks(a: RunRecord, b: RunRecord) -> bool:
    """Compare the numbers of classes. Where classes recur, the seed may decide a task's share."""
    if len(a.config["class_order"]) != len(b.config["class_order"]):
        return False
    mine, theirs = (sorted(run.config.get("classes_per_task", [])) for run in (a, b))
    recur = any(run.data and run.data.classes_recur for run in (a, b))
    return recur or len(mine) != len(theirs) or mine == theirs


def _same_data(a: RunRecord, b: RunRecord) -> bool:
    """Compare the best evidence that both runs have."""
    mine, theirs = _with_inputs(a), _with_inputs(b)
    if mine and theirs:
        return mine.has_samples_of(theirs)
    names = [sorted(map(str, run.config.get("class_names", []))) for run in (a, b)]
    if a.settings["scenario"] == b.settings["scenario"] and names[0] != names[1]:
        return False
    if a.data and b.data:
        return a.data.has_sizes_of(b.data)
    return a.config["n_train"] == b.config["n_train"]


def _doubtful(runs: list[RunRecord]) -> list[RunRecord]:
    """Find the runs of one method that have unknown inputs, and don't look like its seeds."""
    found = []
    for alike in split(runs, lambda run: frozenset(facts_of(run).items())).values():
        if _are_far_apart(alike) or _are_unseeded_files(alike):
            found += [run for run in alike if not _with_inputs(run)]
    return found


def _are_far_apart(runs: list[RunRecord]) -> bool:
    probes = np.array([run.final.get("probe_accuracy", math.nan) for run in runs])
    n_test = min(run.data.n_test if run.data else run.config["n_train"] for run in runs)
    limit = max(SEED_POINTS, 200 / math.sqrt(n_test))  # a small test set adds its own noise
    return bool((probes[:, None] - probes > limit).any())


def _are_unseeded_files(runs: list[RunRecord]) -> bool:
    """Say whether they are different saved features that nobody has called seeds."""
    is_unseeded = all(r.config.get("host") == "saved" and r.settings["seed"] is None for r in runs)
    return is_unseeded and not all(run.has_results_of(runs[0]) for run in runs)
