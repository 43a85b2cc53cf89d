"""Features with their labels and tasks."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nc_extension.measure.device import part_of
from nc_extension.measure.moments import Moments, class_moments


@dataclass(frozen=True)
class Samples:
    """Features with the label and task of each row."""

    features: Tensor  # (n, d), on any device. The rest is on the CPU
    labels: Tensor  # (n,) rows of the head. In DIL, tasks share them
    tasks: Tensor  # (n,)
    precision: torch.dtype = torch.float32
    """The format that the features were computed in, whatever type holds them now."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, mask: Tensor) -> "Samples":
        if mask.all():
            return self
        features = part_of(self.features, mask)
        return Samples(features, self.labels[mask], self.tasks[mask], self.precision)

    @cached_property
    def cells(self) -> "Cells":
        return Cells.of(self.labels, self.tasks)

    @cached_property
    def moments(self) -> Moments:
        """The moments of each cell."""
        return class_moments(self.features, self.cells.of_row, len(self.cells))

    def whole_tasks(self, tasks: list[int]) -> "Samples":
        """Return the samples of these tasks. They inherit their cells' moments."""
        part = self[among(self.tasks, tasks)]
        if "moments" in vars(self):
            vars(part)["moments"] = self.moments[among(self.cells.tasks, tasks)]
        return part

    def with_one_task_per_class(self) -> "Samples":
        """Put all samples of a class into the last task that has any, as blurry CIL needs."""
        last = self.tasks.new_zeros(int(self.labels.max()) + 1)
        last.scatter_reduce_(0, self.labels, self.tasks, "amax")
        return replace(self, tasks=last[self.labels])


@dataclass(frozen=True)
class Cells:
    """The (task, label) pairs that occur, in that order. Outside DIL, a cell is a class."""

    tasks: Tensor  # (cells,)
    labels: Tensor  # (cells,)
    of_row: Tensor  # (n,)

    @classmethod
    def of(cls, labels: Tensor, tasks: Tensor) -> "Cells":
        width = int(labels.max()) + 1
        keys, of_row = (tasks * width + labels).unique(return_inverse=True)
        return cls(keys // width, keys % width, of_row)

    def __len__(self) -> int:
        return len(self.tasks)

    @property
    def share_labels(self) -> bool:
        """Whether some label is in several tasks."""
        return len(self.labels.unique()) < len(self)

    def task_labels(self) -> Tensor:
        """Return the (tasks, labels) mask of the labels that occur in each task."""
        mask = torch.zeros(int(self.tasks.max()) + 1, int(self.labels.max()) + 1, dtype=torch.bool)
        mask[self.tasks, self.labels] = True
        return mask


def among(tasks: Tensor, ids: list[int]) -> Tensor:
    """Return the mask of the rows whose task is one of `ids`."""
    return torch.isin(tasks, torch.tensor(ids, dtype=torch.long))
