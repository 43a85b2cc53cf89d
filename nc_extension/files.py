"""Writes that survive a crash or a full disk, file locks, and reading input files only once."""

import errno
import json
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar

from filelock import BaseFileLock, FileLock, Timeout

from nc_extension.errors import NO_ROOM, InputError, warn

P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a write that finds no room, since the system names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            error.filename = str(path)
        raise


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    with writing(path), path.open("ab") as file:
        yield file


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is completely on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def strict(value: Any) -> Any:
    """Replace NaN, which JSON lacks, by None at any depth."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and value != value else value


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(strict(content), indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); restore or delete it") from error


def file_lock(path: Path, timeout: float) -> BaseFileLock:
    """Make a lock that the system releases when its process dies.

    Where there is no such lock, filelock would use a marker file. That outlives a killed run, and
    would keep another node from resuming it.
    """
    return FileLock(path, timeout=timeout, thread_local=False, fallback_to_soft=False)


def acquire(lock: BaseFileLock) -> None:
    """Take the lock, or continue without one if the file system has none, as on some clusters."""
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        warn("This file system has no locks: take care not to start the same run twice at once.")


@contextmanager
def locked(path: Path, waiting: str | None = None) -> Iterator[bool]:
    """Wait for the lock file `path`, printing `waiting` if another process holds it.

    This yields whether the lock is held, which is False on a file system without locks.
    """
    lock = file_lock(path, timeout=0 if waiting else -1)
    try:
        acquire(lock)
    except Timeout:
        warn(str(waiting))
        lock.timeout = -1
        acquire(lock)
    try:
        yield lock.is_locked
    finally:
        lock.release()


_memory: ContextVar[dict[Hashable, Any] | None] = ContextVar("memory", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Assume that input files don't change in this block, so `remembered` functions run once."""
    outer = _memory.get()
    token = _memory.set({} if outer is None else outer)
    try:
        yield
    finally:
        _memory.reset(token)


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """Cache a function's results, other than None, while a `remembering` block is active."""

    @wraps(function)
    def recall(*args: P.args, **kwargs: P.kwargs) -> T:
        if (memory := _memory.get()) is None:
            return function(*args, **kwargs)
        key = (function, args, tuple(kwargs.items()))
        if memory.get(key) is None:  # what was absent may have been downloaded since
            memory[key] = function(*args, **kwargs)
        return memory[key]

    return recall
