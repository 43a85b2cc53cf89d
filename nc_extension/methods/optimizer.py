"""The optimiser of one task, and its learning rates."""

from typing import Any

import torch
from torch import nn

from nc_extension.config.parts import TrainingSettings
from nc_extension.methods.muon import Muon
from nc_extension.nets.device import fast_kernels
from nc_extension.nets.network import Network

OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "muon": Muon,
}


def build_optimizer(
    parameters: list[nn.Parameter], net: Network, settings: TrainingSettings, task: int
) -> torch.optim.Optimizer:
    """The features' weights form a group of their own only where they are treated differently."""
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if settings.lr_task_power or settings.optimizer == "muon":
        of_features = {*net.body.parameters(), *net.bottleneck.parameters()}
        slowed = settings.lr / (task + 1) ** settings.lr_task_power
        groups = [
            {"params": [weight for weight in parameters if weight in of_features], "lr": slowed},
            {
                "params": [weight for weight in parameters if weight not in of_features],
                "hidden": False,
            },
        ]
    fused = fast_kernels(settings, net.classifier.weight.device) or None
    kind = OPTIMIZERS[settings.optimizer]
    return kind(groups, lr=settings.lr, weight_decay=settings.optim_wd, fused=fused)
