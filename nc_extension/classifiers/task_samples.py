"""Checking the tensors that a classifier is given at the end of a task."""

import math

import torch
from torch import Tensor

from nc_extension.errors import InputError, some
from nc_extension.measure.samples import Cells, Samples

MAX_LABEL = 10**6
MAX_FEATURE = 1e15
"""Sums of the squares of larger features may overflow float32."""


def checked_features(features: Tensor, name: str, width: int | None) -> Tensor:
    """Check (n, d) features, and return them on the CPU, in float32 unless they are float64."""
    require_tensor(features, name)
    if features.ndim != 2 or not features.numel() or width not in (None, features.shape[1]):
        raise InputError(f"{name} has shape {tuple(features.shape)}; give (n, {width or 'd'})")
    features = features.detach().cpu()
    features = features if features.dtype == torch.float64 else features.float()
    largest = largest_magnitude(features)
    if not math.isfinite(largest):
        raise InputError(f"{name} holds NaN or infinite values; check that training converged")
    if largest > MAX_FEATURE:
        raise InputError(
            f"{name} holds values as large as {largest:.0e}, whose sums of squares may overflow; "
            f"scale them to below {MAX_FEATURE:.0e}"
        )
    return features


def largest_magnitude(values: Tensor) -> float:
    """Return the largest absolute value, or NaN if there is one, without copying the values."""
    if not values.numel():
        return 0.0
    return float(torch.maximum(-values.min(), values.max()))


def checked_ids(ids: Tensor, name: str, n_rows: int) -> Tensor:
    """Check that there is one label or task per row, and return them as int64 on the CPU."""
    require_tensor(ids, name)
    if ids.shape != (n_rows,) or ids.is_floating_point():
        raise InputError(
            f"{name} holds {ids.dtype} of shape {tuple(ids.shape)}; give an integer for each of "
            f"{n_rows} rows"
        )
    ids = ids.cpu().long()
    if len(wrong := ids[(ids < 0) | (ids >= MAX_LABEL)]):
        raise InputError(
            f"{name} holds {int(wrong[0])}; give numbers from 0 to below {MAX_LABEL:,}, and leave "
            "out any row that is to be ignored"
        )
    return ids


def task_samples(
    features: Tensor, labels: Tensor, tasks: Tensor | None, known: list[tuple[int, int]]
) -> Samples:
    """Return the rows with their tasks. `known` lists the (task, label) cells learned before."""
    labels = checked_ids(labels, "labels", len(features))
    current = known[-1][0] + 1 if known else 0
    if tasks is None:
        return Samples(features, labels, _tasks_by_label(labels, known, current))
    tasks = checked_ids(tasks, "tasks", len(features))
    if tasks.max() != current:
        raise InputError(
            f"this update is for task {current}, but the largest value in tasks is "
            f"{int(tasks.max())}; number the tasks from 0, and call update once at the end of each"
        )
    cells = Cells.of(labels, tasks)
    given = zip(cells.tasks.tolist(), cells.labels.tolist(), strict=True)
    if unknown := {cell for cell in given if cell[0] < current} - set(known):
        task, label = min(unknown)
        raise InputError(f"task {task} had no label {label} when it ended; check those rows' tasks")
    return Samples(features, labels, tasks)


def _tasks_by_label(labels: Tensor, known: list[tuple[int, int]], current: int) -> Tensor:
    """Assign a row with a known label to that label's task, and any other to the new task."""
    task_of = {label: task for task, label in known}
    if len(task_of) < len(known):
        raise InputError("earlier tasks share their labels; give each row's task as tasks=")
    tasks = torch.tensor([task_of.get(label, current) for label in labels.tolist()])
    if tasks.max() < current:
        raise InputError(
            f"the labels {some(labels.unique().tolist())} were all learned before, so these rows "
            "may be stored samples or a new domain; add the new task's rows, or for a new domain "
            "give each row's task as tasks="
        )
    return tasks


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} is a {type(value).__name__}; give a torch.Tensor")
