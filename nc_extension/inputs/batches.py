"""A user's datasets or loaders, one for each task, read only when they are measured."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from nc_extension.errors import InputError, one_line, warn
from nc_extension.inputs.labels import as_array
from nc_extension.inputs.stream import Split
from nc_extension.seeds import random_streams_kept

LABELS_AT_A_TIME = 64


@dataclass(frozen=True)
class TaskDataset:
    """One task's items, with a loader's own way of putting them together."""

    name: str
    dataset: Any
    collate: Any = default_collate
    workers: int = 0
    start_worker: Any = None

    @classmethod
    def of(cls, given: Any, name: str) -> "TaskDataset":
        dataset: Any = given.dataset if isinstance(given, DataLoader) else given
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not is_indexed:
            raise InputError(f"{name} must be a Dataset with a length and indices, or its loader")
        if not len(dataset):
            raise InputError(f"{name} is empty; give each task some samples")
        if not isinstance(given, DataLoader):
            return cls(name, dataset)
        if given.batch_sampler is None:
            raise InputError(f"{name} has batch_size=None; give a dataset of single samples")
        sampler: Any = getattr(given.batch_sampler, "sampler", given.sampler)
        if hasattr(sampler, "indices"):
            dataset = Subset(dataset, sorted({int(index) for index in sampler.indices}))
        elif hasattr(sampler, "__len__") and len(sampler) < len(dataset):
            raise InputError(f"{name} samples part of its dataset; give that part as a Subset")
        return cls(name, dataset, given.collate_fn, given.num_workers, given.worker_init_fn)

    def read(self, rows: Sequence[int], size: int) -> Iterator[tuple[Tensor, Any]]:
        """(inputs, labels), in the order of `rows`."""
        loader = DataLoader(
            Subset(self.dataset, rows),
            size,
            collate_fn=self.collate,
            num_workers=self.workers if len(rows) > size else 0,
            worker_init_fn=self.start_worker,
            generator=torch.Generator(),
        )
        try:
            for batch in loader:
                if not isinstance(batch, tuple | list) or not isinstance(batch[0], Tensor):
                    raise TypeError(f"a batch is a {type(batch).__name__}")
                yield batch[0], batch[1]
        except Exception as error:  # a user's dataset can fail in any way
            raise InputError(
                f"can't read {self.name} ({one_line(error)[:160]}); its items must start with "
                "(input, label), where the inputs are tensors of one shape"
            ) from error

    def labels(self) -> np.ndarray:
        with random_streams_kept():
            first, again = (next(self.read(range(min(8, len(self.dataset))), 8)) for _ in range(2))
            if not torch.equal(first[0], again[0]):
                warn(
                    "A dataset gives other inputs each time it is read, so its features are those "
                    "of augmented samples. Give attach the datasets without augmentation."
                )
            batches = self.read(range(len(self.dataset)), LABELS_AT_A_TIME)
            return np.concatenate([as_array(own, f"{self.name}'s labels") for _, own in batches])


@dataclass(frozen=True)
class LazySplit(Split):
    """`rows` count within each task's source, and `store` is empty."""

    sources: list[TaskDataset] = field(default_factory=list)

    def images(self, samples: Tensor) -> Tensor:
        with random_streams_kept():
            return torch.cat([*self.batches(samples, len(samples))])

    def batches(self, samples: Tensor, size: int) -> Iterator[Tensor]:
        tasks, counts = self.tasks[samples].unique_consecutive(return_counts=True)
        for task, own in zip(tasks.tolist(), samples.split(counts.tolist()), strict=True):
            for inputs, _ in self.sources[task].read(self.rows[own].tolist(), size):
                yield inputs
