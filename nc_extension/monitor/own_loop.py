"""Measures the model of a user's own loop, once the self-check has shown what can be trusted."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nc_extension.errors import InputError, silenced, warn
from nc_extension.inputs.batches import LazySplit
from nc_extension.inputs.buffers import Stored
from nc_extension.measure.samples import Cells
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Undefined
from nc_extension.monitor.earlier import FEATURES
from nc_extension.monitor.measurer import Measurer, ModelMeasurer
from nc_extension.monitor.monitor import Monitor
from nc_extension.monitor.self_check import AT_RANDOM, BY_BATCH, CheckResult, SelfCheck
from nc_extension.monitor.start import Start, left_as_it_was
from nc_extension.monitor.task_end import EndWithoutFeatures, TaskEnd
from nc_extension.readouts.depth import STATE as TEST_FEATURES
from nc_extension.store.checkpoint import Checkpoint

AGREEMENT = 1.0
"""The user's accuracy agrees with ours if they differ by at most this many points or one sample."""
OWN_CLASSIFIER = Undefined("your own evaluation does not predict the class with the largest logit")
NO_BUFFER_GIVEN = Undefined(
    "no buffer was given; pass the replayed samples as buffer, or give attach buffer_size=0 if "
    "nothing is replayed"
)


class CheckedMeasurer(Measurer):
    """Checks the user's model and data before it measures them."""

    def __init__(self, monitor: Monitor, *, finds_head: bool) -> None:
        self.monitor, self._unchecked = monitor, ModelMeasurer(monitor)
        self._self_check = SelfCheck(monitor, finds_head=finds_head)
        self._checked_task, self._found = -1, CheckResult()
        self.given_accuracy: dict[int, float] | None = None
        """The accuracy on each task, from the user's own evaluation as the current task ends."""
        self.has_stepped = self._predicts_otherwise = False
        self._start: Start | None = None

    def in_training(self, task: int) -> Snapshot | None:
        if self._unreadable(task) is not None:
            return None
        return self._unchecked.in_training(task)

    def for_tracking(self, task: int) -> Snapshot | Undefined:
        reason = self._unreadable(task)
        return self._unchecked.for_tracking(task) if reason is None else reason

    def at_start(self) -> Snapshot | Undefined:
        """The warnings are left to the first task's self-check, which knows the finished model."""
        subject = self.monitor.subject
        with left_as_it_was(subject.net), silenced():
            reason = self._self_check.run(0).features_unusable
            snapshot = self._unchecked.at_start() if reason is None else reason
        self._start = Start.of(subject) if reason is None else None
        return snapshot

    @property
    def why_not_tracked(self) -> Undefined | None:
        return OWN_CLASSIFIER if self._predicts_otherwise else None

    def doubt_about_start(self) -> Undefined | None:
        if self._start is None:
            return None
        return self._start.doubt(self.monitor.subject, has_stepped=self.has_stepped)

    def at_task_end(self, task: int, stored: Stored) -> TaskEnd | EndWithoutFeatures:
        monitor = self.monitor
        self._check(task)
        if (reason := self._found.features_unusable) is not None:
            accuracy = self._users_accuracy(task) or self._accuracy_in_our_batches(task)
            sizes = monitor.stream.test.tasks.bincount().tolist()
            return EndWithoutFeatures(accuracy, sizes, reason)
        observed = monitor.observed(task, stored)
        snapshot = self._as_trusted(monitor.at_task_end(task, observed))
        self._predicts_otherwise |= snapshot.predictions is OWN_CLASSIFIER
        if observed is NO_BUFFER_GIVEN:  # the classifiers can learn from the current task alone
            observed = snapshot.train.tasks == task
        return TaskEnd(snapshot, self._unchecked.inputs(snapshot, observed))

    def notes(self) -> dict[str, Any]:
        stream, (train, test) = self.monitor.stream, self._self_check.data
        each = (Cells.of(split.labels, split.tasks) for split in (stream.train, stream.test))
        sizes = [torch.stack([c.tasks, c.labels, c.of_row.bincount()]).tolist() for c in each]
        return {
            "spare_outputs_compete": self.monitor.owned is not None,
            "predicts_otherwise": self._predicts_otherwise,
            "class_sizes": sizes,
            "train_fingerprints": train.of_tasks,
            "test_fingerprints": test.of_tasks,
        }

    def digest_of_data(self) -> str:
        """Hash the samples' labels and tasks, and a few inputs unless those are augmented."""
        stream, digest = self.monitor.stream, hashlib.sha256()
        for split, inputs in zip((stream.train, stream.test), self._self_check.data, strict=True):
            digest.update(torch.stack([split.labels, split.tasks]).numpy().tobytes())
            digest.update(b"" if inputs.is_augmented else "".join(inputs.of_tasks).encode())
        return digest.hexdigest()

    def check_resumed(self, state: Checkpoint) -> Checkpoint:
        then, now, parts = state.notes, self.notes(), dict(state.parts)
        if then["class_sizes"] not in (None, now["class_sizes"]):
            raise InputError(
                f"{self.monitor.settings.run_dir} holds a run on other data: its tasks have other "
                "classes or sizes; give the same data, or another run_dir"
            )
        self._predicts_otherwise = then.get("predicts_otherwise", False)
        if not then["spare_outputs_compete"]:  # all of a run's tasks must be scored alike
            self.monitor.owned = None
        if then["test_fingerprints"] != now["test_fingerprints"]:
            parts[TEST_FEATURES] = {}  # CKA can't pair the saved rows with the present ones
        is_reordered = then["train_fingerprints"] != now["train_fingerprints"]
        if is_reordered and FEATURES in parts.get("previous", {}):
            del parts["previous"]  # its rows can't be paired either
        return replace(state, parts=parts)

    def _unreadable(self, task: int) -> Undefined | None:
        """Check the model between two steps, and return the reason why it can't be read, if any."""
        if self._checked_task == task:
            self._self_check.check_data()
        else:
            self._check(task)
        return BY_BATCH if self._found.depends_on_batch else self._found.features_unusable

    def _check(self, task: int) -> None:
        self._checked_task, self._found = task, self._self_check.run(task)

    def _as_trusted(self, snapshot: Snapshot) -> Snapshot:
        """Put in the user's own accuracy, and leave out what the self-check has put in doubt."""
        found, task = self._found, snapshot.current_task
        if found.is_random:
            snapshot = replace(snapshot, unpaired=dict.fromkeys(range(task), AT_RANDOM))
        if (accuracy := self._users_accuracy(task)) is None:
            return snapshot
        snapshot = replace(snapshot, head_accuracy=accuracy)
        if not found.depends_on_batch and (found.is_random or self._agrees(snapshot, accuracy)):
            return snapshot
        reason = BY_BATCH if found.depends_on_batch else OWN_CLASSIFIER
        return replace(snapshot, test_predictions=reason, head_weight=reason, train_logits=None)

    def _users_accuracy(self, current: int) -> dict[int, float] | None:
        """Return the accuracy that the user gave, or that in their batches if batching matters."""
        if self.given_accuracy is not None or not self._found.depends_on_batch:
            return self.given_accuracy
        test, accuracy = self.monitor.stream.test, {}
        for task in range(current + 1):
            batches = test.own_batches(task) if isinstance(test, LazySplit) else None
            accuracy[task] = self.monitor.accuracy(batches, current) if batches else BY_BATCH
        return accuracy

    def _accuracy_in_our_batches(self, current: int) -> dict[int, float]:
        each = {task: self.monitor.stream.test.of_task(task) for task in range(current + 1)}
        return {task: self.monitor.accuracy(rows, current) for task, rows in each.items()}

    def _agrees(self, snapshot: Snapshot, given: dict[int, float]) -> bool:
        test, predictions = snapshot.test, snapshot.test_predictions
        assert test is not None and isinstance(predictions, Tensor)
        percent = 100.0 * (predictions == test.labels).double()
        ours = [percent[test.tasks == task] for task in given]

        def match(scale: float) -> bool:
            return all(
                math.isclose(own.mean(), scale * value, abs_tol=max(AGREEMENT, 101 / len(own)))
                for own, value in zip(ours, given.values(), strict=True)
            )

        if match(1):
            return True
        if max(given.values()) <= 1 and match(100):
            raise InputError("accuracy is given in fractions of 1; give it in percent")
        warn(
            "Your own evaluation gives a different accuracy from predicting the largest logit. "
            "This is expected with a nearest-mean classifier or a bias correction. Your accuracy "
            "is recorded as the head's, and NC3, NC4 and the entropies are undefined."
        )
        return False
