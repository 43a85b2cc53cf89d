"""The head's answers for each past task's test samples, at that task's end and at the run's."""

import torch
from torch import Tensor

from nc_extension.measure.snapshot import Snapshot
from nc_extension.readouts.base import Context
from nc_extension.readouts.depth import STATE


def remember_answers(snapshot: Snapshot, context: Context) -> None:
    """Note which test samples of the task that has just ended the head gets right."""
    test, predictions = snapshot.test, snapshot.predictions
    if test is not None and isinstance(predictions, Tensor):
        is_own = test.tasks == context.task
        kept = context.state.setdefault(STATE, {})
        kept[_key(context.task)] = (predictions == test.labels)[is_own]


def answers_then_and_now(snapshot: Snapshot, context: Context) -> dict[str, Tensor]:
    """Return the arrays from which forgetting by class follows, for the tasks that can be paired.

    A class is given by its place in the run's `class_names`, and any other answer as −1.
    """
    test, predictions, kept = snapshot.test, snapshot.predictions, context.state.get(STATE, {})
    if test is None or not isinstance(predictions, Tensor):
        return {}
    is_paired, right_before = torch.zeros(2, len(test), dtype=torch.bool)
    for task in range(context.task):
        is_own, then = test.tasks == task, kept.get(_key(task))
        if task not in snapshot.unpaired and then is not None and len(then) == is_own.sum():
            is_paired |= is_own
            right_before[is_own] = then
    if not is_paired.any():
        return {}
    tasks = test.tasks[is_paired]
    return {
        "answers_class": _class_places(snapshot, test.labels[is_paired], tasks),
        "answers_right_before": right_before[is_paired],
        "answers_after": _class_places(snapshot, predictions[is_paired], tasks),
    }


def _key(task: int) -> str:
    """The answers are kept like a further layer's features, under a name that no layer has."""
    return f"{task}@right answers"


def _class_places(snapshot: Snapshot, labels: Tensor, tasks: Tensor) -> Tensor:
    """In DIL, a label stands for the class that has it in the sample's own task."""
    cell_tasks, cell_labels = snapshot.cells.tasks.tolist(), snapshot.cells.labels.tolist()
    if snapshot.scenario == "dil":
        classes = [*zip(cell_tasks, cell_labels, strict=True)]
        asked = [*zip(tasks.tolist(), labels.tolist(), strict=True)]
    else:
        classes, asked = [*dict.fromkeys(cell_labels)], labels.tolist()
    places = {each: place for place, each in enumerate(classes)}
    return torch.tensor([places.get(each, -1) for each in asked])
