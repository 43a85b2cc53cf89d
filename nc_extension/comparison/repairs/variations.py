"""Varied copies of a batch, so that a few hundred samples show much more of a model's behaviour.

A variation need not keep the class, since the two models are asked for its targets.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from nc_extension.inputs.model_inputs import AnyInputs, ModelInputs, as_given

MIXING = 0.5
"""A sample is mixed with up to this share of another one."""
SHIFT = 0.25
"""An image is rolled by up to this share of its side."""


def varied(inputs: AnyInputs, draws: torch.Generator) -> AnyInputs:
    """Vary images, and leave other inputs as they are. Swapping a text's tokens gains nothing."""
    given = as_given(inputs)
    if isinstance(given, Mapping) and "pixel_values" in given:
        pixels = varied(given["pixel_values"], draws)
        return ModelInputs({**given, "pixel_values": pixels}, len(inputs))
    return _mixed(_moved(inputs, draws), draws) if _are_images(inputs) else inputs


def _are_images(inputs: AnyInputs) -> bool:
    """Tell whether this is a batch of (n, channels, H, W) pixels."""
    is_array = isinstance(inputs, Tensor) and inputs.is_floating_point()
    return is_array and inputs.ndim == 4 and inputs.shape[1] <= 4


def _moved(images: Tensor, draws: torch.Generator) -> Tensor:
    mirror, *along = torch.rand(3, generator=draws).tolist()
    sides = images.shape[2:]
    shifts = [round((2 * u - 1) * SHIFT * side) for u, side in zip(along, sides, strict=True)]
    return (images.flip(3) if mirror < 0.5 else images).roll(shifts, (2, 3))


def _mixed(images: Tensor, draws: torch.Generator) -> Tensor:
    shares = MIXING * torch.rand(len(images), 1, 1, 1, generator=draws)
    return torch.lerp(images, images.roll(1, 0), shares.to(images))
