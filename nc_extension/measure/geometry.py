"""Class means and their centring, which is where the three scenarios differ."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nc_extension.measure.device import part_of
from nc_extension.measure.moments import (
    Moments,
    centre,
    centre_within,
    group_means,
)
from nc_extension.measure.samples import Samples
from nc_extension.measure.subspace import Subspace, active_subspace


@dataclass(frozen=True)
class Classes:
    """A set of K classes, with their samples."""

    features: Tensor  # (n, d)
    of_row: Tensor  # (n,) in 0..K − 1
    moments: Moments
    labels: Tensor  # (K,)
    tasks: Tensor  # (K,); 0 for DIL's classes, which span tasks
    centred: Tensor  # (K, d) μ̃

    def __len__(self) -> int:
        return len(self.labels)

    def of_task(self, task: int) -> "Classes":
        """Return one task's classes, under the same centring."""
        keep = self.tasks == task
        rows = keep[self.of_row]
        return Classes(
            part_of(self.features, rows),
            (keep.cumsum(0) - 1)[self.of_row[rows]],
            self.moments[keep],
            self.labels[keep],
            self.tasks[keep],
            self.centred[keep],
        )


class Geometry:
    """The cells and classes of some samples.

    Means are centred on `origin`, by default the unweighted mean of the class means. TIL
    centres each task on its own.
    """

    def __init__(self, samples: Samples, scenario: str, origin: Tensor | None = None) -> None:
        self.scenario, self.precision = scenario, samples.precision
        if scenario == "cil" and samples.cells.share_labels:
            samples = samples.with_one_task_per_class()
        cells, moments = samples.cells, samples.moments
        labels, label_of_cell = cells.labels.unique(return_inverse=True)
        merged = _merge(moments, label_of_cell, len(labels)) if scenario == "dil" else moments
        self.origin = merged.means.mean(0) if origin is None else origin
        if scenario == "til":
            centred = centre_within(moments.means, cells.tasks)
        else:
            centred = centre(moments.means, self.origin)
        self.cells = Classes(
            samples.features, cells.of_row, moments, cells.labels, cells.tasks, centred
        )
        self.classes = self.cells
        if scenario == "dil":
            self.classes = Classes(
                samples.features,
                label_of_cell[cells.of_row],
                merged,
                labels,
                torch.zeros_like(labels),
                centre(merged.means, self.origin),
            )

    def heads(self, classes: Classes) -> Tensor:
        """Return the (K,) index of each class's head: its task in TIL, and otherwise 0."""
        return classes.tasks if self.scenario == "til" else torch.zeros_like(classes.tasks)

    @cached_property
    def span(self) -> Subspace:
        """The span of the centred means. For observed samples, this is the active subspace S."""
        classes = self.classes
        max_rank = len(classes) - len(self.heads(classes).unique())
        return active_subspace(classes.centred, classes.moments.means, max_rank, self.precision)


def _merge(cells: Moments, label_of_cell: Tensor, n_labels: int) -> Moments:
    """Merge DIL's cells into classes. A mean weighs its cells equally, whatever their sizes."""
    means = group_means(cells.means, label_of_cell, n_labels)
    offsets = centre(cells.means, means[label_of_cell]).square().sum(1)
    counts = cells.counts.new_zeros(n_labels).index_add_(0, label_of_cell, cells.counts)
    scatter = means.new_zeros(n_labels)
    scatter.index_add_(0, label_of_cell, cells.counts * (cells.variances + offsets))
    return Moments(counts, means, scatter / counts)
