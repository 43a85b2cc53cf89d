"""The base class of the classifiers that are computed from running sums (see docs/frozen.md)."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.classifiers.base import UNSEEN, Classifier, fitting_device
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
        """Learn a task that has just ended, from the features of its training samples.

        If you have a buffer, add its rows to those of the task. Without `tasks`, a row with an
        earlier task's label counts as a stored sample, so a class can't come back as new data.
        Stored samples help to measure the feature drift, and are not counted again.

        Bad input raises `InputError` and changes nothing. An update never draws from torch's
        global random stream.

        Args:
            features: The (n, d) features of the task's training samples, computed in eval mode and
                without augmentation. They may be on any device.
            labels: The (n,) integer labels, each 0 or more.
            previous: The (n, d) features of the same samples under the network as it was at the
                last update. They are used to correct the statistics for feature drift. Leave them
                out for the first task, and whenever the features have not changed.
            tasks: The (n,) task of each sample, counted from 0. It is needed only where tasks
                share their labels, as in DIL.
            generator: The source of any random choice. The default is a new generator that is
                seeded with the task's number.
            device: The CUDA device to fit on. The default is the features' device. With any other
                kind of device, the fit runs on the CPU.
        """
        observed, previous = self._checked_update(features, labels, previous, tasks)
        task = int(observed.tasks.max())
        is_stored = observed.tasks < task
        generator = generator or torch.Generator().manual_seed(task)
        with self._all_or_nothing(generator):
            if task > 0 and previous is not None and not torch.equal(previous, observed.features):
                self._follow_drift(previous, observed.features, is_stored)
            self._add(observed[~is_stored], generator, fitting_device(device or features.device))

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
