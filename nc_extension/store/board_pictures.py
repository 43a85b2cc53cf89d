"""Draws a task's pictures for TensorBoard. It uses PIL, since matplotlib would slow a run."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from nc_extension.store.colours import BLUE, GREEN, ORANGE

SIDE = 320
"""The side of a picture in pixels. A matrix is scaled by a whole factor to about this size."""
_SIGNED = ("#053061", "#4393C3", "#F7F7F7", "#D6604D", "#67001F")
_SHARE = ("#F7FBFF", "#6BAED6", "#08306B")
"""The colours of evenly spaced values, from ColorBrewer's RdBu and Blues as in the report."""
_FINER = 2
"""The plane is drawn this many times as large and then reduced, to smooth its edges."""
_CANVAS, _MARGIN, _DASH = _FINER * SIDE, 0.05, 8 * _FINER


def images_of(arrays: Mapping[str, np.ndarray]) -> dict[str, Image.Image]:
    """Draw the arrays of one pictures-task<i>.npz, and return the images by name."""
    images = {}
    for name, matrix in arrays.items():
        if name.startswith("gram"):
            limit = np.abs(matrix).max() or 1
            images[name] = _cells((1 + matrix / limit) / 2, _SIGNED)
        elif name.startswith("confusion_"):
            images[name] = _cells(matrix, _SHARE)
    if "plane_points" in arrays:
        images["boundary"] = _plane(arrays)
    return images


def _cells(shares: np.ndarray, colours: tuple[str, ...]) -> Image.Image:
    """Colour a matrix of values from 0 to 1, with a square for each. NaN is white."""
    channels = np.array([ImageColor.getrgb(colour) for colour in colours]).T
    places = np.linspace(0, 1, len(colours))
    pixels = np.stack([np.interp(shares, places, channel) for channel in channels], axis=-1)
    image = Image.fromarray(np.nan_to_num(pixels, nan=255).round().astype(np.uint8))
    size = max(SIDE // len(shares), 1)
    return image.resize((size * image.width, size * image.height), Image.Resampling.NEAREST)


def _plane(arrays: Mapping[str, np.ndarray]) -> Image.Image:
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
    for data, colour, dashed in (("population", GREEN, False), ("observed", "black", True)):
        *normal, offset = arrays[f"boundary_{data}"].astype(float)
        _line(pen, normal / scale, offset + middle @ normal, colour, dashed=dashed)
    return image.reduce(_FINER)


def _mark(pen: ImageDraw.ImageDraw, x: float, y: float, index: int, *, is_stored: bool) -> None:
    """The first class has blue discs, and the second orange triangles."""
    radius, outline = (3 * _FINER, "black") if is_stored else (2 * _FINER, None)
    fill = (BLUE, ORANGE)[index] + ("FF" if is_stored else "66")
    if index == 0:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill, outline, _FINER)
    else:
        corners = [(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)]
        pen.polygon(corners, fill, outline)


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
