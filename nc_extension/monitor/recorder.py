"""Starts a run, records each step and task, and closes it. Every training loop uses this."""

from copy import deepcopy
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from nc_extension.classifiers.base import Classifier
from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.config import Settings
from nc_extension.errors import RunError, one_line, own_warnings, warn
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.stream import Stream
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.table import measure
from nc_extension.measure.values import Metrics
from nc_extension.monitor.buffer_fill import short_buffer
from nc_extension.monitor.console import Progress, say
from nc_extension.monitor.initial import initial_probe
from nc_extension.monitor.measurer import Measurer
from nc_extension.monitor.own_values import OwnValues
from nc_extension.monitor.provenance import Origin, about
from nc_extension.monitor.states import States
from nc_extension.monitor.task_end import TaskEnd
from nc_extension.monitor.tracker import Tracker
from nc_extension.readouts.base import Context, Weights
from nc_extension.readouts.classifiers import recalled
from nc_extension.readouts.table import chosen
from nc_extension.store.checkpoint import OF_TRAINING, WITHIN_TASK, Checkpoint
from nc_extension.store.corrected_file import save_corrected_head
from nc_extension.store.results import Results

LOSS_EVERY = 100
"""The loss is read once in this many steps, since reading it waits for the device."""


@dataclass(frozen=True)
class Position:
    """How far a run has come, for the processes of a distributed job that don't write it."""

    steps: int
    task: int
    steps_before_task: int
    results: Results
    readouts: dict[str, Weights]


class Recorder:
    """A context manager that measures a run and writes its run folder.

    Leaving it through an exception, or before the last task has ended, marks the run as failed.
    If `origin` has the number of steps per task, a progress bar is shown. `warnings` collects those
    that bear on the run's numbers, which are kept with its results.
    """

    def __init__(
        self,
        measurer: Measurer,
        states: States,
        stream: Stream,
        origin: Origin,
        warnings: set[str] | None = None,
    ) -> None:
        self._measurer, self._states, self._origin = measurer, states, origin
        self.stream, self.folder = stream, states.folder
        self.settings = Settings(**self.folder.identity.settings)
        self._readouts = chosen(self.settings.further_readouts)
        self.results = Results({r.name: [] for r in self._readouts if r.forgetting})
        self.steps = 0
        """The number of steps taken so far, over all tasks."""
        self.task = 0
        """The task being learned, or the next to begin."""
        self._losses: list[Tensor | float] = []
        """The losses of the steps since the loss was last logged."""
        self._warnings = set[str]() if warnings is None else warnings
        self._remarks: set[str] = set()
        """The warnings that change no number, such as of a logger's failure."""
        self._readouts_state: dict[str, Weights] = {}
        self.own_values = OwnValues()
        self._tracker = Tracker(measurer, self.settings, stream)
        self._held: Metrics = {}
        self._ended_at = 0
        self._bookmark: Checkpoint | None = None

    def open(self) -> Checkpoint | None:
        """Lock the run folder and begin, or resume. Return the state that the run resumed from."""
        facts = about(self._origin, self.stream)
        test_sizes = self.stream.test.tasks.bincount(minlength=self.stream.n_tasks).tolist()
        self.folder.claim(facts)
        try:
            if state := self._bookmark or self._states.to_resume(facts, test_sizes):
                self._resume(self._measurer.check_resumed(state))
            self.folder.save_summary("running", self.results)
            self.progress = Progress(self.settings, self.stream, self._origin, self.steps)
        except BaseException:
            self.folder.release()
            raise
        return state

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.progress.close()
        self._keep_warnings()
        if error is None and not self.finished:
            error = RunError("the loop ended before the last task")
        try:
            if error is None and (late := self.own_values.means()):
                with own_warnings(self._remarks):
                    self.folder.log(self.steps, self.task - 1, late)
        finally:
            self.folder.close(self.results, one_line(error) if error else None)

    @property
    def finished(self) -> bool:
        return self.task >= self.stream.n_tasks

    @property
    def has_statistics_next_step(self) -> bool:
        return self._has_statistics(self.steps + 1)

    @property
    def measures_next_step(self) -> bool:
        return self.has_statistics_next_step or self._tracker.is_due(self.steps + 1, self.task)

    def measure_start(self) -> None:
        """Fit the final probe to the features as they are now, if no step has been taken yet."""
        if self.settings.measure and self.steps == 0 and not self._is_frozen:
            self.results.initial_probe = initial_probe(self._measurer, self.settings)

    def step(self, loss: Tensor | float | None = None, *, last: bool = False) -> None:
        """Record one optimiser step, and measure if a measurement is due.

        Pass `last=True` for a task's last step if it is known, since `end_task` measures that one.
        """
        self._log_held()
        is_due = self.measures_next_step
        self.steps += 1
        self.progress.step(self.steps, self.task)
        if loss is not None:
            self._losses.append(loss)
        if last:
            return
        if self.steps % LOSS_EVERY == 0:
            self._held = self._mean_loss()
        if is_due:
            self.check_losses()
            self._held |= self._in_training()
        if is_due or self.steps % LOSS_EVERY == 0:
            self._held |= self.own_values.means()

    def count_steps(self, count: int) -> None:
        """Count steps that were taken unseen, as before a stored checkpoint."""
        self.steps += count

    def position(self) -> Position:
        start = self._tracker.trajectory.start_of(self.task)
        corrected = {k: v for k, v in self._readouts_state.items() if k == "corrected"}
        return Position(self.steps, self.task, start, self.results, corrected)

    def follow(self, position: Position) -> None:
        """Take the position of the process that writes the run. This recorder is never opened."""
        self.steps, self.task, self.results = position.steps, position.task, position.results
        self._readouts_state = position.readouts
        self._tracker.resume([])
        self._tracker.trajectory.add(position.steps_before_task, self.task - 1, {})

    def recall_losses(self, losses: list[Tensor]) -> None:
        """Take back the losses that were not yet logged when the run was interrupted."""
        self._losses = [*losses]

    def end_task(
        self, stored: Stored, *, untrained: bool = False, parts: dict[str, Weights] | None = None
    ) -> Metrics:
        """Measure and log the task that has just been learned.

        `stored` is the buffer as it was during the task, since models change it as the task ends.
        `parts` are further tensors for the run's state.
        """
        if untrained:
            self.results.untrained.append(self.task)
        metrics = self._close_steps()
        if self.settings.measure:
            metrics |= self._at_task_end(stored)
        self._save_corrected_head()
        self._log(metrics)
        self.progress.end_task(self.task, self.results)
        self.task += 1
        self.save_state(parts or {})
        self.folder.save_summary("running", self.results)
        return metrics

    def save_state(self, parts: dict[str, Weights]) -> None:
        """Save what the run needs to resume from here, with these further tensors."""
        self.check_losses()  # never replace a good checkpoint with a diverged one
        self._log_held()
        self._states.save(self._state(parts))

    def bookmark(self) -> Checkpoint:
        """Return the run's state, in memory, just before a task's end that may be taken back."""
        state = self._state({})
        return replace(state, notes=state.notes | {"held": self._held})

    def go_back_to(self, bookmark: Checkpoint) -> None:
        """Release the run, even a complete one, so that it opens again at the bookmark."""
        self.progress.close()
        self.folder.save_summary("running", self.results)
        self.folder.release(failed=False)
        self._bookmark = bookmark

    def classifier(self, name: str) -> Classifier:
        """Return the classifier of this name: the network's own, or a copy of the readout's."""
        own = self._measurer.classifiers
        return own[name] if name in own else recalled(name, self._readouts_state)

    def check_losses(self) -> Tensor:
        """Return the losses that are not logged yet. Raise `RunError` if one is not finite."""
        each = [*map(torch.as_tensor, self._losses)]
        losses = torch.stack(each) if each else torch.ones(0)
        if len(bad := (~losses.isfinite()).nonzero()):
            loss, step = float(losses[bad[0]]), self.steps - len(losses) + int(bad[0]) + 1
            raise RunError(
                f"the loss is {loss} at step {step} (task {self.task}); try a lower --lr"
            )
        return losses

    @property
    def _is_frozen(self) -> bool:
        """Whether the features never change, so that the final probe is the initial one too."""
        return self.settings.is_ours and self._origin.steps_per_task == 0

    def _has_statistics(self, step: int) -> bool:
        every = self.settings.nc_every
        return bool(self.settings.measure and every and step % every == 0)

    def _close_steps(self) -> Metrics:
        """End the task's steps, and return their loss and the user's values that are not logged."""
        if self.steps == self._ended_at:  # count one step, so that each task ends at its own
            self.steps += 1
        self._ended_at = self.steps
        means, self._held = self._mean_loss() | self.own_values.means(), {}
        self._losses.clear()
        self.own_values.mark_as_logged()
        return means

    def _mean_loss(self) -> Metrics:
        return {("train_loss", None): float(self.check_losses().mean())} if self._losses else {}

    def _keep_warnings(self) -> None:
        self.results.warnings += sorted(self._warnings - set(self.results.warnings))

    def _log(self, metrics: Metrics) -> None:
        self._keep_warnings()
        self._tracker.trajectory.add(self.steps, self.task, metrics)
        with own_warnings(self._remarks):
            self.folder.log(self.steps, self.task, metrics)

    def _log_held(self) -> None:
        """Log the previous step's values.

        They are held back in case that step is a task's last, whose values `end_task` logs.
        """
        if self._held:
            self._log(self._held)
            if ("train_loss", None) in self._held:
                self._losses.clear()
            self.own_values.mark_as_logged()
            self._held = {}

    def _in_training(self) -> Metrics:
        has_statistics = self._has_statistics(self.steps)
        snapshot = self._measurer.in_training(self.task) if has_statistics else None
        accuracies = self._tracker.between_steps(self.task, snapshot)
        if snapshot is None:
            return accuracies
        tracks = self.settings.track_population
        return measure(snapshot, ("often", "tracked") if tracks else ("often",)) | accuracies

    def _at_task_end(self, stored: Stored) -> Metrics:
        settings, task, device = self.settings, self.task, None
        is_last = task == self.stream.n_tasks - 1
        end = self._measurer.at_task_end(task, stored)
        if isinstance(end, TaskEnd):
            device = end.snapshot.train.features.device
            self.folder.save_features(end.snapshot, is_last=is_last)
            if isinstance(stored, Tensor):
                self._note_short_buffer(end.snapshot)
        state = self._readouts_state
        context = Context(settings.scenario, task, settings.probe, device, settings.seed, state)
        measured = end.measure(self._readouts, context, is_last=is_last)
        tracked = self._tracker.at_task_end(self.steps, task, measured.metrics)
        metrics = self.results.add_task(measured.metrics | tracked)
        if task == 0 and (doubt := self._measurer.doubt_about_start()) is not None:
            self.results.initial_probe = doubt.reason
        if self._is_frozen:
            self.results.initial_probe = self.results.accuracy["probe"][-1]
        if measured.refits:
            metrics = self.results.add_parts(metrics, measured.refits)
        self.folder.save_pictures(self.steps, task, measured.pictures)
        return metrics

    def _note_short_buffer(self, snapshot: Snapshot) -> None:
        is_past = snapshot.train.tasks < self.task
        note = short_buffer(snapshot.observed_rows, is_past, self.folder.identity.recorded)
        if note and not self.results.buffer_note:
            with own_warnings(self._remarks):  # the results have a key of their own for it
                warn(f"The model's buffer is far from full: {note}.")
        self.results.buffer_note = note

    def _save_corrected_head(self) -> None:
        """Save the corrected head, if the run has one. No other classifier has a file."""
        classifier = self.classifier("corrected")
        assert isinstance(classifier, CorrectedClassifier)
        if len(classifier.weight):
            head = classifier.as_head(multi_head=self.settings.scenario == "til")
            save_corrected_head(head, self.folder.path)

    def _state(self, parts: dict[str, Weights]) -> Checkpoint:
        notes = {
            "step": self.steps,
            "task": self.task,
            "logged_step": self.steps - len(self._losses),
            "metrics_rows": self.folder.metrics.sync(),
            "results": deepcopy(self.results.as_json()),
        }
        of_readouts = {name: dict(part) for name, part in self._readouts_state.items()}
        return Checkpoint(of_readouts | parts, notes | self._measurer.notes())

    def _resume(self, state: Checkpoint) -> None:
        notes, self._held = state.notes, state.notes.get("held", {})
        if self._bookmark is None:
            self.steps = notes["step"]
        else:  # the latest step stays taken, and its own values replace those of the task's end
            notes = notes | {"step": self.steps - 1}
        if WITHIN_TASK not in state.parts:
            self._ended_at = notes["step"]
        self.task, self.results = notes["task"], Results.from_json(notes["results"])
        self._readouts_state = {k: v for k, v in state.parts.items() if k not in OF_TRAINING}
        self._bookmark = None
        say(f"Resuming {self.folder.path.name} from step {notes['step']}.")
        self._tracker.resume(self.folder.open_logs(notes))
        self._states.resumed(self.task)
        self._save_corrected_head()
