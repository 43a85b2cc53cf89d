"""Datasets that can only be iterated. Each is read once, into a temporary file.

That fixes the order of its samples, which measuring relies on, and leaves the user's own object
unchanged.
"""

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from nc_extension.errors import InputError, one_line, warn
from nc_extension.inputs.batches import AUGMENTED, LABELS_AT_A_TIME, joined_labels
from nc_extension.inputs.limits import check_size
from nc_extension.inputs.model_inputs import AnyInputs, BatchFunction, can_be_cut, digest, divided
from nc_extension.inputs.samplers import copy_of
from nc_extension.seeds import fixed_random_streams

MAX_SAMPLES = 1_000_000
"""The most samples that one task may have. This limit stops a dataset that never ends."""


def is_iterated(given: Any) -> bool:
    """Tell whether the data can't be indexed by sample, as in a loader of ready-made batches."""
    if isinstance(given, DataLoader):
        return given.batch_sampler is None or isinstance(given.dataset, IterableDataset)
    return isinstance(given, IterableDataset)


class IteratedDataset:
    """One task's batches, kept in a temporary file. It has the interface of `TaskDataset`."""

    def __init__(self, given: Any, name: str, batch: BatchFunction | None = None) -> None:
        self.name, self._is_loader = name, isinstance(given, DataLoader)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as this object
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []
        self._starts = [0]
        """The first row of each batch, followed by the total number of rows."""
        self._labels: list[np.ndarray] = []
        loader = _spare_loader(given, name)
        with fixed_random_streams():
            for inputs, labels in divided(loader, name, batch):
                self._store(inputs, labels)
            if not len(self):
                raise InputError(f"{name} is empty; give each task some samples")
            again = next(divided(loader, name, batch), None)
        self.keeps_order = again is not None and np.array_equal(again[1], self._labels[0])
        """Whether an index means the same sample to the user as it does here."""
        if again is not None and self.keeps_order and digest(again[0]) != digest(self._load(0)):
            self.keeps_order = False
            if len(np.unique(again[1])) > 1:  # the same labels in the same order rule out shuffling
                warn(AUGMENTED)

    def __len__(self) -> int:
        return self._starts[-1]

    def labels(self) -> np.ndarray:
        return joined_labels(self._labels, self.name)

    def read(self, rows: Sequence[int], size: int) -> Iterator[tuple[AnyInputs, np.ndarray]]:
        """Yield (inputs, labels) in the order of `rows`, never joining two stored batches."""
        numbers = np.searchsorted(self._starts, rows, side="right") - 1
        for number, pairs in groupby(zip(numbers, rows, strict=True), key=lambda pair: pair[0]):
            inputs = self._load(number)
            places = torch.tensor([row - self._starts[number] for _, row in pairs])
            for chosen in places.split(size):
                yield inputs[chosen], self._labels[number][chosen.numpy()]

    def own_batches(self) -> list[list[int]] | None:
        """Return the rows of each of the user's batches, if a loader made them."""
        bounds = zip(self._starts, self._starts[1:], strict=False)
        return [list(range(*pair)) for pair in bounds] if self._is_loader else None

    def _store(self, inputs: AnyInputs, labels: np.ndarray) -> None:
        if not can_be_cut(inputs):
            raise InputError(
                f"the batches of {self.name} do not have their samples along the first axis; "
                "give them in that form, and rearrange them in transform="
            )
        self._offsets.append(self._file.tell())
        _TensorPickler(self._file).dump(inputs)
        self._starts.append(len(self) + len(labels))
        self._labels.append(labels.copy())
        advice = "give one that ends, or a Dataset with a length and indices"
        check_size(self._file.tell(), self.name, advice)
        if len(self) > MAX_SAMPLES:
            raise InputError(f"{self.name} has over {MAX_SAMPLES:,} samples, the limit; {advice}")

    def _load(self, number: int) -> AnyInputs:
        self._file.seek(self._offsets[number])
        return pickle.load(self._file)


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Copy a tensor first, since pickling a slice would save the whole tensor behind it."""
        if isinstance(value, Tensor):
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _spare_loader(given: Any, name: str) -> DataLoader:
    """Make a loader over a copy, so that the user's epoch count and shuffling are unaffected."""
    if not isinstance(given, DataLoader):
        return DataLoader(_spare(given, name), LABELS_AT_A_TIME)
    if isinstance(given.dataset, IterableDataset):
        return DataLoader(
            _spare(given.dataset, name), given.batch_size, collate_fn=given.collate_fn
        )
    sampler = copy_of(given.sampler, given)
    return DataLoader(given.dataset, None, sampler=sampler, collate_fn=given.collate_fn)


def _spare(dataset: IterableDataset, name: str) -> IterableDataset:
    try:
        return deepcopy(dataset)
    except (TypeError, RuntimeError) as error:  # it holds a generator or an open file, say
        raise InputError(
            f"{name} can't be copied ({one_line(error)[:120]}), and reading it could use it up "
            "before your loop gets it; give a list of its items, or a dataset that opens its "
            "source in __iter__"
        ) from error
