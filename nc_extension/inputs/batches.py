"""A user's datasets or loaders, one for each task, read only when they are measured."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from nc_extension.errors import InputError
from nc_extension.inputs.labels import refuse_token_labels
from nc_extension.inputs.marks import marks_of
from nc_extension.inputs.model_inputs import AnyInputs, BatchFunction, can_be_cut, digest, divided
from nc_extension.inputs.samplers import batches_drawn, rows_drawn
from nc_extension.inputs.stream import Split
from nc_extension.seeds import random_streams_kept

LABELS_AT_A_TIME = 64
AUGMENTED = (
    "A dataset returns different inputs each time it is read, so its features are those of "
    "augmented samples. Give attach the datasets without augmentation."
)


def data_changed(name: str) -> InputError:
    return InputError(
        f"the samples of {name} or their order changed after attach read them, so features would "
        "be matched to the wrong samples; give attach a copy that your loop does not modify"
    )


class TaskSource(Protocol):
    """One task's samples, which can be read by row in any order."""

    @property
    def name(self) -> str: ...
    @property
    def keeps_order(self) -> bool: ...
    def __len__(self) -> int: ...
    def labels(self) -> np.ndarray: ...
    def read(self, rows: Sequence[int], size: int) -> Iterator[tuple[AnyInputs, np.ndarray]]: ...
    def own_batches(self) -> list[list[int]] | None: ...


@dataclass(frozen=True)
class TaskDataset:
    """One task's indexable dataset, and how its items are put together into batches."""

    name: str
    dataset: Any
    collate: Any = default_collate
    workers: int = 0
    start_worker: Any = None
    batch: BatchFunction | None = None
    loader: DataLoader | None = None
    """The user's DataLoader, if there is one. `dataset` is then the subset that it draws."""
    marks: list[np.ndarray] = field(default_factory=list, compare=False)
    """The hashes of the inputs, batch by batch, as `labels` last read them."""
    keeps_order = True

    @classmethod
    def of(cls, given: Any, name: str, batch: BatchFunction | None = None) -> "TaskDataset":
        """Wrap a Dataset or DataLoader. A loader's `collate_fn` and workers are used too."""
        dataset: Any = given.dataset if isinstance(given, DataLoader) else given
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(f"{name} must be a Dataset, an IterableDataset or a DataLoader")
        source = cls(name, dataset, batch=batch)
        if isinstance(given, DataLoader):
            drawn = Subset(dataset, rows_drawn(given, name))
            workers = given.num_workers, given.worker_init_fn
            source = cls(name, drawn, given.collate_fn, *workers, batch, given)
        if not len(source):
            raise InputError(f"{name} is empty; give each task some samples")
        return source

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, rows: Sequence[int], size: int) -> Iterator[tuple[AnyInputs, np.ndarray]]:
        """Yield batches of (inputs, labels), in the order of `rows`."""
        loader = DataLoader(
            Subset(self.dataset, rows),
            1 if self._reorders else size,
            collate_fn=self.collate,
            num_workers=self.workers if len(rows) > max(size, 16) else 0,
            worker_init_fn=self.start_worker,
            generator=torch.Generator(),
        )
        return divided(loader, self.name, self.batch)

    def labels(self) -> np.ndarray:
        each = []
        self.marks.clear()
        with random_streams_kept():
            for inputs, own in self.read(range(len(self)), LABELS_AT_A_TIME):
                each.append(own)
                self.marks.append(marks_of(inputs))
        return joined_labels(each, self.name)

    @cached_property
    def _reorders(self) -> bool:
        """Tell whether collating changes the samples' order, as sorting them by length does."""
        if self.collate is default_collate:
            return False
        rows = np.unique(np.linspace(0, len(self) - 1, LABELS_AT_A_TIME).astype(int)).tolist()

        def both_ways() -> Iterator[Any]:
            items = [self.dataset[row] for row in rows]
            yield self.collate(deepcopy(items))
            yield self.collate(items[::-1])

        with random_streams_kept():
            (inputs, labels), (other, other_labels) = divided(both_ways(), self.name, self.batch)
        if not np.array_equal(labels[::-1], other_labels):
            return True
        backwards = torch.arange(len(inputs)).flip(0)
        return can_be_cut(inputs) and digest(inputs[backwards]) != digest(other)

    def own_batches(self) -> list[list[int]] | None:
        """Return the rows of each of the user's batches, if a loader makes them."""
        batches = None if self.loader is None else batches_drawn(self.loader)
        if batches is None:
            return None
        return [np.searchsorted(self.dataset.indices, rows).tolist() for rows in batches]


def joined_labels(batches: list[np.ndarray], name: str) -> np.ndarray:
    if len({labels.shape[1:] for labels in batches}) > 1:
        refuse_token_labels(batches[0], f"{name}'s labels")
        raise InputError(
            f"{name} has no single label for each sample; say where the labels are with "
            "batch=lambda batch: (inputs, labels)"
        )
    return np.concatenate(batches)


@dataclass(frozen=True)
class LazySplit(Split):
    """A split whose inputs are read from the user's datasets only when they are needed.

    `rows` are indices within each task's source, and `store` is empty.
    """

    sources: list[TaskSource] = field(default_factory=list)
    first_read: list[np.ndarray] = field(default_factory=list)
    """Each source's labels as they were first read. Every later read must give the same ones."""

    def images(self, samples: Tensor) -> AnyInputs:
        with random_streams_kept():
            parts = [*self.batches(samples, len(samples))]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def batches(self, samples: Tensor, size: int) -> Iterator[AnyInputs]:
        tasks, counts = self.tasks[samples].unique_consecutive(return_counts=True)
        for task, own in zip(tasks.tolist(), samples.split(counts.tolist()), strict=True):
            source, rows = self.sources[task], self.rows[own].tolist()
            if len(source) != len(self.first_read[task]):
                raise data_changed(source.name)
            expected = self.first_read[task][rows]
            for inputs, labels in source.read(rows, size):
                if not np.array_equal(labels, expected[: len(labels)]):
                    raise data_changed(source.name)
                expected = expected[len(labels) :]
                yield inputs

    def own_batches(self, task: int) -> list[Tensor] | None:
        """Return the samples of each batch that the user's loader of this task makes."""
        batches = self.sources[task].own_batches()
        if batches is None:
            return None
        samples = self.of_task(task)
        sample_of_row = torch.full((len(self.sources[task]),), -1)
        sample_of_row[self.rows[samples]] = samples
        found = (sample_of_row[rows] for rows in batches)
        return [own[own >= 0] for own in found if (own >= 0).any()]
