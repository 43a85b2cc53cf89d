"""Pictures of one seed. Class orders differ by seed, so these aren't averaged."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nc_extension.report.figures.drawing import colours_of, key, panels, wrap, wrapped_panels
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study
from nc_extension.report.runs.trial import Trial
from nc_extension.store.pictures import BOUNDARIES, CLASS_COLOURS, gram_scale, plane


def boundary(study: Study, groups: list[Group]) -> Figure | None:
    tasks = np.unique(np.linspace(0, groups[0]["n_tasks"] - 1, 5).round().astype(int)).tolist()
    rows = [
        (group, trial)
        for group in groups
        if group.buffer.percent > 0 and (trial := _first_with(group, tasks, "plane_points"))
    ]
    if not rows:
        return None
    figure, grid = panels(len(rows), len(tasks), width=2.6)
    names = {tuple(trial.first.config["class_names"][:2]) for _, trial in rows}
    classes = names.pop() if len(names) == 1 else ("0", "1")
    for row, (group, trial) in zip(grid, rows, strict=True):
        for axes, task in zip(row, tasks, strict=True):
            axes.imshow(plane(trial.pictures(task)))
            axes.set(title=f"After task {task}", xticks=[], yticks=[])
        row[0].set_ylabel(wrap(study.describe(group, groups)))
    _explain_plane(grid[0, 0], classes)
    return figure


def _explain_plane(axes: Axes, classes: tuple[str, ...]) -> None:
    for name, colour, marker in zip(classes, CLASS_COLOURS, "o^", strict=False):
        style = {"color": colour, "marker": marker, "linestyle": ""}
        key(axes, f"class {name}", style | {"alpha": 0.4, "markeredgewidth": 0})
        key(axes, f"class {name}, in the buffer", style | {"markeredgecolor": "black"})
    for data, (colour, dashed) in BOUNDARIES.items():
        style = {"color": colour, "marker": "", "linestyle": "--" if dashed else "-"}
        key(axes, f"fitted to {data} data", style)


def gram(study: Study, groups: list[Group]) -> Figure | None:
    matrices = []
    for group in groups:
        trial = _first_with(group, [1], "gram_task1" if group.scenario == "DIL" else "gram")
        for name, matrix in trial.pictures(1).items() if trial else ():
            if name.startswith("gram"):
                words = [
                    study.describe(group, groups),
                    name.removeprefix("gram").replace("_task", "task "),
                ]
                matrices.append((", ".join(filter(None, words)), matrix))
    if not matrices:
        return None
    figure, grid = wrapped_panels(len(matrices))
    for axes, (title, matrix) in zip(grid, matrices, strict=True):
        figure.colorbar(axes.imshow(matrix, **colours_of(gram_scale(matrix))), shrink=0.7)
        axes.set(title=wrap(title), xlabel="Class", ylabel="Class")
        axes.locator_params(integer=True)
    return figure


def _first_with(group: Group, tasks: list[int], array: str) -> Trial | None:
    return next((t for t in group.trials if all(array in t.pictures(i) for i in tasks)), None)
