"""The head that a run saves as corrected_head.safetensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.classifiers.quadratic import sum_of_squares
from nc_extension.errors import InputError
from nc_extension.measure.device import full_precision


@dataclass(frozen=True)
class CorrectedHead:
    """A fitted corrected head, which predicts labels from features.

    `load_corrected_head` returns one. It has a row for each of K cells, where a cell is a
    (task, label) pair. Outside DIL a cell is simply a class. In DIL a label has a cell in each
    task, and its probability is the sum over them.

    Attributes:
        weight: The (K, d) weights.
        bias: The (K,) biases.
        labels: The (K,) label of each row.
        tasks: The (K,) task of each row.
        multi_head: Whether only the classes of a sample's own task compete, as in TIL.
        squares: The (K, rank, d + 1) quadratic part of recipe 2, or `None` for a linear head.
            It adds ‖squares[k] · (x, 1)‖² to the score of cell k.
    """

    weight: Tensor  # (K, d)
    bias: Tensor  # (K,)
    labels: Tensor  # (K,)
    tasks: Tensor  # (K,)
    multi_head: bool
    squares: Tensor | None = None  # (K, rank, d + 1)

    def probabilities(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Return each sample's probability of each label.

        This is the softmax of the cells' scores, summed over the cells of each label.

        Args:
            features: The (n, d) features.
            tasks: The (n,) task of each sample, counted from 0. A run in TIL needs it, and other
                runs ignore it.

        Returns:
            The (n, largest label + 1) probabilities, on the head's device.

        Example:
            >>> ids = torch.arange(2)
            >>> head = CorrectedHead(torch.eye(2), torch.zeros(2), ids, 0 * ids, multi_head=False)
            >>> head.probabilities(torch.ones(1, 2)).tolist()
            [[0.5, 0.5]]
        """
        with full_precision():
            scores = features.to(self.weight) @ self.weight.T + self.bias
            if self.squares is not None:
                scores += sum_of_squares(features.to(self.squares), self.squares)
        if self.multi_head:
            if tasks is None:
                raise InputError("this head was trained in TIL; give each sample's task as tasks=")
            scores = scores.masked_fill(
                tasks.to(self.tasks.device)[:, None] != self.tasks, -torch.inf
            )
        total = scores.new_zeros(len(scores), int(self.labels.max()) + 1)
        return total.index_add_(1, self.labels, scores.softmax(1))

    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Return the most probable label of each sample.

        Args:
            features: The (n, d) features.
            tasks: The (n,) task of each sample, counted from 0. A run in TIL needs it, and other
                runs ignore it.

        Returns:
            The (n,) labels, on the head's device.

        Example:
            >>> ids = torch.arange(2)
            >>> head = CorrectedHead(torch.eye(2), torch.zeros(2), ids, 0 * ids, multi_head=False)
            >>> head.predict(torch.tensor([[0.0, 3.0]])).tolist()
            [1]
        """
        return self.probabilities(features, tasks).argmax(1)
