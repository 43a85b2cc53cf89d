"""Fits a large logistic regression in float32, from the best start that is cheap to find.

A start changes how soon the minimum is reached, and never where it is.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nc_extension.classifiers import curvature, logistic, rough_fit
from nc_extension.classifiers.logistic import Preconditioning, Probe
from nc_extension.classifiers.standardised import Rows, Standardised, rows_of, some_rows
from nc_extension.measure.chunks import CHUNK
from nc_extension.measure.device import send
from nc_extension.measure.linear import Linear

BY_CLASS = Preconditioning(curvature.by_class, (0, 8, 24, 60, 150, 400), 3e-6)
NEWTON = Preconditioning(curvature.whole, (0, 6, 20, 60, 150, 400), 3e-6)
NEWTON_PARAMETERS, NEWTON_CLASSES = 1400, 16
"""Up to these sizes, the whole Hessian costs less than the iterations that it saves."""
OUTLIERS_SHARE = 0.25
SHRINKAGE, SCALES = 0.03, (0.1, 0.2, 0.3, 0.45, 0.7, 1.0)
"""The discriminant's ridge, as a share of the mean variance, and the scales that are tried."""


def fit(features: Tensor, labels: Tensor, penalty: float, earlier: Linear | None = None) -> Probe:
    """Do what `logistic.fit` does. `earlier` is a probe for some of the labels, to start from."""
    ids, classes = labels.unique(return_inverse=True)
    standardised = Standardised(features, torch.float32)
    inputs, on_device = standardised.held_if_small(), send(classes, features.device)
    if _has_far_outlier(inputs):
        return logistic.fit(features, labels, penalty, torch.float64)

    judged = some_rows(len(inputs), curvature.ROWS)
    x, y = rows_of(inputs, judged), rows_of(on_device, judged)
    objective = partial(logistic.objective_at, x=x, y=y, penalty=penalty)
    start = _discriminant(inputs, classes, penalty)
    if earlier is not None and torch.isin(earlier.labels, ids).any():
        warm = _with_earlier_rows(start, ids, standardised.parameters_of(earlier), earlier.labels)
        start = min(start, warm, key=objective)
    start = min(start, rough_fit.improved(start, inputs, on_device, penalty), key=objective)

    is_small = start.numel() <= NEWTON_PARAMETERS and len(ids) <= NEWTON_CLASSES
    method = NEWTON if is_small else BY_CLASS
    solution = logistic.solve(inputs, on_device, len(ids), penalty, method=method, start=start)
    return Probe(*standardised.for_features(solution.parameters), ids, solution.converged)


def _has_far_outlier(inputs: Rows) -> bool:
    """Tell whether one row has so much of the variance that float32 can't resolve the others."""
    longest = torch.stack([x.norm(dim=1).max() for x in inputs.split(CHUNK)]).max()
    return float(longest) ** 2 > OUTLIERS_SHARE * len(inputs)


def _discriminant(inputs: Rows, classes: Tensor, penalty: float) -> Tensor:
    """Return the parameters of linear discriminant analysis, at the scale that fits best."""
    counts, classes = (send(each, inputs.device) for each in (classes.bincount(), classes))
    sums = torch.zeros(len(counts), inputs.shape[1], dtype=inputs.dtype, device=inputs.device)
    for x, y in zip(inputs.split(CHUNK), classes.split(CHUNK), strict=True):
        sums.index_add_(0, y, x)
    means = sums[:, :-1] / counts[:, None]

    chosen = some_rows(len(inputs), curvature.ROWS // 2)
    x, y = rows_of(inputs, chosen), rows_of(classes, chosen)
    residuals, means = x[:, :-1] - means[y], means.double()
    covariance = (residuals.T @ residuals).double() / len(x)
    covariance.diagonal().add_(SHRINKAGE / len(covariance))
    weight = torch.linalg.solve(covariance, means.T).T
    parameters = torch.column_stack([weight, counts.log() - (weight * means).sum(1) / 2])
    parameters -= parameters.mean(0)

    logits = (parameters.to(x.dtype) @ x.T)[None]
    size = penalty * parameters[:, :-1].square().sum() / 2
    best = min(SCALES, key=lambda a: float(cross_entropy(a * logits, y[None]) + a**2 * size))
    return best * parameters


def _with_earlier_rows(start: Tensor, ids: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Put in the earlier rows of those labels that have one. Both sets get the same mean."""
    is_needed = torch.isin(labels, ids)
    places = send(torch.searchsorted(ids, labels[is_needed]), start.device)
    rows = rows_of(rows, is_needed.nonzero().flatten())
    return start.index_copy(0, places, rows - rows.mean(0) + start[places].mean(0))
