"""A task's pictures as pixels, for TensorBoard. Ticks and text would be slow to lay out."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from nc_extension.store.figures import CONFUSION_COLOURS, GRAM_COLOURS, draw_boundary

SIDE = 320
"""In pixels. A matrix fills as much of it as whole cells do."""


class Painter:
    def images(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return each picture as (H, W, 3) bytes."""
        images = {}
        for name, matrix in arrays.items():
            if name.startswith("gram"):
                limit = np.abs(matrix).max() or 1
                images[name] = _cells((1 + matrix / limit) / 2, GRAM_COLOURS)
            elif name.startswith("confusion_"):
                images[name] = _cells(matrix, CONFUSION_COLOURS)
        if "plane_points" in arrays:
            images["boundary"] = self._boundary(arrays)
        return images

    @cached_property
    def _axes(self) -> Axes:
        """Making axes takes longer than drawing on them, so all tasks share these."""
        axes = Figure(figsize=(SIDE / 100, SIDE / 100), dpi=100).add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        return axes

    def _boundary(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        axes = self._axes
        for artist in (*axes.lines, *axes.collections):
            artist.remove()
        axes.relim()
        axes.set_autoscale_on(True)
        draw_boundary(axes, arrays)
        canvas = FigureCanvasAgg(axes.figure)  # type: ignore[arg-type]
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3]


def _cells(shares: np.ndarray, colours: str) -> np.ndarray:
    """Colour a matrix of values from 0 to 1, with a square for each. NaN is white."""
    pixels = colormaps[colours](shares, bytes=True)[..., :3]
    pixels[np.isnan(shares)] = 255
    size = max(SIDE // len(shares), 1)
    return pixels.repeat(size, axis=0).repeat(size, axis=1)
