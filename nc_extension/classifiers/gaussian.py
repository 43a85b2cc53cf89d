"""The nearest class mean, by each class's own Mahalanobis distance."""

from typing import Any

import torch
from torch import Tensor

from nc_extension.classifiers.closed_form import ClosedFormClassifier, grown
from nc_extension.classifiers.drift import Drift
from nc_extension.classifiers.nearest_mean import unit_length
from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.measure.samples import Samples

LEAST_VARIANCE = 1e-12
"""A smaller variance counts as none, as with a single sample. The distance is then Euclidean."""


class GaussianClassifier(ClosedFormClassifier):
    """A classifier that picks the class with the smallest Mahalanobis distance.

    This follows the ViT version of FeCAM (Goswami et al., 2023). The features are scaled to unit
    length. Each class's covariance gets its mean diagonal value added to the diagonal, and is
    then scaled to a correlation matrix. A class's score is −½ times the squared distance. For a
    class with one sample, the distance is Euclidean. Each class holds two d × d matrices.

    Call `update` at the end of each task, and call the classifier itself for scores. It stores no
    samples and has no parameters to train. `load_state_dict` works on a new classifier, whatever
    the number of classes, and takes over the saved precision.

    Args:
        n_features: The number of features, d. If it is left out, the first update or the loaded
            state decides it.

    Example:
        >>> classifier = GaussianClassifier(2)
        >>> classifier.update(torch.tensor([[2.0, 0.0], [0.0, 5.0]]), torch.tensor([0, 1]))
        >>> classifier(torch.tensor([[3.0, 4.0]]))
        tensor([[-0.4000, -0.2000]])
    """

    means: Tensor  # (L, d) of the unit-length features
    covariances: Tensor  # (L, d, d), dividing by n
    whitening: Tensor  # (L, d, d), which follows from the covariances and so is not saved

    def __init__(self, n_features: int | None = None) -> None:
        super().__init__(n_features)
        d = n_features or 0
        self._register(means=(0, d), covariances=(0, d, d))
        self.register_buffer("whitening", self.covariances.clone(), persistent=False)

    def _learn(
        self, features: Tensor, rows: Tensor, earlier_counts: Tensor, generator: torch.Generator
    ) -> None:
        n_rows, d = len(earlier_counts), features.shape[1]
        self.means = grown(self.means.reshape(len(self.means), d), n_rows)
        self.covariances = grown(self.covariances.reshape(len(self.covariances), d, d), n_rows)
        self.whitening = grown(self.whitening.reshape(len(self.whitening), d, d), n_rows)

        unit = unit_length(features.cpu().double())
        for row in rows.unique().tolist():
            own = rows[rows == row]
            new = ClassStatistics.of(Samples(unit[rows == row], own, own))
            share = len(own) / (len(own) + int(earlier_counts[row]))
            mean, covariance = self._gaussian(row)
            gap = new.means[0] - mean
            between = share * (1 - share) * torch.outer(gap, gap)
            self._set(row, mean + share * gap, covariance.lerp(new.covariance, share) + between)

    def _follow_drift(self, old: Tensor, new: Tensor, is_stored: Tensor) -> None:
        drift = Drift.fit(unit_length(old), unit_length(new), is_stored)
        self.means, self.covariances = self.means.clone(), self.covariances.clone()
        self.whitening = torch.empty_like(self.whitening)
        for row in range(len(self.means)):
            mean, covariance = self._gaussian(row)
            self._set(row, drift.apply(mean), drift.apply_to_covariance(covariance))

    def _scores(self, features: Tensor) -> Tensor:
        unit, distances = unit_length(features), []
        for mean, whitening in zip(self.means.to(unit), self.whitening, strict=True):
            distances.append(((unit - mean) @ whitening.to(unit)).square().sum(1))
        return -torch.stack(distances, dim=1) / 2

    def _gaussian(self, row: int) -> tuple[Tensor, Tensor]:
        return self.means[row].cpu().double(), self.covariances[row].cpu().double()

    def _set(self, row: int, mean: Tensor, covariance: Tensor) -> None:
        self.means[row], self.covariances[row] = mean.to(self.means), covariance.to(self.means)
        self._whiten(row)

    def _whiten(self, row: int) -> None:
        """Find the matrix that turns the class's Mahalanobis distance into the Euclidean one."""
        _, covariance = self._gaussian(row)
        identity = torch.eye(len(covariance), dtype=torch.float64)
        shrunk = covariance + covariance.diagonal().mean().clamp(min=LEAST_VARIANCE) * identity
        deviations = shrunk.diagonal().sqrt()
        root = torch.linalg.cholesky(shrunk / torch.outer(deviations, deviations), upper=True)
        inverse = torch.linalg.solve_triangular(root, identity, upper=True)
        self.whitening[row] = inverse.to(self.whitening)

    @torch.inference_mode(False)
    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.whitening = torch.empty_like(self.covariances)
        for row in range(len(self.covariances)):
            self._whiten(row)
