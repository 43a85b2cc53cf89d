"""Turns stored bytes into the network's input, a whole batch at a time and on any device."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Recipe:
    """How images are cropped, augmented, resized and normalised."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    """`mean` and `std` are for pixels in 0..1. Three values turn grey into three channels."""
    crop: tuple[int, int]
    """The (height, width) of the crop, which is random when augmenting and central otherwise."""
    padding: int = 0
    """The number of black pixels added on each side before a random crop."""
    flip: bool = True
    resize: tuple[int, int] | None = None
    """The (height, width) of the network's input, if it differs from the crop's."""
    enlarged: tuple[int, int] | None = None
    """If given, the image is resized to this, and the input is cropped from its centre."""
    interpolation: str = "bilinear"
    pixels: bool = True
    """False for features, which are stored as (n, 1, d, 1) floats and reach the network as such."""

    @classmethod
    def of_features(cls, width: int) -> "Recipe":
        return cls((0.0,), (1.0,), (1, width), flip=False, pixels=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Recipe":
        values: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**values)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (len(self.mean), *(self.resize or self.crop))

    def undistorted(self) -> "Recipe":
        """Give the crop and the enlarged image the input's proportions, so nothing is stretched."""
        if self.crop[0] == 1:  # flat vectors have no proportions
            return self
        size = self.input_shape[1:]
        enlarged = largest_window(self.enlarged, size) if self.enlarged else None
        return replace(self, crop=largest_window(self.crop, size), enlarged=enlarged)

    def draw_views(
        self, rng: np.random.Generator, shape: tuple[int, ...], stored: tuple[int, ...]
    ) -> Tensor:
        """Draw a (*shape, 3) tensor of random (top, left, flipped) augmentations.

        `stored` is the height and width of the stored images.
        """
        rows, columns = (stored[i] + 2 * self.padding - self.crop[i] + 1 for i in (0, 1))
        limits = (rows, columns, 1 + self.flip)
        return torch.from_numpy(rng.integers(limits, size=(*shape, 3), dtype=np.int16))


class Preprocess(nn.Module):
    """Applies a `Recipe` to batches of stored images."""

    scale: Tensor
    shift: Tensor

    def __init__(self, recipe: Recipe, *, channels_last: bool = False) -> None:
        super().__init__()
        self.recipe = recipe
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        mean, std = torch.tensor(recipe.mean), torch.tensor(recipe.std)
        self.register_buffer("scale", 1 / (255 * std if recipe.pixels else std))
        self.register_buffer("shift", -mean / std)

    def forward(self, images: Tensor, views: Tensor | None = None) -> Tensor:
        """Turn (n, H, W, C) pixels in 0..255 into a normalised (n, C, h, w) batch.

        `views`, from `Recipe.draw_views`, gives each image's crop and flip. Without it, the images
        are not augmented.
        """
        recipe, size = self.recipe, self.recipe.input_shape[1:]
        if views is not None:
            images = self._random(images, views.long())
        elif recipe.enlarged is None:
            images = _centre(images, recipe.crop)
        else:
            images = _centre(images, largest_window(images.shape[1:3], recipe.crop))

        target = recipe.enlarged or size
        if recipe.interpolation == "bicubic":
            images = _bicubic(images, target)
        inputs = self._normalised(images).permute(0, 3, 1, 2)
        if (current := tuple(inputs.shape[2:])) != target:
            inputs = F.interpolate(inputs, target, mode="bilinear", antialias=target < current)
        if recipe.enlarged is not None:
            inputs = _centre(inputs.permute(0, 2, 3, 1), size).permute(0, 3, 1, 2)
        return inputs.contiguous(memory_format=self.layout)

    def _normalised(self, images: Tensor) -> Tensor:
        shift, scale = self.shift, self.scale
        if images.is_cpu and len(images) > 16:  # its kernel is vectorised only along whole rows
            shift, scale = (
                each.expand(*images.shape[1:3], -1).contiguous() for each in (shift, scale)
            )
        return torch.addcmul(shift, images.float(), scale)

    def _random(self, images: Tensor, views: Tensor) -> Tensor:
        """Crop and flip as one gather."""
        (height, width), padding = self.recipe.crop, self.recipe.padding
        padded = F.pad(images, (0, 0, padding, padding, padding, padding))
        n, padded_height, padded_width, channels = padded.shape
        top, left, flipped = views[:, :, None].unbind(1)
        down, across = (torch.arange(size, device=images.device) for size in (height, width))
        rows = top + down + padded_height * torch.arange(n, device=images.device)[:, None]
        columns = left + torch.where(flipped > 0, width - 1 - across, across)
        pixels = (rows * padded_width)[:, :, None] + columns[:, None, :]
        gathered = padded.reshape(-1, channels).index_select(0, pixels.flatten())
        return gathered.view(n, height, width, channels)


def jittered(images: Tensor, factors: Tensor) -> Tensor:
    """Scale the brightness and the contrast of (n, H, W, C) pixels by their (n, 2) factors."""
    brightness, contrast = factors.T[:, :, None, None, None]
    pixels = images.float()
    grey = pixels.mean((1, 2, 3), keepdim=True)
    return (brightness * (grey + contrast * (pixels - grey))).clamp(0, 255)


def largest_window(within: tuple[int, ...], like: tuple[int, int]) -> tuple[int, int]:
    """Return the largest (height, width) that fits `within` and has the proportions of `like`.

    >>> largest_window((360, 640), like=(224, 224))
    (360, 360)
    """
    scale = min(within[0] / like[0], within[1] / like[1])
    return max(1, round(like[0] * scale)), max(1, round(like[1] * scale))


def _centre(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Crop (n, H, W, C) images."""
    height, width = size
    if images.shape[1:3] == (height, width):
        return images
    top, left = (images.shape[1] - height) // 2, (images.shape[2] - width) // 2
    return images[:, top : top + height, left : left + width]


def _bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (n, H, W, C) pixels as Pillow does: across, then down, rounding to bytes each time.

    Published results were made with Pillow. Torch uses its kernel only when it antialiases.
    """
    pixels = images.permute(0, 3, 1, 2).float()
    for shape in ((pixels.shape[2], size[1]), size):
        pixels = F.interpolate(pixels, shape, mode="bicubic", antialias=True).round().clamp(0, 255)
    return pixels.permute(0, 2, 3, 1)
