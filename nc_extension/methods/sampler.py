"""Task-balanced batches, planned a whole task ahead."""

import numpy as np


def plan_batches(
    tasks: np.ndarray, labels: np.ndarray, steps: int, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Plan every batch of a task, as (steps, batch_size) indices into `tasks` and `labels`.

    Slots are dealt to the tasks in turn, across batch boundaries, so each task has an equal
    share and the remainder rotates. A task's slots go to its classes in shuffled rounds, and a
    class's slots to its samples in shuffled epochs.
    """
    plan = np.empty(steps * batch_size, dtype=np.int64)
    sources = np.unique(tasks)
    for turn, task in enumerate(sources):
        slots = plan[turn :: len(sources)]
        classes = np.unique(labels[tasks == task])
        owners = _rounds(classes, len(slots), rng)
        for label in classes:
            own = np.flatnonzero(owners == label)
            slots[own] = _rounds(np.flatnonzero((tasks == task) & (labels == label)), len(own), rng)
    return plan.reshape(steps, batch_size)


def _rounds(items: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the first `count` items of an endless sequence of permutations of `items`."""
    return rng.permuted(np.tile(items, (-(-count // len(items)), 1)), axis=1).ravel()[:count]
