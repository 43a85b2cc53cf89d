"""The recorder for our own methods, which fits the probe in helper processes.

If a core is free, the next task trains in the meantime. Every file still gets the same content
in the same order, because that task's logs are held back until the previous task is recorded.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType

import torch

from nc_extension.config import Settings
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.stream import Stream
from nc_extension.measure.values import Metrics
from nc_extension.monitor.provenance import Origin
from nc_extension.monitor.recorder import Recorder
from nc_extension.monitor.subject import Subject
from nc_extension.monitor.task_end import TaskEnd
from nc_extension.nets.device import available_cores
from nc_extension.readouts import probes
from nc_extension.readouts.base import Weights
from nc_extension.readouts.helpers import FitsAhead, Helpers
from nc_extension.store.checkpoint import Checkpoint
from nc_extension.store.run_folder import RunFolder

SWITCH = "NC_PROBE_HELPERS"
"""Setting this environment variable to 0 keeps every fit in the run's own process."""
MOST_HELPERS = 4
WORTHWHILE = 50_000
"""Below this number of training samples × tasks, a helper takes as long to start as the fits."""


@dataclass(frozen=True)
class _Unrecorded:
    """A task that has ended, whose probe is still being fitted."""

    end: TaskEnd
    fits: FitsAhead
    step: int
    loss: Metrics
    tensors: dict[str, Weights]
    """A copy of what its checkpoint will hold."""
    logged_since: list[tuple[int, Metrics]] = field(default_factory=list)


class OverlappingRecorder(Recorder):
    """A recorder that lets training continue while the previous task's probe is fitted."""

    def __init__(self, subject: Subject, stream: Stream, folder: RunFolder, origin: Origin) -> None:
        # Start the helpers first, so that their imports overlap with torch's lazy imports.
        self._helpers = _helpers_for(Settings(**folder.identity.settings), stream)
        self._unrecorded: _Unrecorded | None = None
        super().__init__(subject, stream, folder, origin, resumable=True)

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Record the previous task even if this one has failed, but don't wait after a signal."""
        try:
            if error is None or isinstance(error, Exception):
                self.catch_up()
        except BaseException as later:
            error = error or later
            raise
        finally:
            if self._helpers:
                self._helpers.close()
            self._helpers = self._unrecorded = None
            super().__exit__(kind, error, trace)

    def begin_task_end(self, seen: Stored, parts: dict[str, Weights]) -> None:
        """Do as `end_task` does, but return before the probe is fitted if a core is free."""
        self.catch_up()
        if self._helpers is None:
            self.end_task(seen, parts=parts)
            return
        loss = self._close_steps()
        end = self._begin_measuring(seen)
        fits = FitsAhead(self._helpers, end.snapshot, with_refits=end.is_last)
        cores_left = max(available_cores() - min(len(fits), self._helpers.count), 1)
        on_cpu = self._origin.device == "cpu"
        needs_their_cores = on_cpu and torch.get_num_threads() > cores_left
        with _at_most(cores_left):
            end.take_statistics()
            self._unrecorded = _Unrecorded(end, fits, self.steps, loss, self._copied(parts))
            self.task += 1
            if end.is_last or needs_their_cores:
                self.catch_up()

    def catch_up(self) -> None:
        """Wait for the probe of the task that ended last. Then record it and the held-back logs."""
        ended, self._unrecorded = self._unrecorded, None
        if ended is None:
            return
        measured = ended.end.finish(self.results, self.folder, ended.step, ended.fits.probe)
        self.folder.log(ended.step, self.task - 1, ended.loss | measured)
        self._progress.end_task(self.task - 1, self.results)
        notes = self._notes() | {"step": ended.step, "logged_step": ended.step}
        Checkpoint(ended.tensors, notes).save(self.folder.checkpoint)
        self.folder.save_summary("running", self.results)
        for step, metrics in ended.logged_since:
            self.folder.log(step, self.task, metrics)

    def save_checkpoint(self, parts: dict[str, Weights]) -> None:
        self.catch_up()
        super().save_checkpoint(parts)

    def _copied(self, parts: dict[str, Weights]) -> dict[str, Weights]:
        return {
            owner: {name: tensor.detach().to("cpu", copy=True) for name, tensor in part.items()}
            for owner, part in self._checkpoint_parts(parts).items()
        }

    def _log_held(self) -> None:
        if self._unrecorded and self._unrecorded.fits.done:
            self.catch_up()
        super()._log_held()

    def _log(self, metrics: Metrics) -> None:
        if self._unrecorded:
            self._unrecorded.logged_since.append((self.steps, metrics))
        else:
            super()._log(metrics)


def _helpers_for(settings: Settings, stream: Stream) -> Helpers | None:
    has_fits = settings.measure and settings.probe in probes.OPTIONS
    is_large = len(stream.train) * stream.n_tasks >= WORTHWHILE
    if not (has_fits and is_large) or available_cores() == 1 or os.environ.get(SWITCH) == "0":
        return None
    return Helpers(min(available_cores(), torch.get_num_threads() + 1, MOST_HELPERS))


@contextmanager
def _at_most(threads: int) -> Iterator[None]:
    """Limit torch's threads. They wait for each other, so one that shares a core slows all."""
    before = torch.get_num_threads()
    if before <= threads:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
