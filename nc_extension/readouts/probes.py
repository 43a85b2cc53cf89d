"""The three linear probes, which are all logistic regression."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from nc_extension.classifiers import large_probe, logistic
from nc_extension.classifiers.logistic import Probe
from nc_extension.measure.linear import Linear
from nc_extension.measure.samples import Samples
from nc_extension.measure.values import Undefined
from nc_extension.readouts.base import Context, Weights
from nc_extension.readouts.lda import WIDE
from nc_extension.seeds import random_streams_kept

Item = TypeVar("Item")
Result = TypeVar("Result")

C = 100.0
AUTHORS_C, AUTHORS_ITERATIONS = 10.0, 5000
OPTIONS = {"paper": {"C": C}, "authors": {"C": AUTHORS_C, "max_iter": AUTHORS_ITERATIONS}}
"""The arguments of LogisticRegression, for each probe that scikit-learn fits."""
SMALL_PROBLEM = 2**22
"""Up to this product of samples, features and classes, the converged probe works in float64."""
LATEST = "probe"
"""The key of the state that holds each label's latest row of a large probe, to start the next."""
MOST_AT_ONCE = 4
"""The most fits that run side by side. Each holds a copy of its features."""


def fit(context: Context, train: Samples) -> Probe | Undefined:
    """Fit the probe that the run's --probe names, or return the reason why there is none."""
    if len(train.labels.unique()) < 2:
        return Undefined("a probe needs two classes")
    if context.probe == "paper":
        return paper_probe(train.features, train.labels)
    if context.probe == "authors":
        return authors_probe(train.features, train.labels)
    if _is_small(train.features, train.labels):
        return converged_probe(train.features, train.labels)
    earlier = _latest_rows(context, train.features.shape[1])
    probe = converged_probe(train.features, train.labels, earlier)
    context.state[LATEST] = _updated(earlier, probe)
    return probe


def fit_afresh(context: Context, train: Samples) -> Probe | Undefined:
    """Fit the same probe, without using or changing the rows that the run's own starts from."""
    return fit(replace(context, state={}), train)


def fit_authors(context: Context, train: Samples) -> Probe | Undefined:
    """Fit the authors' probe, whichever probe the run has as its own."""
    return fit(replace(context, probe="authors"), train)


def paper_probe(features: Tensor, labels: Tensor) -> Probe:
    """Fit the probe of the paper's text: scikit-learn's defaults, except that C = 100."""
    return _fitted(features, labels, "paper")


def authors_probe(features: Tensor, labels: Tensor) -> Probe:
    """Fit the probe of the authors' code: C = 10, and up to 5,000 iterations."""
    return _fitted(features, labels, "authors")


def side_by_side(probe: str, fit: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Call `fit` on each item. scikit-learn fits on one thread, so its probes share out torch's."""
    n_jobs = min(torch.get_num_threads(), len(items), MOST_AT_ONCE)
    if probe not in OPTIONS or n_jobs <= 1:
        return [fit(item) for item in items]
    with _scikit_learn():  # its settings are the process's, so they are made before any thread runs
        from joblib import Parallel, delayed

        return Parallel(n_jobs, backend="threading")(delayed(fit)(item) for item in items)


def _fitted(features: Tensor, labels: Tensor, probe: str) -> Probe:
    with _scikit_learn() as logistic_regression:
        model = logistic_regression(**OPTIONS[probe]).fit(features.cpu().numpy(), labels.numpy())
    weight, bias = torch.tensor(model.coef_).double(), torch.tensor(model.intercept_).double()
    if len(weight) == 1:  # two classes: one row holds the difference
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    converged = bool(model.n_iter_.max() < model.max_iter)
    return Probe(weight, bias, torch.tensor(model.classes_), converged)


@contextmanager
def _scikit_learn() -> Iterator[Any]:
    """Yield its logistic regression, which in this block is silent and uses one thread.

    A fit that stops short of the minimum amplifies rounding, and one thread keeps it repeatable.
    scikit-learn takes nearly as long to import as torch, so that waits for the first fit.
    """
    with random_streams_kept():  # importing it draws a random number
        from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore"), _thread_pools().limit(limits=1, user_api="blas"):
        yield LogisticRegression


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def converged_probe(features: Tensor, labels: Tensor, earlier: Linear | None = None) -> Probe:
    """Minimise the paper's objective, on features centred and scaled to mean squared norm 1.

    A large problem is solved sooner if an `earlier` probe is close to its minimum.

    >>> probe = converged_probe(torch.tensor([[-1.0], [1.0]]), torch.tensor([0, 1]))
    >>> round(float(probe.weight[1] - probe.weight[0]), 5)
    3.91399
    """
    n, d = features.shape
    if d > max(n, WIDE):
        return _probe_within_span(features, labels)
    # For two classes scikit-learn fits one row, which equals a softmax at half its C.
    penalty = 1 / (n * (C / 2 if len(labels.unique()) == 2 else C))
    if _is_small(features, labels):
        return logistic.fit(features, labels, penalty, torch.float64)
    return large_probe.fit(features, labels, penalty, earlier)


def _is_small(features: Tensor, labels: Tensor) -> bool:
    return features.numel() * max(len(labels.unique()), 4) <= SMALL_PROBLEM


def _latest_rows(context: Context, width: int) -> Linear | None:
    kept = context.state.get(LATEST)
    return Linear(**kept) if kept and kept["weight"].shape[1] == width else None


def _updated(earlier: Linear | None, probe: Probe) -> Weights:
    """Return the probe's rows, and the earlier ones of other labels, as TIL's other heads have."""
    rows = {"weight": probe.weight, "bias": probe.bias, "labels": probe.labels}
    if earlier is None:
        return rows
    is_other = ~torch.isin(earlier.labels, probe.labels)
    return {name: torch.cat([getattr(earlier, name)[is_other], own]) for name, own in rows.items()}


def _probe_within_span(features: Tensor, labels: Tensor) -> Probe:
    """Fit the same probe without a d × d matrix. Its rows lie in the span of the samples."""
    basis, coordinates = torch.linalg.qr(features.cpu().double().T)
    probe = converged_probe(coordinates.T, labels)
    return replace(probe, weight=probe.weight @ basis.T)
