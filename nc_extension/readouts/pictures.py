"""The arrays behind a task's pictures: task confusion, Gram matrices and two classes in a plane."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nc_extension.measure.confusion import task_confusion
from nc_extension.measure.device import take
from nc_extension.measure.geometry import Geometry
from nc_extension.measure.samples import among
from nc_extension.measure.snapshot import Snapshot
from nc_extension.readouts.lda import WIDE
from nc_extension.readouts.probes import converged_probe

MAX_POINTS = 1000


def pictures_of(snapshot: Snapshot) -> dict[str, Tensor]:
    """Return the arrays of the pictures that need no readout. `confusions` gives the others."""
    pictures: dict[str, Tensor] = {}
    snapshot = snapshot.by_class
    if isinstance(snapshot.observed, Tensor):  # both pictures need to know the observed rows
        population = snapshot.population_geometry
        pictures |= gram_matrices(population, snapshot)
        pictures |= boundary_plane(population, snapshot.observed)
    return pictures


def confusions(snapshot: Snapshot, predictions: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return each readout's task confusion, as `confusion_<readout>`. Only CIL has any."""
    if snapshot.scenario != "cil" or snapshot.test is None or snapshot.current_task == 0:
        return {}
    if snapshot.is_blurry:  # a predicted class belongs to no single task
        return {}
    task_labels = snapshot.cells.task_labels()[: snapshot.current_task + 1]
    return {
        f"confusion_{readout}": task_confusion(labels, snapshot.test.tasks, task_labels)
        for readout, labels in predictions.items()
    }


def gram_matrices(population: Geometry, snapshot: Snapshot) -> dict[str, Tensor]:
    """Return ⟨μ̃, μ̃′⟩ of the seen classes as `gram`, or in DIL as `gram_task<i>` per task."""
    cells = population.cells
    groups = {"gram": snapshot.seen_tasks}
    if snapshot.scenario == "dil":
        groups = {f"gram_task{task}": [task] for task in snapshot.seen_tasks}
    means = {name: cells.centred[among(cells.tasks, tasks)] for name, tasks in groups.items()}
    return {name: (m @ m.T).float() for name, m in means.items()}


def boundary_plane(population: Geometry, observed: Tensor) -> dict[str, Tensor]:
    """Project the first two classes onto their two principal components, with two boundaries.

    A boundary (a, b, c) is the line a·x + b·y + c = 0 of a converged probe fitted in that plane,
    to the population or to the observed points. It is NaN if a class has no observed point.
    """
    cells = population.cells
    rows = cells.of_row < 2
    features = take(cells.features, rows).cpu().double()
    classes, observed = cells.of_row[rows], observed[rows]
    if len(cells) < 2 or features.shape[1] < 2:
        return {}
    features = features - features.mean(0)
    if features.shape[1] > max(len(features), WIDE):  # with no d × d matrix
        axes = torch.linalg.svd(features.T, full_matrices=False).U[:, :2]
    else:
        axes = torch.linalg.eigh(features.T @ features).eigenvectors[:, [-1, -2]]
    points = features @ axes
    # Fix each axis's sign, so that the picture doesn't flip from one task to the next.
    points *= torch.where(points[classes == 1].mean(0) < 0, -1.0, 1.0)
    shown = _thin(observed) | _thin(~observed)
    return {
        "plane_points": points[shown].float(),
        "plane_classes": classes[shown],
        "plane_observed": observed[shown],
        "boundary_population": _boundary(points, classes),
        "boundary_observed": _boundary(points[observed], classes[observed]),
    }


def _boundary(points: Tensor, classes: Tensor) -> Tensor:
    if len(classes.unique()) < 2:
        return torch.full((3,), torch.nan)
    probe = converged_probe(points, classes)
    rows = torch.cat([probe.weight, probe.bias[:, None]], dim=1)
    return (rows[1] - rows[0]).float()


def _thin(mask: Tensor) -> Tensor:
    """Return a mask of at most MAX_POINTS of the mask's rows, evenly spaced."""
    return mask & (mask.cumsum(0) % (int(mask.sum()) // MAX_POINTS + 1) == 0)
