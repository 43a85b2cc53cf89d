"""The optimiser of one task, and its learning rate."""

import math
from typing import Any

import torch
from torch import nn

from nc_extension.config import Settings
from nc_extension.methods.muon import Muon
from nc_extension.nets.device import fast_kernels
from nc_extension.nets.network import Network

OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "muon": Muon,
}
CAN_FUSE = torch.__version__ >= "2.4"
"""Whether torch has a fused form of each optimiser, also on a CPU."""


def build_optimizer(
    parameters: list[nn.Parameter], net: Network, settings: Settings
) -> torch.optim.Optimizer:
    """Build the optimiser that the settings name.

    Muon is only for the feature extractor's weights, and --head_rate only for the others. With
    either, those form a second group.
    """
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if settings.optimizer == "muon" or settings.head_rate != 1:
        of_features = {*net.body.parameters(), *net.bottleneck.parameters()}
        hidden = [weight for weight in parameters if weight in of_features]
        others = [weight for weight in parameters if weight not in of_features]
        of_head = {"params": others, "hidden": False, "lr": settings.head_rate * settings.lr}
        groups = [{"params": hidden}, of_head]
    options = {"lr": settings.lr, "weight_decay": settings.optim_wd}
    if CAN_FUSE and fast_kernels(settings, net.classifier.weight.device):
        options["fused"] = True
    return OPTIMIZERS[settings.optimizer](groups, **options)


def follow_schedule(optimizer: torch.optim.Optimizer, settings: Settings, progress: float) -> None:
    """Set the learning rate for the step that begins with this share of the task done."""
    if settings.lr_schedule == "constant":
        return
    linear, cosine = 1 - progress, (1 + math.cos(math.pi * progress)) / 2
    for group in optimizer.param_groups:
        initial = group.setdefault("initial_lr", group["lr"])
        group["lr"] = initial * (linear if settings.lr_schedule == "linear" else cosine)
