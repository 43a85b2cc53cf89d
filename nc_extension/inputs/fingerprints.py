"""A few samples of each task, hashed, which show whether a user's data have changed since."""

import torch

from nc_extension.errors import warn
from nc_extension.inputs.batches import AUGMENTED, data_changed
from nc_extension.inputs.model_inputs import digest
from nc_extension.inputs.stream import Split
from nc_extension.seeds import fixed_random_streams

SAMPLES = 16


class Fingerprints:
    def __init__(self, split: Split, name: str) -> None:
        self._split, self._name = split, name
        self.of_tasks = [self._take(task) for task in range(int(split.tasks.max()) + 1)]

    def check(self) -> None:
        """Refuse data that now give other samples. Random augmentation only draws a warning."""
        for task, first in enumerate(self.of_tasks):
            if (now := self._take(task)) == first:
                continue
            if now == self._take(task) == self._take(task, seed=1):
                raise data_changed(f"task {task} in {self._name}")
            warn(AUGMENTED)

    def _take(self, task: int, seed: int = 0) -> str:
        samples = self._split.of_task(task)
        spread = samples[torch.linspace(0, len(samples) - 1, SAMPLES).long().unique()]
        with fixed_random_streams(seed):
            return "".join(digest(each).hex()[:16] for each in self._split.batches(spread, SAMPLES))
