"""The ways a command ends early, each with its exit status."""

import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NoReturn


class InputError(ValueError):
    """Bad settings or files. The message is one line: the cause, then the mend."""

    exit_status = 2


class RunError(RuntimeError):
    """A run that began and could not finish."""

    exit_status = 1


class Interrupted(BaseException):
    """SIGINT or SIGTERM. Not a KeyboardInterrupt or SystemExit, which Mammoth swallows."""

    def __init__(self, number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(number).name}")
        self.exit_status = 128 + number


def raise_on_signals() -> None:
    """Turn SIGINT and SIGTERM into `Interrupted`."""

    def interrupt(number: int, _frame: FrameType | None) -> None:
        raise Interrupted(number)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)


EXPECTED = (InputError, RunError, Interrupted, OSError)
"""Failures that one line explains. Anything else is a bug, and keeps its traceback."""


_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


def explained(error: BaseException) -> BaseException:
    """A `RunError` with the mend, if this is a library's failure that the user can mend."""
    if isinstance(error, EXPECTED):
        return error
    text = str(error)
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(text)
    ):
        size = re.search(r"allocate ([\d.]+ \w+)", text)
        return RunError(
            f"the {'GPU' if re.search('CUDA|CUBLAS|CUDNN|MPS', text) else 'machine'} ran out of "
            f"memory{f' asking for {size[1]}' if size else ''}; lower --batch_size, --image_size "
            "or a sweep's --jobs, or try --precision bf16 or --grad_checkpointing on"
        )
    if isinstance(error, ValueError) and "more than 1 value per channel" in text:
        return RunError(
            "BatchNorm can't train on a batch of one image this small; "
            "give a --batch_size that leaves no last batch of one, or a larger --image_size"
        )
    return error


def one_line(error: BaseException) -> str:
    return " ".join(str(explained(error)).split()) or type(error).__name__


def some(names: Iterable[object], count: int = 4) -> str:
    """The first few of `names`, for a message.

    >>> some("abcdef"), some([])
    ("'a', 'b', 'c', 'd' and 2 more", 'nothing')
    """
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - count} more" if len(quoted) > count else ""
    return ", ".join(quoted[:count]) + rest or "nothing"


_warned: set[str] = set()
_warned_in_run: ContextVar[set[str] | None] = ContextVar("warned", default=None)


def warn(text: str) -> None:
    """One line on standard error, once in a command or run."""
    said = _warned_in_run.get()
    said = _warned if said is None else said
    if text not in said:
        said.add(text)
        print(text, file=sys.stderr, flush=True)


@contextmanager
def own_warnings(said: set[str] | None = None) -> Iterator[set[str]]:
    """Around a run, so that it also shows the warnings that an earlier run has shown.

    A run that is made of several calls gives each of them what the first one yielded.
    """
    choices = (said, _warned_in_run.get(), set[str]())
    chosen = next(choice for choice in choices if choice is not None)
    token = _warned_in_run.set(chosen)
    try:
        yield chosen
    finally:
        _warned_in_run.reset(token)


def exit_with(error: BaseException) -> NoReturn:
    print(f"nc-extension: {one_line(error)}", file=sys.stderr)
    sys.exit(getattr(error, "exit_status", 1))


@contextmanager
def report_errors() -> Iterator[None]:
    """Around a whole command: an expected failure or a signal ends it with one line."""
    raise_on_signals()
    _warned.clear()
    try:
        with own_warnings(_warned):
            yield
    except BaseException as error:
        if isinstance(known := explained(error), EXPECTED):
            exit_with(known)
        raise
