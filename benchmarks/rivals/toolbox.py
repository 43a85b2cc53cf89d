"""What other people's code needs from us: its checkout, our images and our network's body."""

import os
import sys
from collections.abc import Callable
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from nc_extension.errors import InputError
from nc_extension.hosts.setup import Setup
from nc_extension.inputs.stream import Split, Stream


def import_from(repository: str, module: str, folder: str = "") -> Any:
    """Import a module from the checkout of a GitHub repository, given as owner/name."""
    checkout = Path(os.environ.get("NC_TOOLBOXES", "toolboxes"), repository.split("/")[1])
    if not checkout.is_dir():
        raise InputError(f"{checkout} is missing; clone {repository} there, or set NC_TOOLBOXES")
    sys.path.insert(0, str(checkout / folder))
    return import_module(module)


def checked_flags(kind: Any, changes: dict[str, Any]) -> Any:
    """Return a dataclass of flags, with these changes to its defaults."""
    names = [item.name for item in fields(kind)]
    for name in sorted(changes.keys() - names):
        raise InputError(f"{name} is not a flag of this contender; choose from {', '.join(names)}")
    return kind(**changes)


class ClassImages(Dataset):
    """The images of some classes, under the names that FACIL's datasets have."""

    def __init__(self, split: Split, classes: Any, transform: Callable[[Any], Tensor]) -> None:
        samples = torch.isin(split.labels, torch.as_tensor(classes)).nonzero().flatten()
        self.images, self.labels = split.images(samples).numpy(), split.labels[samples].tolist()
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self.transform(self.images[index]), self.labels[index]


class Body(nn.Module):
    """Our preset's network without its head. It takes (n, C, H, W) bytes."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        net = setup.network()
        self.preprocess, self.layers = setup.preprocess, net.body
        self.width = net.classifier.in_features

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(self.preprocess(images.permute(0, 2, 3, 1)))


def classes_of(stream: Stream, task: int) -> range:
    return range(stream.n_outputs)[stream.outputs_of(task)]


def plain(image: Any) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def augmented(image: Any, padding: int = 4) -> Tensor:
    """Crop and flip at random, as our presets do for CIFAR-100."""
    pixels = plain(image)
    _, height, width = pixels.shape
    top, left = torch.randint(2 * padding + 1, (2,)).tolist()
    window = F.pad(pixels, (padding,) * 4)[:, top : top + height, left : left + width]
    return window.flip(2) if torch.rand(()) < 0.5 else window
