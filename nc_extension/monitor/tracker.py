"""Follows the accuracy within the tasks, for anytime accuracy and the stability gap."""

from nc_extension.config import Settings
from nc_extension.inputs.stream import Stream
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.trajectory import GAPS, HEAD, HEAD_PAST, LDA_PAST, NOT_TRACKED, Trajectory
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.monitor.measurer import Measurer
from nc_extension.readouts.base import Context
from nc_extension.readouts.tracking import as_tracked, tracked_head, tracked_lda
from nc_extension.store.metrics_file import Row


class Tracker:
    """Keeps no state but what the run has logged, so a resumed run finds it in metrics.csv."""

    def __init__(self, measurer: Measurer, settings: Settings, stream: Stream) -> None:
        self._measurer, self._settings = measurer, settings
        self._test_sizes = stream.test.tasks.bincount(minlength=stream.n_tasks).tolist()
        self.trajectory = Trajectory()

    def resume(self, rows: list[Row]) -> None:
        self.trajectory = Trajectory()
        for row in rows:
            self.trajectory.add(row.step, row.trained_task, {(row.metric, row.task): row.value})

    def is_due(self, step: int, task: int) -> bool:
        """Tell whether this is step 1, 2, 4, 8, … of its task, and such steps are measured."""
        is_power_of_two = (step - self.trajectory.start_of(task)).bit_count() == 1
        return self._settings.track_accuracy and is_power_of_two

    def between_steps(self, task: int, of_statistics: Snapshot | None) -> Metrics:
        """Score the model now. Without --track_accuracy, use the samples that NC4 has read."""
        if self._settings.track_accuracy:
            return self._read_and_scored(task)
        if of_statistics is None or self._measurer.why_not_tracked is not None:
            return {}
        return tracked_head(of_statistics)

    def at_task_end(self, step: int, task: int, measured: Metrics) -> Metrics:
        """Add the task's end to the curves, and return it with the metrics of those curves."""
        reason, settings = self._measurer.why_not_tracked, self._settings
        if settings.track_accuracy:  # on the very samples of the steps before
            metrics = self._read_and_scored(task)
        else:
            metrics = as_tracked(measured, task) if reason is None else {}
        if reason is not None:
            metrics |= self._undefined(task, reason, HEAD_PAST)
        self.trajectory.add(step, task, metrics)
        anytime = self.trajectory.anytime_accuracy(settings.nc_every, self._test_sizes)
        metrics["anytime_accuracy", None] = anytime
        if settings.track_accuracy:
            return metrics | self.trajectory.stability_gaps()
        return metrics | {(name, None): NOT_TRACKED for name in GAPS}

    def _read_and_scored(self, task: int) -> Metrics:
        snapshot = self._measurer.for_tracking(task)
        context = Context(self._settings.scenario, task, self._settings.probe)
        if isinstance(snapshot, Undefined):
            return self._undefined(task, snapshot, HEAD_PAST, LDA_PAST)
        if self._measurer.why_not_tracked is not None:
            return tracked_lda(snapshot, context)
        return tracked_head(snapshot) | tracked_lda(snapshot, context)

    def _undefined(self, task: int, reason: Undefined, *of_past_tasks: str) -> Metrics:
        return {(name, None): reason for name in (HEAD, *(of_past_tasks if task else ()))}
