"""A user's replay buffer, given as indices, as a mask, or as the stored inputs or items."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nc_extension.errors import InputError, warn
from nc_extension.inputs.batches import LazySplit, TaskDataset
from nc_extension.inputs.ignored import IGNORE
from nc_extension.inputs.matching import CHUNK, InputIndex
from nc_extension.inputs.model_inputs import BatchFunction
from nc_extension.inputs.stream import Split
from nc_extension.inputs.tasks import as_tensor, is_list_of_items, source_of
from nc_extension.measure.values import Undefined
from nc_extension.seeds import random_streams_kept

GivenBuffer = Any
"""A buffer as a user gives it.

It holds indices into `train`, a mask over `train`, the stored inputs, or a dataset of the stored
items. None means that the buffer is unknown.
"""
Stored = Tensor | Undefined
"""The indices of the training samples that a model has stored, or why they are unknown."""


class BufferReader:
    """Finds which training samples a buffer holds."""

    def __init__(self, train: Split, batch: BatchFunction | None = None) -> None:
        """Take `train` as the user gave it, including any samples with the label −100."""
        self._train, self._batch = train, batch
        self._sources = train.sources if isinstance(train, LazySplit) else []
        # Items are read one at a time, since a batch's padding depends on what else is in it.
        self._index, self._index_of_items = InputIndex(train), InputIndex(train, size=1)

    def read(self, buffer: GivenBuffer, task: int) -> Stored:
        """Return the samples in the buffer that is used during `task`, or why they are unknown.

        The returned indices count only the labelled samples of `train`.
        """
        if buffer is None:
            return Undefined("the buffer was given as unknown")
        if isinstance(buffer, Dataset | DataLoader) or is_list_of_items(buffer):
            found = self._match_items(buffer, task)
        else:
            found = self._read_array(as_tensor(buffer, "buffer").cpu(), task)
        if isinstance(found, Undefined):
            return found
        is_labelled = self._train.labels != IGNORE
        return (is_labelled.cumsum(0) - 1)[found[is_labelled[found]]]

    def _read_array(self, values: Tensor, task: int) -> Stored:
        if not values.numel():
            return torch.empty(0, dtype=torch.long)
        one = self._train.images(torch.arange(1))
        if isinstance(one, Tensor) and values.ndim > 1 and values.shape[1:] == one.shape[1:]:
            return self._match(values, one.dtype, task)
        rows = self._indices(values.flatten() if values.shape[1:] == (1,) else values, task)
        if rows is None:
            inputs = f" of shape {tuple(one.shape[1:])}" if isinstance(one, Tensor) else ""
            raise InputError(
                f"buffer must hold indices into the {len(self._train)} training samples, a mask "
                f"over them, or the stored inputs{inputs}, or be a dataset of the stored items"
            )
        if task and not all(source.keeps_order for source in self._sources[:task]):
            warn(
                "An iterable dataset yields its samples in a different order each time, so the "
                "buffer's indices do not identify them. Give the stored inputs themselves."
            )
            return Undefined("the buffer's indices point into data with no fixed order")
        return rows

    def _indices(self, values: Tensor, task: int) -> Tensor | None:
        """Read indices or a mask. Three or more values that are all 0 or 1 can't be indices."""
        n_train = len(self._train)
        if values.ndim > 1 or values.is_complex():
            return None
        is_binary = values.numel() > 2 and bool(((values == 0) | (values == 1)).all())
        if values.shape == (n_train,) and (is_binary or values.dtype == torch.bool):
            return values.nonzero().flatten()
        if is_binary and task > 0:
            raise InputError(
                f"buffer must be a mask over all {n_train} training samples, or indices, and its "
                f"{len(values)} zeros and ones could be either; lengthen the mask, or give each "
                "index once"
            )
        are_indices = values.dtype != torch.bool and (values % 1 == 0).all()
        if not are_indices or not 0 <= values.min() <= values.max() < n_train:
            return None
        return values.long().flatten()

    def _match(self, inputs: Tensor, dtype: torch.dtype, task: int) -> Stored:
        cast = inputs.to(dtype)
        found = self._index.find(cast.split(CHUNK), task)
        # Casting inputs in 0..1 to bytes gives zeros, which would be mistaken for empty slots.
        survives_cast = cast.is_floating_point() or (cast == inputs).all()
        return found if found is not None and survives_cast else _not_in_train()

    def _match_items(self, items: Any, task: int) -> Stored:
        if task == 0 or (hasattr(items, "__len__") and not len(items)):
            return torch.empty(0, dtype=torch.long)
        source, like = source_of(items, "buffer", self._batch), next(iter(self._sources), None)
        if isinstance(source, TaskDataset) and isinstance(like, TaskDataset) and not source.loader:
            source = replace(source, collate=like.collate)
        with random_streams_kept():
            singles = (inputs for inputs, _ in source.read(range(len(source)), 1))
            found = self._index_of_items.find(singles, task)
        return _not_in_train() if found is None else found


def _not_in_train() -> Undefined:
    warn(
        "The buffer holds inputs that train lacks, so its statistics are left out. Store the "
        "inputs exactly as they are in train, or give their indices."
    )
    return Undefined("the buffer holds inputs that are not in the training set")
