"""Chooses the device on which a run's features are kept and measured."""

import torch

COPIES = 8
"""The memory that measuring needs for subsets and float64, in copies of the features and logits."""


def home_of(n_bytes: int, device: torch.device) -> torch.device:
    """Return the network's CUDA device if features of this size fit there, and else the CPU.

    Apple's mps is never chosen, since it has no float64.
    """
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if COPIES * n_bytes <= torch.cuda.mem_get_info(device)[0] + cached:
            return device
    return torch.device("cpu")
