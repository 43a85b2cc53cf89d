"""Finds which rows of its dataset a user's DataLoader draws, without advancing its sampler."""

from copy import deepcopy
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Generator, Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from nc_extension.errors import InputError, one_line
from nc_extension.seeds import fixed_random_streams

LISTS = (list, tuple, range, np.ndarray, Tensor)
"""A sampler of one of these types draws the same rows in every epoch."""
LONGEST_EPOCH = 20
"""The most draws per epoch, as a multiple of the dataset's length. It stops endless samplers."""
REMEDY = "give the task's samples as a dataset, a Subset, or a loader without that sampler"


def rows_drawn(loader: DataLoader, name: str) -> list[int]:
    """Return the rows that the loader draws, in ascending order.

    In a distributed job, these are the rows of all processes together. A sampler that is not
    torch's own must draw every row, since another epoch or process could draw the rest.
    """
    batches = _unsharded(loader)
    is_batched_by_torch = type(batches) is BatchSampler
    sampler = batches.sampler if is_batched_by_torch else batches
    if type(sampler) is DistributedSampler:
        return list(range(len(sampler.dataset)))  # type: ignore[arg-type]
    if type(sampler) is SubsetRandomSampler:
        return sorted(set(map(int, sampler.indices)))
    if type(sampler) in (SequentialSampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()

    n_rows = len(loader.dataset)  # type: ignore[arg-type]
    try:
        with fixed_random_streams():
            epoch = copy_of(sampler, loader)
            draws = epoch if is_batched_by_torch else chain.from_iterable(epoch)
            rows = sorted(set(map(int, islice(draws, LONGEST_EPOCH * n_rows))))
    except Exception as error:  # a user's sampler can fail in any way
        raise InputError(f"{name}'s sampler failed ({one_line(error)[:120]}); {REMEDY}") from error
    if len(rows) < n_rows and type(sampler) not in LISTS:
        raise InputError(
            f"{name}'s sampler draws {len(rows)} of {n_rows} rows in one epoch, and may draw "
            f"others in another epoch or process; {REMEDY}"
        )
    return rows


def batches_drawn(loader: DataLoader) -> list[list[int]] | None:
    """Return the rows of each batch of one epoch, or None if several processes share them."""
    batches = _unsharded(loader)
    sampler = getattr(batches, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        return None
    with fixed_random_streams():
        epoch = islice(copy_of(batches, loader), len(loader.dataset))  # type: ignore[arg-type]
        return [[int(row) for row in batch] for batch in epoch]


def copy_of(sampler: Any, loader: DataLoader) -> Any:
    """Copy a sampler with its generator and epoch count, but not the dataset that it refers to."""
    copies: dict[int, Any] = {id(loader.dataset): loader.dataset}
    for holder in (sampler, getattr(sampler, "sampler", None)):
        own = getattr(holder, "generator", None)
        if isinstance(own, Generator):  # deepcopy fails on one under torch 2.1
            copies[id(own)] = Generator(own.device).set_state(own.get_state())
    return deepcopy(sampler, copies)


def _unsharded(loader: DataLoader) -> Any:
    """Return the batch sampler, without the wrapper in which Accelerate shards its batches."""
    batches: Any = loader.batch_sampler
    return batches.batch_sampler if type(batches).__name__ == "BatchSamplerShard" else batches
