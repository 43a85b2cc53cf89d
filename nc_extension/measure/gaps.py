"""How far one class's buffer is from its population. Both are given as (n, d) features."""

import torch
from torch import Tensor

from nc_extension.measure.subspace import centred_rank
from nc_extension.measure.values import Undefined

EMPTY_BUFFER = "the buffer holds no sample"
NO_COVARIANCE = "a covariance needs two samples"


def of_class(
    features: Tensor, is_stored: Tensor | None, precision: torch.dtype
) -> dict[str, float]:
    """Return a class's values by their metrics' names. Those of the buffer need its mask."""
    population = features.double()
    values = {"cov_rank_population": cov_rank(population, precision)}
    if is_stored is not None:
        buffer = population[is_stored]
        values["cov_rank_observed"] = cov_rank(buffer, precision)
        values |= {"mean_gap": mean_gap(population, buffer), "cov_gap": cov_gap(population, buffer)}
    return values


def mean_gap(population: Tensor, buffer: Tensor) -> float:
    """Return ‖μ − μ̂‖, the distance between the population's mean and the buffer's."""
    if not len(buffer):
        return Undefined(EMPTY_BUFFER)
    return float((population.double().mean(0) - buffer.double().mean(0)).norm())


def cov_gap(population: Tensor, buffer: Tensor) -> float:
    """Return ‖Σ − Σ̂‖ in the Frobenius norm, for covariances that divide by n − 1.

    >>> cross = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    >>> round(cov_gap(cross, cross[:2]), 4)
    1.4907
    """
    if min(len(population), len(buffer)) < 2:
        return Undefined(NO_COVARIANCE if len(buffer) else EMPTY_BUFFER)
    a, b = _factor(population), _factor(buffer)
    if a.shape[1] <= len(a) + len(b):
        return float((a.T @ a - b.T @ b).norm())
    # Few samples in many dimensions: expand the square, so that the products are n × n.
    aa, bb, ab = ((x @ y.T).square().sum() for x, y in ((a, a), (b, b), (a, b)))
    return float(torch.sqrt((aa + bb - 2 * ab).clamp(min=0)))


def cov_rank(features: Tensor, precision: torch.dtype = torch.float32) -> float:
    """Return the rank of the features' covariance, not counting rounding noise."""
    if len(features) < 2:
        return Undefined(NO_COVARIANCE if len(features) else EMPTY_BUFFER)
    return float(centred_rank(features, precision))


def _factor(features: Tensor) -> Tensor:
    """Return a matrix A with AᵀA = Σ."""
    features = features.double()
    return (features - features.mean(0)) / (len(features) - 1) ** 0.5
