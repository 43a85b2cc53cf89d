"""A user's replay buffer, given as indices, as a mask or as the stored inputs themselves."""

from typing import Any

import torch
from torch import Tensor

from nc_extension.errors import InputError, warn
from nc_extension.inputs.matching import CHUNK, InputIndex
from nc_extension.inputs.stream import Split
from nc_extension.inputs.tasks import as_tensor
from nc_extension.measure.values import Undefined

GivenBuffer = Any
"""Indices into `train`, a mask over it, the stored inputs themselves, or None for unknown."""
Stored = Tensor | Undefined
"""The indices of the training samples that a model has stored, or why they are unknown."""


class BufferReader:
    """Finds which training samples a buffer holds."""

    def __init__(self, train: Split) -> None:
        self._train, self._index = train, InputIndex(train)

    def read(self, buffer: GivenBuffer, task: int) -> Stored:
        """Interpret the buffer that is in use while `task` is learned."""
        if buffer is None:
            return Undefined("the buffer was given as unknown")
        values, n_train = as_tensor(buffer, "buffer").cpu(), len(self._train)
        if not values.numel():
            return torch.empty(0, dtype=torch.long)
        one = self._train.images(torch.arange(1))
        if values.ndim > 1 and values.shape[1:] == one.shape[1:]:
            return self._match(values, one.dtype, task)
        if values.dtype == torch.bool and values.shape == (n_train,):
            return values.nonzero().flatten()
        values = values.flatten() if values.shape[1:] == (1,) else values
        are_indices = values.ndim <= 1 and values.dtype != torch.bool and (values % 1 == 0).all()
        if not are_indices or not 0 <= values.min() <= values.max() < n_train:
            raise InputError(
                f"buffer must hold indices into the {n_train} training samples, or inputs of "
                f"shape {tuple(one.shape[1:])}"
            )
        return values.long().flatten()

    def _match(self, inputs: Tensor, dtype: torch.dtype, task: int) -> Stored:
        cast = inputs.to(dtype)
        found = self._index.find(cast.split(CHUNK), task)
        # Cast to bytes, inputs in 0..1 would pass for empty slots.
        survives_cast = cast.is_floating_point() or (cast == inputs).all()
        if found is not None and survives_cast:
            return found
        warn(
            "The buffer holds inputs that train lacks, so its statistics are left out. "
            "Store them as train has them, or give indices."
        )
        return Undefined("the buffer holds inputs that are not in the training set")
