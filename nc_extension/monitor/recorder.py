"""Starts a run, records each step and task, and closes it. Every training loop uses this."""

from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

from nc_extension.config import Settings
from nc_extension.errors import RunError, one_line, warn
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.stream import Stream
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.table import measure
from nc_extension.measure.values import Metrics
from nc_extension.monitor.buffer_fill import short_buffer
from nc_extension.monitor.console import Progress, say
from nc_extension.monitor.earlier import ObservedFeatures
from nc_extension.monitor.monitor import Monitor
from nc_extension.monitor.provenance import Origin, about
from nc_extension.monitor.subject import Subject
from nc_extension.monitor.task_end import TaskEnd
from nc_extension.readouts.base import Context, Inputs, Weights
from nc_extension.readouts.table import chosen
from nc_extension.store.checkpoint import (
    FOR_CLASSIFIER,
    METHOD_MEMORY,
    NET,
    WITHIN_TASK,
    Checkpoint,
)
from nc_extension.store.results import Results
from nc_extension.store.run_folder import RunFolder

LOSS_EVERY = 100
"""The loss is read once in this many steps, since reading it waits for the device."""


class Recorder:
    """A context manager that measures a run and writes its run folder.

    Leaving it through an exception, or before the last task has ended, marks the run as failed.
    If `origin` has the number of steps per task, a progress bar is shown and the weights are saved.
    A caller that has no model passes None as `subject`, and ends each task with a snapshot.
    """

    def __init__(
        self,
        subject: Subject | None,
        stream: Stream,
        folder: RunFolder,
        origin: Origin,
        *,
        resumable: bool = False,
    ) -> None:
        self.subject, self.stream, self.folder = subject, stream, folder
        self._origin, self._resumable = origin, resumable
        self.settings = Settings(**folder.identity.settings)
        self.monitor = Monitor(subject, stream, self.settings) if subject else None
        self._readouts = chosen(self.settings.further_readouts)
        self.results = Results({r.name: [] for r in self._readouts if r.forgetting})
        self.steps = 0
        """The number of steps taken so far, over all tasks."""
        self.task = 0
        """The task being learned, or the next to begin."""
        self.resumed: Checkpoint | None = None
        self.losses: list[Tensor | float] = []
        """The losses of the steps since the loss was last logged."""
        self.classifiers: dict[str, nn.Module] = {}
        """Classifiers by the name of their readout. Each is updated at every task's end."""
        self.saves_corrected_head = True
        """A method with a corrected head of its own saves that one, and switches this off."""
        self._state: dict[str, Weights] = {}
        self._held: Metrics = {}
        self._ended_at = 0

    def __enter__(self) -> Self:
        self.folder.claim(about(self._origin, self.stream))
        try:
            self._open_folder()
            self.folder.save_summary("running", self.results)
            self._progress = Progress(self.settings, self.stream, self._origin, self.steps)
            if self.monitor and self._resumable:  # other models may not run before training
                self._progress.before_first_step(self.monitor.seconds_an_image)
        except BaseException:
            self.folder.release()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._progress.close()
        if error is None and not self.finished:
            error = RunError("the loop ended before the last task")
        self.folder.close(self.results, one_line(error) if error else None)

    @property
    def finished(self) -> bool:
        return self.task >= self.stream.n_tasks

    @property
    def measures_next_step(self) -> bool:
        every = self.settings.nc_every
        return bool(self.settings.measure and every and (self.steps + 1) % every == 0)

    def step(self, loss: Tensor | float | None = None, *, last: bool = False) -> None:
        """Record one optimiser step, and measure if a measurement is due.

        Pass `last=True` for a task's last step if it is known, since `end_task` measures that one.
        """
        self._log_held()
        is_due = self.measures_next_step
        self.steps += 1
        self._progress.step(self.steps, self.task)
        if loss is not None:
            self.losses.append(loss)
        if last:
            return
        if self.steps % LOSS_EVERY == 0:
            self._held = self._mean_loss()
        if is_due:
            self.check_losses()
            self._held |= self._in_training()

    def end_task(
        self,
        seen: Stored | Snapshot,
        *,
        untrained: bool = False,
        parts: dict[str, Weights] | None = None,
    ) -> Metrics:
        """Measure and log the task that has just been learned.

        `seen` is the buffer as it was during the task, since models change it as the task ends.
        `parts` are further tensors for the checkpoint.
        """
        if untrained:
            self.results.untrained.append(self.task)
        metrics = self._close_steps()
        if self.settings.measure:
            metrics |= self._at_task_end(seen)
        self._log(metrics)
        self._progress.end_task(self.task, self.results)
        self.task += 1
        self._save_task_end(parts or {})
        self.folder.save_summary("running", self.results)
        return metrics

    def save_checkpoint(self, parts: dict[str, Weights]) -> None:
        self.check_losses()  # never replace a good checkpoint with a diverged one
        self._log_held()
        Checkpoint(self._checkpoint_parts(parts), self._notes()).save(self.folder.checkpoint)

    def check_losses(self) -> Tensor:
        """Return the losses that are not logged yet. Raise `RunError` if one is not finite."""
        losses = torch.stack([*map(torch.as_tensor, self.losses)]) if self.losses else torch.ones(0)
        if len(bad := (~losses.isfinite()).nonzero()):
            loss, step = float(losses[bad[0]]), self.steps - len(losses) + int(bad[0]) + 1
            raise RunError(
                f"the loss is {loss} at step {step} (task {self.task}); try a lower --lr"
            )
        return losses

    def _open_folder(self) -> None:
        """Resume from what the folder holds, or clear it."""
        if self._resumable and self.folder.checkpoint.exists():
            self._resume(Checkpoint.load(self.folder.checkpoint))
            return
        if self.folder.summary is not None and not self._resumable:
            model = self.folder.identity.settings["model"]
            say(f"{model} can't be resumed, so its unfinished run is restarting.")
        self.folder.start_over()

    def _close_steps(self) -> Metrics:
        """End the task's steps, and return their loss since it was last logged."""
        if self.steps == self._ended_at:  # count one step, so that each task ends at its own
            self.steps += 1
        self._ended_at = self.steps
        loss, self._held = self._mean_loss(), {}
        self.losses.clear()
        return loss

    def _checkpoint_parts(self, parts: dict[str, Weights]) -> dict[str, Weights]:
        assert self.subject is not None
        return self._state | parts | {NET: self.subject.backbone.state_dict()}

    def _save_task_end(self, parts: dict[str, Weights]) -> None:
        if self._origin.steps_per_task is not None:
            self.save_checkpoint(parts)

    def _notes(self) -> dict[str, Any]:
        return {
            "step": self.steps,
            "task": self.task,
            "logged_step": self.steps - len(self.losses),
            "metrics_rows": self.folder.metrics.sync(),
            "results": self.results.as_json(),
        }

    def _mean_loss(self) -> Metrics:
        return {("train_loss", None): float(self.check_losses().mean())} if self.losses else {}

    def _log(self, metrics: Metrics) -> None:
        self.folder.log(self.steps, self.task, metrics)

    def _log_held(self) -> None:
        """Log the previous step's values.

        They are held back in case that step is a task's last, whose values `end_task` logs.
        """
        if self._held:
            self._log(self._held)
            if ("train_loss", None) in self._held:
                self.losses.clear()
            self._held = {}

    def _in_training(self) -> Metrics:
        assert self.monitor is not None
        observed = self.monitor.observed(self.task, self.monitor.subject.stored())
        if not isinstance(observed, Tensor):
            return {}
        snapshot = self.monitor.in_training(self.task, observed)
        tracks = self.settings.track_population
        return measure(snapshot, ("often", "tracked") if tracks else ("often",))

    def _at_task_end(self, seen: Stored | Snapshot) -> Metrics:
        end = self._begin_measuring(seen)
        end.take_statistics()
        return end.finish(self.results, self.folder, self.steps)

    def _begin_measuring(self, seen: Stored | Snapshot) -> TaskEnd:
        settings, task, inputs = self.settings, self.task, None
        if isinstance(seen, Snapshot):
            snapshot = seen
        else:
            assert self.monitor is not None
            observed = self.monitor.observed(task, seen)
            snapshot = self._task_snapshot(observed)
            if isinstance(observed, Tensor):
                self._note_short_buffer(observed)
            inputs = self._inputs(snapshot, observed)
        device = snapshot.train.features.device
        context = Context(
            settings.scenario,
            task,
            settings.probe,
            device,
            settings.seed,
            self._state,
            self.classifiers,
        )
        is_last = task == self.stream.n_tasks - 1
        end = TaskEnd(snapshot, context, self._readouts, inputs, is_last=is_last)
        if self.saves_corrected_head:
            self.folder.save_classifiers(end.classifiers)
        self.folder.save_features(snapshot, is_last=is_last)
        return end

    def _inputs(self, snapshot: Snapshot, observed: Stored) -> Inputs | None:
        """Return what the readouts that learn task by task may see, if that is known."""
        assert self.monitor is not None
        if not isinstance(observed, Tensor):
            return None
        inputs = ObservedFeatures(
            self.monitor, self.task, observed, snapshot.train, rebuilds=self._resumable
        ).inputs()
        if trained_head := self.monitor.subject.trained_head:
            return replace(inputs, head=trained_head())
        if isinstance(snapshot.head_weight, Tensor):
            return replace(inputs, head=(snapshot.head_weight, snapshot.head_bias))
        return inputs

    def _note_short_buffer(self, observed: Tensor) -> None:
        settings, tasks = self.folder.identity.recorded, self.stream.train.tasks
        note = short_buffer(observed, tasks < self.task, settings)
        if note and not self.results.buffer_note:
            warn(f"The model's buffer is far from full: {note}.")
        self.results.buffer_note = note

    def _task_snapshot(self, observed: Stored) -> Snapshot:
        assert self.monitor is not None
        return self.monitor.at_task_end(self.task, observed)

    def _resume(self, checkpoint: Checkpoint) -> None:
        notes = checkpoint.notes
        self.steps, self.task, self._held = notes["step"], notes["task"], {}
        if WITHIN_TASK not in checkpoint.parts:
            self._ended_at = self.steps
        self.results, self.resumed = Results.from_json(notes["results"]), checkpoint
        self.results.fill_pooled(self.stream.test.tasks.bincount(minlength=self.task).tolist())
        of_training = (NET, WITHIN_TASK, METHOD_MEMORY, FOR_CLASSIFIER)
        self._state = {k: v for k, v in checkpoint.parts.items() if k not in of_training}
        say(f"Resuming {self.folder.path.name} from step {self.steps}.")
        self.folder.open_logs(notes)
