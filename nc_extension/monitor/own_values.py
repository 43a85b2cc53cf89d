"""The values that a user logs, such as their loss."""

import re
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from nc_extension.errors import InputError
from nc_extension.measure.values import Metrics

PREFIX = "log."
"""It keeps a user's names apart from our metrics."""


class OwnValues:
    """Collects values until they are logged. Tensors are read only then, since that waits."""

    def __init__(self) -> None:
        self._pending: list[tuple[str, Tensor | float]] = []
        self._n_averaged = 0

    def add(self, values: Mapping[str, Any]) -> None:
        self._pending += [(_metric(name), _number(name, value)) for name, value in values.items()]

    def means(self) -> Metrics:
        """Return the mean of each name's values since they were last logged."""
        by_name = defaultdict(list)
        for name, value in self._pending:
            by_name[name].append(float(value))
        self._n_averaged = len(self._pending)
        return {(name, None): sum(own) / len(own) for name, own in by_name.items()}

    def mark_as_logged(self) -> None:
        """Drop the values that the latest `means` covered."""
        del self._pending[: self._n_averaged]
        self._n_averaged = 0


def _metric(name: Any) -> str:
    """A slash becomes a dot, since `name/0` stands for a value of task 0."""
    if not isinstance(name, str) or not re.fullmatch(r"[^@\s]([^@\n\r]*[^@\s])?", name):
        raise InputError(
            f"{name!r} can't name a logged value; give one line of text, with no @ and no space "
            "at its ends"
        )
    return PREFIX + name.replace("/", ".")


def _number(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, Real):
        return float(value)
    has_several = isinstance(value, Tensor | np.ndarray)
    what = f"has shape {tuple(value.shape)}" if has_several else f"is a {type(value).__name__}"
    raise InputError(f"the logged value {name} {what}; give one real number")
