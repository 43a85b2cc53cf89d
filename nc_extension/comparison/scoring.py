"""Scores in percent, and paired intervals for the difference between two of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.reader import Answers, Reader
from nc_extension.errors import InputError
from nc_extension.report.runs.intervals import paired_interval


@dataclass(frozen=True)
class ScoredTask:
    """A task's samples, and the answers of the model that was made for it."""

    examples: Examples
    predictions: Tensor
    """That model's answer for each row of the source."""
    features: Tensor
    """Its features, by row."""

    @classmethod
    def of(cls, examples: Examples, teacher: Reader, n_outputs: int) -> "ScoredTask":
        labels = examples.labels
        if labels is not None and (largest := int(labels.max())) >= n_outputs:
            raise InputError(
                f"{examples.name} has the label {largest}, but {teacher.name} has only {n_outputs} "
                f"outputs; give labels from 0 to {n_outputs - 1}, in the order of those outputs"
            )
        answers = by_row(teacher.read(examples, examples.rows), examples)
        if examples.sorted_classes and labels is not None:
            are_right = (answers.predictions == labels)[examples.rows]
            if not beats_chance(are_right, n_outputs):
                raise InputError(
                    f"the classes of {examples.name} can't be matched to the outputs of "
                    f"{teacher.name}: in alphabetical order, it scores no better than chance; name "
                    "each class by the index of its output"
                )
        return cls(examples, answers.predictions, answers.features)

    @property
    def targets(self) -> Tensor:
        """The right answers: the labels, or without any the model's own answers."""
        return self.predictions if self.examples.labels is None else self.examples.labels

    def are_right(self, predictions: Tensor, rows: Tensor) -> Tensor:
        """Tell which of these predictions, one for each of `rows`, are right."""
        return predictions == self.targets[rows]

    def score(self, predictions: Tensor, rows: Tensor) -> float:
        return percent(self.are_right(predictions, rows))

    def own_score(self, rows: Tensor) -> float:
        return self.score(self.predictions[rows], rows)


def by_row(answers: Answers, examples: Examples) -> Answers:
    """Index the answers for all used rows by their row in the source, which may have others."""
    rows, n = examples.rows, len(examples.source)
    if len(rows) == n:
        return answers
    places = torch.zeros(n, dtype=torch.long).index_copy_(0, rows, torch.arange(len(rows)))
    return Answers(answers.predictions[places], answers.features[places])


def percent(are_right: Tensor) -> float:
    return 100 * int(are_right.sum()) / len(are_right)


def beats_chance(are_right: Tensor, n_classes: int) -> bool:
    """Tell whether more answers are right than guessing would give, by two standard deviations."""
    by_chance = len(are_right) / n_classes
    return int(are_right.sum()) > by_chance + 2 * (by_chance * (1 - 1 / n_classes)) ** 0.5


def interval_between(first: Tensor, second: Tensor) -> tuple[float, float]:
    """Return the interval for the first accuracy minus the second, given the right answers."""
    n_lost, n_gained = int((first & ~second).sum()), int((second & ~first).sum())
    low, high = paired_interval(n_lost, n_gained, len(first))
    return float(low), float(high)
