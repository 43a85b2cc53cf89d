"""The recorder for a user's own loop, which runs the self-check and can resume at any task."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.errors import InputError, own_warnings, warn
from nc_extension.inputs.batches import LazySplit
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.stream import Stream
from nc_extension.measure.samples import Cells
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.monitor.console import say
from nc_extension.monitor.earlier import FEATURES
from nc_extension.monitor.not_finite import cause_of
from nc_extension.monitor.provenance import Origin, about
from nc_extension.monitor.recorder import Recorder
from nc_extension.monitor.self_check import AT_RANDOM, BY_BATCH, CheckResult, SelfCheck
from nc_extension.monitor.subject import Subject
from nc_extension.nets.undisturbed import NotFinite
from nc_extension.readouts.base import Inputs, Weights
from nc_extension.readouts.depth import STATE as TEST_FEATURES
from nc_extension.readouts.refits import Refits
from nc_extension.readouts.scoring import head_only
from nc_extension.store import task_states
from nc_extension.store.checkpoint import Checkpoint
from nc_extension.store.run_folder import RunFolder

AGREEMENT = 1.0
"""The user's accuracy agrees with ours if they differ by at most this many points or one sample."""
OWN_CLASSIFIER = Undefined("your own evaluation does not predict the class with the largest logit")
NO_BUFFER_GIVEN = Undefined(
    "no buffer was given; pass the replayed samples as buffer, or give attach buffer_size=0 if "
    "nothing is replayed"
)
LIVE = "live_corrected"
"""The part of a task's state that holds `monitor.corrected`."""


class OwnLoopRecorder(Recorder):
    """A recorder that checks the user's model and data before it measures them."""

    def __init__(
        self,
        subject: Subject,
        stream: Stream,
        folder: RunFolder,
        start_task: int | None,
        *,
        finds_head: bool,
        said: set[str],
    ) -> None:
        """`said` collects the warnings that bear on the run's numbers."""
        super().__init__(subject, stream, folder, Origin("attached"))
        if start_task and start_task > (ended := task_states.n_ended(folder.path)):
            raise InputError(
                f"start_task is {start_task}, but only {ended} of the tasks in {folder.path} have "
                f"ended; give a start_task of at most {ended}, or the folder that holds the "
                "earlier run's results"
            )
        self._start_task = start_task
        assert self.monitor is not None
        self._self_check = SelfCheck(self.monitor, finds_head=finds_head)
        self._checked_task, self._found = -1, CheckResult()
        self.given_accuracy: dict[int, float] | None = None
        """The accuracy on each task, from the user's own evaluation as the current task ends."""
        self._said, self._said_aside = said, set[str]()
        self._reopens_at: Checkpoint | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Within this block, keep the warnings with the results, and name the cause of any NaN."""
        assert self.monitor is not None
        try:
            with own_warnings(self._said):
                yield
        except NotFinite as error:
            raise cause_of(error, self.monitor) from error
        finally:
            self._keep_warnings()

    def aside(self) -> AbstractContextManager[set[str]]:
        """Show the warnings of a block once, without keeping them with the results."""
        return own_warnings(self._said_aside)

    def bookmark(self) -> Checkpoint:
        """Return the run's present state, in memory, for `go_back_to`."""
        state = self._task_state({})
        parts = {name: dict(part) for name, part in state.parts.items()}
        return Checkpoint(parts, deepcopy(state.notes))

    def go_back_to(self, bookmark: Checkpoint) -> None:
        """Release the run, even a complete one, so that it opens again at the bookmark."""
        self._progress.close()
        self.folder.save_summary("running", self.results)
        self.folder.release(failed=False)
        self._reopens_at = bookmark

    def _keep_warnings(self) -> None:
        self.results.warnings += sorted(self._said - set(self.results.warnings))

    def _log(self, metrics: Metrics) -> None:
        self._keep_warnings()
        with self.aside():  # a logger's failure changes no number
            super()._log(metrics)

    def _note_short_buffer(self, observed: Tensor) -> None:
        with self.aside():  # the results have a key of their own for it
            super()._note_short_buffer(observed)

    def _inputs(self, snapshot: Snapshot, observed: Stored) -> Inputs | None:
        if observed is NO_BUFFER_GIVEN:  # these readouts can learn from the current task alone
            observed = snapshot.train.tasks == self.task
        return super()._inputs(snapshot, observed)

    def _open_folder(self) -> None:
        if self._reopens_at is not None:
            self._continue_from(self._reopens_at)
            self._reopens_at = None
            return
        folder, start = self.folder, self.task or self._start_task  # it may be opened again
        if start:
            self._continue_from(task_states.load(folder.path, start))
            return
        if place := folder.move_aside(about(self._origin, self.stream)):
            say(
                f"{folder.path} held the results of an unfinished run, which are now in {place}. "
                "To continue that run, give attach that folder as run_dir, with start_task."
            )
        folder.discard_from(0)
        folder.open_logs()

    def _continue_from(self, state: Checkpoint) -> None:
        if state.notes.get("class_sizes", self._class_sizes()) != self._class_sizes():
            raise InputError(
                f"{self.folder.path} holds a run on other data: its tasks have other classes or "
                "sizes; give the same data, or another run_dir"
            )
        parts = dict(state.parts)
        live = parts.pop(LIVE, None)
        self._resume(replace(state, parts=parts))
        self.folder.discard_from(self.task)
        assert self.monitor is not None
        if not state.notes.get("spare_outputs_compete"):  # all its tasks must be scored alike
            self.monitor.owned = None
        if live is not None:
            corrected = self.classifiers["corrected"]
            assert isinstance(corrected, CorrectedClassifier)
            corrected.load_state_dict(live)
            head = corrected.as_head(multi_head=self.settings.scenario == "til")
            self.folder.save_classifiers({"corrected": head})
        if state.notes.get("test_fingerprints") != self._self_check.data[1].of_tasks:
            self._state[TEST_FEATURES] = {}  # CKA can't pair the saved rows with the present ones
        is_reordered = state.notes.get("train_fingerprints") != self._self_check.data[0].of_tasks
        if is_reordered and FEATURES in self._state.get("previous", {}):
            del self._state["previous"]  # its rows can't be paired either

    def _save_task_end(self, parts: dict[str, Weights]) -> None:
        task_states.save(self.folder.path, self.task - 1, self._task_state(parts))

    def _task_state(self, parts: dict[str, Weights]) -> Checkpoint:
        assert self.monitor is not None
        notes = self._notes() | {
            "spare_outputs_compete": self.monitor.owned is not None,
            "class_sizes": self._class_sizes(),
            "train_fingerprints": self._self_check.data[0].of_tasks,
            "test_fingerprints": self._self_check.data[1].of_tasks,
        }
        corrected = self.classifiers.get("corrected")
        if isinstance(corrected, CorrectedClassifier) and corrected.n_labels:
            parts = parts | {LIVE: corrected.state_dict()}
        return Checkpoint(self._state | parts, notes)

    def _class_sizes(self) -> list[list[list[int]]]:
        """Return the task, label and number of samples of each class, for each split."""
        each = (Cells.of(s.labels, s.tasks) for s in (self.stream.train, self.stream.test))
        return [torch.stack([c.tasks, c.labels, c.of_row.bincount()]).tolist() for c in each]

    def _check(self) -> CheckResult:
        self._checked_task, self._found = self.task, self._self_check.run(self.task)
        return self._found

    def _in_training(self) -> Metrics:
        if self._checked_task == self.task:
            self._self_check.check_data()
        else:
            self._check()
        found = self._found
        if found.features_unusable is not None or found.depends_on_batch:
            return {}
        return super()._in_training()

    def _at_task_end(self, seen: Stored | Snapshot) -> Metrics:
        reason = self._check().features_unusable
        if reason is None:
            return super()._at_task_end(seen)
        sizes = self.stream.test.tasks.bincount().tolist()
        accuracy = self._users_accuracy() or self._accuracy_in_our_batches()
        metrics = self.results.add_task(head_only(self._readouts, accuracy, sizes, reason))
        if self.task == self.stream.n_tasks - 1:
            unfitted = Refits(dict.fromkeys(range(self.task), reason), [])
            metrics = self.results.add_parts(metrics, unfitted)
        return metrics

    def _task_snapshot(self, observed: Stored) -> Snapshot:
        snapshot, found = super()._task_snapshot(observed), self._found
        if found.is_random:
            snapshot = replace(snapshot, unpaired=dict.fromkeys(range(self.task), AT_RANDOM))
        if (accuracy := self._users_accuracy()) is None:
            return snapshot
        snapshot = replace(snapshot, head_accuracy=accuracy)
        if not found.depends_on_batch and (found.is_random or self._agrees(snapshot, accuracy)):
            return snapshot
        reason = BY_BATCH if found.depends_on_batch else OWN_CLASSIFIER
        return replace(snapshot, test_predictions=reason, head_weight=reason, train_logits=None)

    def _users_accuracy(self) -> dict[int, float] | None:
        """Return the accuracy that the user gave, or that in their batches if batching matters."""
        if self.given_accuracy is not None or not self._found.depends_on_batch:
            return self.given_accuracy
        assert self.monitor is not None
        test, accuracy = self.stream.test, {}
        for task in range(self.task + 1):
            batches = test.own_batches(task) if isinstance(test, LazySplit) else None
            accuracy[task] = self.monitor.accuracy(batches, self.task) if batches else BY_BATCH
        return accuracy

    def _accuracy_in_our_batches(self) -> dict[int, float]:
        assert self.monitor is not None
        each = {task: self.stream.test.of_task(task) for task in range(self.task + 1)}
        return {task: self.monitor.accuracy(rows, self.task) for task, rows in each.items()}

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
