"""Estimates the memory that a training step needs, and reduces it by gradient checkpointing."""

import math

import torch
from torch import Tensor, nn

from nc_extension.config import Settings
from nc_extension.errors import InputError
from nc_extension.nets.bodies import batch_norms

MAX_BATCH_BYTES = 8 * 2**30
"""The largest size of one batch of float32 inputs. 4,096 images of 224 × 224 take 2.3 GiB."""
ASSUMED_MEMORY = 16 * 2**30
"""The free memory that is assumed for a device other than a CUDA GPU."""


def check_batch(batch_size: int, input_shape: tuple[int, int, int]) -> None:
    if (n_bytes := 4 * batch_size * math.prod(input_shape)) > MAX_BATCH_BYTES:
        raise InputError(
            f"a batch of {batch_size:,} inputs of shape {input_shape} would take "
            f"{n_bytes / 2**30:.0f} GiB, over the limit of {MAX_BATCH_BYTES // 2**30} GiB; "
            "lower --batch_size or --image_size"
        )


def save_memory(
    body: nn.Module,
    settings: Settings,
    input_shape: tuple[int, int, int],
    device: torch.device,
) -> None:
    """Turn on gradient checkpointing if it is asked for, or on "auto" if memory is short.

    The body must still be on the CPU. It will recompute its blocks in the backward pass, and the
    gradients stay the same. A body with BatchNorm is excluded, since that would count each batch
    twice.
    """
    switch = getattr(body, "set_grad_checkpointing", None)
    if switch is None or batch_norms(body):
        if settings.grad_checkpointing == "on":
            raise InputError(
                "--grad_checkpointing on is for timm backbones without BatchNorm; leave it out"
            )
        return
    wanted = settings.grad_checkpointing == "on"
    if settings.grad_checkpointing == "auto":
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else ASSUMED_MEMORY
        # Allow half: Mammoth's models add a replayed batch, and weights and optimiser need memory.
        wanted = settings.batch_size * activation_bytes(body, input_shape) > free / 2
    if wanted:
        try:
            switch(True)
        except (AssertionError, NotImplementedError) as error:  # how timm's models decline
            if settings.grad_checkpointing == "on":
                raise InputError(
                    f"timm has no --grad_checkpointing for {settings.backbone}; leave it out"
                ) from error


def activation_bytes(body: nn.Module, input_shape: tuple[int, int, int], n: int = 1) -> int:
    """Count the bytes, beyond the weights, that a forward pass of `n` images keeps for backward."""
    weights = {weight.untyped_storage().data_ptr() for weight in body.parameters()}
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
    ):
        body(torch.zeros(n, *input_shape))
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
