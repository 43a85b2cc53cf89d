"""A model's inputs, and how a user's batch is split into inputs and labels."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, one_line, some, warn
from nc_extension.inputs.labels import as_array

BatchFunction = Callable[[Any], tuple[Any, Any]]
"""A user's `batch=` function, which turns one of their batches into (inputs, labels)."""
LABEL_KEYS = ("labels", "label")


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


def divided(
    batches: Iterable[Any], name: str, function: BatchFunction | None
) -> Iterator[tuple[AnyInputs, np.ndarray]]:
    """Yield each batch as (inputs, labels). An error in the user's code becomes an `InputError`."""
    try:
        for batch in batches:
            given, labels = function(batch) if function else _usual_parts(batch)
            labels = as_array(labels, "its labels")
            if labels.ndim > 2 or not labels.ndim:
                raise ValueError(f"the labels of a batch have the shape {labels.shape}")
            is_plain = isinstance(given, Tensor) and given.shape[:1] == (len(labels),)
            yield (given if is_plain else ModelInputs(given, len(labels))), labels
    except Exception as error:  # a user's dataset can fail in any way
        advice = (
            "check that batch= turns one of its batches into (inputs, labels)"
            if function
            else "its items must start with (input, label) or be mappings with a label, and a "
            "loader's collate_fn must pad inputs of several shapes. For other items, give "
            "batch=lambda batch: (inputs, labels)"
        )
        raise InputError(f"can't read {name} ({one_line(error)[:160]}); {advice}") from error


def _usual_parts(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        keys = [key for key in LABEL_KEYS if key in batch]
        if not keys:
            raise ValueError(f"a batch has no key 'labels' or 'label', only {some(batch)}")
        return {key: batch[key] for key in batch if key not in LABEL_KEYS}, batch[keys[0]]
    if not isinstance(batch, tuple | list):
        raise TypeError(f"a batch is a {type(batch).__name__}")
    given, labels, *others = batch
    if others and isinstance(given, Tensor) and given.ndim > 1:
        if any(_is_mask_of(given, part) for part in (labels, *others)):
            warn(
                "A batch holds what looks like an attention mask, and the model does not get it. "
                "Give attach batch=lambda batch: ((ids, mask), labels), picking those three from "
                "your batch."
            )
    elif others and isinstance(labels, Tensor) and labels.ndim > 1:
        raise ValueError("its items seem to be (index, input, label)")
    return given, labels


def _is_mask_of(tokens: Tensor, part: Any) -> bool:
    has_shape = isinstance(part, Tensor) and part.shape == tokens.shape[:2]
    return has_shape and not tokens.is_floating_point() and bool(((part == 0) | (part == 1)).all())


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
