"""The head that a run saves as corrected_head.safetensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.classifiers.quadratic import sum_of_squares
from nc_extension.errors import InputError


@dataclass(frozen=True)
class CorrectedHead:
    """One row for each (task, label) cell. In DIL, a label's probability sums over its cells."""

    weight: Tensor  # (K, d)
    bias: Tensor  # (K,)
    labels: Tensor  # (K,)
    tasks: Tensor  # (K,)
    multi_head: bool
    squares: Tensor | None = None  # (K, rank, d + 1)
    """In recipe 2, cell k's score has ‖squares[k] · (x, 1)‖² added. Otherwise it is linear."""

    def probabilities(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """The softmax of the scores, summed over each label's cells: (n, d) to (n, labels).

        A multi-head (TIL) model needs each sample's task, (n,).

        >>> ids = torch.arange(2)
        >>> head = CorrectedHead(torch.eye(2), torch.zeros(2), ids, 0 * ids, multi_head=False)
        >>> head.probabilities(torch.ones(1, 2)).tolist()
        [[0.5, 0.5]]
        """
        scores = features.to(self.weight) @ self.weight.T + self.bias
        if self.squares is not None:
            scores += sum_of_squares(features.to(self.squares), self.squares)
        if self.multi_head:
            if tasks is None:
                raise InputError("this head was trained in til; give each sample's task")
            scores = scores.masked_fill(
                tasks.to(self.tasks.device)[:, None] != self.tasks, -torch.inf
            )
        total = scores.new_zeros(len(scores), int(self.labels.max()) + 1)
        return total.index_add_(1, self.labels, scores.softmax(1))

    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """(n,) the label of the greatest probability.

        >>> ids = torch.arange(2)
        >>> head = CorrectedHead(torch.eye(2), torch.zeros(2), ids, 0 * ids, multi_head=False)
        >>> head.predict(torch.tensor([[0.0, 3.0]])).tolist()
        [1]
        """
        return self.probabilities(features, tasks).argmax(1)
