"""A comparison as one HTML page. report/page/comparison.html is its template."""

from io import BytesIO

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from nc_extension.comparison.result import NO_REPAIR, Comparison, diagnosis, outcome, parts_of
from nc_extension.report.figures.drawing import DPI, KEY_GREY, STYLE, Style, numbered
from nc_extension.report.figures.forgetting import PART_COLOURS
from nc_extension.report.findings.diagnosis import stacked
from nc_extension.report.findings.opening import BarScale
from nc_extension.report.page.templates import filled

COLOURS = {
    "head": PART_COLOURS["head"],
    "statistics": "#7FB2D6",
    "drift": PART_COLOURS["competition"],
    "deep": PART_COLOURS["features"],
}
SHOWN_CLASSES, SHOWN_SAMPLES = 15, 100


def render(result: Comparison, titles: tuple[str, str] | None, loading: dict[str, str]) -> str:
    summary, layers = result.summary, result.by_layer
    segments = stacked(parts_of(summary))
    layer_bars = [stacked({"deep": points}) for points in layers.forgetting]
    has_figure = summary["new_samples"] and len(result.repairs) > 1
    return filled(
        "comparison.html",
        summary=summary,
        titles=titles,
        diagnosis=diagnosis(summary),
        outcome=outcome(summary),
        loading=loading,
        segments=segments,
        scale=BarScale.around(segments),
        part_colours=COLOURS,
        repairs=result.repairs.to_dict("records"),
        figure=_repairs_figure(result.repairs, summary["tolerance"]) if has_figure else None,
        n_classes=len(result.by_class),
        classes=result.by_class.query("lost > 0").head(SHOWN_CLASSES).to_dict("records"),
        n_old=int(result.by_class.samples.sum()),
        n_lost=len(result.lost),
        lost=result.lost.head(SHOWN_SAMPLES).to_dict("records"),
        layers=[*zip(layers.to_dict("records"), layer_bars, strict=True)],
        layer_scale=BarScale.around([segment for bar in layer_bars for segment in bar]),
    )


def _repairs_figure(repairs: pd.DataFrame, tolerance: float) -> bytes:
    """Draw the old score against the new one, with a line for each kind of repair."""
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
        ring: Style = {"markersize": 14, "markerfacecolor": "none", "color": "black"}
        axes.plot(chosen.new, chosen.old, "o", label="chosen", **ring)
        limit = after.new - tolerance
        axes.axvline(limit, color=KEY_GREY, linestyle=":", label="least allowed new score")
        axes.set(xlabel="New task, %", ylabel="Old task, %")
        figure.legend(loc="outside lower center", ncols=3, handlelength=1.6, columnspacing=1)
        png = BytesIO()
        figure.savefig(png, format="png", dpi=DPI)
    return png.getvalue()
