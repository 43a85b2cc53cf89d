"""Figures of where methods forget: the three parts, and task confusion."""

from matplotlib.figure import Figure

from nc_extension.report.figures.accuracy import readouts_of
from nc_extension.report.figures.drawing import (
    colours_of,
    key,
    name_rows,
    panels,
    wrap,
    write_values,
)
from nc_extension.report.findings.diagnosis import NOT_SPLIT, Diagnosis
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study
from nc_extension.store.colours import PART_COLOURS
from nc_extension.store.pictures import PERCENT_SCALE

BAR_COLOURS = PART_COLOURS | {NOT_SPLIT: "#E9E2D0"}


def parts(study: Study, groups: list[Group]) -> Figure | None:
    """Draw a stacked bar for each group, and its total with that total's interval."""
    figure = Figure(figsize=(6.5, min(1.5 + 0.3 * len(groups), 100)), layout="constrained")
    axes = figure.subplots()
    for row, diagnosis in enumerate(map(Diagnosis.of, groups)):
        for segment in diagnosis.segments:
            colour, width = BAR_COLOURS[segment.part], abs(segment.value)
            (bar,) = axes.barh(row, width, 0.7, segment.start, color=colour)
            bar.set_label(segment.part)
        total = diagnosis.total
        if total.n > 1:
            axes.plot([total.low, total.high], [row, row], color="black", linewidth=1)
        axes.plot(total.mean, row, "D", color="black", markerfacecolor="white")
    key(axes, "their sum", {"marker": "D", "color": "black", "markerfacecolor": "white"})
    name_rows(axes, study, groups)
    axes.use_sticky_edges = False
    axes.set(xlabel="Forgetting, points")
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.tick_params(axis="y", length=0)
    return figure


def with_confusion(study: Study, groups: list[Group]) -> list[Group]:
    recorded = [group for group in groups if group.confusion("probe") is not None]
    return study.at_one_buffer(recorded)


def confusion(study: Study, groups: list[Group]) -> Figure | None:
    """Draw a row for each group, and a column for each readout."""
    readouts = readouts_of(groups)
    figure, grid = panels(len(groups), len(readouts), width=2.7)
    for row, group in zip(grid, groups, strict=True):
        for axes, readout in zip(row, readouts, strict=True):
            shares = group.confusion(readout)
            if shares is None:
                axes.set_visible(False)
                continue
            image = axes.imshow(100 * shares, **colours_of(PERCENT_SCALE))
            write_values(axes, 100 * shares, low="black", high="white")
            title = ", ".join(filter(None, [study.describe(group, groups), readout]))
            axes.set(title=wrap(title), xlabel="Predicted task", ylabel="True task")
            axes.locator_params(integer=True)
    figure.colorbar(image, ax=grid, shrink=0.6, label="Share of the task's test samples, %")
    return figure
