"""The parts of the observed data that metrics are taken on: all of it, and each task's share."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nc_extension.measure import collapse
from nc_extension.measure.device import Pending, send, take
from nc_extension.measure.geometry import Classes, Geometry
from nc_extension.measure.linear import Linear, discriminant
from nc_extension.measure.moments import pairs_within
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.subspace import Subspace, active_subspace
from nc_extension.measure.values import Parts, Undefined, mean_of_all


@dataclass(frozen=True)
class Observed:
    """Some observed classes."""

    snapshot: Snapshot
    classes: Classes
    span: Subspace

    @property
    def heads(self) -> Tensor:
        return self.snapshot.observed_geometry.heads(self.classes)

    @cached_property
    def cosines(self) -> tuple[float, float]:
        return collapse.nc2_cosines(self.classes.centred, pairs_within(self.heads))

    @property
    def head_rows(self) -> Tensor:
        assert isinstance(self.snapshot.head_weight, Tensor)
        return self.snapshot.head_weight[self.classes.labels].double()


def classes(snapshot: Snapshot) -> Parts[Observed]:
    """Return the observed classes, both all together and for each seen task."""
    whole = snapshot.observed_geometry
    parts: Parts[Observed] = {None: Observed(snapshot, whole.classes, whole.span)}
    for task in snapshot.seen_tasks:
        if len(own := whole.cells.of_task(task)):
            span = active_subspace(own.centred, own.moments.means, len(own), whole.precision)
            parts[task] = Observed(snapshot, own, span)
        else:
            parts[task] = Undefined("the task has no observed sample")
    return parts


def geometry(snapshot: Snapshot) -> Parts[Geometry]:
    """Return the geometry of all observed classes. There is no part for a single task."""
    return {None: snapshot.observed_geometry}


def across_heads(snapshot: Snapshot) -> Parts[tuple[float, float]]:
    """Return the mean and spread of the cosines between classes of different heads, in TIL."""
    if snapshot.scenario != "til":
        return {}
    own = snapshot.observed_geometry.classes
    apart = own.tasks[:, None] != own.tasks
    pairs: dict[int | None, Tensor] = {None: apart}
    pairs |= {task: apart & (own.tasks == task)[:, None] for task in snapshot.seen_tasks}
    return {task: collapse.nc2_cosines(own.centred, mask) for task, mask in pairs.items()}


def test_tasks(snapshot: Snapshot) -> Parts[tuple[Snapshot, int, Linear | Undefined]]:
    """Return each seen task, with the nearest-mean classifier of its head's classes."""
    by_head = ((tasks, _nearest_mean(snapshot, tasks[0])) for tasks in snapshot.heads)
    return {task: (snapshot, task, nearest) for tasks, nearest in by_head for task in tasks}


def nc3_distance(part: Observed) -> float:
    """Return NC3's distance between head rows and class means, averaged over the heads."""
    rows, centred, heads = part.head_rows, part.classes.centred, part.heads
    each = (collapse.nc3_distance(rows[heads == h], centred[heads == h]) for h in heads.unique())
    return mean_of_all(each, collapse.NO_PAIRS)


def nc4_agreement(snapshot: Snapshot, task: int, nearest: Linear | Undefined) -> Pending:
    """Return the share of a task's test data on which the head picks the nearest observed mean."""
    test, predictions = snapshot.test, snapshot.predictions
    assert test is not None and isinstance(predictions, Tensor)
    own, rows = snapshot.observed_geometry.classes, test.tasks == task
    if not torch.isin(test.labels[rows], own.labels[_rivals(snapshot, task)]).all():
        return Undefined("a class has no observed mean")
    if isinstance(nearest, Undefined):
        return nearest
    guesses = nearest.predict(take(test.features, rows))
    hits = guesses == send(predictions[rows], guesses.device)
    return hits.double().mean() if len(hits) else Undefined("the task has no test data")


def _nearest_mean(snapshot: Snapshot, task: int) -> Linear | Undefined:
    own, rivals = snapshot.observed_geometry.classes, _rivals(snapshot, task)
    if not own.centred[rivals].any():
        return Undefined(collapse.NO_SPREAD)
    return discriminant(own.moments.means[rivals], own.labels[rivals])


def _rivals(snapshot: Snapshot, task: int) -> Tensor:
    """Return the (K,) mask of the observed classes that share a task's head."""
    whole = snapshot.observed_geometry
    return whole.heads(whole.classes) == (task if snapshot.scenario == "til" else 0)
