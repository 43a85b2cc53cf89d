"""Named random streams. Each depends on the run's seed and its own name, and on nothing else."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def stream(seed: int, name: str, *indices: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode()), *indices])


def torch_seed(seed: int, name: str, *indices: int) -> int:
    return int(stream(seed, name, *indices).integers(2**63))


def torch_generator(seed: int, name: str, *indices: int) -> torch.Generator:
    return torch.Generator().manual_seed(torch_seed(seed, name, *indices))


@contextmanager
def random_streams_kept(device: torch.device | None = None) -> Iterator[None]:
    """Put Python's, NumPy's and torch's global random streams back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def fixed_random_streams(seed: int = 0) -> Iterator[None]:
    """Make code on the CPU draw the same numbers each time, and then put the streams back."""
    with random_streams_kept():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
