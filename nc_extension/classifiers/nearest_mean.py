"""The nearest class mean, by cosine."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.closed_form import ClosedFormClassifier, grown
from nc_extension.classifiers.drift import Drift
from nc_extension.measure.moments import group_means


class NearestMeanClassifier(ClosedFormClassifier):
    """Scores each class by the cosine with its mean feature, as SimpleCIL does (Zhou et al.).

    >>> classifier = NearestMeanClassifier(2)
    >>> classifier.update(torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 0]))
    >>> classifier.update(torch.tensor([[0.0, 9.0]]), torch.tensor([1]))
    >>> classifier(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """

    means: Tensor  # (L, d)

    def __init__(self, n_features: int | None = None) -> None:
        """Without `n_features`, the first update or the loaded state decides the width."""
        super().__init__(n_features)
        self.register_buffer("means", torch.zeros(0, n_features or 0))

    def linear_rows(self) -> tuple[Tensor, Tensor]:
        return self.classes, F.pad(unit_length(self.means), (0, 1))

    def _learn(
        self, features: Tensor, rows: Tensor, earlier_counts: Tensor, generator: torch.Generator
    ) -> None:
        means = group_means(features, rows, len(earlier_counts)).cpu()
        if self.n_labels:
            counts = rows.bincount(minlength=len(means))
            share = counts.double() / (earlier_counts + counts)
            means = grown(self.means.cpu().double(), len(means)).lerp(means, share[:, None])
        self._store(means=means)

    def _follow_drift(self, old: Tensor, new: Tensor, is_stored: Tensor) -> None:
        self._store(means=Drift.fit(old, new, is_stored).apply(self.means.cpu().double()))

    def _scores(self, features: Tensor) -> Tensor:
        return F.linear(unit_length(features), unit_length(self.means.to(features)))


def unit_length(rows: Tensor) -> Tensor:
    """Scale each row to length 1. A row of zeros stays as it is."""
    return F.normalize(rows, eps=torch.finfo(rows.dtype).tiny)
