"""What the figures share: colours, panels, the buffer axis and intervals over seeds."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from nc_extension.readouts.table import describe
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate
from nc_extension.report.runs.study import Study, Variant
from nc_extension.store.colours import BLUE, GREEN, ORANGE
from nc_extension.store.pictures import ColourScale

Style = dict[str, Any]

# Okabe and Ito's colour-blind-safe palette, then some of Tol's. Markers repeat the distinction.
COLOURS = (BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#882255", "#999933")
MARKERS = "osD^vP<X"
THEORY: Style = {"color": "black", "linestyle": ":", "linewidth": 1.6, "zorder": 5}
KEY_GREY = "0.3"
"""The colour of legend entries that explain a line's style, whatever the line's colour."""

DPI = 130
STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,  # each figure asks for it, and drops it once laid out
    "font.size": 9,
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    "lines.markersize": 5,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # users' names are text, whatever they hold
}

SOLID: Style = {"linestyle": "-"}
HOLLOW: Style = {"linestyle": "--", "markerfacecolor": "white"}
HALF: Style = {"linestyle": ":", "fillstyle": "left", "markerfacecoloralt": "white"}
READOUT_STYLES = {"head": SOLID, "probe": HOLLOW, "corrected": HALF}


def label(metric: str) -> str:
    return describe(metric).label


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def numbered(index: int) -> Style:
    return {"color": colour(index), "marker": MARKERS[index % len(MARKERS)]}


def of_method(method: Variant) -> Style:
    return numbered(method.index) | {"label": method.name}


def of_group(study: Study, group: Group, among: list[Group]) -> Style:
    """Style a group's line, and name its buffer too if the figure has several."""
    style = of_method(study.method(group))
    if len({other.buffer for other in among}) > 1:
        style["label"] += f", buffer {group.buffer.label}"
    return style


def ordered_colour(index: int, count: int) -> Any:
    return colormaps["viridis"](0.88 * index / max(count - 1, 1))


def colours_of(scale: ColourScale) -> Style:
    """Return the arguments with which `imshow` colours a matrix as TensorBoard shows it."""
    colour_map = LinearSegmentedColormap.from_list("scale", scale.colours)
    return {"cmap": colour_map, "vmin": scale.low, "vmax": scale.high}


def panels(rows: int, columns: int, width: float = 3.1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(width * columns, 6.5), 2.4 * rows + 1), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def wrapped_panels(count: int, **options: Any) -> tuple[Figure, list[Axes]]:
    """Make a figure with `count` panels, in rows of up to four."""
    rows = math.ceil(count / 4)
    figure, grid = panels(rows, math.ceil(count / rows), **options)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def scenario_panels(groups: list[Group], quantity: str) -> tuple[Figure, dict[Group, Axes]]:
    """Make a panel per scenario, with tasks on the x axis, and give each group its panel."""
    scenarios = split(groups, lambda group: group.scenario)
    figure, (row,) = panels(1, len(scenarios), sharey=True)
    placed: dict[Group, Axes] = {}
    for axes, (scenario, members) in zip(row, scenarios.items(), strict=True):
        axes.set(title=scenario, xlabel="After task")
        axes.locator_params(axis="x", integer=True)
        placed |= dict.fromkeys(members, axes)
    row[0].set_ylabel(quantity)
    return figure, placed


def name_rows(axes: Axes, study: Study, groups: list[Group]) -> None:
    """Give each group a row, from the top down."""
    names = [study.describe(group, groups) or study.method(group).name for group in groups]
    axes.set_yticks(range(len(groups)), [wrap(name, 40) for name in names], fontsize=8)
    axes.set_ylim(len(groups) - 0.4, -0.6)


def wrap(text: str, width: int = 30) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def key(axes: Axes, text: str, style: Style) -> None:
    """Add an entry to the legend, without drawing anything."""
    style = {"color": KEY_GREY, "marker": "o"} | style | {"label": text}
    axes.plot([], [], **style)


def finish(figure: Figure) -> None:
    """Add one legend for all the panels. There is no title, since a paper has its own caption."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        # Not matplotlib's own list, which skips a user's name that starts with "_".
        for artist in (*axes.lines, *axes.collections, *axes.patches):
            if (text := str(artist.get_label())) and not text.startswith(("_child", "_nolegend_")):
                entries.setdefault(text, artist)
    if entries:
        texts = [" " + wrap(text, 60) for text in entries]
        fitting = int(figure.get_figwidth() / (0.75 + 0.068 * min(max(map(len, texts)), 60)))
        columns = min(max(fitting, 1), len(texts))
        placing: Style = {"loc": "outside lower center", "ncols": columns}
        figure.legend(entries.values(), texts, **placing)
        figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(texts) / columns) - 1))
    if len(figure.axes) == 1:
        figure.axes[0].set_title("")


def points(axes: Axes, places: Sequence[float], values: Sequence[Estimate], **style: Any) -> None:
    """Draw a line through the means, with an error bar for each interval that exists."""
    x, means = np.asarray(places, dtype=float), np.array([value.mean for value in values])
    if not np.isfinite(means).any():
        return
    (line,) = axes.plot(x, means, **style)
    margins = np.array([value.margin for value in values])
    if (known := np.isfinite(margins)).any():
        low, high = (means - margins)[known], (means + margins)[known]
        axes.vlines(x[known], low, high, color=line.get_color(), linewidth=1, alpha=0.55, zorder=1)


def dodge(index: int, count: int) -> float:
    """Return a small sideways shift, so that the error bars of several lines don't overlap."""
    return (index - (count - 1) / 2) * min(0.05, 0.3 / count)


class BufferAxis:
    """A categorical axis, so that 0% and 100% both have a place."""

    def __init__(self, groups: list[Group]) -> None:
        self.buffers = sorted({group.buffer for group in groups})

    def places(self, groups: list[Group]) -> np.ndarray:
        return np.array([self.buffers.index(group.buffer) for group in groups])

    def plot(
        self, axes: Axes, groups: list[Group], metric: str, shift: float = 0, **style: Any
    ) -> None:
        values = [group.final(metric) for group in groups]
        points(axes, list(self.places(groups) + shift), values, **style)
        labels = [buffer.label for buffer in self.buffers]
        axes.set_xticks(range(len(labels)), labels, rotation=45 if len("".join(labels)) > 22 else 0)
        axes.set(xlabel="Buffer", xlim=(-0.4, len(labels) - 0.6))


def write_values(axes: Axes, percents: np.ndarray, *, low: str, high: str) -> None:
    """Print each value of a small matrix on its cell, in the colour for a low or a high one."""
    if len(percents) > 10:
        return
    for (row, column), value in np.ndenumerate(percents):
        if np.isfinite(value):
            look = {"color": high if value > 60 else low, "size": 7}
            axes.text(column, row, f"{value:.0f}", look, ha="center", va="center", in_layout=False)


def within_percent(axes: Axes) -> None:
    """Limit the y axis to about 0 to 100, since an interval from few seeds can reach beyond."""
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, -2), min(high, 102))


def over_time(
    axes: Axes, group: Group, metric: str, task: int | None = None, band: bool = True, **style: Any
) -> None:
    steps, means, margins = group.over_steps(metric, task)
    if not len(steps):
        return
    means, margins = means.round(12), margins.round(12)  # or an axis zooms in on 1e-16
    sparse = np.isin(steps, group.trials[0].task_ends).all()
    style["marker"] = style.get("marker", "o") if sparse else ""
    style.setdefault("linewidth", 1.3)
    (line,) = axes.plot(steps, means, **style)
    if not band:
        return
    # A band from two or three seeds can be many times the curve, so it doesn't set the scale.
    limits = axes.dataLim.frozen()
    low, high = means - margins, means + margins
    axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.dataLim.set(limits)


def time_axis(axes: Axes, group: Group, title: str) -> None:
    trial = group.trials[0]
    if not axes.lines:
        axes.text(0.5, 0.5, "undefined", color=KEY_GREY, ha="center", transform=axes.transAxes)
        axes.tick_params(left=False, labelleft=False)
    axes.set_xlim(0, 1.03 * trial.task_ends[-1])
    if trial.counts_steps:
        for step in trial.task_ends[:-1]:
            axes.axvline(step, color="0.85", linewidth=0.8, zorder=0)
    axes.set(xlabel="Step" if trial.counts_steps else "Tasks ended", title=wrap(title, 36))
    axes.locator_params(axis="x", nbins=5, integer=True)


def scaled_to(theory: Sequence[float], measured: Sequence[float]) -> np.ndarray:
    """Scale a theorem's curve by the constant that best fits the measurements on a log scale.

    The theorems hold only up to a constant factor.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(np.asarray(measured) / np.asarray(theory))
    logs = logs[np.isfinite(logs)]
    return np.asarray(theory) * (np.exp(np.median(logs)) if len(logs) else np.nan)
