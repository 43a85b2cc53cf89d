"""What the integrations share: a monitor that opens and closes itself, and a run's folder name."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import nn

from nc_extension.errors import InputError, one_line
from nc_extension.files import write_json
from nc_extension.hosts.arguments import NOT_GUESSED, refuse_unknown_keywords, settings_of
from nc_extension.hosts.attached import AttachedMonitor, attach
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.inputs.buffers import GivenBuffer
from nc_extension.monitor.console import say
from nc_extension.monitor.team import is_first_process
from nc_extension.store.results import Results
from nc_extension.store.stored import read_config, says_complete

_SAME_RUN = ("start_task", "wandb_project")
"""These options don't change the results, so they don't change the folder's name."""
_NOT_OF_TRAINING = ("device", "num_workers", "eval_mb_size", "eval_every", "peval_mode", "seed")


class ToolboxRun:
    """One measured run in another toolbox.

    If measuring fails in any way, one line says why, the run is marked as failed, and the toolbox's
    training continues.
    """

    OPENS_BEFORE_TRAINING = True

    def __init__(self, run_dir: str | Path, options: Mapping[str, Any]) -> None:
        """Check `options`, the user's keywords for `attach`, and refuse a complete `run_dir`."""
        refuse_unknown_keywords(options, also=signature(attach).parameters)
        self.path = Path(run_dir).expanduser().absolute()
        if says_complete(self.path):
            raise InputError(f"{run_dir} holds a complete run; give another folder")
        self.run_dir, self.options = run_dir, dict(options)
        self.monitor: AttachedMonitor | None = None
        """The monitor, once the first task has begun. For PyCIL and PILOT, once it has ended."""
        self.is_over = self.has_failed = False
        self._cleanup = ExitStack()
        self._unopened: Callable[[], LocatedFolder] | None = None

    @property
    def results(self) -> dict[str, Any]:
        """The accuracy matrices and the forgetting so far, as in `summary.json`."""
        if self.monitor is None:
            raise InputError("nothing has been measured yet; train a task first")
        return self.monitor.results

    def open(
        self, model: nn.Module, train: Sequence[Any], test: Sequence[Any], **found: Any
    ) -> None:
        """Start the monitor with the keywords `found` in the toolbox. The user's options win."""
        options: dict[str, Any] = {"head": None} | found | self.options
        options["tags"] = {**found.get("tags", {}), **(self.options.get("tags") or {})}
        if "buffer_percent" in self.options:
            options.pop("buffer_size", None)
        self._unopened = partial(_folder_of, self.run_dir, model, len(train), options)
        monitor = attach(model, train=train, test=test, run_dir=self.run_dir, **options)
        monitor._sees_start = self.OPENS_BEFORE_TRAINING
        self.monitor = self._cleanup.enter_context(monitor)

    def set_further_tags(self, tags: Mapping[str, Any], **more: Any) -> None:
        """Record hyperparameters that tell runs apart in a report, but are not known at the start.

        They are no part of the run's identity, so a resumed run may have other ones. `more` are
        further keys for config.json.
        """
        if self.monitor and not self.monitor._writes:
            return
        config = read_config(self.path)
        settings = config["settings"]
        new = {name: value for name, value in tags.items() if settings.get(name) != value}
        settings["tags"] = new | config["identity"].get("tags", {}) or None
        write_json(self.path / "config.json", config | more)

    def step(self, model: nn.Module, buffer: GivenBuffer) -> None:
        """Record one optimiser step of `model`, if the run is open."""
        if self.monitor and not self.is_over:
            with self.failing_alone():
                self.monitor.replace_model(model)
                self.monitor.step(buffer)

    def end_task(
        self, model: nn.Module, buffer: GivenBuffer, accuracy: Sequence[float] | None = None
    ) -> None:
        """Measure the task that has just been learned, and close the run after the last task."""
        if self.monitor and not self.is_over:
            with self.failing_alone():
                self.monitor.replace_model(model)
                self.monitor.end_task(buffer, accuracy=accuracy)
                if self.monitor.finished:
                    self.close()

    def close(self, error: BaseException | None = None) -> None:
        """Close the run folder, and restore the toolbox's methods that were wrapped."""
        self.is_over = True
        if error is None:
            self._cleanup.close()
        else:
            self._cleanup.__exit__(type(error), error, None)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Until the run closes, call `around(method, ...)` in place of one object's method.

        The class is patched, since a toolbox may copy the object with all its attributes.
        """
        original = getattr(type(owner), name)

        @wraps(original)
        def wrapped(instance: object, *arguments: Any, **keywords: Any) -> Any:
            method = original.__get__(instance)
            if instance is owner and not self.is_over:
                return around(method, *arguments, **keywords)
            return method(*arguments, **keywords)

        self._cleanup.enter_context(patch.object(type(owner), name, wrapped))

    @contextmanager
    def failing_alone(self, *, before_training: bool = False) -> Iterator[None]:
        """Let an error in this block end the measuring, and not the toolbox's training.

        With `before_training`, bad input is refused instead, since no work is lost yet.
        """
        try:
            yield
        except Exception as error:  # the user's model, the toolbox and the machine can all fail
            if before_training and isinstance(error, InputError):
                raise
            self.has_failed = True
            say(
                f"nc-extension can't measure this run: {one_line(error)}. Training continues, and "
                f"{self.run_dir} counts as failed."
            )
            with suppress(Exception):  # a full disk, say, can also keep the run from being marked
                self.close(error)
                if self.monitor is None and self._unopened is not None and is_first_process():
                    _mark_as_failed(self._unopened(), error)


def _folder_of(
    run_dir: str | Path, model: nn.Module, n_tasks: int, options: Mapping[str, Any]
) -> LocatedFolder:
    """Return the folder that `attach` makes of these options, without reading any data."""
    settings = {k: v for k, v in options.items() if k not in signature(attach).parameters}
    about = {"model": options.get("name", "own_loop"), "backbone": type(model).__name__}
    given = about | {"dataset": "own"} | settings
    chosen = settings_of(given, n_tasks, run_dir, options.get("layers", ()), options["tags"])
    return LocatedFolder(chosen, unknown=NOT_GUESSED - settings.keys())


def _mark_as_failed(folder: LocatedFolder, error: Exception) -> None:
    if folder.summary is None:  # an earlier attempt's results stay as they are
        folder.claim({"host": "attached", "n_train": 0, "class_order": [], "class_names": []})
        folder.close(Results({}), one_line(error))


@contextmanager
def closing_all() -> Iterator[list[ToolboxRun]]:
    """Yield a list to add runs to. Any that is unfinished at the end is marked as failed."""
    runs: list[ToolboxRun] = []
    failure = None
    try:
        yield runs
    except BaseException as error:
        failure = error
        raise
    finally:
        for run in reversed(runs):
            run.close(failure)


def plain_values(values: Mapping[str, Any], leave_out: Sequence[str]) -> dict[str, Any]:
    """Pick the hyperparameters that can be tags: numbers, text, switches and lists of those."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 1e308)

    return {key: value for key, value in values.items() if is_plain(value) and key not in leave_out}


def constructor_values(owner: object) -> dict[str, Any]:
    """Pick the arguments of an object's constructor that it keeps, itself or in a helper."""
    constructors: list[Any] = [vars(kind).get("__init__") for kind in type(owner).__mro__]
    names = [name for own in constructors if own for name in signature(own).parameters]
    helpers = [value for value in vars(owner).values() if not isinstance(value, nn.Module)]
    kept = {k: v for own in (*helpers, owner) for k, v in getattr(own, "__dict__", {}).items()}
    return plain_values({name: kept.get(name) for name in names}, _NOT_OF_TRAINING)


def folder_for(parent: str | Path, about: Mapping[str, Any], options: Mapping[str, Any]) -> Path:
    """Name a run's folder by its method, data and seed, with a hash of all its settings."""
    about = {**about, **plain_values(options, leave_out=_SAME_RUN), "own": options.get("tags")}
    digest = hashlib.sha256(json.dumps(about, sort_keys=True, default=str).encode()).hexdigest()
    words = f"{about['name']}-{about['dataset']}-seed{about.get('seed')}-{digest[:8]}"
    return Path(parent, re.sub(r"[^\w.-]", "_", words))
