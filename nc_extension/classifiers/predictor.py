"""Makes a network's linear head return a classifier's scores once a task has ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nc_extension.classifiers.base import UNSEEN, Classifier


class Predictor(nn.Module):
    """A classifier that is attached to a linear head, as the head's `predictor`.

    Between `take_over` and `hand_back`, the head returns the classifier's scores.

    The classifier is saved and loaded with the network, but it is not a submodule. It may be large
    and in float64, so it stays on the CPU, and is not copied when the weights are.
    """

    classifier: Classifier

    def __init__(self, name: str, classifier: Classifier) -> None:
        super().__init__()
        self.name, vars(self)["classifier"] = name, classifier
        self._trained_rows = torch.empty(0)
        """The head's (labels, d + 1) trained rows, bias last, while they are set aside."""

    @classmethod
    def install(cls, head: nn.Linear, name: str, classifier: Classifier) -> "Predictor":
        """Attach the classifier of this name to the head, and return its predictor."""
        head.predictor = predictor = cls(name, classifier)
        head.register_forward_hook(_answer)
        return predictor

    @property
    def has_taken_over(self) -> bool:
        return bool(len(self._trained_rows))

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Spare the classifier's scores in this block, in which nobody reads the head's output."""
        rows, self._trained_rows = self._trained_rows, torch.empty(0)
        try:
            yield
        finally:
            self._trained_rows = rows

    def trained_head(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that are set aside."""
        return self._trained_rows[:, :-1], self._trained_rows[:, -1]

    @torch.no_grad()
    def take_over(self, head: nn.Linear) -> None:
        """Set the trained rows aside, and let the classifier predict.

        The rows of a linear classifier are copied into the head, so that NC3 can read them.
        """
        self._trained_rows = torch.column_stack([head.weight, head.bias]).cpu()
        rows = torch.zeros_like(self._trained_rows)
        if linear := self.classifier.linear_rows():
            labels, own_rows = linear
            rows[labels] = own_rows.to(rows)
        _set_rows(head, rows)

    @torch.no_grad()
    def hand_back(self, head: nn.Linear) -> None:
        """Put the trained rows back, so that the head predicts by itself again."""
        if self.has_taken_over:
            _set_rows(head, self._trained_rows)
            self._trained_rows = torch.empty(0)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *_: Any) -> None:
        destination.update(self.classifier.state_dict(prefix=f"{prefix}classifier."))
        destination[f"{prefix}trained_rows"] = self._trained_rows

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self.classifier._load_from_state_dict(state, f"{prefix}classifier.", *arguments)
        self._trained_rows = state.get(f"{prefix}trained_rows", self._trained_rows).cpu().clone()


def _answer(head: Any, inputs: tuple[Tensor], trained_logits: Tensor) -> Tensor:
    if not head.predictor.has_taken_over:
        return trained_logits
    scores = head.predictor.classifier(*inputs)
    return F.pad(scores, (0, head.out_features - scores.shape[1]), value=UNSEEN)


def _set_rows(head: nn.Linear, rows: Tensor) -> None:
    """Overwrite a head with (labels, d + 1) rows, whose last column is the bias."""
    head.weight.copy_(rows[:, :-1])
    head.bias.copy_(rows[:, -1])
