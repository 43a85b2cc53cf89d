"""The head of recipe 2, whose scores are quadratic in the features."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.classifiers.sampling import Mixture
from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.measure.linear import discriminant

DENSITY_WEIGHT = 0.5
"""This much of each class's log-density is added to its logit."""
BONUS = 4.0
"""A class's logit gains this times the summed errors of its drift maps."""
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
class QuadraticHead(CorrectedHead):
    """A head in which cell k gives the features x the score

    weight[k] · x + bias[k] + ‖squares[k] · (x, 1)‖².
    """

    squares: Tensor  # (K, rank, d + 1)

    @classmethod
    def of_densities(
        cls, statistics: ClassStatistics, own_share: float = OWN_SHARE, ridge: float = RIDGE
    ) -> Self:
        """Return the head whose scores are the cells' log-densities, up to a term that all share.

        A cell's covariance is a shared one plus a few axes. So by Woodbury's identity its density
        is that of linear discriminant analysis, with a sum of a few squares added.
        """
        shared = _shared_covariance(statistics, own_share, ridge)
        precision = torch.cholesky_inverse(torch.linalg.cholesky(shared))
        linear = discriminant(statistics.means, statistics.labels, precision)

        axes = own_share**0.5 * statistics.axes
        solved = axes @ precision
        identity = torch.eye(axes.shape[1], dtype=axes.dtype)
        inner_root = torch.linalg.cholesky(identity + solved @ axes.mT)
        directions = torch.linalg.solve_triangular(inner_root, solved, upper=False)
        offsets = -directions @ statistics.means[:, :, None]
        bias = linear.bias - inner_root.diagonal(dim1=1, dim2=2).log().sum(1)
        squares = torch.cat([directions, offsets], 2) / 2**0.5
        return cls(linear.weight, bias, statistics.labels, statistics.tasks, False, squares)

    @classmethod
    def extending(cls, linear: CorrectedHead, mixture: Mixture, missed: Tensor) -> Self:
        """Add each cell's density, and a bonus, to the head that was fitted to the mixture.

        Every correction leaves a class's mean a little further from its samples, so old classes
        would lose samples to new ones. The bonus makes up for that. It grows with `missed`, the
        (K,) shares of variance that each cell's drift maps have missed. It is smaller when there
        are stored samples, since those correct the means themselves.
        """
        density = cls.of_densities(replace(mixture.statistics, means=mixture.means()))
        bonus = BONUS * (1 - mixture.real_share()) * missed
        return replace(
            density,
            weight=linear.weight + DENSITY_WEIGHT * density.weight,
            bias=linear.bias + DENSITY_WEIGHT * density.bias + bonus,
            squares=DENSITY_WEIGHT**0.5 * density.squares,
        )

    def blended(self, weight: Tensor, bias: Tensor, share: float) -> Self:
        squares = self.squares * (1 - share) ** 0.5
        return replace(super().blended(weight, bias, share), squares=squares)

    def _cell_scores(self, features: Tensor) -> Tensor:
        sums = []
        for cells in self.squares.split(CELLS_AT_ONCE):
            rows = cells.flatten(0, 1).to(features)
            terms = F.linear(features, rows[:, :-1], rows[:, -1])
            sums.append(terms.unflatten(1, cells.shape[:2]).square().sum(2))
        return super()._cell_scores(features) + torch.cat(sums, dim=1)


def head_of(tensors: dict[str, Tensor], *, multi_head: bool) -> CorrectedHead:
    """Rebuild a linear or a quadratic head from what its `tensors` gave."""
    kind = QuadraticHead if "squares" in tensors else CorrectedHead
    return kind(**tensors, multi_head=multi_head)


def _shared_covariance(statistics: ClassStatistics, own_share: float, ridge: float) -> Tensor:
    axes = statistics.axes.flatten(0, 1)
    mean_of_axes = axes.T @ axes / len(statistics)
    variance = float((statistics.covariance + mean_of_axes).diagonal().mean())
    # With one sample per class there is no variance. This floor then gives the nearest mean.
    floor = FLOOR * (float(statistics.means.var(0, correction=0).mean()) or 1)
    covariance = statistics.covariance + (1 - own_share) * mean_of_axes
    covariance.diagonal().add_(max(ridge * variance, floor))
    return covariance
