"""How a result is written down, and how it says that there is none."""

import math
from collections.abc import Iterable
from typing import Self, TypeVar

from torch import Tensor

Metrics = dict[tuple[str, int | None], float]
"""Values by (metric, task). The task is None for an overall value."""


class Undefined(float):
    """A NaN that knows why.

    >>> value = Undefined("no class has two samples")
    >>> math.isnan(value), value.reason
    (True, 'no class has two samples')
    """

    reason: str

    def __new__(cls, reason: str) -> Self:
        value = super().__new__(cls, math.nan)
        value.reason = reason
        return value

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Undefined, (self.reason,)


Part = TypeVar("Part")
Parts = dict[int | None, Part | Undefined]
"""What a metric is taken on, for each task and under None overall."""


def mean(values: Tensor, if_empty: str) -> float:
    return float(values.mean()) if values.numel() else Undefined(if_empty)


def mean_of_all(values: Iterable[float], if_empty: str) -> float:
    """The mean, or the first undefined value: leaving it out would change the question."""
    values = list(values)
    for value in values:
        if math.isnan(value):
            return value
    return sum(values) / len(values) if values else Undefined(if_empty)


def mean_of_defined(values: Iterable[float], if_empty: str) -> float:
    values = list(values)
    defined = [value for value in values if not math.isnan(value)]
    return mean_of_all(defined or values, if_empty)


def ratio(numerator: float, denominator: float, if_zero: str) -> float:
    for value in (numerator, denominator):
        if math.isnan(value):
            return value
    return numerator / denominator if denominator > 0 else Undefined(if_zero)


def reasons(metrics: Metrics) -> dict[str, str]:
    """Why each undefined value is undefined, under `metric` or `metric/task`."""
    return {_key(*key): v.reason for key, v in metrics.items() if isinstance(v, Undefined)}


def flat(metrics: Metrics) -> dict[str, float]:
    """The defined values, under `metric` or `metric/task`.

    >>> flat({("cka", None): 0.5, ("cka", 0): 0.5, ("cka", 1): Undefined("why")})
    {'cka': 0.5, 'cka/0': 0.5}
    """
    return {_key(*key): float(value) for key, value in metrics.items() if not math.isnan(value)}


def _key(name: str, task: int | None) -> str:
    return name if task is None else f"{name}/{task}"
