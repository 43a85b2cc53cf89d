"""What the integrations share: a monitor that opens and closes itself, and a run's folder name."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import nn

from nc_extension.errors import InputError, RunError, one_line
from nc_extension.hosts.arguments import refuse_unknown_keywords
from nc_extension.hosts.attached import AttachedMonitor, attach
from nc_extension.inputs.buffers import GivenBuffer
from nc_extension.monitor.console import say
from nc_extension.store.stored import says_complete

_SAME_RUN = ("start_task", "wandb_project")
"""These options don't change the results, so they don't change the folder's name."""


class ToolboxRun:
    """One measured run in another toolbox.

    If the method can't be measured, one line says why, the run is marked as failed, and the
    toolbox's training continues.
    """

    def __init__(self, run_dir: str | Path, options: Mapping[str, Any]) -> None:
        """Check `options`, the user's keywords for `attach`, and refuse a complete `run_dir`."""
        refuse_unknown_keywords(options, also=signature(attach).parameters)
        if says_complete(Path(run_dir).expanduser()):
            raise InputError(f"{run_dir} holds a complete run; give another folder")
        self.run_dir, self.options = run_dir, dict(options)
        self.monitor: AttachedMonitor | None = None
        """The monitor, once the first task has begun. For PyCIL and PILOT, once it has ended."""
        self.is_over = False
        self._cleanup = ExitStack()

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
        monitor = attach(model, train=train, test=test, run_dir=self.run_dir, **options)
        self.monitor = self._cleanup.enter_context(monitor)

    def step(self, model: nn.Module, buffer: GivenBuffer) -> None:
        """Record one optimiser step of `model`, if the run is open."""
        if self.monitor and not self.is_over:
            with self._stopping_if_unreadable():
                self.monitor.replace_model(model)
                self.monitor.step(buffer)

    def end_task(
        self, model: nn.Module, buffer: GivenBuffer, accuracy: Sequence[float] | None = None
    ) -> None:
        """Measure the task that has just been learned, and close the run after the last task."""
        if self.monitor and not self.is_over:
            with self._stopping_if_unreadable():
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
    def _stopping_if_unreadable(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            say(
                f"nc-extension can't measure this method: {one_line(error)}. Training continues, "
                f"and {self.run_dir} is marked as failed. See docs/integrations.md."
            )
            self.close(error)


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


def folder_for(parent: str | Path, about: Mapping[str, Any], options: Mapping[str, Any]) -> Path:
    """Name a run's folder by its method, data and seed, with a hash of all its settings."""
    about = {**about, **plain_values(options, leave_out=_SAME_RUN), "own": options.get("tags")}
    digest = hashlib.sha256(json.dumps(about, sort_keys=True, default=str).encode()).hexdigest()
    words = f"{about['name']}-{about['dataset']}-seed{about.get('seed')}-{digest[:8]}"
    return Path(parent, re.sub(r"[^\w.-]", "_", words))
