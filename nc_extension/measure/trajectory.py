"""Metrics of the accuracy within the tasks: anytime accuracy and the stability gap."""

import math
from collections import defaultdict
from collections.abc import Sequence

from nc_extension.measure.matrices import pooled_accuracy
from nc_extension.measure.values import Metrics, Undefined, mean_of_all

HEAD, HEAD_PAST, LDA_PAST = "tracked_accuracy", "tracked_accuracy_past", "tracked_lda_accuracy_past"
"""The head's accuracy on the tasks so far and on the past ones, and a fresh LDA's on the past."""
GAPS = {"stability_gap": HEAD_PAST, "stability_gap_features": LDA_PAST}
"""The curve that each gap is taken from."""

NOT_TRACKED = Undefined("it needs --track_accuracy on")
NO_MEASUREMENT = Undefined("the accuracy was not measured between the steps")
INCOMPLETE = Undefined(
    "the accuracy is unknown at some of the steps; without --track_accuracy, it is measured only "
    "while the buffer is known"
)


class Trajectory:
    """The accuracies that a run has logged, by step."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[int, Metrics]] = defaultdict(dict)
        """For each task that was being learned, the tracked values at each logged step."""

    def add(self, step: int, trained_task: int, metrics: Metrics) -> None:
        tracked = {key: v for key, v in metrics.items() if key[0] in (HEAD, HEAD_PAST, LDA_PAST)}
        self._steps[trained_task].setdefault(step, {}).update(tracked)

    def start_of(self, task: int) -> int:
        """Return the number of steps that were taken before this task."""
        return max(self._steps.get(task - 1, [0]))

    def anytime_accuracy(self, every: int, test_sizes: Sequence[int]) -> float:
        """Average the pooled accuracy over the steps that are multiples of `every`."""
        logged = {step: own for steps in self._steps.values() for step, own in steps.items()}
        latest = logged[max(logged)].get((HEAD, None), NO_MEASUREMENT)
        if math.isnan(latest):
            return latest
        accuracies = []
        for step in range(every, max(logged) + 1, every) if every else ():
            values = logged.get(step, {})
            by_task = [values[HEAD, j] for j in range(len(test_sizes)) if (HEAD, j) in values]
            accuracies.append(pooled_accuracy(by_task, test_sizes[: len(by_task)]))
        if any(map(math.isnan, accuracies)):
            return INCOMPLETE
        return mean_of_all(accuracies, NO_MEASUREMENT.reason)

    def stability_gaps(self) -> Metrics:
        """Return both gaps of each task after the first, and their means over those tasks.

        A task's gap is the accuracy on the earlier tasks at its end, minus the lowest within it.

        >>> run = Trajectory()
        >>> run.add(9, 0, {})
        >>> for step, accuracy in ((10, 96.0), (11, 80.0), (20, 85.0)):
        ...     run.add(step, 1, {(HEAD_PAST, None): accuracy})
        >>> run.stability_gaps()["stability_gap", None]
        5.0
        """
        metrics: Metrics = {}
        for name, curve in GAPS.items():
            gaps = {task: self._gap(curve, task) for task in self._steps if task > 0}
            metrics[name, None] = mean_of_all(reversed(gaps.values()), "there is no past task")
            metrics |= {(name, task): gap for task, gap in gaps.items()}
        return metrics

    def _gap(self, curve: str, task: int) -> float:
        steps = self._steps[task]
        accuracies = [own[curve, None] for own in steps.values() if (curve, None) in own]
        at_end = steps[max(steps)].get((curve, None), NO_MEASUREMENT)
        if isinstance(at_end, Undefined) and task == max(self._steps):
            return at_end  # the reasons of earlier tasks are not kept when a run resumes
        if any(map(math.isnan, (*accuracies, at_end))):
            return INCOMPLETE
        return at_end - min(accuracies) if len(accuracies) > 1 else NO_MEASUREMENT
