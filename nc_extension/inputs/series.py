"""A series of feature files, one per task, with one numbering of their labels and tasks."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nc_extension.errors import InputError, some
from nc_extension.inputs import labels as rules
from nc_extension.inputs.features_file import (
    CHOICES,
    KEYS,
    has_a_runs_keys,
    read_features,
    with_given,
)
from nc_extension.inputs.from_arrays import choice, to_snapshot
from nc_extension.inputs.ignored import without_ignored
from nc_extension.inputs.npz import require
from nc_extension.inputs.numbering import Arrays, Numbering
from nc_extension.measure.samples import Samples
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Undefined

_SMALL = ("train_labels", "train_tasks", "test_labels", "test_tasks", "current_task", *CHOICES)
NO_HEAD = Undefined("the file has neither head_weight nor test_predictions")
OTHER_ROWS = Undefined("the task's test rows differ from those at its end; test_ids can pair them")
UNSURE_ROWS = Undefined("the test rows of a class may be in any order; give test_ids to pair them")


@dataclass(frozen=True)
class TaskFile:
    """A task's file, or its arrays."""

    name: str
    content: Path | Mapping[str, Any]

    @classmethod
    def of(cls, given: Any, index: int) -> "TaskFile":
        if isinstance(given, str | os.PathLike):
            return cls(str(given), Path(given).expanduser())
        if not isinstance(given, Mapping):
            raise InputError(f"files[{index}] is a {type(given).__name__}; give a path or a dict")
        return cls(f"files[{index}]", given)

    def read(self, keys: Collection[str] = KEYS) -> Arrays:
        if isinstance(self.content, Path):
            return without_ignored(read_features(self.content, keys))
        wanted = (key for key in self.content if key in keys or key not in KEYS)
        return with_given({}, {key: self.content[key] for key in wanted})

    def is_of_a_run(self, arrays: Arrays) -> bool:
        """Tell whether the file has the name and all of the keys that a run gives it."""
        has_name = re.fullmatch(r"features(-task\d+)?\.npz", Path(self.name).name) is not None
        return has_name and has_a_runs_keys(arrays)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put this file's name at the start of any `InputError` that does not mention it."""
        try:
            yield
        except InputError as error:
            if self.name in str(error):
                raise
            raise InputError(f"{self.name}: {error}") from error


class FeatureSeries:
    """The feature files of one run, in task order.

    Their labels and tasks are read at once. Their features are read later, one file at a time.
    """

    def __init__(self, files: Sequence[Any], chosen: Mapping[str, Any]) -> None:
        """Read and check the labels. A scenario or probe in `chosen` overrides the files' own."""
        if not isinstance(files, list | tuple) or not files:
            raise InputError("files must be a list with one path or dict for each task, in order")
        self.sources = [TaskFile.of(given, index) for index, given in enumerate(files)]
        _check_names([source.name for source in self.sources])
        small, labels, tasks = [], [], []
        for source in self.sources:
            with source.named_in_errors():
                small.append(arrays := source.read(_SMALL))
                require(arrays, "train_labels")
                n = _n_rows(arrays["train_labels"])
                labels.append(rules.column(arrays["train_labels"], "train_labels", n))
                if any("train_tasks" in own for own in small):
                    require(small[0] if "train_tasks" in arrays else arrays, "train_tasks")
                    tasks.append(rules.column(arrays["train_tasks"], "train_tasks", n))
        self.choices = {key: _shared(small, key, chosen.get(key)) for key in CHOICES}
        self._inferred = [] if tasks else self._tasks_by_first_file(labels)
        ids = self._order(small, tasks) if tasks else np.arange(len(files))
        tasks, scenario = tasks or self._inferred, self.choices["scenario"]
        is_named = chosen.get("scenario") is not None or any("scenario" in own for own in small)
        self.names = Numbering(
            np.concatenate(labels), np.concatenate(tasks), scenario, ids, may_recur=is_named
        )
        self.hold_every_class = all(len(np.unique(own)) == len(ids) for own in tasks)
        self._last = small[-1] | {"train_labels": labels[-1], "train_tasks": tasks[-1]}
        if self._inferred:
            self._last.pop("test_tasks", None)
        self._test_rows: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.sources)

    def last_rows(self, split: str) -> list[torch.Tensor]:
        """Return the labels and tasks of a split in the last file, excluding future tasks."""
        with self.sources[-1].named_in_errors():
            require(self._last, key := f"{split}_labels")
            labels, tasks = self.names.encode(self._last, split, _n_rows(self._last[key]))
        return [labels[tasks < len(self)], tasks[tasks < len(self)]]

    def snapshot(self, task: int, *, without_replay: bool = False) -> Snapshot:
        """Read one task's file and return its snapshot. Call this for each task, in order."""
        with self.sources[task].named_in_errors():
            own = self.sources[task].read()
            given: dict[str, Any] = self.choices | {"current_task": self.names.ids[task]}
            if self._inferred:
                own.pop("test_tasks", None)
                given["train_tasks"] = self._inferred[task]
            arrays = with_given(own, given)
            require(arrays, "test_features", "test_labels")
            snapshot = to_snapshot(arrays, self.names, without_replay=without_replay)
            self._check_rows(snapshot)
            if snapshot.predictions is None:
                snapshot = replace(snapshot, test_predictions=NO_HEAD)
            return self._paired(snapshot, arrays, fixed_order=self.sources[task].is_of_a_run(own))

    def _tasks_by_first_file(self, labels: list[np.ndarray]) -> list[np.ndarray]:
        known = rules.distinct_labels(np.concatenate(labels), "train_labels")
        places, first = [rules.find(own, known) for own in labels], np.full(len(known), -1)
        for task, own in enumerate(places):
            if not len(new := own[first[own] < 0]):
                raise InputError(
                    f"{self.sources[task].name} has no new label, so its task can't be inferred; "
                    "add train_tasks to every file, and give the files in order"
                )
            first[new] = task
        return [first[own] for own in places]

    def _order(self, small: list[Arrays], tasks: list[np.ndarray]) -> np.ndarray:
        """Return the task ids in the order of learning.

        If each file adds exactly one task, that gives the order. Otherwise it is the ids' natural
        order.
        """
        ids = rules.distinct_tasks(np.concatenate(tasks), "train_tasks")
        held = [set(rules.find(own, ids).tolist()) for own in tasks]
        added = [now - before for now, before in zip(held, [set(), *held], strict=False)]
        if all(len(new) == 1 for new in added):
            ids = ids[[min(new) for new in added]]
        has_future = all("current_task" in arrays for arrays in small) and len(ids) > len(self)
        if len(ids) != len(self) and not has_future:
            raise InputError(
                f"there are {len(self)} files for the {len(ids)} tasks {some(ids)}; give one for "
                "each, or give each file its current_task"
            )
        for task, (source, arrays) in enumerate(zip(self.sources, small, strict=True)):
            with source.named_in_errors():
                own = rules.column(arrays.get("current_task", ids[[task]]), "current_task", 1)
                if rules.find(own, ids)[0] != task:
                    raise InputError(
                        f"its current_task is {some(own)}, but its position is that of task "
                        f"{some(ids[[task]])}; give one file for each task, in order from the first"
                    )
        return ids

    def _check_rows(self, snapshot: Snapshot) -> None:
        """Refuse a file that lacks a seen class or a task's test rows, which forgetting needs."""
        assert snapshot.test is not None
        expected = self.names.numbers[: snapshot.current_task + 1]
        for task, numbers in enumerate(expected):
            present = snapshot.train.labels[snapshot.train.tasks == task].numpy()
            name = some(self.names.ids[[task]])
            if (lacking := (numbers >= 0) & ~np.isin(numbers, present)).any():
                raise InputError(
                    f"it has no training row of {some(self.names.labels[lacking])} in task {name}; "
                    "include the training features of every task so far, since the probe needs "
                    "them"
                )
            if not (snapshot.test.tasks == task).any():
                raise InputError(
                    f"it has no test row of task {name}; include the test rows of every task so far"
                )

    def _paired(self, snapshot: Snapshot, arrays: Arrays, *, fixed_order: bool) -> Snapshot:
        """Sort the test rows by `test_ids`, and mark the tasks whose rows can't be paired.

        CKA needs a task's test rows in the same order as at that task's end. Without ids, only a
        run's own files are known to have that order, since rows of one class can swap unseen.
        """
        test, current = snapshot.test, snapshot.current_task
        assert test is not None
        marks = test.labels.numpy().astype(str)
        if "test_ids" in arrays:
            n = len(arrays["test_features"])
            seen = self.names.encode(arrays, "test", n)[1].numpy() <= current
            ids = rules.by_value(rules.column(arrays["test_ids"], "test_ids", n))[seen].astype(str)
            marks = np.char.add(np.char.add(marks, " "), ids)
            if len(set(zip(test.tasks.tolist(), marks, strict=True))) < len(marks):
                raise InputError(
                    "test_ids repeats within a class; give each test row a different id"
                )
            order = torch.from_numpy(marks.argsort())
            test = Samples(test.features[order], test.labels[order], test.tasks[order])
            marks, given = marks[order.numpy()], snapshot.test_predictions
            given = given[order] if isinstance(given, torch.Tensor) else given
            snapshot = replace(snapshot, test=test, test_predictions=given)
        unpaired = {}
        for task in range(current + 1):
            own = marks[test.tasks.numpy() == task]
            if not np.array_equal(self._test_rows.setdefault(task, own), own):
                unpaired[task] = OTHER_ROWS
            elif len(set(own)) < len(own) and not fixed_order:
                unpaired[task] = UNSURE_ROWS
        return replace(snapshot, unpaired=unpaired)


def _n_rows(labels: np.ndarray) -> int:
    return labels.size if labels.ndim < 2 or 1 in labels.shape else len(labels)


def _shared(files: list[Arrays], key: str, chosen: Any) -> str:
    if chosen is not None:
        return choice({key: rules.as_array(chosen, key)}, key)
    values = sorted({choice(arrays, key) for arrays in files if key in arrays})
    if len(values) > 1:
        raise InputError(f"the files differ in {key}: {some(values)}; give --{key}")
    return values[0] if values else choice({}, key)


def _check_names(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"{max(names, key=names.count)} is given twice; give each task's own file")
    counted = [names[index] for index in rules.counting_order(names)]
    if names == sorted(names) != counted:
        early, late = next(pair for pair in zip(names, counted, strict=True) if len(set(pair)) > 1)
        raise InputError(
            f"{early} comes before {late}, which is how a shell sorts the matches of *; give the "
            f"files in the tasks' order, such as T{{0..11}}.npz"
        )
