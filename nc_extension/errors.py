"""The ways a command ends early, each with its exit status."""

import errno
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NoReturn


class InputError(ValueError):
    """The error that is raised for bad settings, arguments, data or files.

    It is a `ValueError`. Its message is one line that names the cause, and then says what to do.
    The `nc-extension` command prints that line and exits with status 2.
    """

    exit_status = 2


class RunError(RuntimeError):
    """The error that is raised when a run began and could not finish."""

    exit_status = 1


class Interrupted(BaseException):
    """The exception that is raised on SIGINT or SIGTERM.

    It is not a KeyboardInterrupt or a SystemExit, because Mammoth catches and ignores those.
    """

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


NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a full disk, a quota that is used up, and a limit on a file's size."""

TRAINING_MEMORY = (
    "lower --batch_size, --image_size or a sweep's --jobs, or try --precision bf16 or "
    "--grad_checkpointing on"
)
MORE_MEMORY = "free some memory, or use a machine that has more"
_NOTE = "Out of memory: "
_OUT_OF_MEMORY = re.compile(
    "out of memory|can(no|')t allocate memory|not enough memory|ALLOC_FAILED|bad_alloc", re.I
)


def _cause(error: BaseException) -> BaseException:
    """Look behind an `InputError`, since a reader may take a lack of resources for bad input."""
    return (error.__cause__ or error) if isinstance(error, InputError) else error


def _lacks_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError) and not isinstance(error, RunError):
        return bool(_OUT_OF_MEMORY.search(str(error)))
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


@contextmanager
def if_out_of_memory(remedy: str) -> Iterator[None]:
    """Note on a lack of memory in this block what needed the memory, and what to do."""
    try:
        yield
    except Exception as error:
        if _lacks_memory(_cause(error)):
            error.add_note(_NOTE + remedy)
        raise


def explained(error: BaseException, memory_remedy: str = MORE_MEMORY) -> BaseException:
    """Turn a library's error into a `RunError` that says what to do, if the user can avoid it.

    That covers running out of memory or of disk space, and BatchNorm on a batch of one. Any other
    error is returned unchanged. The innermost `if_out_of_memory` overrides `memory_remedy`.
    """
    cause = _cause(error)
    if _lacks_memory(cause):
        notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(_NOTE)]
        size = re.search(r"allocate ([\d.]+ \w+)", str(cause))
        return RunError(
            f"the {'GPU' if re.search('CUDA|CUBLAS|CUDNN|MPS', str(cause)) else 'machine'} ran out "
            f"of memory{f' asking for {size[1]}' if size else ''}; "
            f"{notes[0].removeprefix(_NOTE) if notes else memory_remedy}"
        )
    if isinstance(cause, OSError) and cause.errno in NO_ROOM:
        return RunError(
            f"can't write {cause.filename2 or cause.filename or 'the output'} ({cause.strerror}); "
            "make room there, or choose a folder on another disk"
        )
    if isinstance(error, EXPECTED):
        return error
    if isinstance(error, ValueError) and "more than 1 value per channel" in str(error):
        return RunError(
            "BatchNorm can't train on a batch of one image this small; "
            "give a --batch_size that leaves no last batch of one, or a larger --image_size"
        )
    return error


def one_line(error: BaseException) -> str:
    """Return an error's message as a single line, or its type's name if it has no message."""
    return " ".join(str(explained(error)).split()) or type(error).__name__


def some(names: Iterable[object], count: int = 4) -> str:
    """Quote the first `count` of `names` for a message, and say how many more there are.

    >>> some("abcdef"), some([])
    ("'a', 'b', 'c', 'd' and 2 more", 'nothing')
    """
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - count} more" if len(quoted) > count else ""
    return ", ".join(quoted[:count]) + rest or "nothing"


_warned: set[str] = set()
_warned_in_run: ContextVar[set[str] | None] = ContextVar("warned", default=None)
_is_silenced = ContextVar("is_silenced", default=False)


def warn(text: str) -> None:
    """Print one line on standard error, at most once per command or run."""
    said = _warned_in_run.get()
    said = _warned if said is None else said
    if text not in said and not _is_silenced.get():
        said.add(text)
        print(text, file=sys.stderr, flush=True)


@contextmanager
def silenced() -> Iterator[None]:
    """Within this block, a warning is neither printed nor recorded."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


@contextmanager
def own_warnings(said: set[str] | None = None) -> Iterator[set[str]]:
    """Give a run its own record of warnings, so it also shows those that an earlier run showed.

    If a run consists of several calls, pass each later one the set that the first one yielded.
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
    """Wrap a whole command, so that an expected failure or a signal ends it with one line."""
    raise_on_signals()
    _warned.clear()
    try:
        with own_warnings(_warned):
            yield
    except BaseException as error:
        if isinstance(known := explained(error), EXPECTED):
            exit_with(known)
        raise
