"""A comparison as one HTML page. Its templates extend report/page/comparison.html."""

from typing import Any

from nc_extension.comparison.figures import repairs_figure, training_figure
from nc_extension.comparison.result import Comparison, words_for
from nc_extension.comparison.words import parts_of
from nc_extension.measure.diagnosis import stacked
from nc_extension.report.findings.opening import BarScale
from nc_extension.report.page.templates import filled
from nc_extension.store.colours import PART_COLOURS

COLOURS = {
    "head": PART_COLOURS["head"],
    "statistics": "#7FB2D6",
    "drift": PART_COLOURS["competition"],
    "deep": PART_COLOURS["features"],
}
SHOWN_CLASSES, SHOWN_SAMPLES, SHOWN_PASSAGES = 15, 100, 10


def render(result: Comparison, titles: tuple[str, str] | None, loading: dict[str, str]) -> str:
    summary, layers = result.summary, result.by_layer
    words, is_loss = words_for(summary), summary["score"] == "loss"
    parts = parts_of(summary)
    if is_loss:
        del parts["statistics"]  # a transformer has no BatchNorm
    segments, least = stacked(parts), 0.1 if is_loss else 10
    layer_bars = [stacked({"deep": lost}) for lost in layers.forgetting]
    has_figure = summary["new_samples"] and len(result.repairs) > 1
    return filled(
        "language_comparison.html" if is_loss else "classifier_comparison.html",
        summary=summary,
        titles=titles,
        is_loss=is_loss,
        digits=words.DIGITS,
        unit="nats per token" if is_loss else "points",
        diagnosis=words.diagnosis(summary),
        outcome=words.outcome(summary),
        loading=loading,
        segments=segments,
        scale=BarScale.around(segments, least),
        part_colours=COLOURS,
        repairs=result.repairs.to_dict("records"),
        figure=repairs_figure(result) if has_figure else None,
        layers=[*zip(layers.to_dict("records"), layer_bars, strict=True)],
        layer_scale=BarScale.around([segment for bar in layer_bars for segment in bar], least),
        **(_of_language_model(result) if is_loss else _of_classifier(result)),
    )


def _of_classifier(result: Comparison) -> dict[str, Any]:
    return {
        "n_classes": len(result.by_class),
        "classes": result.by_class.query("lost > 0").head(SHOWN_CLASSES).to_dict("records"),
        "n_old": int(result.by_class.samples.sum()),
        "n_lost": len(result.lost),
        "lost": result.lost.head(SHOWN_SAMPLES).to_dict("records"),
    }


def _of_language_model(result: Comparison) -> dict[str, Any]:
    return {
        "data_sets": result.by_class.to_dict("records"),
        "passages": result.lost.head(SHOWN_PASSAGES).to_dict("records"),
        "checkpoints": result.by_checkpoint.to_dict("records"),
        "training_figure": None if result.by_checkpoint.empty else training_figure(result),
    }
