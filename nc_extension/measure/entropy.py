"""The entropy of the head's predictions."""

import math

import torch
from torch import Tensor

from nc_extension.measure.population import Population
from nc_extension.measure.values import Undefined

NEGLIGIBLE = -700
"""A lower log-probability would give a denormal number, which is slow, or else 0 times infinity."""


def relative_entropy(logits: Tensor) -> Tensor:
    """Return the (n,) entropies of the softmax of (n, K) logits, divided by their maximum log K.

    >>> relative_entropy(torch.tensor([[0.0, 0.0], [0.0, -torch.inf]])).round(decimals=9).tolist()
    [1.0, 0.0]
    """
    log_p = logits.double().log_softmax(1).clamp(min=NEGLIGIBLE)
    return torch.linalg.vecdot(log_p.exp(), -log_p) / math.log(logits.shape[1])


def mean_entropy(part: Population) -> float:
    """Return the head's mean relative entropy on the training samples of some cells.

    In TIL, the samples of future tasks are scored by the current task's head.
    """
    snapshot = part.snapshot
    cells, train = snapshot.cells, snapshot.train
    rows, decoder = part.keep[cells.of_row], train.tasks.clamp(max=snapshot.current_task)
    total = train.features.new_zeros((), dtype=torch.float64)
    for tasks in snapshot.heads:
        own = rows & (decoder >= tasks[0]) & (decoder <= tasks[-1])
        labels = cells.labels[(cells.tasks >= tasks[0]) & (cells.tasks <= tasks[-1])].unique()
        labels = torch.cat([labels, snapshot.spare])
        if own.any() and len(labels) < 2:
            return Undefined("the head has one class")
        for logits in snapshot.logits_of(own, labels) if own.any() else ():
            total += relative_entropy(logits).sum().to(total.device)
    value = float(total) / int(rows.sum())
    return Undefined("the model gives a sample no finite logit") if math.isnan(value) else value
