"""What a recorder measures with. A user's own loop has a measurer of its own, in own_loop.py."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from nc_extension.classifiers.base import Classifier
from nc_extension.classifiers.driver import TrainedHead
from nc_extension.inputs.buffers import Stored
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.trajectory import NO_MEASUREMENT
from nc_extension.measure.values import Undefined
from nc_extension.monitor.earlier import ObservedFeatures
from nc_extension.monitor.monitor import MADE_AT_THE_END, Monitor
from nc_extension.monitor.task_end import EndWithoutFeatures, TaskEnd
from nc_extension.readouts.base import Inputs
from nc_extension.store.checkpoint import Checkpoint
from nc_extension.store.results import NOT_SEEN


class Measurer(ABC):
    """The source of a run's features."""

    @abstractmethod
    def at_task_end(self, task: int, stored: Stored) -> TaskEnd | EndWithoutFeatures:
        """Read the task that has just been learned, with the buffer as it was during that task."""

    def in_training(self, task: int) -> Snapshot | None:
        """Read the features between two steps, if that is possible."""
        return None

    def at_start(self) -> Snapshot | Undefined:
        """Read the features of all the data, before the first step."""
        return NOT_SEEN

    def for_tracking(self, task: int) -> Snapshot | Undefined:
        """Read what --track_accuracy scores."""
        return NO_MEASUREMENT

    @property
    def why_not_tracked(self) -> Undefined | None:
        """The reason, if any, why the logits between the steps don't give the model's accuracy."""
        return NO_MEASUREMENT

    def doubt_about_start(self) -> Undefined | None:
        """As the first task ends, give any reason why `at_start` did not read its beginning."""
        return None

    @property
    def classifiers(self) -> dict[str, Classifier]:
        """The classifier that the network predicts by, if any, under its name."""
        return {}

    def notes(self) -> dict[str, Any]:
        """Return what `check_resumed` needs to find in a state."""
        return {}

    def check_resumed(self, state: Checkpoint) -> Checkpoint:
        """Refuse a state that belongs to other data, and return as much of it as still holds."""
        return state


class ModelMeasurer(Measurer):
    """Reads a model's features. `rebuilds` says that the network is one of ours."""

    def __init__(self, monitor: Monitor, *, rebuilds: bool = False) -> None:
        self.monitor, self._rebuilds = monitor, rebuilds

    def at_task_end(self, task: int, stored: Stored) -> TaskEnd:
        observed = self.monitor.observed(task, stored)
        snapshot = self.monitor.at_task_end(task, observed)
        return TaskEnd(snapshot, self.inputs(snapshot, observed))

    def in_training(self, task: int) -> Snapshot | None:
        observed = self.monitor.observed(task, self.monitor.subject.stored())
        return self.monitor.in_training(task, observed) if isinstance(observed, Tensor) else None

    def at_start(self) -> Snapshot | Undefined:
        return self.monitor.at_start()

    def for_tracking(self, task: int) -> Snapshot | Undefined:
        return self.monitor.for_tracking(task)

    @property
    def why_not_tracked(self) -> Undefined | None:
        return None if self.monitor.predicts_between_steps else MADE_AT_THE_END

    @property
    def classifiers(self) -> dict[str, Classifier]:
        predictor = self.monitor.subject.predictor
        return {predictor.name: predictor.classifier} if predictor else {}

    def inputs(self, snapshot: Snapshot, observed: Stored) -> Inputs | None:
        """Return what the readouts that learn task by task may see, if that is known."""
        if not isinstance(observed, Tensor):
            return None
        head: TrainedHead | None = None
        if predictor := self.monitor.subject.predictor:
            head = predictor.trained_head()
        elif isinstance(snapshot.head_weight, Tensor):
            head = snapshot.head_weight, snapshot.head_bias
        task, train = snapshot.current_task, snapshot.train
        features = ObservedFeatures(self.monitor, task, observed, train, self._rebuilds)
        return Inputs(features.now, features.earlier, features.remembered, head, self.classifiers)
