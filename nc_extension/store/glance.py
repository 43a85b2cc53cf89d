"""Draws the two pictures that TensorBoard opens on. Its smoothing would distort their few points.

They are small enough to be read in a card of the default size, and their scales are fixed, so that
the cards of several runs can be compared.
"""

import math
import textwrap
from collections.abc import Sequence
from functools import cache

from PIL import Image, ImageDraw, ImageFont

from nc_extension.measure.diagnosis import change, parts_in_words, stacked
from nc_extension.measure.parts import PARTS
from nc_extension.measure.values import Metrics
from nc_extension.store.colours import BLUE, ORANGE, PART_COLOURS

WIDTH, HEIGHT, MARGIN, TOP = 640, 440, 16, 52
"""In pixels, at twice the size at which a card shows them. The run's name is above `TOP`."""
TEXT_SIZE, LINE_HEIGHT, LINE_LENGTH, LONGEST_NAME = 25, 31, 52, 46
GREY, PALE = "#595959", "#DDDDDD"
LINES = {"head": BLUE, "probe": ORANGE}


def sentence(end: Metrics, n_ended: int, scenario: str) -> str:
    """Describe a run, given the metrics of its latest task's end."""
    head, probe = (_percent(_value(end, f"{name}_accuracy")) for name in LINES)
    tasks = "1 task" if n_ended == 1 else f"{n_ended} tasks"
    accuracies = f"After {tasks}, the head's accuracy is {head} and the probe's is {probe}."
    if "features" in (parts := _parts(end)):
        return f"{accuracies} It {parts_in_words(parts, scenario)}"
    if math.isnan(shallow := _value(end, "shallow_forgetting")):
        return accuracies
    return f"{accuracies} It {change(shallow)} on past tasks."


def diagnosis(name: str, end: Metrics, words: str) -> Image.Image:
    """Draw the parts of forgetting as a bar, once they are known, above the sentence."""
    image, pen = _canvas(name)
    top = TOP
    if parts := _parts(end):
        _bar(pen, parts)
        top += 140
    for number, line in enumerate(textwrap.wrap(words, LINE_LENGTH)):
        pen.text((MARGIN, top + number * LINE_HEIGHT), line, "black", _font())
    return image


def accuracy(name: str, ends: Sequence[Metrics]) -> Image.Image:
    """Draw the head's and the probe's accuracy at each task's end, from 0 to 100%."""
    image, pen = _canvas(name)
    left, right, top, bottom = 70, WIDTH - 30, TOP + 52, HEIGHT - 72

    def place(task: int, percent: float) -> tuple[float, float]:
        across = task / (len(ends) - 1) if len(ends) > 1 else 0.5
        return left + across * (right - left), bottom - percent / 100 * (bottom - top)

    for percent in range(0, 101, 25):
        y = place(0, percent)[1]
        pen.line([left, y, right, y], PALE, 2)
        pen.text((left - 14, y), str(percent), GREY, _font(), "rm")
    for task in range(0, len(ends), math.ceil(len(ends) / 10)):
        pen.text((place(task, 0)[0], bottom + 10), str(task), GREY, _font(), "mt")
    pen.text((WIDTH / 2, HEIGHT - 8), "After task", GREY, _font(), "md")
    for index, (readout, colour) in enumerate(LINES.items()):
        values = [_value(end, f"{readout}_accuracy") for end in ends]
        points = [place(task, value) for task, value in enumerate(values) if not math.isnan(value)]
        pen.line(points, colour, 4)
        for point in points:
            pen.circle(point, 6, colour)
        _key(pen, (left + 260 * index, TOP), colour, f"{readout} {_percent(values[-1])}")
    return image


def _bar(pen: ImageDraw.ImageDraw, parts: dict[str, float]) -> None:
    """The scale spans 100 points, or more if the bar needs them."""
    segments = stacked(parts)
    low = min(0, *(segment.start for segment in segments))
    span = max(100, *(segment.end - low for segment in segments))

    def x_of(points: float) -> float:
        return MARGIN + (points - low) / span * (WIDTH - 2 * MARGIN)

    top, bottom = TOP + 40, TOP + 90
    pen.rectangle([MARGIN, top, WIDTH - MARGIN, bottom], outline=PALE, width=2)
    for index, segment in enumerate(segments):
        colour = PART_COLOURS[segment.part]
        pen.rectangle([x_of(segment.start), top, x_of(segment.end), bottom], colour)
        _key(pen, (MARGIN + (0, 170, 385)[index], TOP), colour, segment.part)
    pen.line([x_of(0), top - 5, x_of(0), bottom + 5], "black", 2)
    pen.text((x_of(0), bottom + 10), "0", GREY, _font(), "mt")
    pen.text((WIDTH - MARGIN, bottom + 10), f"{low + span:.0f} points", GREY, _font(), "rt")


def _key(pen: ImageDraw.ImageDraw, corner: tuple[int, int], colour: str, text: str) -> None:
    x, y = corner
    pen.rectangle([x, y + 4, x + 22, y + 26], colour)
    pen.text((x + 30, y), text, "black", _font())


def _canvas(name: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Start a picture with the run's name, since a card cuts that short."""
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    pen, name = ImageDraw.Draw(image), " ".join(name.split())
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME // 2]}...{name[-LONGEST_NAME // 2 :]}"
    pen.text((MARGIN, 8), name.encode(errors="replace").decode(), GREY, _font())
    return image, pen


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(TEXT_SIZE)


def _parts(end: Metrics) -> dict[str, float]:
    parts = {part: _value(end, name) for part, name in PARTS.items()}
    return {part: value for part, value in parts.items() if not math.isnan(value)}


def _value(end: Metrics, name: str) -> float:
    return end.get((name, None), math.nan)


def _percent(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.1f}%"
