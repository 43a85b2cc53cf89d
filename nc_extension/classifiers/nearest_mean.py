"""The nearest class mean, by cosine."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.closed_form import ClosedFormClassifier, grown
from nc_extension.classifiers.drift import Drift
from nc_extension.measure.moments import group_means


class NearestMeanClassifier(ClosedFormClassifier):
    """A classifier that picks the class whose mean feature is nearest by cosine.

    A class's score is the cosine between the sample's features and the class's mean, as in
    SimpleCIL (Zhou et al.).

    Call `update` at the end of each task, and call the classifier itself for scores. It stores no
    samples and has no parameters to train. `load_state_dict` works on a new classifier, whatever
    the number of classes, and takes over the saved precision.

    Args:
        n_features: The number of features, d. If it is left out, the first update or the loaded
            state decides it.

    Example:
        >>> classifier = NearestMeanClassifier(2)
        >>> classifier.update(torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 0]))
        >>> classifier.update(torch.tensor([[0.0, 9.0]]), torch.tensor([1]))
        >>> classifier(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
    """

    means: Tensor  # (L, d)

    def __init__(self, n_features: int | None = None) -> None:
        super().__init__(n_features)
        self._register(means=(0, n_features or 0))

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
