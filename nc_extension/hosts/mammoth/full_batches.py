"""Gives every training step of a Mammoth model a full batch.

A step on the few samples that are left at an epoch's end is noisy, and upsets BatchNorm. If a task
ends on such a step, its accuracy can fall by ten points.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def fill_batches(dataset: Any) -> None:
    """Fill the batches that Mammoth's training loop takes from this dataset.

    `dataset.train_loader` stays as it is, so a model that reads it still gets each sample once.
    """
    get_data_loaders = dataset.get_data_loaders

    def filled() -> tuple[_FullBatches, Any]:
        train, test = get_data_loaders()
        return _FullBatches(train), test

    dataset.get_data_loaders = filled


class _FullBatches:
    """A loader whose last batch of an epoch is filled up with samples from the epoch's first."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self._loader = loader.dataset, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Tensor]]:
        first: list[Tensor] = []
        for batch in self._loader:
            first = first or [part.clone() for part in batch]  # a model may change its batch
            if missing := len(first[0]) - len(batch[0]):
                pairs = zip(batch, first, strict=True)
                yield [torch.cat([part, spare[:missing]]) for part, spare in pairs]
            else:
                yield batch
