"""The corrected head as a module for any training loop. docs/er-keep.md explains the method."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.base import UNSEEN, Classifier, check_count
from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.classifiers.drift import Drift
from nc_extension.classifiers.fitting import fit_rows
from nc_extension.classifiers.quadratic import QuadraticHead, head_of
from nc_extension.classifiers.sampling import Mixture
from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.errors import InputError, warn
from nc_extension.measure.samples import Samples

RANK = 16

NARROW = 8
"""With fewer features, recipe 2 loses up to 8 points when they drift. This and the next constants
follow from the held-out accuracies in benchmarks/corrected_recipes.csv."""
FEW_SAMPLES, MANY_FEATURES = 10, 32
"""With fewer samples a class and at least this many features, recipe 2 loses up to 4 points."""

WIDE = 128
"""With this many features or more, the drift map fits the stored samples too, so it is trusted."""
DOUBTFUL, DOUBTFUL_HALF_TRUST = 0.05, 5
"""Once a drift map has missed more than the DOUBTFUL share of the variance, stored samples are
trusted sooner: DOUBTFUL_HALF_TRUST of them count as much as a class's corrected statistics."""
UNRELIABLE = 0.25
"""The user is warned if a drift map has missed more than this and a class has no stored sample."""
HANDOVER, LATE_HANDOVER = (0.1, 0.4), (0.44, 0.45)
"""Between these shares of missed variance, the trained head's part in `blend_with` grows from 0
to 1. LATE_HANDOVER is for a head that has forgotten the old classes, since a blend with it would
lose them too. All the limits on the missed variance were chosen on held-out training data of
`digits`, `fashion-mnist` and `cifar100-cpu`."""


class CorrectedClassifier(Classifier):
    """A classifier that remembers each class as a Gaussian, and corrects it for feature drift.

    This is the corrected head of `er_keep` (see docs/er-keep.md), and it works on features that
    any method has trained. Call `update` at the end of each task, and call the classifier itself
    for logits. An update corrects the old classes' statistics with an affine map from the
    previous features to the new ones, and then fits a head to synthetic features of every class.
    The classifier stores no samples and has no parameters to train.

    `load_state_dict` works on a new classifier, whatever the number of classes. It takes over the
    saved recipe, rank and precision. `torch.load` reads the state with its default arguments.
    Casting the classifier, or a model that holds it, never lowers the precision of its statistics.

    Args:
        n_features: The number of features, d. If it is left out, the first update or the loaded
            state decides it.
        rank: The number of principal axes that each class keeps, beside a covariance that all
            classes share.
        equal_shares: Whether real samples make up half of the synthetic features. By default
            their share grows with their number. Either way, they are used only if every class
            has some.
        recipe: 1 gives a linear head. 2 gives a quadratic one, which adds half of each class's
            log-density to its logit, and a bonus that grows with the drift that the class has been
            corrected for. If it is left out, the first update chooses the one that tends to be
            more accurate. That is 2, unless there are under 8 features, or under 10 samples a
            class for 32 features or more, or `rank` is 0.

    Attributes:
        recipe: The recipe in use, or `None` until an update or a loaded state has decided it.

    Example:
        >>> classifier = CorrectedClassifier(2)
        >>> classifier.update(torch.tensor([[0.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1]))
        >>> previous = torch.tensor([[0.0, 4.0], [0.0, 5.0], [4.0, 4.0]])
        >>> classifier.update(previous + 10, torch.tensor([2, 2, 3]), previous)  # all moved by 10
        >>> classifier(torch.tensor([[10.0, 10.0], [14.0, 10.0]])).argmax(1).tolist()
        [0, 1]
    """

    weight: Tensor  # (K, d), a row for each (task, label) cell
    bias: Tensor  # (K,)
    means: Tensor
    covariance: Tensor
    axes: Tensor
    rank: Tensor
    equal_shares: Tensor
    drift_error: Tensor
    """The largest share of the variance that a drift map has missed. It stays 0 if d ≥ 128."""
    squares: Tensor
    """The (K, rank, d + 1) quadratic part of the scores. Only recipe 2 has it."""
    missed: Tensor
    """The (K,) summed shares of variance that each cell's drift maps missed, in recipe 2 only."""

    def __init__(
        self,
        n_features: int | None = None,
        rank: int = RANK,
        *,
        equal_shares: bool = False,
        recipe: int | None = None,
    ) -> None:
        super().__init__(n_features)
        check_count(rank, "rank", least=0)
        if recipe not in (None, 1, 2):
            raise InputError(f"recipe must be 1 or 2, not {recipe!r}")
        d = n_features or 0
        self._register(weight=(0, d), bias=(0,), means=(0, d), covariance=(d, d))
        self._register(axes=(0, 0, d), drift_error=())
        self._given_recipe = recipe
        self._set_recipe(recipe)
        self.register_buffer("rank", torch.tensor(rank))
        self.register_buffer("equal_shares", torch.tensor(equal_shares))

    @property
    def statistics(self) -> ClassStatistics:
        """The means, principal axes and shared covariance of the classes so far."""
        return ClassStatistics.held_by(self)

    @statistics.setter
    def statistics(self, statistics: ClassStatistics) -> None:
        self._store(**vars(statistics))

    def forward(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Return each sample's logit for each label.

        Where several tasks share a label, the label's probability is the sum over those tasks.

        Args:
            features: The (n, d) features, on any device.
            tasks: The (n,) task of each sample, counted from 0. If it is given, only the classes
                of a sample's own task compete, as in TIL.

        Returns:
            The (n, largest label so far + 1) logits, on the features' device. A label that has not
            been learned gets −10,000.
        """
        return self._checked_logits(features, tasks)

    def _logits(self, features: Tensor, tasks: Tensor | None) -> Tensor:
        logits = self._head().logits(features, tasks)
        return logits.masked_fill(logits == torch.finfo(logits.dtype).min, UNSEEN)

    @torch.no_grad()
    def blend_with(self, weight: Tensor, bias: Tensor | None, *, knows_old_classes: bool) -> None:
        """Blend in your trained head, to the extent that the correction for drift has failed.

        Call it after an update. The correction can fail when there are few features (see "Narrow
        features" in docs/er-keep.md). With 128 features or more, this call changes nothing. With
        very light replay in CIL, leave the call out, since the trained head is then the weaker.

        Args:
            weight: The (labels, d) weight of the trained head, indexed by label.
            bias: Its (labels,) bias, or `None`.
            knows_old_classes: Whether the trained head can still predict earlier tasks' classes.
                Give `False` in CIL with no buffer.
        """
        if weight.ndim != 2 or len(weight) < self.n_labels or weight.shape[1] != self.n_features:
            raise InputError(
                f"weight has shape {tuple(weight.shape)}; give a row of {self.n_features} features "
                f"for each of {self.n_labels} labels"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise InputError(f"bias has shape {tuple(bias.shape)}; give ({len(weight)},) or None")
        start, end = HANDOVER if knows_old_classes else LATE_HANDOVER
        share = min((float(self.drift_error) - start) / (end - start), 1)
        if share <= 0:
            return
        if share == 1:
            warn(
                f"The drift of {self.n_features} features is too far from linear to be corrected, "
                "so the corrected head takes the trained head's rows."
            )
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        weight, bias = (trained.cpu().to(self.weight)[self.labels] for trained in (weight, bias))
        self._store(**self._head().blended(weight, bias, share).tensors())

    def as_head(self, *, multi_head: bool = False) -> CorrectedHead:
        """Return the fitted head without the class statistics, in the form that a run saves.

        Args:
            multi_head: Whether only the classes of a sample's own task compete, as in TIL.

        Returns:
            A `CorrectedHead` on the CPU.
        """
        tensors = {name: value.cpu() for name, value in self._head().tensors().items()}
        return head_of(tensors, multi_head=multi_head)

    def linear_rows(self) -> tuple[Tensor, Tensor] | None:
        sums_over_cells = len(self.labels.unique()) < len(self.labels)
        if sums_over_cells or self.recipe == 2:
            return None
        return self.labels, torch.column_stack([self.weight, self.bias])

    def _head(self) -> CorrectedHead:
        names = [item.name for item in fields(CorrectedHead) if hasattr(self, item.name)]
        return head_of({name: getattr(self, name) for name in names}, multi_head=False)

    def _update(
        self,
        observed: Samples,
        previous: Tensor | None,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        if self.recipe is None:
            self._set_recipe(_more_accurate_recipe(observed, int(self.rank)))
        statistics, missed_now = self._updated_statistics(observed, previous)
        mixture = Mixture(statistics, observed, equal_shares=bool(self.equal_shares))
        if self.drift_error > DOUBTFUL:
            mixture = Mixture(statistics, observed, DOUBTFUL_HALF_TRUST)
        weight, bias = fit_rows(mixture, generator, device)
        head = CorrectedHead(weight, bias, statistics.labels, statistics.tasks, multi_head=False)
        if self.recipe == 2:
            missed = F.pad(self.missed.cpu() + missed_now, (0, len(bias) - len(self.missed)))
            head = QuadraticHead.extending(head, mixture, missed)
            self._store(missed=missed)
        self._store(**vars(statistics) | head.tensors())

        if self.drift_error > UNRELIABLE and not all(map(len, statistics.rows_by_cell(observed))):
            warn(
                f"With only {self.n_features} features, the drift can't be corrected reliably, "
                "so the corrected head may lose old classes. Store a few samples of each class, "
                "or use more features."
            )

    def _set_recipe(self, recipe: int | None) -> None:
        """Register the tensors that only recipe 2 has. They tell the recipe of a saved state."""
        self.recipe = recipe
        if recipe == 2:
            self._register(self.means.dtype, squares=(0, 0, self.means.shape[1] + 1), missed=(0,))
        elif hasattr(self, "squares"):
            del self.squares, self.missed

    def _updated_statistics(
        self, observed: Samples, previous: Tensor | None
    ) -> tuple[ClassStatistics, float]:
        """Return the past classes' corrected statistics, followed by the new classes'.

        The second value is the share of the features' variance that the drift map missed.
        """
        task = int(observed.tasks.max())
        new = ClassStatistics.of(observed[observed.tasks == task], int(self.rank))
        new = new.padded(_n_axes(int(self.rank), bool(self.equal_shares)))
        if task == 0:
            return new, 0.0
        if previous is None:
            return self.statistics.joined(new), 0.0
        drift = Drift.fit(previous, observed.features, observed.tasks < task)
        missed = drift.unexplained(observed.features)
        if observed.features.shape[1] < WIDE:
            self.drift_error = self.drift_error.clamp(min=missed)
        past = self.statistics.corrected_for(drift)
        if self.drift_error > DOUBTFUL:
            past = _moved_to_stored(past, observed, drift.apply(previous.double()))
        return past.joined(new), missed

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        if (means := state_dict.get(f"{prefix}means")) is not None:
            self._check_saved_width(means)
            saved = 1 if len(means) else None  # a state that has learned nothing leaves it open
            if f"{prefix}squares" in state_dict:
                saved = 2
            if saved and self._given_recipe not in (None, saved):
                raise InputError(
                    f"the saved classifier has recipe {saved} and this one {self.recipe}; load it "
                    f"into CorrectedClassifier(recipe={saved}), or give no recipe"
                )
            self._set_recipe(saved or self._given_recipe)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)


def _moved_to_stored(past: ClassStatistics, observed: Samples, expected: Tensor) -> ClassStatistics:
    """Move each mean by what the drift map, which gave `expected`, misses on its stored samples.

    A narrow map has too few weights to fit both the new task and the old classes, so it puts their
    means in the wrong places.
    """
    means = past.means.clone()
    for cell, rows in enumerate(past.rows_by_cell(observed)):
        if len(rows):
            means[cell] += (observed.features[rows] - expected[rows]).mean(0)
    return replace(past, means=means)


def _more_accurate_recipe(first_task: Samples, rank: int) -> int:
    n_samples, d = first_task.features.shape
    has_few_samples = n_samples < FEW_SAMPLES * len(first_task.labels.unique())
    lacks_shapes = rank == 0 or (has_few_samples and d >= MANY_FEATURES)
    return 1 if d < NARROW or lacks_shapes else 2


def _n_axes(rank: int, equal_shares: bool) -> int:
    """Return how many axes are stored per class, counting those that are only padding.

    This sets how many random numbers a draw takes. It stays the same below the default rank, so
    that an ablation of the axes changes nothing else.
    """
    return rank if equal_shares else max(rank, RANK)
