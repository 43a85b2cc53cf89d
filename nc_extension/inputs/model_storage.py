"""Finds the images that a model has stored, whichever attributes hold them."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from itertools import filterfalse
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nc_extension.errors import InputError
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.matching import CHUNK, InputIndex
from nc_extension.inputs.stream import Split
from nc_extension.measure.values import Undefined

DEPTH = 6
"""How many containers and objects deep the search goes."""
NOT_STORAGE = {"dataset", "args", "opt", "transform", "original_transform"}
NOT_FOUND = Undefined("the model takes a buffer, and no sample was found; give --buffer_attr")
NOT_IMAGES = Undefined("the model stores something other than unaltered training images")
KEEPS_ALL = Undefined(
    "the model holds every past image beside its buffer; name what it replays with --buffer_attr"
)


def is_buffer(value: Any) -> bool:
    """Tell whether `value` is one of Mammoth's buffers, or has the same interface.

    Such a buffer has an `examples` tensor once it has seen its first sample.
    """
    if not (hasattr(value, "add_data") and hasattr(value, "num_seen_examples")):
        return False
    return isinstance(getattr(value, "examples", None), Tensor) or not value.num_seen_examples


class Storage:
    """A model's buffers, and any other images that it holds on to."""

    def __init__(self, model: nn.Module, train: Split, names: str | None, rehearses: bool) -> None:
        self._model, self._rehearses = model, rehearses and names is None
        self._names = None if names is None else [n for n in names.split(",") if n != "empty"]
        self._index, self._shape = InputIndex(train), tuple(train.store.shape[1:])
        self._tasks = train.tasks

    def buffers(self) -> list[Any]:
        return [value for value in self._holders() if is_buffer(value)]

    def stored(self, task: int) -> Stored:
        """Return the training samples that the model has stored, or why they are unknown.

        Unlike a buffer's `get_data`, this draws no random number.

        If the model also has a buffer, or a tensor is shaped like a weight, that tensor counts only
        if it holds training images. If the tensors beside a buffer hold as many images as all past
        tasks have, the result is undefined: they may just refer to the dataset, and never be
        replayed.
        """
        holders = [*self._holders()]
        sure = [held for held in map(_filled, filter(is_buffer, holders)) if len(held)]
        beside_buffer, shapes = bool(sure), {p.shape for p in self._model.parameters()}
        others = []
        for held in filterfalse(is_buffer, holders):
            is_doubtful = not self._names and (beside_buffer or held.shape in shapes)
            if not is_doubtful or self._has_samples(held, task):
                others.append(held)
        n_others = sum(math.prod(held.shape) for held in others) // math.prod(self._shape)
        if beside_buffer and not self._names and 0 < (self._tasks < task).sum() <= n_others:
            return KEEPS_ALL
        sure += others
        return NOT_FOUND if self._rehearses and not sure else self.find(sure, task)

    def find(self, examples: list[Any], task: int) -> Stored:
        """Return the training samples that match these images, or why they are unknown."""
        parts = [self._as_stored(torch.as_tensor(part)) for part in examples if len(part)]
        chunks = (
            self._bytes(chunk) for part in parts if part is not None for chunk in part.split(CHUNK)
        )
        found = None if any(part is None for part in parts) else self._index.find(chunks, task)
        return NOT_IMAGES if found is None else found

    def _has_samples(self, held: Any, task: int) -> bool:
        found = self.find([held], task)
        return isinstance(found, Tensor) and len(found) > 0

    def _holders(self) -> Iterator[Any]:
        if self._names is None:
            yield from self._search(self._model, DEPTH, set())
        for name in self._names or ():
            try:
                value = attrgetter(name)(self._model)
            except AttributeError:
                raise InputError(
                    f"--buffer_attr {name} is no attribute of the model; give the name of the "
                    "attribute that holds its stored images"
                ) from None
            found = [*self._search(value, DEPTH, set())]
            yield from found if found or _is_empty(value) else [torch.ones(1)]  # it holds no image

    def _search(self, value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
        if id(value) in seen or isinstance(value, nn.Parameter | type | FunctionType | ModuleType):
            return
        if is_buffer(value) or self._holds_images(value):
            seen.add(id(value))
            yield value
        elif depth and (inside := _contents(value)):
            seen.add(id(value))
            for item in inside:
                yield from self._search(item, depth - 1, seen)

    def _holds_images(self, value: Any) -> bool:
        if not isinstance(value, Tensor | np.ndarray) or value.ndim < 2:
            return False
        rows_are_ours = math.prod(value.shape[1:]) == math.prod(self._shape)
        is_one_of_ours = sorted(value.squeeze().shape) == sorted(n for n in self._shape if n > 1)
        return rows_are_ours or is_one_of_ours or _is_batch_of_images(value.shape)

    def _as_stored(self, images: Tensor) -> Tensor | None:
        """Reshape one or many images to (n, H, W, C), or return None if their size is wrong.

        They may be flat, or have their channels first or last.
        """
        height, width, channels = self._shape
        if tuple(images.shape[-3:]) == self._shape:
            return images.reshape(-1, *self._shape)
        if math.prod(self._shape) not in (images[0].numel(), images.numel()):
            return None
        return images.reshape(-1, channels, height, width).permute(0, 2, 3, 1)

    @staticmethod
    def _bytes(images: Tensor) -> Tensor:
        return (images * 255).round().byte() if images.is_floating_point() else images.byte()


def _is_batch_of_images(shape: tuple[int, ...]) -> bool:
    """Tell whether the shape fits grey or colour images of any size, channels first or last."""
    if len(shape) != 4:
        return False
    has_channels = shape[1] in (1, 3) or shape[3] in (1, 3)
    is_larger_than_a_kernel = math.prod(shape[1:]) > 3 * 3 * 3
    return has_channels and is_larger_than_a_kernel


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.values()]
    if isinstance(value, list | tuple | set | deque):
        return [*value]
    if isinstance(value, nn.Module):
        own = {
            k: v for k, v in vars(value).items() if k not in vars(_BARE) and k not in NOT_STORAGE
        }
        return [*own.values(), *value.buffers(recurse=False), *value.children()]
    if hasattr(getattr(value, "dataset", None), "data"):  # a loader of an earlier task
        return [value.dataset.data]
    is_plain = not isinstance(value, Tensor | torch.optim.Optimizer)
    return [*getattr(value, "__dict__", {}).values()] if is_plain else []


_BARE = nn.Module()


def _is_empty(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return 0 in value.shape
    return value is None or (isinstance(value, Sized) and not len(value))


def _filled(buffer: Any) -> Any:
    """Return the examples in the buffer's occupied slots."""
    examples = getattr(buffer, "examples", ())
    if len(examples) and hasattr(buffer, "filled_space"):
        return examples[buffer.filled_space]
    return examples[: buffer.num_seen_examples]
