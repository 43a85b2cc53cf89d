"""Fitting a linear head, with one row for each cell, to a mixture of synthetic features."""

import torch
from torch import Tensor

from nc_extension.classifiers import logistic
from nc_extension.classifiers.sampling import SHRINKAGE, Mixture
from nc_extension.measure.linear import discriminant
from nc_extension.measure.moments import shrink

PENALTY, ITERATIONS = 1e-5, 30
MOST_CELLS_TO_SAMPLE = 200
"""Logistic regression scores every class's draws against every class, so its cost grows with the
square of their number. Beyond this many, the head is worked out in closed form."""


def fit_rows(
    mixture: Mixture, generator: torch.Generator, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """Fit the head, and return its (K, d) weight and (K,) bias in float64 on the CPU."""
    if len(mixture.statistics) > MOST_CELLS_TO_SAMPLE:
        return discriminant_rows(mixture)
    return logistic_rows(mixture.sample(generator), device)


def logistic_rows(synthetic: Tensor, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Fit a logistic regression to (K, n, d) features."""
    cells = torch.arange(len(synthetic)).repeat_interleave(synthetic.shape[1])
    features = synthetic.flatten(0, 1).to(device)
    probe = logistic.fit(features, cells, PENALTY, torch.float32, max_iter=ITERATIONS)
    return probe.weight, probe.bias


def discriminant_rows(mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Compute linear discriminant analysis, with the mean of the cells' covariances.

    If the cells share one covariance, logistic regression on their draws converges to this head.
    """
    statistics, means = mixture.statistics, mixture.means()
    axes = statistics.axes.flatten(0, 1)
    covariance = shrink(statistics.covariance + axes.T @ axes / len(statistics), SHRINKAGE)
    # With one sample per class there is no covariance. This floor then gives the nearest mean.
    covariance.diagonal().add_(1e-6 * (float(means.var(0, correction=0).mean()) or 1))
    linear = discriminant(means, statistics.labels, torch.linalg.inv(covariance))
    return linear.weight, linear.bias
