"""Task confusion: the tasks that a readout's predicted classes belong to."""

import torch
from torch import Tensor


def task_confusion(predictions: Tensor, tasks: Tensor, task_labels: Tensor) -> Tensor:
    """Return the share of task i's samples that are given a class of task j, as a (T, T) matrix.

    `predictions` and `tasks` have one entry for each sample, and `task_labels` is the (T, labels)
    mask of each task's classes. A prediction of any other label counts for no task, and the row
    of a task with no samples is NaN.

    >>> owners = torch.tensor([[True, True, False], [False, False, True]])
    >>> task_confusion(torch.tensor([1, 2, 2]), torch.tensor([0, 0, 1]), owners).tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """
    n_tasks = len(task_labels)
    owners, labels = task_labels.nonzero(as_tuple=True)
    task_of_label = torch.zeros(task_labels.shape[1], dtype=torch.long)
    task_of_label[labels] = owners
    is_owned = torch.isin(predictions, labels)
    pairs = tasks[is_owned] * n_tasks + task_of_label[predictions[is_owned]]
    counts = pairs.bincount(minlength=n_tasks**2).view(n_tasks, n_tasks)
    return counts / tasks.bincount(minlength=n_tasks)[:, None]
