"""Varied copies of a batch, so that a few hundred samples show much more of a model's behaviour.

A variation needs no label and need not keep the class, since a model is asked for its targets.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nc_extension.inputs.model_inputs import AnyInputs, ModelInputs, as_given

MIXING = 0.5
"""An array is mixed with up to this share of another sample."""
SHIFT = 0.25
"""An image is rolled by up to this share of its side."""
SWAPPING = 0.3
"""This share of a text's tokens is replaced with tokens of other texts."""
CUT = 0


def varied(inputs: AnyInputs, draws: torch.Generator) -> AnyInputs:
    """Vary arrays, images and tokenised texts. Any other inputs are returned as they are."""
    given = as_given(inputs)
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        return _mixed(_moved(inputs, draws), draws)
    if isinstance(given, Mapping) and "pixel_values" in given:
        pixels = varied(given["pixel_values"], draws)
        return ModelInputs({**given, "pixel_values": pixels}, len(inputs))
    if isinstance(given, Mapping) and "input_ids" in given and "attention_mask" in given:
        tokens = _swapped(given["input_ids"], given["attention_mask"], draws)
        return ModelInputs({**given, "input_ids": tokens}, len(inputs))
    return inputs


def _moved(inputs: Tensor, draws: torch.Generator) -> Tensor:
    """Mirror and roll a batch of (n, channels, H, W) images."""
    if inputs.ndim != 4 or inputs.shape[1] > 4:
        return inputs
    mirror, *along = torch.rand(3, generator=draws).tolist()
    sides = inputs.shape[2:]
    shifts = [round((2 * u - 1) * SHIFT * side) for u, side in zip(along, sides, strict=True)]
    if CUT:
        z = 1 - CUT * float(torch.rand(1, generator=draws))
        h, w = (round(z * s) for s in sides)
        t, l = (round(u * (s - k)) for u, s, k in zip(along, sides, (h, w)))
        out = torch.nn.functional.interpolate(
            inputs[..., t : t + h, l : l + w], sides, mode="bilinear"
        )
        return out.flip(3) if mirror < 0.5 else out
    return (inputs.flip(3) if mirror < 0.5 else inputs).roll(shifts, (2, 3))


def _mixed(inputs: Tensor, draws: torch.Generator) -> Tensor:
    shares = MIXING * torch.rand(len(inputs), *[1] * (inputs.ndim - 1), generator=draws)
    return torch.lerp(inputs, inputs.roll(1, 0), shares.to(inputs))


def _swapped(tokens: Any, mask: Any, draws: torch.Generator) -> Tensor:
    """Replace some tokens, but no padding, and neither a text's first token nor its last."""
    is_text = mask.bool()
    place = is_text.cumsum(1)
    is_inner = is_text & (place > 1) & (place < place[:, -1:])
    inner = tokens[is_inner]
    others = inner[torch.randperm(len(inner), generator=draws)]
    is_swapped = torch.rand(len(inner), generator=draws).to(inner.device) < SWAPPING
    return tokens.masked_scatter(is_inner, torch.where(is_swapped, others, inner))
