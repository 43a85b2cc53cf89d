"""Metrics of an accuracy matrix A, where A[i][j] is task j's accuracy after task i."""

import math
from collections.abc import Collection, Sequence

from nc_extension.measure.values import Metrics, Undefined, mean_of_all, mean_of_defined

Matrix = list[list[float]]
UNTRAINED = Undefined("the network was still untrained when a task ended")
UNSCORED = Undefined("an accuracy is undefined")


def forgetting(
    name: str, accuracy: Matrix, untrained: Collection[int] = (), *, from_peak: bool = False
) -> Metrics:
    """Return the forgetting of each past task, and the mean of those values that are defined.

    The forgetting of task j is how far its accuracy has fallen since it ended:

        A[j][j] − A[last][j].

    `from_peak` puts the task's best accuracy so far in place of A[j][j].

    >>> forgetting("f", [[90.0], [60.0, 80.0], [50.0, 70.0, 99.0]])
    {('f', None): 25.0, ('f', 0): 40.0, ('f', 1): 10.0}
    """
    drops: Metrics = {}
    for j in range(len(accuracy) - 1):
        history = [row[j] for row in accuracy[j:]]
        if j in untrained:
            drops[name, j] = UNTRAINED
        elif math.isnan(sum(history) if from_peak else history[0] + history[-1]):
            drops[name, j] = UNSCORED
        else:
            drops[name, j] = (max(history) if from_peak else history[0]) - history[-1]
    overall: Metrics = {(name, None): mean_of_defined(drops.values(), "there is no past task")}
    return overall | drops


def incremental_accuracy(accuracy: Matrix, untrained: Collection[int] = ()) -> float:
    """Return the mean of the overall accuracy over the task ends so far.

    >>> incremental_accuracy([[90.0], [60.0, 80.0]])
    80.0
    """
    return mean_over_task_ends([sum(row) / len(row) for row in accuracy], untrained)


def learning_accuracy(accuracy: Matrix, untrained: Collection[int] = ()) -> float:
    """Return the mean of A[j][j], each task's accuracy just after it was learned.

    >>> learning_accuracy([[90.0], [60.0, 80.0]])
    85.0
    """
    return mean_over_task_ends([row[-1] for row in accuracy], untrained)


def mean_over_task_ends(accuracies: Sequence[float], untrained: Collection[int] = ()) -> float:
    """Average the overall accuracies that were measured as each task ended, the first included."""
    if untrained:
        return UNTRAINED
    value = mean_of_all(accuracies, "no task has ended")
    return UNSCORED if math.isnan(value) else value


def pooled_accuracy(accuracies: Sequence[float], test_sizes: Sequence[int]) -> float:
    """Return the accuracy on all test samples together, from each task's accuracy and size.

    Class-incremental papers print this. It differs from the mean over tasks when their sizes do.

    >>> pooled_accuracy([90.0, 50.0], [300, 100])
    80.0
    """
    scored = [(value, size) for value, size in zip(accuracies, test_sizes, strict=True) if size]
    if not scored:
        return Undefined("no task has test data")
    for value, _ in scored:
        if math.isnan(value):
            return value
    return sum(value * size for value, size in scored) / sum(size for _, size in scored)
