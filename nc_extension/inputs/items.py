"""Finds the inputs and the labels in a batch of a user's items, if no `batch=` says where."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch import Tensor, nn

from nc_extension.errors import InputError, some

LABEL_KEYS = ("labels", "label")
_LENGTH = re.compile("len|size|count|valid")
_TASK = re.compile("task|domain|head|^t$")


class UnclearItems(InputError):
    """Items have a further part that the model may need."""


@dataclass(frozen=True)
class UsualItems:
    """Splits a batch of mappings with a label, or of items that start with (input, label).

    Further parts are ignored only if the model has no optional argument that they could be for.
    Otherwise the model would run without its mask, say, and give other outputs with no error.
    """

    takes_arrays: bool = True
    """Whether the model has an optional argument that could be an array for each sample."""
    takes_numbers: bool = False
    """Whether it has one that is named like a number for each sample, such as `lengths`."""

    @classmethod
    def for_model(cls, model: nn.Module, *, with_task: bool) -> "UsualItems":
        """Read the model's arguments. `with_task` says that it may be told a sample's task."""
        arguments = signature(model.forward).parameters.values()
        optional = [a.name for a in arguments if a.default is None]
        is_open = any(a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in arguments)
        takes_length = any(map(_LENGTH.search, optional))
        takes_task = with_task and any(map(_TASK.search, optional))
        return cls(bool(optional) or is_open, takes_length or takes_task)

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            keys = [key for key in LABEL_KEYS if key in batch]
            if not keys:
                raise ValueError(f"a batch has no key 'labels' or 'label', only {some(batch)}")
            return {key: batch[key] for key in batch if key not in LABEL_KEYS}, batch[keys[0]]
        if not isinstance(batch, tuple | list):
            raise TypeError(f"a batch is a {type(batch).__name__}")
        given, labels, *others = batch
        if others and _dimensions(given) == 1 and _dimensions(labels) > 1:
            raise ValueError("its items seem to be (index, input, label)")
        if any(self._may_be_needed(part, given) for part in others):
            raise UnclearItems(
                f"its items have {len(batch)} parts, and the model may need more than the first, "
                "such as a mask; say what it takes, as in batch=lambda b: ((b[0], b[2]), b[1]) "
                "for (ids, label, mask), or give batch=lambda b: b[:2] to leave the rest out"
            )
        return given, labels

    def _may_be_needed(self, part: Any, given: Any) -> bool:
        if isinstance(part, Mapping):
            part = list(part.values())
        if isinstance(part, tuple | list):
            return any(self._may_be_needed(inner, given) for inner in part)
        if _dimensions(part) > 1 and part.shape[1:] != (1,):
            return self.takes_arrays and not _is_another_view(part, given)
        return self.takes_numbers and _dimensions(part) > 0


def _dimensions(part: Any) -> int:
    return getattr(part, "ndim", 0)


def _is_another_view(part: Any, given: Any) -> bool:
    """Tell whether this is a second image of each sample, such as one without augmentation."""
    if not (isinstance(part, Tensor) and isinstance(given, Tensor)) or part.shape != given.shape:
        return False
    is_binary = bool(((part == 0) | (part == 1)).all())
    return given.ndim == 4 and not is_binary
