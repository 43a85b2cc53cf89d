"""RanPAC's two classifiers: ridge regression on the features, or on a random expansion of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.base import OVERFLOW, check_count
from nc_extension.classifiers.closed_form import ClosedFormClassifier, grown
from nc_extension.classifiers.drift import Drift
from nc_extension.classifiers.ridge_regression import (
    gram_matrix,
    held_out_errors,
    ridge_weights,
    rounding_error,
    usable_penalties,
)
from nc_extension.classifiers.task_samples import checked_features
from nc_extension.errors import InputError

FITTED_SHARE = 0.8
FEW_SHOTS = 5
"""With no more samples a class, the held-out classes are hardly fitted, and λ can't be chosen."""
LARGE_TASK = 1000
"""The choice of a task with this many samples is never overruled, as in RanPAC's protocol."""
TYPICAL = 0.3
"""Where no task can choose λ, it is this share of the inputs' total variance. On held-out
embeddings of images and text, that came within a few points of the best λ."""
NEGLIGIBLE, AMPLE = 0.03, 4
"""A λ below the NEGLIGIBLE share of the typical one fits the noise, unless there are AMPLE samples
for each input. A small task does not show that: the harm is greatest at one sample an input."""


class RidgeClassifier(ClosedFormClassifier):
    """A classifier that fits ridge regression to one-hot labels, with no bias.

    This follows RanPAC (McDonnell et al., 2023). With a task's features as the rows of F, and its
    one-hot labels as Y, it sums G = FᵀF and C = FᵀY over the tasks. Its weights W solve

        (G + λI) W = C.

    After each task, λ is chosen from the powers of ten from 1e-8 to 1e8. The choice has the least
    squared error on a random 20% of that task, when fitted to the other 80%.

    A task with five samples a class or fewer can't make that choice, and keeps the earlier λ. If
    all the tasks were that small, λ is 0.3 of the features' total variance. That value also
    replaces an extreme choice by a task of under 1,000 samples.

    Call `update` at the end of each task, and call the classifier itself for scores. It stores no
    samples and has no parameters to train. `load_state_dict` works on a new classifier, whatever
    the number of classes, and takes over the saved precision.

    It holds float64, which Apple's `mps` lacks. Leave it on the CPU there: it takes features from
    any device.

    Args:
        n_features: The number of features, d. If it is left out, the first update or the loaded
            state decides it.
        always_search: Whether every task chooses λ, however small it is, as in RanPAC's code. A
            loaded state decides this too.

    Attributes:
        penalty: The latest λ, as a scalar tensor.

    Example:
        >>> classifier = RidgeClassifier(2)
        >>> classifier.update(torch.tensor([[1.0, 0.0]]).repeat(9, 1), torch.tensor([0] * 9))
        >>> classifier.update(torch.tensor([[1.0, 1.0]]).repeat(9, 1), torch.tensor([1] * 9))
        >>> classifier(torch.tensor([[3.0, 1.0]])).round(decimals=3)
        tensor([[2., 1.]])
    """

    WIDTH_FROM = "weight"
    PRECISION = torch.float64

    gram: Tensor  # (width, width), G
    sums: Tensor  # (L, width), the transpose of C
    weight: Tensor  # (L, width)
    penalty: Tensor  # ()
    always_search: Tensor  # ()

    def __init__(self, n_features: int | None = None, *, always_search: bool = False) -> None:
        super().__init__(n_features)
        d = n_features or 0
        self._register(self.PRECISION, gram=(0, 0), sums=(0, 0), weight=(0, d), penalty=())
        self.register_buffer("always_search", torch.tensor(bool(always_search)))

    def linear_rows(self) -> tuple[Tensor, Tensor] | None:
        return self.classes, F.pad(self.weight, (0, 1))

    def _learn(
        self, features: Tensor, rows: Tensor, earlier_counts: Tensor, generator: torch.Generator
    ) -> None:
        order = torch.randperm(len(rows), generator=generator)
        features = features[order.to(features.device)]
        self._start(features.shape[1], generator)
        inputs = self._expand(features.to(torch.promote_types(self.gram.dtype, torch.float32)))
        targets = F.one_hot(rows[order], len(earlier_counts)).to(inputs)

        gram, sums = gram_matrix(inputs), targets.T @ inputs
        if self.n_labels:
            gram += self.gram.to(gram)
            sums += grown(self.sums.to(sums), len(sums))
        if not gram.diagonal().sum().isfinite():
            raise InputError(OVERFLOW)

        penalty = self._penalty(inputs, targets[:, rows.unique()], gram, sums, earlier_counts)
        del inputs
        weight, penalty = ridge_weights(gram, sums.T, penalty)
        self._store(gram=gram, sums=sums, weight=weight.T.contiguous())
        self._store(penalty=torch.tensor(penalty, dtype=torch.float64))

    def _penalty(
        self, inputs: Tensor, targets: Tensor, gram: Tensor, sums: Tensor, earlier_counts: Tensor
    ) -> float:
        """Choose λ from a task's shuffled inputs and one-hot targets, and all tasks' sums."""
        if self.always_search:
            return _searched_penalty(inputs, targets, gram)
        n_samples = len(inputs) + int(earlier_counts.sum())
        typical = _typical_penalty(gram, sums, n_samples)
        if len(inputs) <= FEW_SHOTS * targets.shape[1]:
            has_chosen = earlier_counts.max() > FEW_SHOTS
            return max(float(self.penalty), rounding_error(gram)) if has_chosen else typical

        penalty = _searched_penalty(inputs, targets, gram)
        fits_noise = penalty < NEGLIGIBLE * typical and n_samples < AMPLE * len(gram)
        fits_nothing = penalty > gram.trace()
        return typical if len(inputs) < LARGE_TASK and (fits_noise or fits_nothing) else penalty

    def _follow_drift(self, old: Tensor, new: Tensor, is_stored: Tensor) -> None:
        """Correct G and C through the class means and overall covariance that determine them."""
        drift, counts = Drift.fit(old, new, is_stored), self.counts.cpu()[:, None]
        sums, n = self.sums.cpu().double(), int(counts.sum())
        mean = sums.sum(0) / n
        covariance = self.gram.cpu().double() / n - torch.outer(mean, mean)
        variance = float(covariance.trace())
        mean, covariance = drift.apply(mean), drift.apply_to_covariance(covariance)
        if variance > 0:  # the next task may keep λ, which scales as the variance does
            self._store(penalty=self.penalty * float(covariance.trace()) / variance)
        self._store(
            gram=n * (covariance + torch.outer(mean, mean)),
            sums=counts * drift.apply(sums / counts),
        )

    def _scores(self, features: Tensor) -> Tensor:
        return F.linear(self._expand(features), self.weight.to(features.dtype).to(features.device))

    def _start(self, n_features: int, generator: torch.Generator) -> None:
        """Draw whatever `_expand` needs, if that has not been done."""

    def _expand(self, features: Tensor) -> Tensor:
        """Return what the regression is fitted to."""
        return features

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        """A state need not name the rule for λ. This classifier then keeps its own."""
        state_dict = {f"{prefix}always_search": self.always_search} | state_dict
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)


class RandomProjectionClassifier(RidgeClassifier):
    """A `RidgeClassifier` on a random expansion of the features, which is RanPAC's head.

    With the features as the rows of F, and a fixed standard normal matrix R, the regression is
    fitted to

        ReLU(F R).

    The first update draws R from its `generator`. The sums are in float32, as RanPAC's are, and
    take 400 MB at the default `n_random`. Updating, scoring and loading work as in
    `RidgeClassifier`.

    Args:
        n_features: The number of features, d. If it is left out, the first update or the loaded
            state decides it.
        n_random: The number of columns of R.
        projection: A (d, n_random) matrix of your own to use as R. `n_random` is then ignored.
        always_search: Whether every task chooses λ, however small it is, as in RanPAC's code.

    Attributes:
        penalty: The latest λ, as a scalar tensor.

    Example:
        >>> corners = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        >>> classifier = RandomProjectionClassifier(2, n_random=50)
        >>> classifier.update(corners.repeat(5, 1), torch.tensor([0, 0, 1, 1]).repeat(5))
        >>> classifier(corners).argmax(1).tolist()  # no straight line separates these
        [0, 0, 1, 1]
    """

    WIDTH_FROM = "projection"
    PRECISION = torch.float32

    projection: Tensor  # (n_random, d), the transpose of R
    offset: Tensor  # (n_random,), which is 0 unless the features have drifted

    def __init__(
        self,
        n_features: int | None = None,
        n_random: int = 10_000,
        *,
        projection: Tensor | None = None,
        always_search: bool = False,
    ) -> None:
        super().__init__(n_features, always_search=always_search)
        check_count(n_random, "n_random", least=1)
        self._n_random = n_random
        rows = torch.zeros(0, n_features or 0)
        if projection is not None:
            rows = checked_features(projection, "projection", None).T.contiguous()
            if n_features not in (None, rows.shape[1]):
                shape = tuple(projection.shape)
                raise InputError(f"projection has shape {shape}; give ({n_features}, n_random)")
        self.register_buffer("projection", rows.float())
        self._register(offset=(len(rows),))

    def linear_rows(self) -> None:
        return None

    def _follow_drift(self, old: Tensor, new: Tensor, is_stored: Tensor) -> None:
        """Change the projection so that it undoes the drift: sums of ReLUs can't be corrected."""
        back, projection = Drift.fit(new, old, is_stored), self.projection.cpu().double()
        offset = self.offset.cpu() + projection @ back.offset
        self._store(projection=projection @ back.matrix.T, offset=offset)

    def _start(self, n_features: int, generator: torch.Generator) -> None:
        if not len(self.projection):
            drawn = torch.randn(self._n_random, n_features, generator=generator)
            self._store(projection=drawn, offset=torch.zeros(self._n_random))

    def _expand(self, features: Tensor) -> Tensor:
        return F.linear(features, self.projection.to(features), self.offset.to(features)).relu_()


def _searched_penalty(inputs: Tensor, targets: Tensor, gram: Tensor) -> float:
    """Return the λ with the least error on the task's last rows, which is RanPAC's rule."""
    penalties = usable_penalties(gram)
    errors = held_out_errors(inputs, targets, int(FITTED_SHARE * len(inputs)), penalties)
    return penalties[int(errors.argmin())]


def _typical_penalty(gram: Tensor, sums: Tensor, n_samples: int) -> float:
    mean = sums.double().sum(0) / n_samples
    variance = float(gram.diagonal().double().sum() / n_samples - mean @ mean)
    return max(TYPICAL * variance, rounding_error(gram)) or 1.0
