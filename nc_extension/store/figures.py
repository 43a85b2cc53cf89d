"""Draws a task's stored pictures on the axes of a matplotlib figure."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from nc_extension.store.colours import BLUE, GREEN, ORANGE


def draw_gram(axes: Axes, matrix: np.ndarray) -> AxesImage:
    """Draw a Gram matrix: red for positive, blue for negative and white for 0."""
    limit = np.abs(matrix).max() or 1
    return axes.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)


def draw_confusion(axes: Axes, shares: np.ndarray) -> AxesImage:
    """Draw a task confusion matrix, from white for 0% of a task's samples to blue for 100%."""
    return axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100)


def draw_boundary(
    axes: Axes, arrays: Mapping[str, np.ndarray], names: Sequence[str] = ("0", "1")
) -> None:
    """Draw two classes in a plane, with the boundaries fitted to population and observed data.

    For past classes, the buffer's samples are ringed.
    """
    points, observed = arrays["plane_points"], arrays["plane_observed"]
    for index, (colour, marker) in enumerate(((BLUE, "o"), (ORANGE, "^"))):
        own, name = arrays["plane_classes"] == index, f"class {names[index]}"
        x, y = points[own].T
        axes.scatter(x, y, 9, colour, marker=marker, alpha=0.4, lw=0, label=name)
        if not observed.all():
            x, y = points[own & observed].T
            label = f"{name}, in the buffer"
            axes.scatter(x, y, 20, colour, marker=marker, ec="black", zorder=3, label=label)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # the lines must not stretch them
    for data, colour, dashes in (("population", GREEN, "-"), ("observed", "black", "--")):
        a, b, c = arrays[f"boundary_{data}"].tolist()
        if a * a + b * b > 0:
            x, y = -c * np.array([a, b]) / (a * a + b * b)
            label = f"fitted to {data} data"
            far = (1 + abs(x) + abs(y)) / np.hypot(a, b)  # or rounding could merge the two points
            further = (x - far * b, y + far * a)
            axes.axline((x, y), further, color=colour, linestyle=dashes, label=label)
