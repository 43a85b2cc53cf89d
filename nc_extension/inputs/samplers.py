"""Finds which rows of its dataset a user's DataLoader draws, without advancing its sampler."""

from copy import deepcopy
from itertools import chain, islice
from typing import Any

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

QUIET_EPOCHS, MAX_EPOCHS = 20, 500
"""A sampler runs until QUIET_EPOCHS epochs in a row draw no new row, or at most MAX_EPOCHS."""
LONGEST_EPOCH = 20
"""The most draws per epoch, as a multiple of the dataset's length. It stops endless samplers."""
PROCESS_COUNTS = ("num_replicas", "world_size", "num_processes")
"""What distributed samplers call the number of processes."""


def rows_drawn(loader: DataLoader, name: str) -> list[int]:
    """Return the rows that the loader draws, in ascending order.

    In a distributed job, these are the rows of all processes together.
    """
    batches = _unsharded(loader)
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) is DistributedSampler:
        return list(range(len(sampler.dataset)))  # type: ignore[arg-type]
    if type(sampler) is SubsetRandomSampler:
        return sorted(set(map(int, sampler.indices)))
    if type(sampler) in (SequentialSampler, RandomSampler):
        return list(range(len(sampler.data_source)))  # type: ignore[union-attr]
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    try:
        # Without its BatchSampler, a sampler also gives the rows that drop_last would drop.
        spare = copy_of(batches if sampler is None else sampler, loader)
        return _over_many_epochs(spare, len(loader.dataset), in_batches=sampler is None)  # type: ignore[arg-type]
    except Exception as error:  # a user's sampler can fail in any way
        raise InputError(
            f"can't tell which rows {name}'s sampler draws ({one_line(error)[:120]}); give those "
            "rows as a Subset"
        ) from error


def batches_drawn(loader: DataLoader) -> list[list[int]] | None:
    """Return the rows of each batch of one epoch, or None if several processes share them."""
    batches = _unsharded(loader)
    if _n_processes(batches) > 1:
        return None
    with fixed_random_streams():
        epoch = islice(copy_of(batches, loader), len(loader.dataset))  # type: ignore[arg-type]
        return [[int(row) for row in batch] for batch in epoch]


def copy_of(sampler: Any, loader: DataLoader) -> Any:
    """Copy a sampler with its generator and epoch count, but not the dataset that it refers to."""
    return deepcopy(sampler, {id(loader.dataset): loader.dataset})


def _over_many_epochs(sampler: Any, n_rows: int, *, in_batches: bool) -> list[int]:
    """Collect rows over many epochs, since a sampler such as a class-balanced one varies them."""

    def share(epoch: int, rank: int) -> set[int]:
        _set_turn(sampler, epoch, rank)
        draws = chain.from_iterable(sampler) if in_batches else sampler
        return set(map(int, islice(draws, LONGEST_EPOCH * n_rows)))

    found: set[int] = set()
    quiet, n_processes = 0, _n_processes(sampler)
    with fixed_random_streams():
        if n_processes > 1 and (own := share(0, 0)) == share(0, 1):  # it ignores a new rank
            if abs(len(own) * n_processes - n_rows) >= n_processes:
                raise ValueError("it gives only one process's share of them")
            return list(range(n_rows))
        for epoch in range(MAX_EPOCHS):
            drawn = set().union(*(share(epoch, rank) for rank in range(n_processes)))
            quiet = quiet + 1 if drawn <= found else 0
            found |= drawn
            if quiet == QUIET_EPOCHS or len(found) == n_rows:
                return sorted(found)
    raise ValueError(f"it still draws new ones after {MAX_EPOCHS} epochs")


def _unsharded(loader: DataLoader) -> Any:
    """Return the batch sampler, without the wrapper in which Accelerate shards its batches."""
    batches: Any = loader.batch_sampler
    return batches.batch_sampler if type(batches).__name__ == "BatchSamplerShard" else batches


def _with_inner(sampler: Any) -> tuple[Any, Any]:
    return sampler, getattr(sampler, "sampler", sampler)


def _n_processes(sampler: Any) -> int:
    counts = (getattr(own, name, 1) for own in _with_inner(sampler) for name in PROCESS_COUNTS)
    return max(count or 1 for count in counts)


def _set_turn(sampler: Any, epoch: int, rank: int) -> None:
    for own in _with_inner(sampler):
        if hasattr(own, "set_epoch"):
            own.set_epoch(epoch)
        if hasattr(own, "rank"):
            own.rank = rank
