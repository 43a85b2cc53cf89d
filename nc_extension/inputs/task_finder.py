"""Finds which task some training data belong to, from their labels or else their inputs."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nc_extension.inputs.batches import LABELS_AT_A_TIME
from nc_extension.inputs.ignored import IGNORE
from nc_extension.inputs.labels import column
from nc_extension.inputs.marks import marks_of
from nc_extension.inputs.model_inputs import BatchFunction, divided
from nc_extension.seeds import fixed_random_streams

Sample = tuple[Any, int]
"""A sample's label, and the hash of its input."""


class TaskFinder:
    """Compares a dataset with the training sets of all tasks."""

    def __init__(
        self,
        train: Sequence[Any],
        collate: Callable[[list[Any]], Any],
        batch: BatchFunction | None,
    ) -> None:
        self._train, self._collate, self._batch = train, collate, batch

    def latest_task_in(self, dataset: Any) -> int | None:
        """Return the latest task that has samples in the dataset, or None if that can't be told.

        If tasks share labels, samples are told apart by their inputs, which augmentation changes.
        """
        own = [task for task, given in enumerate(self._train) if given is dataset]
        if len(own) == 1:
            return own[0]
        if not all(self._tasks):
            return None
        samples = self._samples(dataset, most=sum(map(len, self._tasks)))
        by_label = _first_tasks([[label for label, _ in task] for task in self._tasks])
        if all(by_label[label] == t for t, task in enumerate(self._tasks) for label, _ in task):
            return _latest([label for label, _ in samples], by_label)
        by_input = _first_tasks(self._tasks)
        if len(set(by_input.values())) < len(self._tasks):  # a task only repeats earlier ones
            return None
        return _latest(samples, by_input)

    @cached_property
    def _tasks(self) -> list[list[Sample]]:
        return [self._samples(dataset) for dataset in self._train]

    def _samples(self, dataset: Any, most: int | None = None) -> list[Sample]:
        """Read a dataset. A stream is read from a copy, and only for about `most` samples."""
        is_stream = isinstance(dataset, IterableDataset)
        if is_stream:
            try:
                dataset = deepcopy(dataset)
            except (TypeError, RuntimeError):  # reading the stream itself could use it up
                return []
        samples: list[Sample] = []
        loader = DataLoader(dataset, LABELS_AT_A_TIME, collate_fn=self._collate)
        with fixed_random_streams():
            for inputs, labels in divided(loader, "the training data", self._batch):
                own = column(labels, "the training data's labels", len(labels))
                samples += zip(own.tolist(), marks_of(inputs).tolist(), strict=True)
                if is_stream and most is not None and len(samples) >= most:
                    break
        return [sample for sample in samples if sample[0] != IGNORE]


def _first_tasks(tasks: list[list[Any]]) -> dict[Any, int]:
    first: dict[Any, int] = {}
    for task, keys in enumerate(tasks):
        for key in keys:
            first.setdefault(key, task)
    return first


def _latest(keys: list[Any], first_tasks: dict[Any, int]) -> int | None:
    if not keys or not all(key in first_tasks for key in keys):
        return None
    return max(first_tasks[key] for key in keys)
