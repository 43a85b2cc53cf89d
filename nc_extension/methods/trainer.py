"""A resumable run of one of our methods. A host calls begin_task, take_step and end_task."""

import time
from typing import Any, Self

import torch

from nc_extension.methods.base import Method
from nc_extension.methods.prediction import Prediction
from nc_extension.methods.progress import PROGRESS_KEYS, TaskProgress
from nc_extension.monitor.measurer import ModelMeasurer
from nc_extension.monitor.monitor import Monitor
from nc_extension.monitor.provenance import Origin
from nc_extension.monitor.recorder import Recorder
from nc_extension.monitor.states import LatestState
from nc_extension.monitor.subject import Subject
from nc_extension.nets.cached_body import CachedBody
from nc_extension.store.backbone_file import SavedBackbone
from nc_extension.store.checkpoint import (
    FOR_CLASSIFIER,
    METHOD_MEMORY,
    NET,
    WITHIN_TASK,
    Checkpoint,
)
from nc_extension.store.run_folder import RunFolder


class Trainer:
    """Runs a method's steps, has them measured, and saves and restores checkpoints."""

    def __init__(
        self,
        method: Method,
        folder: RunFolder,
        origin: Origin,
        checkpoint_every: float,
        backbone: SavedBackbone | None = None,
    ) -> None:
        """Set up the run. `backbone` is the one that computed any cached features."""
        self.method, self._checkpoint_every, self._backbone = method, checkpoint_every, backbone
        subject = Subject(
            method.net, "classifier", method.preprocess, lambda: method.buffer.during(self.task)
        )
        subject.predictor = method.predictor
        if isinstance(method.net.body, CachedBody):
            subject.known_layers = method.net.body.layers
        if origin.feature_precision == "bf16":
            subject.precision = torch.bfloat16
        self._prediction = Prediction(method, method.predictor) if method.predictor else None
        self.monitor = Monitor(subject, method.stream, method.settings)
        measurer = ModelMeasurer(self.monitor, rebuilds=True)
        self.recorder = Recorder(measurer, LatestState(folder, subject), method.stream, origin)
        self.progress = TaskProgress(method)
        self._resumed: Checkpoint | None = None
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        self._resumed = self.recorder.open()
        try:
            if self._resumed:
                self._load_weights_and_memory(self._resumed)
            self.recorder.progress.before_first_step(self.monitor.seconds_an_image)
            self.recorder.measure_start()
        except BaseException:
            self.recorder.folder.release()
            raise
        return self

    def __exit__(self, *failure: Any) -> None:
        self.recorder.__exit__(*failure)

    @property
    def task(self) -> int:
        return self.recorder.task

    @property
    def steps_left(self) -> int:
        """The number of steps that are left in the current task."""
        return self.method.steps_per_task - self.progress.steps_done

    def begin_task(self) -> None:
        """Begin the next task, or resume it from a checkpoint that was saved within it."""
        if self._prediction:
            self._prediction.begin_task(self.task)
        self.progress.begin(self.task)
        self.method.begin_task(self.task)
        if not self.method.trains_features(self.task):
            self.method.net.freeze_features()
        resumed, self._resumed = self._resumed, None
        if resumed and WITHIN_TASK in resumed.parts:
            self._load_weights_and_memory(resumed)  # again, since begin_task may change them
            state = resumed.parts[WITHIN_TASK]
            self.method.restore({k: v for k, v in state.items() if k not in PROGRESS_KEYS})
            self.progress.restore(state)
            if self._prediction:
                self._prediction.state = resumed.parts.get(FOR_CLASSIFIER, {})
            unlogged = self.recorder.steps - resumed.notes["logged_step"]
            self.recorder.recall_losses(self.progress.latest(unlogged))

    def take_step(self) -> None:
        """Take one training step, and save a checkpoint if one is due."""
        loss = self.progress.add(self.method.step(self.progress.steps_done))
        self.recorder.step(loss, last=not self.steps_left)
        if time.monotonic() - self._saved_at >= self._checkpoint_every:
            state = self.progress.joined_with(self.method.state())
            parts = {METHOD_MEMORY: self.method.memory, WITHIN_TASK: state}
            if self._prediction:
                parts[FOR_CLASSIFIER] = self._prediction.state
            self.recorder.save_state(parts)
            self._saved_at = time.monotonic()

    def end_task(self) -> None:
        """Finish the current task, and have it measured."""
        method, recorder = self.method, self.recorder
        recorder.check_losses()  # report a diverged step before its features cause another error
        stored = method.buffer.during(self.task)
        method.end_task(self.task)
        if self._prediction:
            self._prediction.end_task(self.task)
        if self._backbone and self.task == 0:
            self._backbone.save(recorder.folder.path)
        recorder.end_task(stored, parts={METHOD_MEMORY: method.memory})
        self._saved_at = time.monotonic()

    def _load_weights_and_memory(self, checkpoint: Checkpoint) -> None:
        method = self.method
        method.net.load_state_dict(checkpoint.parts[NET])
        saved = checkpoint.parts.get(METHOD_MEMORY, {})
        held = dict(method.memory)
        method.memory.clear()
        for name in sorted(saved):
            if name in held and held[name].shape == saved[name].shape:
                held[name].detach().copy_(saved[name])  # in place, as an optimiser may hold it
                method.memory[name] = held[name]
            else:
                method.memory[name] = saved[name].to(method.device, copy=True)
