"""What is read of a model at the end of a task, and the metrics that follow from it."""

from dataclasses import dataclass, field

from torch import Tensor

from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.readouts import debiasing
from nc_extension.readouts.answers import answers_then_and_now, remember_answers
from nc_extension.readouts.base import Context, Inputs, Readout
from nc_extension.readouts.depth import measure_depth
from nc_extension.readouts.pictures import confusions, pictures_of
from nc_extension.readouts.refits import Refits, refit_probes, remember_fit
from nc_extension.readouts.scoring import head_only, measure_all


@dataclass(frozen=True)
class Measured:
    """The metrics of a task's end, before those that follow from the accuracy matrices."""

    metrics: Metrics
    refits: Refits | None
    """The further probes behind the three parts of forgetting, after the last task."""
    pictures: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskEnd:
    """The features at the end of a task."""

    snapshot: Snapshot
    inputs: Inputs | None = None
    """What the readouts that learn task by task may see, if that is known."""

    def measure(self, readouts: list[Readout], context: Context, *, is_last: bool) -> Measured:
        snapshot = self.snapshot
        scored = measure_all(snapshot, readouts, context, self.inputs)
        metrics = scored.metrics | measure_depth(snapshot, context)
        refits = refit_probes(snapshot, context, metrics) if is_last else None
        pictures = confusions(snapshot, scored.predictions) | pictures_of(snapshot)
        if is_last:
            metrics |= debiasing.debiased(snapshot)
            pictures |= answers_then_and_now(snapshot, context)
        else:
            remember_answers(snapshot, context)
            remember_fit(snapshot, context, metrics)
        return Measured(metrics, refits, pictures)


@dataclass(frozen=True)
class EndWithoutFeatures:
    """The end of a task at which only the head's accuracy is known."""

    accuracy: dict[int, float]
    test_sizes: list[int]
    reason: Undefined

    def measure(self, readouts: list[Readout], context: Context, *, is_last: bool) -> Measured:
        unfitted = Refits(dict.fromkeys(range(context.task), self.reason), [])
        metrics = head_only(readouts, self.accuracy, self.test_sizes, self.reason)
        if not is_last:
            return Measured(metrics, None)
        return Measured(metrics | {(debiasing.ACCURACY, None): self.reason}, unfitted)
