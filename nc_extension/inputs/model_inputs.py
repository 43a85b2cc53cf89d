"""A model's inputs, and how a user's batch is split into inputs and labels."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, RunError, explained, one_line
from nc_extension.inputs.items import UnclearItems, UsualItems
from nc_extension.inputs.labels import as_array

BatchFunction = Callable[[Any], tuple[Any, Any]]
"""A user's `batch=` function, which turns one of their batches into (inputs, labels)."""


@dataclass(frozen=True)
class ModelInputs:
    """A batch of n samples that is not one tensor, such as token ids with their attention mask.

    It has the few methods of a tensor that reading a batch needs.
    """

    given: Any
    n: int

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, rows: Tensor) -> "ModelInputs":
        def chosen(part: Any) -> Any:
            if _is_text(part):
                return [part[row] for row in rows.tolist()]
            has_rows = isinstance(part, Tensor | np.ndarray) and part.shape[:1] == (self.n,)
            return part[rows.tolist()] if has_rows else part

        return ModelInputs(_mapped(chosen, self.given), len(rows))

    def to(self, device: torch.device, non_blocking: bool = False) -> "ModelInputs":
        return ModelInputs(moved(self.given, device), self.n)


AnyInputs = Any
"""A tensor with a row for each sample, or `ModelInputs`."""


def as_given(inputs: AnyInputs) -> Any:
    return inputs.given if isinstance(inputs, ModelInputs) else inputs


def moved(given: Any, device: torch.device) -> Any:
    return _mapped(lambda part: part.to(device) if hasattr(part, "to") else part, given)


def cloned(given: Any) -> Any:
    return _mapped(lambda part: part.clone() if isinstance(part, Tensor) else part, given)


def can_be_cut(inputs: AnyInputs) -> bool:
    """Tell whether indexing a batch selects samples. In a time-major or packed one it does not."""
    n, parts = len(inputs), _parts_of(as_given(inputs))
    shapes = [part.shape for part in parts if isinstance(part, Tensor | np.ndarray)]
    has_rows = any(shape[:1] == (n,) for shape in shapes) or any(map(_is_text, parts))
    return has_rows and not any(shape[:1] != (n,) and shape[1:2] == (n,) for shape in shapes)


def call_with(model: Callable[..., Any], given: Any) -> Any:
    """Call the model with a mapping as keywords, a tuple or list as arguments, or one value."""
    if isinstance(given, Mapping):
        return model(**given)
    return model(*given) if _are_arguments(given) else model(given)


def digest(inputs: AnyInputs) -> bytes:
    """Hash the values of a batch."""
    total = hashlib.sha256()

    for part in _parts_of(as_given(inputs)):
        if isinstance(part, Tensor):
            values = part.detach().cpu().to_dense().contiguous().flatten()
            total.update(values.view(torch.uint8).numpy().data)
        elif isinstance(part, np.ndarray):
            total.update(part.tobytes())
        elif _is_text(part):
            total.update(repr(list(part)).encode())
    return total.digest()


@contextmanager
def read_only_allowed() -> Iterator[None]:
    """Hide torch's warning about read-only arrays. Inputs are copied before a model gets them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        yield


def divided(
    batches: Iterable[Any], name: str, function: BatchFunction | None
) -> Iterator[tuple[AnyInputs, np.ndarray]]:
    """Yield each batch as (inputs, labels). An error in the user's code becomes an `InputError`."""
    function = function or UsualItems()
    try:
        for batch in _quietly(batches):
            given, labels = function(batch)
            labels = as_array(labels, "its labels")
            if labels.ndim > 2 or not labels.ndim:
                raise ValueError(f"the labels of a batch have the shape {labels.shape}")
            is_plain = isinstance(given, Tensor) and given.shape[:1] == (len(labels),)
            yield (given if is_plain else ModelInputs(given, len(labels))), labels
    except UnclearItems as error:
        raise InputError(f"can't read {name}: {error}") from error
    except Exception as error:  # a user's dataset can fail in any way
        if isinstance(known := explained(error), RunError):
            raise known from error
        advice = (
            "its items must start with (input, label) or be mappings with a label, and a "
            "loader's collate_fn must pad inputs of several shapes. For other items, give "
            "batch=lambda batch: (inputs, labels)"
            if isinstance(function, UsualItems)
            else "check that batch= turns one of its batches into (inputs, labels)"
        )
        raise InputError(f"can't read {name} ({one_line(error)[:160]}); {advice}") from error


def _quietly(batches: Iterable[Any]) -> Iterator[Any]:
    remaining = iter(batches)
    while True:
        with read_only_allowed():
            following = [*islice(remaining, 1)]
        if not following:
            return
        yield following[0]


def _is_text(part: Any) -> bool:
    """Tell whether this is a batch of strings, which a model or `transform` may tokenise."""
    return isinstance(part, tuple | list) and all(isinstance(item, str) for item in part)


def _are_arguments(given: Any) -> bool:
    """Tell whether to unpack `given`. A named tuple, such as a PackedSequence, is one argument."""
    return type(given) in (tuple, list) and not _is_text(given)


def _parts_of(given: Any) -> list[Any]:
    parts: list[Any] = []
    _mapped(parts.append, given)
    return parts


def _mapped(function: Callable[[Any], Any], given: Any) -> Any:
    if isinstance(given, Mapping):
        return {key: _mapped(function, given[key]) for key in given}
    if _are_arguments(given):
        return tuple(_mapped(function, part) for part in given)
    return function(given)
