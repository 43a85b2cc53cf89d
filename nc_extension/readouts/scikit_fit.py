"""Fitting scikit-learn's logistic regression, here or as a helper process that needs no torch."""

import pickle
import sys
import warnings
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController


class Fitted(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    labels: np.ndarray
    converged: bool


def fit(features: np.ndarray, labels: np.ndarray, options: dict[str, float]) -> Fitted:
    """Fit a logistic regression with these options, and report whether it converged."""
    model = LogisticRegression(**options)
    # A fit that stops short of the minimum amplifies rounding. One thread keeps it repeatable.
    with (
        warnings.catch_warnings(record=True) as caught,
        _thread_pools().limit(limits=1, user_api="blas"),
    ):
        warnings.simplefilter("always")
        model.fit(features, labels)
    converged = not any(issubclass(w.category, ConvergenceWarning) for w in caught)
    return Fitted(model.coef_, model.intercept_, model.classes_, converged)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _serve() -> None:
    """Answer each request on standard input, until the run ends and so closes it."""
    with suppress(EOFError):
        while True:
            fitted = fit(*pickle.load(sys.stdin.buffer))
            pickle.dump(tuple(fitted), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
