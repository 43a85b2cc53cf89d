"""Draws a task's pictures, for TensorBoard and the report.

It uses PIL, since importing matplotlib would slow a run.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from nc_extension.store.colours import BLUE, GREEN, ORANGE

SIDE = 320
"""The side of a picture in pixels. A matrix is scaled by a whole factor to about this size."""
CLASS_COLOURS = (BLUE, ORANGE)
BOUNDARIES = {"population": (GREEN, False), "observed": ("black", True)}
"""For the data that a boundary was fitted to, its colour and whether it is dashed."""
_FINER = 3
"""The plane is drawn this many times as large, to be reduced or printed with smooth edges."""
_CANVAS, _MARGIN, _DASH = _FINER * SIDE, 0.05, 8 * _FINER


class ColourScale(NamedTuple):
    """The colours of evenly spaced values, from `low` to `high`."""

    low: float
    high: float
    colours: tuple[str, ...]


PERCENT_SCALE = ColourScale(0, 100, ("#F7FBFF", "#6BAED6", "#08306B"))
"""ColorBrewer's Blues, for a task confusion."""


def gram_scale(matrix: np.ndarray) -> ColourScale:
    """Return ColorBrewer's RdBu: red for positive, blue for negative and white for 0."""
    limit = np.abs(matrix).max() or 1
    return ColourScale(-limit, limit, ("#053061", "#4393C3", "#F7F7F7", "#D6604D", "#67001F"))


def images_of(arrays: Mapping[str, np.ndarray]) -> dict[str, Image.Image]:
    """Draw the arrays of one pictures-task<i>.npz, and return the images by name."""
    images = {}
    for name, matrix in arrays.items():
        if name.startswith("gram"):
            images[name] = _cells(matrix, gram_scale(matrix))
        elif name.startswith("confusion_"):
            images[name] = _cells(100 * matrix, PERCENT_SCALE)
    if "plane_points" in arrays:
        images["boundary"] = plane(arrays).reduce(_FINER)
    return images


def _cells(matrix: np.ndarray, scale: ColourScale) -> Image.Image:
    """Colour a matrix, with a square for each value. NaN is white."""
    channels = np.array([ImageColor.getrgb(colour) for colour in scale.colours]).T
    places = np.linspace(scale.low, scale.high, len(scale.colours))
    pixels = np.stack([np.interp(matrix, places, channel) for channel in channels], axis=-1)
    image = Image.fromarray(np.nan_to_num(pixels, nan=255).round().astype(np.uint8))
    size = max(SIDE // len(matrix), 1)
    return image.resize((size * image.width, size * image.height), Image.Resampling.NEAREST)


def plane(arrays: Mapping[str, np.ndarray]) -> Image.Image:
    """Draw two classes and their boundaries. For past classes, the buffer's samples are ringed."""
    points, observed = arrays["plane_points"].astype(float), arrays["plane_observed"]
    spans = np.ptp(points, axis=0)
    middle = points.min(axis=0) + spans / 2
    # A pixel is at (point − middle) × scale from the centre, and pixel rows count downwards.
    scale = np.array([1, -1]) * (1 - 2 * _MARGIN) * _CANVAS / np.where(spans > 0, spans, 1)
    pixels = (points - middle) * scale + _CANVAS / 2

    image = Image.new("RGB", (_CANVAS, _CANVAS), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    classes = arrays["plane_classes"]
    for (x, y), index in zip(pixels.tolist(), classes.tolist(), strict=True):
        _mark(pen, x, y, index, is_stored=False)
    if not observed.all():
        for (x, y), index in zip(pixels[observed].tolist(), classes[observed], strict=True):
            _mark(pen, x, y, index, is_stored=True)
    for data, (colour, dashed) in BOUNDARIES.items():
        *normal, offset = arrays[f"boundary_{data}"].astype(float)
        _line(pen, normal / scale, offset + middle @ normal, colour, dashed=dashed)
    return image


def _mark(pen: ImageDraw.ImageDraw, x: float, y: float, index: int, *, is_stored: bool) -> None:
    """The first class has blue discs, and the second orange triangles."""
    radius, outline = (4.5 * _FINER, "black") if is_stored else (2.5 * _FINER, None)
    fill = CLASS_COLOURS[index] + ("FF" if is_stored else "66")
    if index == 0:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill, outline, _FINER)
    else:
        corners = [(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)]
        pen.polygon(corners, fill)
        if is_stored:
            pen.line([*corners, corners[0]], outline, _FINER)


def _line(
    pen: ImageDraw.ImageDraw, normal: np.ndarray, offset: float, colour: str, *, dashed: bool
) -> None:
    """Draw the pixels p, counted from the centre, for which normal · p + offset = 0."""
    length = np.hypot(*normal)
    if not abs(offset) < _CANVAS * length:  # it is undefined, or passes outside
        return
    nearest = _CANVAS / 2 - offset * normal / length**2
    along = np.array([-normal[1], normal[0]]) / length
    for start in range(-_CANVAS, _CANVAS, 2 * _DASH) if dashed else [-_CANVAS]:
        end = start + _DASH if dashed else _CANVAS
        pen.line([*(nearest + start * along), *(nearest + end * along)], colour, 2 * _FINER)
