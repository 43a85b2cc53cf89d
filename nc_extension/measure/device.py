"""Helpers for computing on the features' device, and waiting for it as little as possible.

Only tensors with a row per sample are on that device: the features and the logits. Labels, tasks,
masks and tensors with a row per class are on the CPU, so choosing rows or branching never waits.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")
Pending = float | Tensor
"""A number, or a scalar that is still on the device."""


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. Unlike a plain `.to`, this does not wait for a GPU's queue."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def take(rows: Tensor, chosen: Tensor) -> Tensor:
    """Return rows[chosen], where `chosen` is a mask or indices on the CPU."""
    indices = chosen.nonzero().flatten() if chosen.dtype == torch.bool else chosen
    return rows.index_select(0, send(indices, rows.device))


def part_of(rows: Tensor, mask: Tensor) -> Tensor:
    """Return rows[mask], to be read and not kept. Neighbouring rows are not copied."""
    indices = mask.nonzero().flatten()
    if len(indices) and indices[-1] - indices[0] + 1 == len(indices):
        return rows.narrow(0, int(indices[0]), len(indices))
    return take(rows, indices)


def fetch(values: Mapping[Key, Pending]) -> dict[Key, float]:
    """Turn the values into numbers, waiting for the device only once.

    >>> fetch({"a": torch.tensor(0.5), "b": 2.0})
    {'a': 0.5, 'b': 2.0}
    """
    pending = [value for value in values.values() if isinstance(value, Tensor)]
    device = next((value.device for value in pending if not value.is_cpu), torch.device("cpu"))
    numbers = iter(torch.stack([send(v, device) for v in pending]).tolist() if pending else ())
    return {k: next(numbers) if isinstance(v, Tensor) else v for k, v in values.items()}


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 products in full precision, whatever the training has chosen.

    TF32 and autocast round them to 10 bits or fewer, which makes low-rank features look full-rank.
    """
    switches = _newer_switches()
    lowered = [switch for switch in switches if switch.fp32_precision in ("tf32", "bf16")]
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(_restore, switch, switch.fp32_precision)
        _raise_older_switches(stack)
        for switch in lowered:
            switch.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield


def _newer_switches() -> list[Any]:
    """Return the objects that have an `fp32_precision`, which came with torch 2.9."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    on_gpu = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [*on_gpu, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


def _raise_older_switches(stack: ExitStack) -> None:
    """Keep torch's older switches in step with its newer ones.

    While the two disagree, reading an older one is an error, and `cudnn.flags` in a user's
    forward pass reads it. Where the user's own settings disagree, there is nothing to keep.
    """
    with suppress(RuntimeError):
        if torch.backends.cudnn.allow_tf32:
            torch.backends.cudnn.allow_tf32 = False
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            torch.set_float32_matmul_precision("highest")
            stack.callback(torch.set_float32_matmul_precision, precision)


def _restore(switch: Any, precision: str) -> None:
    if switch.fp32_precision != precision:
        switch.fp32_precision = "none"  # follow torch's overall switch again, as it may have done
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
