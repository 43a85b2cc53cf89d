"""A user's training and test data, as arrays or as one dataset for each task."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, one_line, some
from nc_extension.inputs.batches import LazySplit, TaskDataset
from nc_extension.inputs.labels import as_array, column, distinct_tasks, encode, indices, keep_apart
from nc_extension.inputs.stream import Split, Stream
from nc_extension.measure.samples import Cells


@dataclass(frozen=True)
class OwnStream(Stream):
    renumbered: bool = False
    """Its labels started again in each task, and now count on."""


def as_tensor(values: Any, name: str) -> Tensor:
    try:
        if isinstance(values, set | range):
            values = sorted(values)
        if isinstance(values, list | tuple) and values and np.ndim(values[0]):
            return torch.stack([torch.as_tensor(value) for value in values]).detach()
        if isinstance(values, np.ndarray):
            values = np.ascontiguousarray(values)  # torch takes no negative strides
        return torch.as_tensor(values if isinstance(values, Tensor | list) else np.asarray(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be numbers of one shape ({one_line(error)[:120]})"
        ) from error


def stream_of(train: Any, test: Any, scenario: str) -> OwnStream:
    first, ids = _split(train, "train")
    splits = first, _split(test, "test", ids)[0]
    n_tasks = int(splits[0].tasks.max()) + 1
    for name, split in zip(("train", "test"), splits, strict=True):
        if split.tasks.unique().tolist() != list(range(n_tasks)):
            raise InputError(f"{name} must have samples of each task: {some(ids)}")
    if scenario == "cil":
        mend = "number them apart, or give scenario='dil' or 'til'"
        keep_apart(splits[0].labels.numpy(), splits[0].tasks.numpy(), mend)
    cells = Cells.of(splits[0].labels, splits[0].tasks)
    names = [str(label) for label in cells.labels.tolist()]
    pairs = set(zip(cells.tasks.tolist(), cells.labels.tolist(), strict=True))
    for task, label in zip(splits[1].tasks.tolist(), splits[1].labels.tolist(), strict=True):
        if (task, label) not in pairs:
            raise InputError(f"test has label {label} in task {task}, and train has not; mend it")
    renumbered = scenario == "til" and len(set(names)) < len(names)
    if renumbered:
        numbers = cells.task_labels().flatten().cumsum(0).view(n_tasks, -1) - 1
        for split in splits:
            split.labels.copy_(numbers[split.tasks, split.labels])
    return OwnStream(*splits, list(range(len(cells))), names, renumbered=renumbered)


def _split(data: Any, name: str, ids: np.ndarray | None = None) -> tuple[Split, np.ndarray]:
    """With its tasks' ids, in the order that numbers them. `ids` are those of `train`."""
    if not isinstance(data, list | tuple) or not data:
        raise InputError(f"{name} must be (inputs, labels, tasks), or a list of one dataset a task")
    if _is_array(data[0]):
        if len(data) != 3:
            raise InputError(f"{name} has {len(data)} parts; give (inputs, labels, tasks)")
        inputs = as_tensor(data[0], f"{name}'s inputs")
        key = f"{name}'s labels"
        labels = indices(as_array(data[1], key), key, len(inputs))
        key = f"{name}'s tasks"
        own = column(as_array(data[2], key), key, len(inputs))
        ids = distinct_tasks(own, key) if ids is None else ids
        tasks = torch.from_numpy(encode(own, ids, key, "train"))
        return Split(inputs, torch.arange(len(inputs)), labels, tasks), ids
    sources = [TaskDataset.of(given, f"{name}[{task}]") for task, given in enumerate(data)]
    each = [indices(s.labels(), f"{s.name}'s labels", len(s.dataset)) for s in sources]
    rows = torch.cat([torch.arange(len(own)) for own in each])
    tasks = torch.cat([torch.full_like(own, task) for task, own in enumerate(each)])
    return LazySplit(torch.empty(0), rows, torch.cat(each), tasks, sources), np.arange(len(each))


def _is_array(value: Any) -> bool:
    """And not a task's dataset, which may be a plain list of (input, label)."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
        return not (value[0] and isinstance(value[0][0], Tensor | np.ndarray))
    return isinstance(value, Tensor | np.ndarray | list | tuple)
