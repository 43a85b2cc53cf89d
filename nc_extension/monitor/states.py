"""Where a recorder keeps a run's state. A state is a `Checkpoint`, whichever files hold it."""

from dataclasses import dataclass, replace
from typing import Any

from nc_extension.errors import InputError
from nc_extension.monitor.console import say
from nc_extension.monitor.subject import Subject
from nc_extension.monitor.team import is_first_process
from nc_extension.store import states
from nc_extension.store.checkpoint import NET, Checkpoint
from nc_extension.store.run_folder import RunFolder


@dataclass
class States:
    """Keeps no state, so an unfinished run starts again."""

    folder: RunFolder

    def to_resume(self, about: dict[str, Any], test_sizes: list[int]) -> Checkpoint | None:
        """Return the state to resume from, or else prepare the folder for a new start.

        `about` holds the facts that config.json records of the present attempt, and `test_sizes`
        the number of test samples in each task.
        """
        if self.folder.summary is not None:
            model = self.folder.identity.settings["model"]
            say(f"{model} can't be resumed, so its unfinished run is restarting.")
        self.folder.start_over()
        return None

    def resumed(self, task: int) -> None:
        """Note that the run has gone back to this task."""

    def save(self, state: Checkpoint) -> None:
        """Keep the state of a task's end, or of a moment within a task."""


@dataclass
class LatestWeights(States):
    """Keeps the latest state and weights of someone else's model, which are too few to resume."""

    subject: Subject

    def save(self, state: Checkpoint) -> None:
        parts = state.parts | {NET: self.subject.backbone.state_dict()}
        replace(state, parts=parts).save(self.folder.checkpoint)


class LatestState(LatestWeights):
    """Keeps the latest state of one of our methods, and resumes from it."""

    def to_resume(self, about: dict[str, Any], test_sizes: list[int]) -> Checkpoint | None:
        if self.folder.checkpoint.exists():
            return states.read_latest(self.folder.path, test_sizes)
        self.folder.start_over()
        return None


@dataclass
class StateOfEachTask(States):
    """Keeps the state after every task, since the user decides where their own loop resumes."""

    start_task: int | None

    def __post_init__(self) -> None:
        if is_first_process():  # the others may have no access to the folder
            self._check_start()

    def _check_start(self) -> None:
        path, start = self.folder.path, self.start_task
        if start and start > (ended := states.n_ended(path)):
            raise InputError(
                f"start_task is {start}, but only {ended} of the tasks in {path} have ended; give "
                f"a start_task of at most {ended}, or the folder that holds the earlier run's "
                "results"
            )

    def to_resume(self, about: dict[str, Any], test_sizes: list[int]) -> Checkpoint | None:
        folder = self.folder
        if self.start_task:
            self._check_start()
            return states.read_after(folder.path, self.start_task, test_sizes)
        if place := folder.move_aside(about):
            say(
                f"{folder.path} held the results of an unfinished run, which are now in {place}. "
                "To continue that run, give attach that folder as run_dir, with start_task."
            )
        folder.discard_from(0)
        folder.open_logs()
        return None

    def resumed(self, task: int) -> None:
        self.folder.discard_from(task)
        self.start_task = task

    def save(self, state: Checkpoint) -> None:
        states.save_after(self.folder.path, state.notes["task"] - 1, state)
        self.start_task = state.notes["task"]  # the run may be opened again
