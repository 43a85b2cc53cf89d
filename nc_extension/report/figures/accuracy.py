"""Accuracy and forgetting, for any runs: by group, by task and by depth."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nc_extension.readouts.table import FORGETTING
from nc_extension.report.figures.drawing import (
    READOUT_STYLES,
    Style,
    dodge,
    key,
    name_rows,
    numbered,
    of_group,
    of_method,
    panels,
    points,
    scenario_panels,
    within_percent,
    wrap,
    wrapped_panels,
    write_values,
)
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate
from nc_extension.report.runs.study import Study

READOUT_NAMES = {"head": "head (shallow)", "probe": "probe (deep)", "corrected": "corrected head"}


def readouts_of(groups: list[Group]) -> list[str]:
    return [name for name in READOUT_STYLES if any(g.has(f"{name}_accuracy") for g in groups)]


def overview(study: Study, groups: list[Group]) -> Figure:
    """Draw final accuracy and forgetting, with a row for each group in the table's order."""
    figure = Figure(figsize=(6.2, min(1.5 + 0.27 * len(groups), 100)), layout="constrained")
    accuracy, forgetting = figure.subplots(1, 2, sharey=True)
    readouts = readouts_of(groups)
    for row, group in enumerate(groups):
        style = numbered(study.method(group).index)
        _row(accuracy, row, group, {name: f"{name}_accuracy" for name in readouts}, style)
        _row(forgetting, row, group, {name: FORGETTING[name] for name in readouts}, style)
    name_rows(accuracy, study, groups)
    accuracy.set(title="Final accuracy, %")
    forgetting.set(title="Forgetting, points")
    forgetting.axvline(0, color="0.6", linewidth=0.8, zorder=0)
    for axes in (accuracy, forgetting):
        axes.grid(axis="x", color="0.92")
        axes.set_axisbelow(True)
        axes.tick_params(axis="y", length=0)
    for name in readouts:
        key(accuracy, READOUT_NAMES[name], READOUT_STYLES[name] | {"linestyle": ""})
    return figure


def _row(axes: Axes, row: int, group: Group, metrics: dict[str, str], style: Style) -> None:
    for index, (readout, metric) in enumerate(metrics.items()):
        value, y = group.final(metric), row + 0.22 * (index - (len(metrics) - 1) / 2)
        if value.n > 1:
            axes.plot([value.low, value.high], [y, y], color=style["color"], lw=1, alpha=0.55)
        look: Style = style | READOUT_STYLES[readout] | {"linestyle": ""}
        axes.plot(value.mean, y, **look)


def accuracy_over_tasks(study: Study, groups: list[Group]) -> Figure | None:
    if groups[0]["n_tasks"] < 2:
        return None
    figure, placed = scenario_panels(groups, "Accuracy on the tasks so far, %")
    for group, axes in placed.items():
        members = [other for other in groups if placed[other] is axes]
        places = np.arange(group["n_tasks"]) + dodge(members.index(group), len(members))
        style = of_group(study, group, groups)
        key(axes, style.pop("label"), style)
        for name in readouts_of([group]):
            values = group.at_ends(f"{name}_accuracy")
            points(axes, list(places), values, **style | READOUT_STYLES[name])
    for name in readouts_of(groups):
        key(figure.axes[-1], READOUT_NAMES[name], READOUT_STYLES[name])
    within_percent(figure.axes[0])
    return figure


def accuracy_by_classes(study: Study, groups: list[Group]) -> Figure | None:
    """Draw the figure of class-incremental papers: one line for each method's own prediction."""
    if groups[0]["n_tasks"] < 2:
        return None
    figure, placed = scenario_panels(groups, "Accuracy, %")
    for group, axes in placed.items():
        is_dil = group.scenario == "DIL"
        axes.set(xlabel="Domains seen" if is_dil else "Classes seen", axisbelow=True)
        axes.locator_params(axis="x", steps=[1, 2, 5, 10])
        axes.grid(color="0.92")
        style = of_group(study, group, groups)
        trials = [trial for trial in group.trials if trial.pooled_accuracies]
        if not trials:
            key(axes, f"{style['label']} (not recorded)", {"linestyle": "none"})
            continue
        if is_dil:  # every task has the same labels
            places = np.arange(1, group["n_tasks"] + 1)
        else:
            places = np.mean([trial.classes_seen for trial in trials], axis=0)
        by_task_end = np.column_stack([trial.pooled_accuracies for trial in trials])
        points(axes, list(places), [Estimate.of(seeds) for seeds in by_task_end], **style)
    within_percent(figure.axes[0])
    return figure


def accuracy_matrices(study: Study, groups: list[Group]) -> Figure | None:
    n_tasks = groups[0]["n_tasks"]
    if n_tasks < 2:
        return None
    readouts = [name for name in FORGETTING if any(g.has(f"{name}_accuracy") for g in groups)]
    cells = [(g, name) for g in groups for name in readouts if g.has(f"{name}_accuracy")]
    figure, grid = panels(len(groups), len(readouts), width=2.7)
    for axes in grid.flat:
        axes.set_visible(False)
    for group, name in cells:
        axes = grid[groups.index(group), readouts.index(name)]
        columns = [group.at_ends(f"{name}_accuracy", task) for task in range(n_tasks)]
        matrix = np.array([[value.mean for value in column] for column in columns]).T
        image = axes.imshow(matrix, cmap="viridis", vmin=0, vmax=100)
        write_values(axes, matrix, low="white", high="black")
        title = ", ".join(filter(None, [study.describe(group, groups), name.replace("_", " ")]))
        axes.set(title=wrap(title), xlabel="On task", ylabel="After task", visible=True)
        axes.locator_params(integer=True)
    figure.colorbar(image, ax=grid, shrink=0.6, label="Accuracy, %")
    return figure


def depth(study: Study, groups: list[Group]) -> Figure | None:
    """Draw forgetting against depth. Networks with different layers get separate panels."""
    alike = split(groups, lambda group: (group.scenario, group.buffer, group.layers))
    figure, grid = wrapped_panels(len(alike), sharey=True, width=3.6)
    for axes, ((scenario, buffer, layers), members) in zip(grid, alike.items(), strict=True):
        metrics = [f"deep_forgetting@{layer}" for layer in layers]
        metrics += ["deep_forgetting", "shallow_forgetting"]
        for index, group in enumerate(members):
            places = np.arange(len(metrics)) + dodge(index, len(members))
            values = [group.final(metric) for metric in metrics]
            points(axes, list(places), values, **of_method(study.method(group)))
        names = [*layers, "head's input", "head"]
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
        axes.axhline(0, color="0.85", linewidth=0.8, zorder=0)
        axes.set_title(f"{scenario}, buffer {buffer.label}" if buffer.known else scenario)
    grid[0].set_ylabel("Forgetting, points")
    return figure
