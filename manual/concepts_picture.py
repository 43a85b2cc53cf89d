"""python -m manual.concepts_picture: draw the sketch in docs/concepts.md from made-up features."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from manual import DOCS
from nc_extension.store.colours import BLUE, GREEN, ORANGE

N_POINTS = 60
LEFT, RIGHT = (-1.5, 0.0), (1.5, 0.0)


def draw_class(
    axes: Axes, centre: tuple[float, float], spread: tuple[float, float], colour: str, seed: int
) -> None:
    points = np.random.default_rng(seed).normal(centre, spread, (N_POINTS, 2))
    axes.scatter(points[:, 0], points[:, 1], s=12, color=colour, alpha=0.7, linewidths=0)


def draw_sketch() -> Figure:
    """Draw two old classes when they are learned, and then after each part of forgetting."""
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    learned, head, competition, features = panels = figure.subplots(1, 4)

    for axes in (learned, competition):
        draw_class(axes, LEFT, (0.4, 0.5), BLUE, 0)
        draw_class(axes, RIGHT, (0.4, 0.5), ORANGE, 1)
    learned.axvline(0.07, color="black", label="The head's boundary")
    learned.axvline(-0.07, color="black", linestyle="--", label="The probe's boundary")
    learned.set(
        title="When the task ends", xlabel="The head and the probe both\nseparate its two classes."
    )

    draw_class(head, LEFT, (0.4, 0.9), BLUE, 0)
    draw_class(head, RIGHT, (0.4, 0.9), ORANGE, 1)
    stored = np.array([[-0.8, 2.0], [-0.6, 2.1], [0.8, -2.0], [0.6, -2.1]])
    head.scatter(*stored.T, s=45, c=[BLUE, BLUE, ORANGE, ORANGE], edgecolors="black")
    head.scatter([], [], s=45, c="white", edgecolors="black", label="A sample in the buffer")
    head.axline((0, 0), slope=0.35, color="black")
    head.axvline(0, color="black", linestyle="--")
    head.set(
        title="Later: the head part",
        xlabel="The classes are still apart, but the\nhead fits the few stored samples.",
    )

    draw_class(competition, (1.6, 0.6), (0.4, 0.5), GREEN, 2)
    competition.scatter([], [], s=20, color=GREEN, label="A later class")
    competition.axvline(0, color="black", linestyle="--")
    competition.plot([0, 3], [0.55, 0.05], color="black", linestyle="--")
    competition.set(
        title="Later: the competition part",
        xlabel="The features are unchanged, but a\nnew class overlaps an old one.",
    )

    draw_class(features, (-0.4, 0), (0.8, 0.7), BLUE, 0)
    draw_class(features, (0.4, 0), (0.8, 0.7), ORANGE, 1)
    features.axvline(0, color="black", linestyle="--")
    features.set(
        title="Later: the feature part",
        xlabel="The old classes have merged, so\nnot even the probe separates them.",
    )

    for axes in panels:
        axes.set(xlim=(-3, 3), ylim=(-2.6, 2.6), xticks=[], yticks=[])
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    draw_sketch().savefig(DOCS / "images" / "concepts.png", dpi=110)
