"""Gives a readout the observed samples' features under the network of the last task's end.

Someone else's model may gain modules or change its attributes between tasks, so that its earlier
weights don't rebuild it. But each task's end reads the next task's samples too, and so their
features are remembered. Our own networks are rebuilt from their weights instead, which keeps
features out of their checkpoints, and a few remembered features check the result.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nc_extension.measure.device import take
from nc_extension.measure.samples import Samples
from nc_extension.measure.values import Undefined
from nc_extension.monitor.monitor import Monitor
from nc_extension.readouts.base import Weights

ROWS, FEATURES = "remembered.rows", "remembered.features"
"""The keys of the remembered training samples' indices, and of their features."""
CHECKED_ROWS = 16
NOTICEABLE = 0.02
"""Features count as changed if they have moved by this share of their spread."""
NOT_REBUILT = Undefined("the network of the last task's end can't be rebuilt")
BY_TASK = Undefined("the features depend on the task that is given, so no one map fits their drift")


@dataclass(frozen=True)
class ObservedFeatures:
    """The features of the observed samples at a task's end, now and one task earlier."""

    monitor: Monitor
    task: int
    observed: Tensor
    train: Samples
    """All the training samples, as they were read at this task's end."""
    rebuilds: bool
    """Whether the network is one of ours."""

    def now(self) -> Samples:
        """Return the observed samples, with their present features."""
        if self.rebuilds:  # in the same batches as the rebuilt network, so that it rounds alike
            return self.monitor.samples(self.observed, self.task)
        samples = self.train[self.observed]
        return replace(samples, features=samples.features.cpu())

    def remembered(self) -> Weights:
        """Return what `earlier` will need at the next task's end."""
        if self.task + 1 == self.monitor.stream.n_tasks:
            return {}
        if self.rebuilds:
            rows, kept = self._some_of(self.task + 1), self.monitor.subject.weights()
        else:
            rows, kept = self.train.tasks <= self.task + 1, {}
        features = take(self.train.features, rows).cpu()
        return kept | {ROWS: rows.nonzero().flatten(), FEATURES: features}

    def earlier(self, kept: Weights) -> Tensor | Undefined:
        """Return their features one task earlier, from what `remembered` gave then."""
        if kept.keys() != {ROWS, FEATURES}:  # it holds weights
            return self._rebuilt(kept)
        if not self._depends_on_task():
            return kept[FEATURES][self.observed[kept[ROWS]]]
        # With an adapter for each task, say, the past tasks' features need not drift at all.
        is_past = self.train.tasks < self.task
        then, now = kept[FEATURES][is_past[kept[ROWS]]], take(self.train.features, is_past)
        return self.now().features if _agree(then, now) else BY_TASK

    def _rebuilt(self, kept: Weights) -> Tensor | Undefined:
        weights = {name: value for name, value in kept.items() if name not in (ROWS, FEATURES)}
        fitting = self.monitor.subject.fitting(weights)
        if fitting is None:
            return NOT_REBUILT
        features = self.monitor.samples(self.observed, self.task, fitting).features
        if ROWS not in kept:
            return features
        places = self.observed.cumsum(0)[kept[ROWS]] - 1
        return features if _agree(kept[FEATURES], features[places]) else NOT_REBUILT

    def _depends_on_task(self) -> bool:
        if self.monitor.subject.task_labels is None:  # the model is not told the task
            return False
        rows = self._some_of(self.task)
        own, other = (self.monitor.samples(rows, task) for task in (self.task, self.task - 1))
        return not _agree(own.features, other.features)

    def _some_of(self, task: int) -> Tensor:
        """Return a mask of a few evenly spaced training samples of this task."""
        is_own = self.train.tasks == task
        stride = max(int(is_own.sum()) // CHECKED_ROWS, 1)
        return is_own & (is_own.cumsum(0) % stride == 0)


def _agree(then: Tensor, now: Tensor) -> bool:
    if then.shape != now.shape:
        return False
    allowed = NOTICEABLE * (then - then.mean(0)).norm() + torch.finfo().eps ** 0.5 * then.norm()
    return bool((now.cpu() - then).norm() <= allowed)
