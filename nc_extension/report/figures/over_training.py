"""Figures against the training step. Each returns None if it can't be drawn."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nc_extension.measure import theory, trajectory
from nc_extension.measure.collapse import welch_floor
from nc_extension.report.claims.effects import classes_in_a_head, rank_bound
from nc_extension.report.figures.against_buffer import decay_factor
from nc_extension.report.figures.drawing import (
    HOLLOW,
    ORANGE,
    SOLID,
    THEORY,
    Style,
    dodge,
    key,
    label,
    of_group,
    ordered_colour,
    over_time,
    panels,
    points,
    scaled_to,
    scenario_panels,
    time_axis,
    within_percent,
    wrap,
    wrapped_panels,
)
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study
from nc_extension.store.board import CURVES

MOST_TASKS_NAMED = 10


def with_tracked_accuracy(study: Study, groups: list[Group]) -> list[Group]:
    tracked = [g for g in groups if g.has(trajectory.HEAD) or g.has(trajectory.LDA_PAST)]
    return study.at_one_buffer([group for group in tracked if group.trials[0].counts_steps])


def stability(study: Study, groups: list[Group]) -> Figure | None:
    """Draw the accuracy on the tasks so far and on the past ones, with a row for each scenario."""
    scenarios = split(groups, lambda group: group.scenario)
    figure, grid = panels(len(scenarios), 2, width=4.2, sharey=True)
    for (so_far, past), (scenario, members) in zip(grid, scenarios.items(), strict=True):
        for group in members:
            style = of_group(study, group, groups)
            key(past, style["label"], style | {"marker": ""})
            over_time(so_far, group, trajectory.HEAD, **_unnamed(style))
            over_time(past, group, trajectory.HEAD_PAST, **_unnamed(style))
            over_time(past, group, trajectory.LDA_PAST, band=False, **_unnamed(style) | HOLLOW)
        time_axis(so_far, members[0], "The tasks so far")
        time_axis(past, members[0], "The past tasks")
        so_far.set_ylabel(f"Accuracy in {scenario}, %")
    if any(group.has(trajectory.LDA_PAST) for group in groups):
        key(grid[-1, -1], "head", SOLID | {"marker": ""})
        key(grid[-1, -1], "LDA, fitted afresh", HOLLOW | {"marker": ""})
    within_percent(grid[0, 0])
    return figure


def collapse(study: Study, groups: list[Group]) -> Figure | None:
    """Draw the collapse metrics, with a row per group. Rows share axes if in one scenario."""
    one_scenario = len({group.scenario for group in groups}) == 1
    figure, grid = panels(len(groups), len(CURVES), sharey="col" if one_scenario else False)
    for row, group in zip(grid, groups, strict=True):
        for axes, metric in zip(row, CURVES, strict=True):
            _each_task(axes, group, metric, band=False)
            over_time(axes, group, metric, label="overall", color="black", linewidth=1.6)
            time_axis(axes, group, label(metric))
        for axes, metric in ((row[1], "nc2_cross_cos_mean"), (row[2], "nc2_cross_cos_std")):
            over_time(axes, group, metric, label="across heads", color=ORANGE, linestyle="--")
        if _classes_known(group):
            counts = classes_in_a_head(group.trials[0], replay=group.buffer.percent > 0)
            _by_task(row[1], group, [-1 / (k - 1) if k > 1 else np.nan for k in counts], "theory")
            if width := group["bottleneck_dim"]:
                _by_task(row[2], group, [welch_floor(k, width) for k in counts], "theory")
        row[0].set_ylabel(wrap(study.describe(group, groups)))
    return figure


def collapse_by_method(study: Study, groups: list[Group]) -> Figure | None:
    scenarios = split(groups, lambda group: (group.scenario, group.trials[0].counts_steps))
    rows = [(scenario, members) for (scenario, _), members in scenarios.items() if len(members) > 1]
    return _compared(rows, lambda group: of_group(study, group, groups))


def collapse_by_buffer(study: Study, groups: list[Group]) -> Figure | None:
    buffers = sorted({group.buffer for group in groups})
    lines = split(groups, lambda group: f"{study.method(group).name}, {group.scenario}")

    def style(group: Group) -> Style:
        colour = ordered_colour(buffers.index(group.buffer), len(buffers))
        return {"color": colour, "label": f"buffer {group.buffer.label}"}

    return _compared([(name, line) for name, line in lines.items() if len(line) > 1], style)


def _compared(
    rows: list[tuple[str, list[Group]]], style: Callable[[Group], Style]
) -> Figure | None:
    """Draw the overall collapse metrics, with a line for each group of a row."""
    if not rows:
        return None
    one_scenario = len({members[0].scenario for _, members in rows}) == 1
    figure, grid = panels(len(rows), len(CURVES), sharey="col" if one_scenario else False)
    for row, (name, members) in zip(grid, rows, strict=True):
        for axes, metric in zip(row, CURVES, strict=True):
            for group in members:
                over_time(axes, group, metric, **style(group))
            time_axis(axes, members[0], label(metric))
        row[0].set_ylabel(wrap(name))
    return figure


def projection(study: Study, groups: list[Group]) -> Figure | None:
    figure, grid = wrapped_panels(len(groups), sharey=True)
    for axes, group in zip(grid, groups, strict=True):
        _each_task(axes, group, "projection_norm", band=True)
        time_axis(axes, group, study.describe(group, groups))
    grid[0].set_ylabel("Norm of means in the active subspace")
    return figure


def snr_decay(study: Study, groups: list[Group]) -> Figure | None:
    if groups[0]["n_tasks"] < 3:
        return None
    figure, placed = scenario_panels(groups, "SNR of task 0")
    for group, axes in placed.items():
        style, trial = of_group(study, group, groups), group.trials[0]
        measured, tasks = group.at_ends("snr", 0), np.arange(trial.n_tasks)
        points(axes, list(tasks), measured, **style)
        if (v := decay_factor(trial)) is not None:
            beta = np.array([norm.mean for norm in group.at_ends("mean_norm_observed")]) ** 2
            shape = theory.snr_without_replay(
                beta, np.array(trial.task_ends) - trial.task_ends[0], v
            )
            fitted = scaled_to(list(shape), [value.mean for value in measured])
            axes.plot(tasks[1:], fitted[1:], **THEORY | {"color": style["color"]})
            key(figure.axes[-1], "Theorem 2, scaled", THEORY | {"marker": ""})
    return figure


def rank(study: Study, groups: list[Group]) -> Figure | None:
    groups = [group for group in groups if group.buffer.percent > 0]
    if not groups:
        return None
    figure, placed = scenario_panels(groups, label("means_rank"))
    for group, axes in placed.items():
        style, tasks = of_group(study, group, groups), list(range(group["n_tasks"]))
        points(axes, tasks, group.at_ends("means_rank"), **style)
        if group.scenario == "TIL":
            points(axes, tasks, group.at_ends("means_rank_global"), **_unnamed(style) | HOLLOW)
            key(figure.axes[-1], "centred globally", HOLLOW)
        if _classes_known(group):
            axes.plot(tasks, rank_bound(group.trials[0]), **THEORY)
            key(figure.axes[-1], "the paper's bound", THEORY | {"marker": ""})
    return figure


def norm_growth(study: Study, groups: list[Group]) -> Figure | None:
    if groups[0]["n_tasks"] < 2:
        return None
    figure, placed = scenario_panels(groups, "Norm of centred means")
    for index, (group, axes) in enumerate(placed.items()):
        style = of_group(study, group, groups)
        tasks = list(np.arange(group["n_tasks"]) + dodge(index, len(placed)))
        points(axes, tasks, group.at_ends("mean_norm_observed"), **style)
        points(axes, tasks, group.at_ends("mean_norm_population"), **_unnamed(style) | HOLLOW)
    key(figure.axes[-1], "observed", SOLID)
    key(figure.axes[-1], "population", HOLLOW)
    return figure


def _unnamed(style: Style) -> Style:
    return style | {"label": ""}


def _each_task(axes: Axes, group: Group, metric: str, band: bool) -> None:
    count = group["n_tasks"]
    named = np.linspace(0, count - 1, MOST_TASKS_NAMED).round()
    for task in range(count):
        name = f"task {task}" if task in named else ""
        over_time(axes, group, metric, task, band, label=name, color=ordered_colour(task, count))


def _classes_known(group: Group) -> bool:
    """Say whether the number of classes in training is known for each task.

    A user's own tasks may have any size, and an unknown buffer may hold any classes.
    """
    return group.first.trained_here and group.buffer.known


def _by_task(axes: Axes, group: Group, levels: list[float], name: str) -> None:
    axes.stairs(levels, [0, *group.trials[0].task_ends], baseline=None, label=name, **THEORY)
