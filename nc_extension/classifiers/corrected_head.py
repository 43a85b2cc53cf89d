"""The fitted corrected head, which does all of its scoring. A run saves it, too."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.errors import InputError
from nc_extension.measure.chunks import in_chunks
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
        return in_chunks(self._probabilities, features, tasks)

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
        return in_chunks(
            lambda rows, own: self._probabilities(rows, own).argmax(1), features, tasks
        )

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def logits(self, features: Tensor, tasks: Tensor | None) -> Tensor:
        # This works on the features' device and in their precision. A label that does not compete
        # gets the lowest finite number.
        with full_precision():
            scores = self._cell_scores(features)
        lowest = torch.finfo(scores.dtype).min
        if tasks is not None:
            is_foreign = tasks.to(scores.device)[:, None] != self.tasks.to(scores.device)
            scores = scores.masked_fill(is_foreign, lowest)
        logits = scores.new_full((scores.shape[0], max(self.labels.tolist()) + 1), lowest)
        return _summed_by_label(scores, self.labels.to(scores.device), logits)

    def blended(self, weight: Tensor, bias: Tensor, share: float) -> Self:
        # `weight` and `bias` are a linear head's, with a row for each cell.
        weight, bias = self.weight.lerp(weight, share), self.bias.lerp(bias, share)
        return replace(self, weight=weight, bias=bias)

    def _probabilities(self, features: Tensor, tasks: Tensor | None) -> Tensor:
        if self.multi_head and tasks is None:
            raise InputError("this head was trained in TIL; give each sample's task as tasks=")
        return self.logits(features.to(self.weight), tasks if self.multi_head else None).softmax(1)

    def _cell_scores(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight.to(features), self.bias.to(features))


def _summed_by_label(scores: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
    """Put the log-sum-exp of each label's cells, from (n, K) scores, into its column of logits."""
    columns = labels.expand_as(scores)
    best = logits.scatter_reduce(1, columns, scores.detach(), "amax", include_self=False)
    total = torch.zeros_like(best).scatter_add(1, columns, (scores - best.gather(1, columns)).exp())
    return best + total.where(total > 0, 1).log()
