"""Hashes of a few samples per task, which show whether a user's data have changed."""

import torch

from nc_extension.errors import warn
from nc_extension.inputs.batches import AUGMENTED, data_changed
from nc_extension.inputs.model_inputs import digest
from nc_extension.inputs.stream import Split
from nc_extension.seeds import fixed_random_streams

SAMPLES = 16


class Fingerprints:
    """Hashes a few samples of each task in a split, so that later reads can be compared."""

    def __init__(self, split: Split, name: str) -> None:
        self._split, self._name = split, name
        tasks = range(int(split.tasks.max()) + 1)
        self.of_tasks = [self._take(task) for task in tasks]
        self._augmented: set[int] = set()
        for task in tasks:
            self._note_augmentation(task, self.of_tasks[task])

    @property
    def is_augmented(self) -> bool:
        return bool(self._augmented)

    def check(self) -> None:
        """Raise an error if the data have changed. Augmented tasks can't be compared."""
        for task, first in enumerate(self.of_tasks):
            if task in self._augmented or (now := self._take(task)) == first:
                continue
            self._note_augmentation(task, now)
            if task not in self._augmented:
                raise data_changed(f"task {task} in {self._name}")

    def _note_augmentation(self, task: int, fingerprint: str) -> None:
        if self._take(task, seed=1) != fingerprint:
            self._augmented.add(task)
            warn(AUGMENTED)

    def _take(self, task: int, seed: int = 0) -> str:
        samples = self._split.of_task(task)
        spread = samples[torch.linspace(0, len(samples) - 1, SAMPLES).long().unique()]
        with fixed_random_streams(seed):
            return "".join(digest(each).hex()[:16] for each in self._split.batches(spread, SAMPLES))
