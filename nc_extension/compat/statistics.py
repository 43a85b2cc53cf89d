"""The released forms of the class statistics, on top of `classifiers/`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.classifiers.corrected import RANK
from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.classifiers.drift import Drift
from nc_extension.classifiers.fitting import logistic_rows
from nc_extension.classifiers.sampling import Mixture
from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.measure.samples import Samples
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Parts


@dataclass(frozen=True)
class Memory:
    """The released form of `ClassStatistics`, which has no principal axes."""

    means: Tensor
    covariance: Tensor
    labels: Tensor
    tasks: Tensor

    @classmethod
    def of(cls, task: Samples) -> "Memory":
        return shaped(ClassStatistics.of(task)).rest

    def carried(self, drift: Drift) -> "Memory":
        """Return the statistics, corrected for feature drift."""
        return _without_axes(self).carried(drift).rest

    def joined(self, other: "Memory") -> "Memory":
        return _without_axes(self).joined(_without_axes(other)).rest


@dataclass(frozen=True)
class ShapedMemory:
    """The released form of `ClassStatistics`, which holds the axes beside a `Memory`."""

    rest: Memory
    axes: Tensor

    @classmethod
    def of(cls, task: Samples, rank: int = RANK) -> "ShapedMemory":
        return shaped(ClassStatistics.of(task, rank).padded(RANK))

    @property
    def statistics(self) -> ClassStatistics:
        return ClassStatistics(**vars(self.rest), axes=self.axes)

    def carried(self, drift: Drift) -> "ShapedMemory":
        """Return the statistics, corrected for feature drift."""
        return shaped(self.statistics.corrected_for(drift))

    def joined(self, other: "ShapedMemory") -> "ShapedMemory":
        return shaped(self.statistics.joined(other.statistics))

    def stand_ins(self, observed: Samples, rng: torch.Generator) -> Tensor:
        """Return (K, n, d) synthetic features, the same number for each cell."""
        return Mixture(self.statistics, observed).sample(rng)


def shaped(statistics: ClassStatistics) -> ShapedMemory:
    rest = Memory(statistics.means, statistics.covariance, statistics.labels, statistics.tasks)
    return ShapedMemory(rest, statistics.axes)


def _without_axes(memory: Memory) -> ShapedMemory:
    return ShapedMemory(memory, memory.means.new_zeros(len(memory.means), 0, memory.means.shape[1]))


def fit_head(
    memory: Memory,
    observed: Samples,
    generator: torch.Generator,
    *,
    multi_head: bool,
    device: torch.device | None = None,
) -> CorrectedHead:
    """Draw synthetic features from the statistics, and fit a corrected head to them."""
    mixture = Mixture(_without_axes(memory).statistics, observed, equal_shares=True)
    return fit_to_stand_ins(memory, mixture.sample(generator), multi_head=multi_head, device=device)


def fit_to_stand_ins(
    memory: Memory, stand_ins: Tensor, *, multi_head: bool, device: torch.device | None = None
) -> CorrectedHead:
    """Fit a corrected head to (K, n, d) synthetic features, which are overwritten."""
    weight, bias = logistic_rows(stand_ins, device)
    return CorrectedHead(weight, bias, memory.labels, memory.tasks, multi_head)


def observed_means(snapshot: Snapshot) -> Parts[Tensor]:
    """Return the uncentred (K, d) means of the observed classes, as the overall part."""
    return {None: snapshot.observed_geometry.classes.moments.means}
