"""Finds which training samples a model has stored, from the stored inputs alone."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from nc_extension.inputs.model_inputs import AnyInputs, digest
from nc_extension.inputs.stream import Split
from nc_extension.seeds import random_streams_kept

CHUNK = 256


class InputIndex:
    """Looks up training samples by a hash of their inputs."""

    def __init__(self, train: Split, size: int = CHUNK) -> None:
        """Index `train` as it is needed, reading `size` samples at a time."""
        self._train, self._size, self._n_tasks = train, size, 0
        self._samples: dict[bytes, int] = {}

    def find(self, chunks: Iterable[AnyInputs], task: int) -> Tensor | None:
        """Return the distinct training samples that match the inputs, or None if one has no match.

        The inputs must be in the dataset's own form, and come from `task` or an earlier task. An
        input of all zeros that has no match is taken to be an empty slot, and is skipped.
        """
        found: set[int] = set()
        for chunk in chunks:
            self._index_up_to(task)
            for key, is_used in zip(_keys(chunk), _are_used(chunk), strict=True):
                if key in self._samples:
                    found.add(self._samples[key])
                elif is_used:
                    return None
        return torch.tensor(sorted(found), dtype=torch.long)

    def _index_up_to(self, task: int) -> None:
        while self._n_tasks <= task:
            samples = self._train.of_task(self._n_tasks)
            with random_streams_kept():
                keys = [key for x in self._train.batches(samples, self._size) for key in _keys(x)]
            for sample, key in zip(samples.tolist(), keys, strict=True):
                self._samples.setdefault(key, sample)  # of identical inputs, the first counts
            self._n_tasks += 1


def _are_used(inputs: AnyInputs) -> list[bool]:
    if isinstance(inputs, Tensor):
        return inputs.reshape(len(inputs), -1).any(1).tolist()
    return [True] * len(inputs)


def _keys(inputs: AnyInputs) -> Iterator[bytes]:
    if not isinstance(inputs, Tensor):
        return (digest(inputs[row]) for row in torch.arange(len(inputs)).split(1))
    return map(digest, inputs.cpu())
