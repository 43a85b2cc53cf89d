"""Quadratic discriminant analysis, from class statistics that are corrected for feature drift."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nc_extension.classifiers.base import UNSEEN, Classifier, check_count
from nc_extension.classifiers.drift import Drift
from nc_extension.classifiers.quadratic import QuadraticHead
from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.measure.samples import Samples

RANK = 64
OWN_SHARE, RIDGE = 0.3, 0.1
"""A class's covariance has this share of its own principal axes, and this share of the mean
variance added in every direction. The constants were chosen on held-out CIFAR-100."""
RESIDUAL_SHARE = 3.0
"""This multiple of what a drift map misses is added to the covariance. It is above 1 because the
map is fitted to the new classes, and misses more of the old ones."""


class QuadraticClassifier(Classifier):
    """A classifier that picks the class whose Gaussian gives the features the highest density.

    This is regularised discriminant analysis (Friedman, 1989). A class's covariance is the mean
    of all classes' covariances, moved part of the way towards its own principal axes. It stores
    rank · d numbers for a class, where `GaussianClassifier` needs d², and so it suits wide
    features. With `previous` features, an update corrects the old classes for drift.

    Call `update` at the end of each task, and call the classifier itself for scores. It stores no
    samples and has no parameters to train. `load_state_dict` works on a new classifier, whatever
    the number of classes, and takes over the saved rank and precision.

    Args:
        n_features: The number of features, d. If it is left out, the first update or the loaded
            state decides it.
        rank: The number of principal axes that each class keeps.

    Example:
        >>> classifier = QuadraticClassifier(2)
        >>> crossed = torch.tensor([[-3.0, 0.0], [3.0, 0.0], [0.0, -3.0], [0.0, 3.0]])
        >>> classifier.update(crossed, torch.tensor([0, 0, 1, 1]))  # both means are 0
        >>> classifier(torch.tensor([[2.0, 0.1], [0.1, 2.0]])).argmax(1).tolist()
        [0, 1]
    """

    means: Tensor  # (K, d), a row for each (task, label) cell
    covariance: Tensor
    axes: Tensor

    def __init__(self, n_features: int | None = None, rank: int = RANK) -> None:
        super().__init__(n_features)
        check_count(rank, "rank", least=0)
        d = n_features or 0
        self._register(means=(0, d), covariance=(d, d), axes=(0, rank, d))
        self._densities: QuadraticHead | None = None

    def forward(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Return each sample's log-probability of each label.

        Where several tasks share a label, its probability is the sum over those tasks.

        Args:
            features: The (n, d) features, on any device.
            tasks: The (n,) task of each sample, counted from 0. If it is given, only the classes
                of a sample's own task compete, as in TIL.

        Returns:
            The (n, largest label so far + 1) scores, on the features' device. A label that has not
            been learned, or that does not compete, gets −10,000.
        """
        return self._checked_logits(features, tasks)

    def _logits(self, features: Tensor, tasks: Tensor | None) -> Tensor:
        assert self._densities is not None
        scores = self._densities.logits(features, tasks)
        competes = scores != torch.finfo(scores.dtype).min
        return scores.log_softmax(1).clamp(min=UNSEEN / 2).where(competes, UNSEEN)

    def _update(
        self,
        observed: Samples,
        previous: Tensor | None,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        task = int(observed.tasks.max())
        statistics = ClassStatistics.of(observed[observed.tasks == task], self.axes.shape[1])
        if task > 0:
            past = ClassStatistics.held_by(self)
            if previous is not None:
                drift = Drift.fit(previous, observed.features, observed.tasks < task)
                past = past.corrected_for(replace(drift, residual_share=RESIDUAL_SHARE))
            statistics = past.joined(statistics)
        self._store(**vars(statistics))
        self._work_out_densities()

    def _work_out_densities(self) -> None:
        """They follow from the stored statistics alone, so a loaded state gives the same scores."""
        self._densities = None
        if len(self.means):
            statistics = ClassStatistics.held_by(self)
            self._densities = QuadraticHead.of_densities(statistics, OWN_SHARE, RIDGE)

    @torch.inference_mode(False)
    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._work_out_densities()
