"""The types of measured values, including `Undefined`, and means that keep its reason."""

import math
from collections.abc import Iterable
from typing import Self, TypeVar

from torch import Tensor

Metrics = dict[tuple[str, int | None], float]
"""Values by (metric, task). The task is None for an overall value."""


class Undefined(float):
    """The value of a metric that can't be computed: a NaN that holds the reason why.

    It is a `float`, so `math.isnan` finds it. Arithmetic on it gives a plain NaN, with no reason.

    Args:
        reason: Why the value is undefined.

    Attributes:
        reason: That text.

    Example:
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
"""The data that a metric is computed on, by task. The key None is for the overall value."""


def mean(values: Tensor, if_empty: str) -> float:
    """Return the mean of a tensor, or `Undefined(if_empty)` if it has no values."""
    return float(values.mean()) if values.numel() else Undefined(if_empty)


def mean_of_all(values: Iterable[float], if_empty: str) -> float:
    """Return the mean, or the first undefined value, since skipping it would bias the mean."""
    values = list(values)
    for value in values:
        if math.isnan(value):
            return value
    return sum(values) / len(values) if values else Undefined(if_empty)


def mean_of_defined(values: Iterable[float], if_empty: str) -> float:
    """Return the mean of the defined values, or the first undefined one if none is defined."""
    values = list(values)
    defined = [value for value in values if not math.isnan(value)]
    return mean_of_all(defined or values, if_empty)


def ratio(numerator: float, denominator: float, if_zero: str) -> float:
    """Return the quotient, which is undefined if either value is or if the denominator is 0."""
    for value in (numerator, denominator):
        if math.isnan(value):
            return value
    return numerator / denominator if denominator > 0 else Undefined(if_zero)


def reasons(metrics: Metrics) -> dict[str, str]:
    """Return the reason for each undefined value, under the key `metric` or `metric/task`."""
    return {_key(*key): v.reason for key, v in metrics.items() if isinstance(v, Undefined)}


def flat(metrics: Metrics) -> dict[str, float]:
    """Return the defined values, under the key `metric` or `metric/task`.

    >>> flat({("cka", None): 0.5, ("cka", 0): 0.5, ("cka", 1): Undefined("why")})
    {'cka': 0.5, 'cka/0': 0.5}
    """
    return {_key(*key): float(value) for key, value in metrics.items() if not math.isnan(value)}


def _key(name: str, task: int | None) -> str:
    return name if task is None else f"{name}/{task}"
