"""Decoded images, written once and memory-mapped, so that parallel runs share one copy."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap

from nc_extension.data.images import Images, content_digest
from nc_extension.errors import InputError, warn
from nc_extension.files import atomic, locked, read_json, write_json, writing

VERSION = 3
"""The cache's version. Increase it whenever a reader starts to decode differently."""

_ARRAYS = ("train_images", "train_labels", "test_images", "test_labels")
_ABSENT_OR_DAMAGED = (
    *(FileNotFoundError, NotADirectoryError, PermissionError),
    *(EOFError, ValueError, TypeError, SyntaxError, TokenError),
)


def cached(
    root: Path, sources: Iterable[Path | str], options: object, read: Callable[[], Images]
) -> Images:
    """Return the cached result of `read`, calling it only if a source file or option is new.

    A source file that has been changed or moved counts as new. A damaged cache is replaced.
    """
    folder = root / ".cache" / _key(sources, options)
    if images := _load(folder):
        return images
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            alone = stack.enter_context(locked(folder.with_suffix(".lock")))
        except OSError as error:
            warn(f"Can't cache in {folder.parent} ({error}), so every run will decode the images.")
            return _with_digest(read())
        if images := _load(folder):  # another run has written it meanwhile
            return images
        stale = folder.parent.glob(f"{folder.name}.*.partial") if alone else ()  # of a killed run
        for path in (folder, *stale):
            shutil.rmtree(path, ignore_errors=True)
        images = _with_digest(read())
        with suppress(FileNotFoundError):  # the cache was deleted meanwhile
            _write(images, folder)
        return _load(folder) or images


def _load(folder: Path) -> Images | None:
    """Map the cached images into memory, or return None if they are absent or damaged."""
    try:
        arrays: dict[str, Any] = {name: _mapped(folder / f"{name}.npy") for name in _ARRAYS}
        images = Images(**arrays, **read_json(folder / "about.json"))
    except _ABSENT_OR_DAMAGED:
        return None
    return images if images.digest else None


def _mapped(path: Path) -> np.ndarray:
    # Copy-on-write: torch wants writable arrays, and the files must never change.
    array = open_memmap(path, mode="c")
    status, finished = path.stat(), path.with_name("about.json").stat().st_mtime_ns
    if array.offset + array.nbytes != status.st_size or status.st_mtime_ns > finished:
        raise ValueError(f"{path} has changed since it was written")
    return array


def _key(sources: Iterable[Path | str], options: object) -> str:
    """Hash the options, and each source's path, size and times.

    The change time is included because every write updates it, even a write that restores the
    file's size and mtime.
    """
    key, here = hashlib.sha256(repr((VERSION, options)).encode()), str(Path.cwd())
    for source in sources:
        try:
            status = os.stat(source)  # noqa: PTH116  # 100,000 Path objects would take seconds
        except FileNotFoundError:
            raise InputError(f"{source} is missing; restore it") from None
        place = os.path.join(here, source)  # noqa: PTH118
        key.update(repr((place, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return key.hexdigest()[:16]


def _with_digest(images: Images) -> Images:
    return replace(images, digest=content_digest(images))


def _write(images: Images, folder: Path) -> None:
    partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        for name in _ARRAYS:
            with writing(folder), atomic(partial / f"{name}.npy") as file:
                # Given a real file, NumPy writes by itself, and hides why a write has failed.
                np.save(
                    SimpleNamespace(write=file.write), np.ascontiguousarray(getattr(images, name))
                )
        about = {name: value for name, value in vars(images).items() if name not in _ARRAYS}
        write_json(partial / "about.json", about)
        if not folder.exists():  # without locks, another run may have been quicker
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
