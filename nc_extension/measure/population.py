"""The parts of the whole training set that metrics are taken on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from nc_extension.measure import collapse, gaps, separability
from nc_extension.measure.moments import Moments, centre_within, group_means, pairs_within
from nc_extension.measure.samples import among
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.subspace import Subspace
from nc_extension.measure.values import Parts, Undefined, mean_of_defined

NO_PAST = "there is no past task"


@dataclass(frozen=True)
class OfEachCell:
    """The values behind the metrics that are means over cells. All tasks share one computation."""

    snapshot: Snapshot

    @cached_property
    def projection_norms(self) -> Tensor:
        centred = self.snapshot.population_geometry.cells.centred
        return self.snapshot.observed_geometry.span.norms_within(centred)

    @cached_property
    def projection_norms_by_task(self) -> Tensor:
        """The same with each task's means centred on their own mean."""
        cells = self.snapshot.population_geometry.cells
        centred = centre_within(cells.moments.means, cells.tasks)
        return self.snapshot.observed_geometry.span.norms_within(centred)

    @cached_property
    def has_company(self) -> Tensor:
        """Whether a cell's task has another one."""
        tasks = self.snapshot.population_geometry.cells.tasks
        return tasks.bincount()[tasks] > 1

    @cached_property
    def nc5_cosines(self) -> Tensor:
        means = self.snapshot.population_geometry.cells.moments.means
        return collapse.nc5_cosines(means, self.snapshot.observed_geometry.classes.moments.means)


@dataclass(frozen=True)
class Population:
    """Some of the population's cells."""

    each: OfEachCell
    keep: Tensor  # (cells,) mask

    @property
    def snapshot(self) -> Snapshot:
        return self.each.snapshot

    @cached_property
    def moments(self) -> Moments:
        return self.snapshot.population_geometry.cells.moments[self.keep]

    @cached_property
    def centred(self) -> Tensor:
        return self.snapshot.population_geometry.cells.centred[self.keep]

    @property
    def about_own_mean(self) -> Tensor:
        """The means, centred among themselves. In TIL, each task is centred on its own."""
        geometry = self.snapshot.population_geometry
        return centre_within(self.moments.means, geometry.heads(geometry.cells)[self.keep])

    @property
    def pairs(self) -> Tensor:
        return pairs_within(self.snapshot.cells.tasks[self.keep])

    @property
    def span(self) -> Subspace:
        return self.snapshot.observed_geometry.span


@dataclass(frozen=True)
class Past(Population):
    """Cells of past tasks, which have a buffer to be compared with."""

    of_cell: Callable[[int], dict[str, float]]

    def mean(self, name: str) -> float:
        """Return the mean over the classes of one of the values that `gaps.of_class` gives."""
        cells = self.keep.nonzero().flatten().tolist()
        return mean_of_defined((self.of_cell(cell)[name] for cell in cells), NO_PAST)


def every_task(snapshot: Snapshot) -> Parts[Population]:
    """Return the population, both whole and for each task, future tasks included."""
    tasks, each = snapshot.cells.tasks, OfEachCell(snapshot)
    parts: Parts[Population] = {None: Population(each, tasks >= 0)}
    return parts | {task: Population(each, tasks == task) for task in tasks.unique().tolist()}


@cache
def period(name: str) -> Callable[[Snapshot], Parts[Population]]:
    """Return a function that selects all "past", "current" or "future" tasks as one part."""
    compare = {"past": torch.lt, "current": torch.eq, "future": torch.gt}[name]

    def parts(snapshot: Snapshot) -> Parts[Population]:
        keep = compare(snapshot.cells.tasks, snapshot.current_task)
        absent = Undefined(f"there is no {name} task")
        return {None: Population(OfEachCell(snapshot), keep) if keep.any() else absent}

    return parts


def seen_means(snapshot: Snapshot) -> Parts[Tensor]:
    """Return the (K, d) centred means of the seen classes, both all together and for each task."""
    cells = snapshot.population_geometry.cells
    seen = among(cells.tasks, snapshot.seen_tasks)
    labels, index = cells.labels[seen].unique(return_inverse=True)
    merged = group_means(cells.centred[seen], index, len(labels))  # merges cells in DIL only
    parts: Parts[Tensor] = {None: merged}
    return parts | {task: cells.centred[cells.tasks == task] for task in snapshot.seen_tasks}


def past_tasks(snapshot: Snapshot) -> Parts[Past]:
    """Return the cells of the past tasks, both all together and for each task."""
    cells = snapshot.cells
    rows_of = cells.of_row.argsort(stable=True).split(cells.of_row.bincount().tolist())
    # Copy the features to the CPU once. On a GPU, each class's small decomposition would wait.
    features = cache(snapshot.train.features.cpu)

    @cache  # a class counts in its task's values and in the overall ones
    def of_cell(cell: int) -> dict[str, float]:
        rows, observed = rows_of[cell], snapshot.observed
        is_stored = observed[rows] if isinstance(observed, Tensor) else None
        return gaps.of_class(features().index_select(0, rows), is_stored, snapshot.train.precision)

    past, each = among(cells.tasks, snapshot.past_tasks), OfEachCell(snapshot)
    parts: Parts[Past] = {None: Past(each, past, of_cell) if past.any() else Undefined(NO_PAST)}
    return parts | {t: Past(each, cells.tasks == t, of_cell) for t in snapshot.past_tasks}


def projection_norm(part: Population) -> float:
    return separability.mean_within(part.each.projection_norms[part.keep], part.span)


def nc5_cos(part: Population) -> float:
    return collapse.if_directed(part.each.nc5_cosines[part.keep].mean())


def projection_norm_authors(part: Population) -> float:
    """Return `projection_norm` with each task's means centred on that task's own mean.

    A task of one class is left out, since its centred mean is 0 wherever it lies.
    """
    norms = part.each.projection_norms_by_task[part.keep & part.each.has_company]
    if not len(norms):
        return Undefined("no task has two classes to be centred on")
    return separability.mean_within(norms, part.span)


def mixture_weight(part: Past) -> float:
    """Return the mixture weight π, over the classes that have a stored sample."""
    snapshot = part.snapshot
    cells, buffer = snapshot.population_geometry.cells, snapshot.observed_geometry.cells
    buffered = snapshot.observed_cells
    own = part.keep[buffered]
    if not own.any():
        return Undefined(gaps.EMPTY_BUFFER)
    true_means, pairs = cells.moments.means[buffered[own]], pairs_within(buffer.tasks[own])
    return separability.mixture_weight(true_means, buffer.moments.means[own], pairs)
