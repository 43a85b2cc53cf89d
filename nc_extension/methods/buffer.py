"""The offline, class-balanced buffer."""

import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from nc_extension import seeds
from nc_extension.config import Settings
from nc_extension.errors import InputError
from nc_extension.inputs.stream import Split
from nc_extension.measure.samples import Cells


class Buffer:
    """The training samples that are kept for replay, drawn from the seed before training."""

    def __init__(self, train: Split, settings: Settings) -> None:
        classes = Cells.of(train.labels, train.tasks).of_row.numpy()
        rng = seeds.stream(settings.seed, "buffer")
        kept = [
            rng.permutation(np.flatnonzero(classes == c))[:quota]
            for c, quota in enumerate(quotas(np.bincount(classes).tolist(), settings))
        ]
        self._samples = torch.from_numpy(np.sort(np.concatenate(kept)))
        self._tasks = train.tasks[self._samples]

    def __len__(self) -> int:
        """Return the buffer's size once every task has ended."""
        return len(self._samples)

    def during(self, task: int) -> Tensor:
        """Return the samples that are held while `task` is learned: those of earlier tasks."""
        return self._samples[self._tasks < task]


def quotas(class_sizes: list[int], settings: Settings) -> list[int]:
    """Return how many samples each class keeps. One that is smaller than its share keeps all."""
    if settings.buffer_percent is not None:
        share = Fraction(str(settings.buffer_percent)) / 100  # in floats, 7% of 100 rounds up to 8
        return [math.ceil(share * size) for size in class_sizes]
    size, n_classes = settings.buffer_size or 0, len(class_sizes)
    if size > sum(class_sizes):
        raise InputError(
            f"--buffer_size {size} is larger than the {sum(class_sizes)} training samples; "
            "lower it, or give --buffer_percent 100"
        )
    lucky = seeds.stream(settings.seed, "remainder").permutation(n_classes) < size % n_classes
    return np.minimum(size // n_classes + lucky, class_sizes).tolist()
