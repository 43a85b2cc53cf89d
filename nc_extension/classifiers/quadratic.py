"""Scores that are quadratic in the features, from each class's own covariance."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.statistics import ClassStatistics

OWN_SHARE = 0.7
"""The weight of a class's own axes in its covariance. The mean over all classes gets the rest."""
RIDGE = 0.8
"""This share of the mean variance is added in every direction. It is large because the corrections
for drift are least exact where the features vary little."""
FLOOR = 0.05
"""At least this share of the class means' variance is added, which keeps the scores in range."""
CELLS_AT_ONCE = 100
"""Scoring holds `rank` numbers for each sample and cell, so it takes this many cells at a time."""


@dataclass(frozen=True)
class QuadraticRows:
    """The coefficients of a quadratic head.

    Cell k gives the features x the score

        weight[k] · x + bias[k] + ‖squares[k] · (x, 1)‖².
    """

    weight: Tensor  # (K, d)
    bias: Tensor  # (K,)
    squares: Tensor  # (K, rank, d + 1)

    @classmethod
    def of(cls, statistics: ClassStatistics) -> "QuadraticRows":
        """Compute the coefficients of each cell's log-density, up to a term that all share.

        A cell's covariance is a shared one plus a few axes. So by Woodbury's identity its density
        is that of linear discriminant analysis, with a sum of a few squares added.
        """
        origin = statistics.means.mean(0)
        centred = statistics.means - origin
        root = torch.linalg.cholesky(_shared_covariance(statistics))
        weight = torch.cholesky_solve(centred.T, root).T
        bias = -(weight * centred).sum(1) / 2 - weight @ origin

        axes = OWN_SHARE**0.5 * statistics.axes
        solved = torch.cholesky_solve(axes.flatten(0, 1).T, root).T.reshape(axes.shape)
        identity = torch.eye(axes.shape[1], dtype=axes.dtype)
        inner_root = torch.linalg.cholesky(identity + solved @ axes.mT)
        directions = torch.linalg.solve_triangular(inner_root, solved, upper=False)
        offsets = -directions @ statistics.means[:, :, None]
        log_volume = inner_root.diagonal(dim1=1, dim2=2).log().sum(1)
        return cls(weight, bias - log_volume, torch.cat([directions, offsets], 2) / 2**0.5)


def sum_of_squares(features: Tensor, squares: Tensor) -> Tensor:
    """Return the quadratic part of (n, d) features' scores, as (n, K)."""
    sums = []
    for cells in squares.split(CELLS_AT_ONCE):
        rows = cells.flatten(0, 1)
        terms = F.linear(features, rows[:, :-1], rows[:, -1])
        sums.append(terms.unflatten(1, cells.shape[:2]).square().sum(2))
    return torch.cat(sums, dim=1)


def _shared_covariance(statistics: ClassStatistics) -> Tensor:
    axes = statistics.axes.flatten(0, 1)
    mean_of_axes = axes.T @ axes / len(statistics)
    variance = float((statistics.covariance + mean_of_axes).diagonal().mean())
    # With one sample per class there is no variance. This floor then gives the nearest mean.
    floor = FLOOR * (float(statistics.means.var(0, correction=0).mean()) or 1)
    covariance = statistics.covariance + (1 - OWN_SHARE) * mean_of_axes
    covariance.diagonal().add_(max(RIDGE * variance, floor))
    return covariance
