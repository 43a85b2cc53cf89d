"""The shape of a classifier that is worked out from running sums. docs/frozen.md lists them."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.base import UNSEEN, Classifier, fitting_device
from nc_extension.measure.device import full_precision
from nc_extension.measure.samples import Cells


class ClosedFormClassifier(Classifier):
    """It has one row for each label. Tasks that share a label, as in DIL, pool their samples."""

    classes: Tensor  # (L,) the label of each row, in the order that they came
    counts: Tensor  # (L,) training samples so far

    def __init__(self, n_features: int | None) -> None:
        super().__init__(n_features)
        for name in ("classes", "counts"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))

    @torch.inference_mode(False)  # what is stored here must be usable in a backward pass
    @torch.no_grad()
    @full_precision()
    def update(
        self,
        features: Tensor,
        labels: Tensor,
        previous: Tensor | None = None,
        *,
        tasks: Tensor | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        """Learn a task that has just ended, from the (n, d) features of its training samples.

        `previous` holds the same rows' features under the network as the last update saw it, and
        corrects what is remembered for feature drift. Leave it out if the features are frozen.
        Rows with an earlier task's label are taken for stored samples. They help to measure the
        drift, and are not counted again.
        `tasks` gives each row's task, counted from 0. Only tasks that share labels need it.
        `generator` seeds any random choice, and torch's global random stream is left alone.
        `device` is the GPU to fit on, if the features are not on it.
        """
        observed, previous = self._checked_update(features, labels, previous, tasks)
        task = int(observed.tasks.max())
        is_stored = observed.tasks < task
        if task > 0 and previous is not None and not torch.equal(previous, observed.features):
            self._follow_drift(previous, observed.features, is_stored)

        new = observed[~is_stored]
        cells = Cells.of(new.labels, new.tasks)
        known = self.classes.cpu()
        classes = torch.cat([known, cells.labels[~torch.isin(cells.labels, known)]])
        rows = (cells.labels[:, None] == classes).byte().argmax(1)[cells.of_row]
        earlier_counts = grown(self.counts.cpu(), len(classes))
        self._learn(
            new.features.to(fitting_device(device or features.device)),
            rows,
            earlier_counts,
            generator or torch.Generator().manual_seed(task),
        )
        self._store(
            classes=classes,
            counts=earlier_counts + rows.bincount(minlength=len(classes)),
            labels=torch.cat([self.labels.cpu(), cells.labels]),
            tasks=torch.cat([self.tasks.cpu(), cells.tasks]),
        )

    def forward(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Return (n, largest label so far + 1) scores, on the features' device.

        The largest wins. They are not calibrated, so their softmax is no probability. Given each
        sample's task as (n,), only that task's classes compete, as in TIL.
        """
        features, tasks = self._checked_forward(features, tasks)
        with full_precision():
            scores = self._scores(features)
        logits = scores.new_full((len(scores), self.n_labels), UNSEEN)
        logits = logits.index_copy(1, self.classes.to(scores.device), scores)
        if tasks is None:
            return logits
        in_task = torch.zeros(int(self.tasks[-1]) + 1, self.n_labels, dtype=torch.bool)
        in_task[self.tasks.cpu(), self.labels.cpu()] = True
        return logits.masked_fill(~in_task.to(scores.device)[tasks], UNSEEN)

    @abstractmethod
    def _learn(
        self, features: Tensor, rows: Tensor, earlier_counts: Tensor, generator: torch.Generator
    ) -> None:
        """Add a task's samples. `rows` are their places in `earlier_counts`, which is (L,)."""

    @abstractmethod
    def _follow_drift(self, old: Tensor, new: Tensor, is_stored: Tensor) -> None:
        """Correct what is remembered, from two networks' features of the same samples."""

    @abstractmethod
    def _scores(self, features: Tensor) -> Tensor:
        """Return (n, L) scores."""


def grown(tensor: Tensor, n_rows: int) -> Tensor:
    """Append rows of zeros, up to this many."""
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, n_rows - len(tensor)))
