"""The three linear probes, which are all logistic regression."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nc_extension.classifiers import logistic
from nc_extension.measure.device import send
from nc_extension.measure.linear import Linear
from nc_extension.measure.moments import CHUNK, class_moments
from nc_extension.measure.samples import Samples
from nc_extension.measure.values import Undefined
from nc_extension.readouts.base import Context
from nc_extension.readouts.lda import WIDE
from nc_extension.seeds import random_streams_kept

C = 100.0
AUTHORS_C, AUTHORS_ITERATIONS = 10.0, 5000
OPTIONS = {"paper": {"C": C}, "authors": {"C": AUTHORS_C, "max_iter": AUTHORS_ITERATIONS}}
"""The arguments of LogisticRegression, for each probe that scikit-learn fits."""
SMALL_PROBLEM = 2**20
"""Up to this many feature values the converged probe works in float64, and beyond in float32."""


@dataclass(frozen=True)
class Probe(Linear):
    converged: bool

    @classmethod
    def of_scikit_learn(
        cls, coefficients: np.ndarray, intercepts: np.ndarray, labels: np.ndarray, converged: bool
    ) -> Self:
        weight, bias = torch.tensor(coefficients).double(), torch.tensor(intercepts).double()
        if len(weight) == 1:  # two classes: one row holds the difference
            weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
        return cls(weight, bias, torch.tensor(labels), converged)


def fit(context: Context, train: Samples) -> Probe | Undefined:
    """Fit the probe that the run's --probe names, or return the reason why there is none."""
    if len(train.labels.unique()) < 2:
        return Undefined("a probe needs two classes")
    if context.probe == "paper":
        return paper_probe(train.features, train.labels)
    if context.probe == "authors":
        return authors_probe(train.features, train.labels)
    return converged_probe(train.features, train.labels)


def fit_authors(context: Context, train: Samples) -> Probe | Undefined:
    """Fit the authors' probe, whichever probe the run has as its own."""
    return fit(replace(context, probe="authors"), train)


def paper_probe(features: Tensor, labels: Tensor) -> Probe:
    """Fit the probe of the paper's text: scikit-learn's defaults, except that C = 100."""
    return _fitted(features, labels, "paper")


def authors_probe(features: Tensor, labels: Tensor) -> Probe:
    """Fit the probe of the authors' code: C = 10, and up to 5,000 iterations."""
    return _fitted(features, labels, "authors")


def _fitted(features: Tensor, labels: Tensor, probe: str) -> Probe:
    # scikit-learn takes nearly as long to import as torch, so it waits for the first fit.
    with random_streams_kept():  # importing it draws a random number
        from nc_extension.readouts import scikit_fit

    fitted = scikit_fit.fit(features.cpu().numpy(), labels.numpy(), OPTIONS[probe])
    return Probe.of_scikit_learn(*fitted)


def converged_probe(features: Tensor, labels: Tensor) -> Probe:
    """Minimise the paper's objective, on features centred and scaled to mean squared norm 1.

    >>> probe = converged_probe(torch.tensor([[-1.0], [1.0]]), torch.tensor([0, 1]))
    >>> round(float(probe.weight[1] - probe.weight[0]), 5)
    3.91399
    """
    n, d = features.shape
    if d > max(n, WIDE):
        return _probe_within_span(features, labels)
    ids, classes = labels.unique(return_inverse=True)
    whole = class_moments(features, torch.zeros_like(classes), 1)
    origin, scale = whole.means[0], float(whole.variances[0]) ** 0.5 or 1.0
    is_small = n * d <= SMALL_PROBLEM
    dtype = torch.float64 if is_small else torch.float32
    inputs = torch.ones(n, d + 1, dtype=dtype, device=features.device)
    for source, target in zip(features.split(CHUNK), inputs.split(CHUNK), strict=True):
        target[:, :d] = (source - send(origin, source.device)) / scale
    # For two classes scikit-learn fits one row, which equals a softmax at half its C.
    strength = C / 2 if len(ids) == 2 else C
    method = logistic.PLAIN if is_small else logistic.LARGE
    classes = send(classes, inputs.device)
    solution = logistic.solve(inputs, classes, len(ids), 1 / (strength * n), method=method)
    parameters = solution.parameters.cpu()
    weight = parameters[:, :d] / scale
    return Probe(weight, parameters[:, d] - weight @ origin, ids, solution.converged)


def _probe_within_span(features: Tensor, labels: Tensor) -> Probe:
    """Fit the same probe without a d × d matrix. Its rows lie in the span of the samples."""
    basis, coordinates = torch.linalg.qr(features.cpu().double().T)
    probe = converged_probe(coordinates.T, labels)
    return replace(probe, weight=probe.weight @ basis.T)
