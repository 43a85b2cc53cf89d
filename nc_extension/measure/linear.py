"""Linear classifiers: the form that heads, probes and LDA share, and how they are scored."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nc_extension.measure.chunks import in_chunks
from nc_extension.measure.device import send
from nc_extension.measure.values import Metrics, mean_of_all


@dataclass(frozen=True)
class Linear:
    """A linear classifier whose rows each predict one label."""

    weight: Tensor  # (K, d)
    bias: Tensor  # (K,)
    labels: Tensor  # (K,) the label that each row stands for

    def scores(self, features: Tensor) -> Tensor:
        weight, bias = send(self.weight, features.device), send(self.bias, features.device)
        return features.to(weight.dtype) @ weight.T + bias

    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        best = in_chunks(lambda rows, _: self.scores(rows).argmax(1), features)
        return send(self.labels, features.device)[best]


def discriminant(means: Tensor, labels: Tensor, precision: Tensor | None = None) -> Linear:
    """Return the linear classifier that picks the nearest mean.

    With `precision` as Σ⁻¹, which defaults to the identity, it predicts the class c that minimises

        (x − μ_c)ᵀ Σ⁻¹ (x − μ_c).

    >>> nearest = discriminant(torch.tensor([[0.0], [4.0]]).double(), torch.tensor([7, 9]))
    >>> nearest.predict(torch.tensor([[1.9], [2.1]])).tolist()
    [7, 9]
    """
    origin = means.mean(0)  # keeps a large offset out of the products
    centred = means - origin
    weight = centred if precision is None else centred @ precision
    return Linear(weight, -(weight * centred).sum(1) / 2 - weight @ origin, labels)


def allowed_labels(scenario: str, task_labels: Tensor, current_task: int) -> Tensor:
    """Return the (tasks, labels) mask of the labels that compete for each task's samples.

    `task_labels` is the mask of the labels that occur in each task.
    """
    if scenario == "til":
        return task_labels
    return task_labels[: current_task + 1].any(0).expand_as(task_labels)


def spare_outputs(scenario: str, owned: Tensor | None, width: int) -> Tensor:
    """Return those of a head's `width` outputs that compete although they belong to no task.

    `owned` holds the labels of all tasks, or is None if that is every output. In TIL no such
    output competes, since a sample's task selects the classes.

    >>> spare_outputs("cil", torch.tensor([0, 1, 3]), 5).tolist()
    [2, 4]
    """
    outputs = torch.arange(width)
    if scenario == "til" or owned is None:
        return outputs[:0]
    return outputs[~torch.isin(outputs, owned)]


def restricted_argmax(scores: Tensor, allowed: Tensor, spare: Tensor | None = None) -> Tensor:
    """Return each row's best column, among those that `allowed` marks and the `spare` ones.

    A row in which all of those are −inf has no answer, and gets −1.
    """
    competes = F.pad(allowed, (0, scores.shape[1] - allowed.shape[1]))
    if spare is not None:
        competes = competes.index_fill(1, spare, True)
    best, columns = scores.masked_fill(~send(competes, scores.device), -torch.inf).max(1)
    return columns.masked_fill(best == -torch.inf, -1)


def with_overall(name: str, by_task: dict[int, float]) -> Metrics:
    """Return a metric's values by task, with their mean as the overall value."""
    overall: Metrics = {(name, None): mean_of_all(by_task.values(), "there is no task")}
    return overall | {(name, task): value for task, value in by_task.items()}
