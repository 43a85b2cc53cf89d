"""A network's head that has trained rows during a task, and corrected ones once it has ended."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nc_extension.classifiers.base import UNSEEN
from nc_extension.classifiers.corrected import RANK, n_axes
from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.classifiers.predictor import set_rows
from nc_extension.classifiers.quadratic import sum_of_squares
from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.measure.samples import Cells


class KeptHead(nn.Linear):
    """The head of `er_keep`, which also holds the class statistics.

    Everything is kept in tensors of fixed shapes, so it is saved with the network's weights.
    There is a row for every (task, label) cell, in the cells' order. Outside DIL a cell is a
    class, and this is a plain linear layer. In DIL a label's probability is the sum over its
    cells, and its row of `weight` is the mean of their rows.
    """

    corrected: Tensor  # () whether the task has ended
    trained_rows: Tensor  # (labels, d + 1), set aside until the next task; the bias comes last
    cell_rows: Tensor  # (cells, d + 1)
    means: Tensor  # (cells, d)
    axes: Tensor  # (cells, rank, d)
    covariance: Tensor  # (d, d)

    def __init__(self, trained: nn.Linear, cells_per_label: int, rank: int = RANK) -> None:
        labels, d = trained.weight.shape
        super().__init__(d, labels)
        self.weight, self.bias = trained.weight, trained.bias
        self.mixes_rows = cells_per_label > 1
        zeros, cells = trained.weight.new_zeros, cells_per_label * labels
        self.register_buffer("corrected", zeros((), dtype=torch.bool))
        self.register_buffer("trained_rows", zeros(labels, d + 1))
        self.register_buffer("cell_rows", F.pad(zeros(cells, d), (0, 1), value=UNSEEN))
        self.register_buffer("means", zeros(cells, d))
        self.register_buffer("axes", zeros(cells, n_axes(rank), d))
        self.register_buffer("covariance", zeros(d, d))

    def forward(self, features: Tensor) -> Tensor:
        logits = super().forward(features)
        if self.training or not self.mixes_rows:
            return logits
        return self._once_corrected(self._cell_scores(features), logits)

    def _cell_scores(self, features: Tensor) -> Tensor:
        return F.linear(features, self.cell_rows[:, :-1], self.cell_rows[:, -1])

    def _once_corrected(self, cell_scores: Tensor, trained_logits: Tensor) -> Tensor:
        mixed = cell_scores.unflatten(1, (-1, self.out_features)).logsumexp(1)
        return torch.where(self.corrected, mixed, trained_logits)

    @torch.no_grad()
    def adopt(self, head: CorrectedHead, statistics: ClassStatistics) -> None:
        """Predict by `head` from now on, and keep the statistics that it was fitted to."""
        cells, labels = len(head.bias), self.out_features
        self.means[:cells].copy_(statistics.means.float())
        self.axes[:cells].copy_(statistics.axes.float())
        self.covariance.copy_(statistics.covariance.float())
        self.trained_rows.copy_(torch.column_stack([self.weight, self.bias]))
        self.cell_rows[:cells].copy_(torch.column_stack([head.weight, head.bias]).float())
        # In DIL each task so far has a row for every label. Elsewhere there is one set of rows.
        n_sets = max(cells // labels, 1)
        set_rows(self, self.cell_rows[: n_sets * labels].view(n_sets, labels, -1).mean(0))
        self.corrected.fill_(True)

    @torch.no_grad()
    def reopen(self) -> None:
        """Put the trained rows back, so that training can continue."""
        if self.corrected.cpu():
            set_rows(self, self.trained_rows)
            self.corrected.fill_(False)

    def statistics_before(self, task: int, cells: Cells) -> ClassStatistics:
        """Return the statistics of the tasks before `task`. `cells` are those of all tasks."""
        n = int((cells.tasks < task).sum())
        kept = (self.means[:n], self.covariance, self.axes[:n])
        means, covariance, axes = (tensor.cpu().double() for tensor in kept)
        return ClassStatistics(means, covariance, cells.labels[:n], cells.tasks[:n], axes)


class QuadraticKeptHead(KeptHead):
    """The head of recipe 2, which adds a sum of squares to each score once a task has ended."""

    squares: Tensor  # (cells, rank, d + 1)

    def __init__(self, trained: nn.Linear, cells_per_label: int, rank: int = RANK) -> None:
        super().__init__(trained, cells_per_label, rank)
        self.register_buffer("squares", F.pad(torch.zeros_like(self.axes), (0, 1)))

    def forward(self, features: Tensor) -> Tensor:
        logits = F.linear(features, self.weight, self.bias)
        if self.training:
            return logits
        scores = self._cell_scores(features) + sum_of_squares(features, self.squares)
        return self._once_corrected(scores, logits)

    @torch.no_grad()
    def adopt(self, head: CorrectedHead, statistics: ClassStatistics) -> None:
        super().adopt(head, statistics)
        assert head.squares is not None
        self.squares[: len(head.squares)].copy_(head.squares.float())
