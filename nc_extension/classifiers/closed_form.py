"""The base class of the classifiers that are computed from running sums (see docs/frozen.md)."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.base import UNSEEN, Classifier
from nc_extension.measure.device import full_precision
from nc_extension.measure.samples import Cells, Samples


class ClosedFormClassifier(Classifier):
    """A classifier that is computed from running sums, with one row of statistics per label.

    Tasks that share a label, as in DIL, pool their samples.
    """

    classes: Tensor  # (L,) the label of each row, in the order that they came
    counts: Tensor  # (L,) training samples so far

    def __init__(self, n_features: int | None) -> None:
        super().__init__(n_features)
        self._register(torch.long, classes=(0,), counts=(0,))

    def _update(
        self,
        observed: Samples,
        previous: Tensor | None,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        task = int(observed.tasks.max())
        is_stored = observed.tasks < task
        if task > 0 and previous is not None:
            self._follow_drift(previous, observed.features, is_stored)
        self._add(observed[~is_stored], generator, device)

    def forward(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Return each sample's score for each label. The largest score is the prediction.

        The scores are not calibrated, so their softmax is not a probability.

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
        with full_precision():
            scores = self._scores(features)
        logits = scores.new_full((len(scores), self.n_labels), UNSEEN)
        logits = logits.index_copy(1, self.classes.to(scores.device), scores)
        if tasks is None:
            return logits
        in_task = torch.zeros(int(self.tasks[-1]) + 1, self.n_labels, dtype=torch.bool)
        in_task[self.tasks.cpu(), self.labels.cpu()] = True
        return logits.masked_fill(~in_task.to(scores.device)[tasks], UNSEEN)

    def _add(self, new: Samples, generator: torch.Generator, device: torch.device) -> None:
        """Give each new label a row, and learn the task's own samples."""
        cells = Cells.of(new.labels, new.tasks)
        known = self.classes.cpu()
        classes = torch.cat([known, cells.labels[~torch.isin(cells.labels, known)]])
        rows = (cells.labels[:, None] == classes).byte().argmax(1)[cells.of_row]
        earlier_counts = grown(self.counts.cpu(), len(classes))
        self._learn(new.features.to(device), rows, earlier_counts, generator)
        self._store(
            classes=classes,
            counts=earlier_counts + rows.bincount(minlength=len(classes)),
            labels=torch.cat([self.labels.cpu(), cells.labels]),
            tasks=torch.cat([self.tasks.cpu(), cells.tasks]),
        )

    @abstractmethod
    def _learn(
        self, features: Tensor, rows: Tensor, earlier_counts: Tensor, generator: torch.Generator
    ) -> None:
        """Add a task's samples. `rows` holds each sample's index into the (L,) `earlier_counts`."""

    @abstractmethod
    def _follow_drift(self, old: Tensor, new: Tensor, is_stored: Tensor) -> None:
        """Correct the statistics for drift, from two networks' features of the same samples."""

    @abstractmethod
    def _scores(self, features: Tensor) -> Tensor:
        """Return (n, L) scores."""


def grown(tensor: Tensor, n_rows: int) -> Tensor:
    """Return the tensor with rows of zeros appended, so that it has `n_rows` rows."""
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, n_rows - len(tensor)))
