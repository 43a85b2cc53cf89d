"""The figures of a comparison's page, as PNG."""

from io import BytesIO

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nc_extension.comparison.repairs.attempts import NO_REPAIR
from nc_extension.comparison.result import Comparison
from nc_extension.report.figures.drawing import DPI, KEY_GREY, STYLE, Style, numbered

RING: Style = {"markersize": 14, "markerfacecolor": "none", "color": "black"}


def repairs_figure(result: Comparison) -> bytes:
    """Draw the old score against the new one, with a line for each kind of repair."""
    repairs, is_loss = result.repairs, result.summary["score"] == "loss"
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5.2, 3.9), layout="constrained")
        axes = figure.subplots()
        after = repairs[repairs.kind == NO_REPAIR].iloc[0]
        axes.plot(after.new, after.old, "X", color="black", markersize=8, label="no repair")
        kinds = repairs[repairs.kind != NO_REPAIR].groupby("kind", sort=False)
        for index, (kind, own) in enumerate(kinds):
            own, layer = own.sort_values("share"), 3 if len(own) == 1 else 2  # a point over lines
            axes.plot(own.new, own.old, label=kind, linewidth=1, zorder=layer, **numbered(index))
        chosen = repairs[repairs.chosen]
        axes.plot(chosen.new, chosen.old, "o", label="chosen", **RING)
        limit = result.summary["new_limit"]
        axes.axvline(limit, color=KEY_GREY, linestyle=":", label="worst allowed new score")
        unit = "loss" if is_loss else "%"
        axes.set(xlabel=f"New task, {unit}", ylabel=f"Old task, {unit}")
        figure.legend(loc="outside lower center", ncols=3, handlelength=1.6, columnspacing=1)
        return _png(figure)


def training_figure(result: Comparison) -> bytes:
    """Draw the losses and the recoverable share over the checkpoints, from the earlier model on."""
    table, summary = result.by_checkpoint, result.summary
    steps, chosen = [0, *table.step], table[table.chosen]
    tasks = ("old", "new") if summary["new_samples"] else ("old",)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3.2 * (len(tasks) + 1), 3), layout="constrained")
        *panels, shares = figure.subplots(1, len(tasks) + 1, sharex=True)
        for task, axes in zip(tasks, panels, strict=True):
            losses = [summary[f"{task}_before"], *table[f"{task}_after"]]
            axes.plot(steps, losses, label="checkpoints", **numbered(0))
            axes.plot(chosen.step, chosen[f"{task}_after"], "o", label="chosen", **RING)
            if summary["repair"] != NO_REPAIR:
                repaired = summary[f"{task}_repaired"]
                axes.plot(chosen.step, [repaired], label="repaired", **numbered(1))
            axes.set(xlabel="Step", ylabel=f"Loss on the {task} text")
        shares.plot(table.step, table.recoverable, **numbered(0))
        shares.update_datalim([(0, 0), (0, 1)])
        shares.set(xlabel="Step", ylabel="Recoverable share")
        shares.yaxis.set_major_formatter(PercentFormatter(1))
        shares.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=3)
        return _png(figure)


def _png(figure: Figure) -> bytes:
    png = BytesIO()
    figure.savefig(png, format="png", dpi=DPI)
    return png.getvalue()
