"""The optimiser of one task."""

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


def build_optimizer(
    parameters: list[nn.Parameter], net: Network, settings: Settings
) -> torch.optim.Optimizer:
    """Build the optimiser that the settings name.

    Muon is only for the feature extractor's weights, so with it the others form a second group.
    """
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if settings.optimizer == "muon":
        of_features = {*net.body.parameters(), *net.bottleneck.parameters()}
        hidden = [weight for weight in parameters if weight in of_features]
        others = [weight for weight in parameters if weight not in of_features]
        groups = [{"params": hidden}, {"params": others, "hidden": False}]
    fused = fast_kernels(settings, net.classifier.weight.device) or None
    kind = OPTIMIZERS[settings.optimizer]
    return kind(groups, lr=settings.lr, weight_decay=settings.optim_wd, fused=fused)
