"""Updates a classifier within a run, whether the network predicts by it or it is a readout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.classifiers.base import Classifier
from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.measure.samples import Samples

TrainedHead = tuple[Tensor, Tensor | None]
"""The weight and the bias of a linear head, indexed by label."""


@dataclass(frozen=True)
class Lesson:
    """What a classifier may see at the end of a task."""

    observed: Samples
    """The task's training samples and the stored ones."""
    previous: Tensor | None
    """The same samples' features at the end of the previous task, if they may have changed."""
    trained_head: TrainedHead | None
    """The head that the corrected one may fall back on, where it can't follow the drift."""
    scenario: str


def teach(
    classifier: Classifier,
    lesson: Lesson,
    generator: torch.Generator,
    device: torch.device | None,
) -> None:
    """Let the classifier learn the task that has just ended."""
    observed, head = lesson.observed, lesson.trained_head
    classifier.update(
        observed.features,
        observed.labels,
        lesson.previous,
        tasks=observed.tasks,
        generator=generator,
        device=device,
    )
    has_every_row = head is not None and len(head[0]) >= classifier.n_labels
    if head and has_every_row and isinstance(classifier, CorrectedClassifier):
        replays = bool((observed.tasks < observed.tasks.max()).any())
        classifier.blend_with(*head, knows_old_classes=replays or lesson.scenario != "cil")
