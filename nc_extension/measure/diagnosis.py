"""The three parts of forgetting as a stacked bar and in words, for TensorBoard and the report."""

from collections.abc import Mapping
from dataclasses import dataclass

SHOWN_AS_ZERO = 0.05
TOTAL = "total"

_GAINS = {
    "features": "Its features improve",
    "competition": "The later tasks help the probe",
    "head": "The head's gap to the probe narrows",
}


@dataclass(frozen=True)
class Segment:
    """One stretch of a stacked bar, in points. Losses stack right of 0, and gains left of it."""

    part: str
    value: float
    start: float

    @property
    def end(self) -> float:
        return self.start + abs(self.value)


def stacked(parts: Mapping[str, float]) -> list[Segment]:
    segments, left, right = [], 0.0, 0.0
    for part, value in parts.items():
        if value >= 0:
            segments.append(Segment(part, value, start=right))
            right += value
        else:
            left += value
            segments.append(Segment(part, value, start=left))
    return segments


def parts_in_words(
    parts: Mapping[str, float], scenario: str, margins: Mapping[str, float] | None = None
) -> str:
    """Say where a method forgets, as the text that follows its name.

    `margins` has half the width of the interval of each part, and of their sum under `TOTAL`.

    >>> parts_in_words({"features": 1.0, "competition": 0.0, "head": 9.0}, "cil")
    'loses 10.0 points on past tasks: 9.0 in the head and 1.0 in the features.'
    """
    margins = margins or {}
    sentences = [_losses(parts, scenario, margins)]
    sentences += [
        f"{_GAINS[part]}, which wins back {amount(value, margins.get(part))} points."
        for part, value in parts.items()
        if value <= -SHOWN_AS_ZERO
    ]
    if abs(parts["features"]) < SHOWN_AS_ZERO and margins.get("features", 0) < SHOWN_AS_ZERO:
        sentences.append("Its features lose nothing.")
    return " ".join(sentences)


def _losses(parts: Mapping[str, float], scenario: str, margins: Mapping[str, float]) -> str:
    places = {
        "features": "in the features",
        "competition": f"to competition from later {'domains' if scenario == 'dil' else 'classes'}",
        "head": "in the head",
    }
    total = sum(parts.values())
    opening = f"{change(total, margins.get(TOTAL))} on past tasks"
    if "head" not in parts:
        opening += ", as measured by its probe"
    lost = [part for part, value in parts.items() if value >= SHOWN_AS_ZERO]
    lost.sort(key=lambda part: -parts[part])
    if not lost:
        return f"{opening}."
    amounts = listed([f"{amount(parts[part], margins.get(part))} {places[part]}" for part in lost])
    if total < SHOWN_AS_ZERO:
        return f"{opening}, although it loses {amounts}."
    if len(lost) == 1 and min(parts.values()) > -SHOWN_AS_ZERO:
        return f"{opening}, all {places[lost[0]]}."
    return f"{opening}: {amounts}."


def change(forgetting: float, margin: float | None = None) -> str:
    if abs(forgetting) < SHOWN_AS_ZERO and not (margin or 0) >= SHOWN_AS_ZERO:
        return "loses nothing"
    return f"{'loses' if forgetting >= 0 else 'gains'} {amount(forgetting, margin)} points"


def amount(value: float, margin: float | None = None) -> str:
    """Write a value's size. One seed has a margin of NaN, which is left out."""
    has_margin = margin is not None and margin >= 0
    return f"{abs(value):.1f} ± {margin:.1f}" if has_margin else f"{abs(value):.1f}"


def listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
