"""The parts of the whole training set that metrics are taken on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from nc_extension.measure import gaps, separability
from nc_extension.measure.moments import Moments, centre_within, group_means, pairs_within
from nc_extension.measure.samples import among
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.subspace import Subspace
from nc_extension.measure.values import Parts, Undefined, mean_of_defined

NO_PAST = "there is no past task"
OfClass = Callable[..., float]


@dataclass(frozen=True)
class Population:
    """Some of the population's cells."""

    snapshot: Snapshot
    keep: Tensor  # (cells,) mask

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

    @property
    def observed_means(self) -> Tensor:
        return self.snapshot.observed_geometry.classes.moments.means


@dataclass(frozen=True)
class Past(Population):
    """Cells of past tasks, which have a buffer to be compared with."""

    of_cell: Callable[[OfClass, tuple[str, ...], int], float]

    @property
    def cov_rank(self) -> OfClass:
        return _cov_rank_in(self.snapshot.train.precision)

    def mean(self, function: OfClass, *sources: str) -> float:
        """Return the mean over the classes of a function of their features.

        `sources` names the features that each argument gets: "population" or "buffer".
        """
        cells = self.keep.nonzero().flatten().tolist()
        return mean_of_defined((self.of_cell(function, sources, cell) for cell in cells), NO_PAST)


@cache  # one function for each precision, so that `of_cell` recognises it
def _cov_rank_in(precision: torch.dtype) -> OfClass:
    return partial(gaps.cov_rank, precision=precision)


def every_task(snapshot: Snapshot) -> Parts[Population]:
    """Return the population, both whole and for each task, future tasks included."""
    tasks = snapshot.cells.tasks
    parts: Parts[Population] = {None: Population(snapshot, tasks >= 0)}
    return parts | {task: Population(snapshot, tasks == task) for task in tasks.unique().tolist()}


@cache
def period(name: str) -> Callable[[Snapshot], Parts[Population]]:
    """Return a function that selects all "past", "current" or "future" tasks as one part."""
    compare = {"past": torch.lt, "current": torch.eq, "future": torch.gt}[name]

    def parts(snapshot: Snapshot) -> Parts[Population]:
        keep = compare(snapshot.cells.tasks, snapshot.current_task)
        absent = Undefined(f"there is no {name} task")
        return {None: Population(snapshot, keep) if keep.any() else absent}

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
    in_order = cells.of_row.argsort(stable=True)
    # Copy the features to the CPU once. On a GPU, each class's small decomposition would wait.
    features = cache(snapshot.train.features.cpu)

    @cache
    def rows_of(source: str) -> tuple[Tensor, ...]:
        """Return each cell's rows of the population, or of the buffer."""
        rows = in_order[snapshot.observed_rows[in_order]] if source == "buffer" else in_order
        return rows.split(cells.of_row[rows].bincount(minlength=len(cells)).tolist())

    @cache  # a class counts in its task's value and in the overall one
    def of_cell(function: OfClass, sources: tuple[str, ...], cell: int) -> float:
        rows = (rows_of(source)[cell] for source in sources)
        return function(*(features().index_select(0, own) for own in rows))

    past = among(cells.tasks, snapshot.past_tasks)
    parts: Parts[Past] = {None: Past(snapshot, past, of_cell) if past.any() else Undefined(NO_PAST)}
    return parts | {t: Past(snapshot, cells.tasks == t, of_cell) for t in snapshot.past_tasks}


def projection_norm_authors(part: Population) -> float:
    """Return `projection_norm` with each task's means centred on that task's own mean.

    A task of one class is left out, since its centred mean is 0 wherever it lies.
    """
    tasks = part.snapshot.population_geometry.cells.tasks[part.keep]
    has_others = tasks.bincount()[tasks] > 1
    if not has_others.any():
        return Undefined("no task has two classes to be centred on")
    centred = centre_within(part.moments.means, tasks)
    return separability.projection_norm(centred[has_others], part.span)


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
