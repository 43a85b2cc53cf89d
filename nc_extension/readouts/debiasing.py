"""The head with one offset for each task added to its logits, which removes any bias to a task."""

from dataclasses import replace

import torch
from torch import Tensor

from nc_extension.measure.device import full_precision
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.readouts.scoring import accuracy_of

ACCURACY, OFFSET = "debiased_accuracy", "debiasing_offset"
ROUNDS = 5
"""The most passes over the tasks. The search usually stops by itself after two or three."""
ROUNDED_OTHERWISE = 0.01
"""The share of the model's predictions that may differ from its largest logit, through ties."""

NO_RIVALS = Undefined("only in CIL with no recurring class does each task have logits of its own")
NO_LOGITS = Undefined("the logits behind the model's predictions are unknown")


@full_precision()
def debiased(snapshot: Snapshot) -> Metrics:
    """Fit the offsets to all the training data, and score the head with them on the test data.

    Outputs that belong to no task are left out, as a large offset for every task would do.
    """
    if (reason := _why_not(snapshot)) is not None:
        return {(ACCURACY, None): reason}
    train, test, predictions = snapshot.train, snapshot.test, snapshot.predictions
    assert test is not None and isinstance(predictions, Tensor)
    on_test = replace(snapshot, train=test, train_logits=snapshot.test_logits)
    task_labels = snapshot.cells.task_labels()[: snapshot.current_task + 1]

    logits, labels = _best_of_each_task(on_test, task_labels)
    differs = (_predicted(logits, labels) != predictions) & torch.isin(predictions, train.labels)
    if differs.sum() > ROUNDED_OTHERWISE * len(test):
        return {(ACCURACY, None): NO_LOGITS}

    train_logits, train_labels = _best_of_each_task(snapshot, task_labels)
    # Offsets can only help a sample whose label is the best within its own task.
    can_be_right = (train_labels == train.labels[:, None]).any(1)
    weights = 1 / train.tasks.bincount().double()[train.tasks]  # every task counts equally
    offsets = best_offsets(*(x[can_be_right] for x in (train_logits, train.tasks, weights)))

    metrics = accuracy_of(ACCURACY, snapshot, _predicted(logits + offsets, labels))
    return metrics | {(OFFSET, task): value for task, value in enumerate(offsets.tolist())}


def best_offsets(logits: Tensor, tasks: Tensor, weights: Tensor) -> Tensor:
    """Return (T,) offsets for (n, T) logits, with which the most weight goes to its own task.

    One offset at a time is set to its exact best, starting with the newest task's. Their mean is 0.

    >>> logits = torch.tensor([[2.0, 10.0], [0.0, 12.0]]).double()
    >>> best_offsets(logits, torch.tensor([0, 1]), torch.ones(2)).tolist()
    [5.0, -5.0]
    """
    offsets = logits.new_zeros(logits.shape[1])
    for _ in range(ROUNDS):
        before = offsets.clone()
        for task in reversed(range(len(offsets))):
            offsets[task] = _best_offset(task, logits, offsets, tasks, weights)
        if torch.equal(before, offsets):
            break
    return offsets - offsets.mean()


def _best_offset(
    task: int, logits: Tensor, offsets: Tensor, tasks: Tensor, weights: Tensor
) -> Tensor:
    """Return one task's best offset while the others stay. It moves only if that gains."""
    others = logits + offsets.index_fill(0, torch.tensor(task), -torch.inf)
    rival_logits, rivals = others.max(1)
    # Above its threshold a sample goes to this task, which is a gain or a loss, or changes nothing.
    thresholds = rival_logits - logits[:, task]
    changes = weights * ((tasks == task).double() - (tasks == rivals).double())
    matters = (changes != 0) & thresholds.isfinite()
    if not matters.any():
        return offsets[task]
    thresholds, place = thresholds[matters].unique(return_inverse=True)
    changes = changes.new_zeros(len(thresholds)).index_add_(0, place, changes[matters])

    gains = torch.cat([changes.new_zeros(1), changes.cumsum(0)])
    between = (thresholds[:-1] + thresholds[1:]) / 2
    candidates = torch.cat([thresholds[:1] - 1, between, thresholds[-1:] + 1])
    present_gain = gains[int((thresholds < offsets[task]).sum())]
    is_better = gains.max() > present_gain + weights.min() / 2
    return candidates[gains.argmax()] if is_better else offsets[task]


def _why_not(snapshot: Snapshot) -> Undefined | None:
    if snapshot.scenario != "cil" or snapshot.is_blurry:
        return NO_RIVALS
    if snapshot.current_task == 0:
        return Undefined("there is no past task")
    if not snapshot.gives(("test", "predictions", "scores")):
        return NO_LOGITS
    if snapshot.train_logits is not None and snapshot.test_logits is None:
        return NO_LOGITS
    return snapshot.lacking(("predictions", "scores", "test_logits"))


def _best_of_each_task(snapshot: Snapshot, task_labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each row of `train` and each task, the task's largest logit and its label."""
    everything = torch.ones(len(snapshot.train), dtype=torch.bool)
    labels = task_labels.nonzero()[:, 1]
    sizes = task_labels.sum(1).tolist()
    largest = snapshot.train.features.new_empty(len(everything), len(sizes), dtype=torch.float64)
    places, done = torch.empty_like(largest, dtype=torch.long), 0
    for logits in snapshot.logits_of(everything, labels):
        rows, done = slice(done, done + len(logits)), done + len(logits)
        for task, own in enumerate(logits.split(sizes, dim=1)):
            largest[rows, task], places[rows, task] = own.max(1)
    firsts = torch.tensor([0, *sizes[:-1]]).cumsum(0)
    return largest.cpu(), labels[firsts + places.cpu()]


def _predicted(logits: Tensor, labels: Tensor) -> Tensor:
    return labels.gather(1, logits.argmax(1, keepdim=True)).flatten()
