"""Progress on standard error. A step that takes a moment shows none."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

from tqdm import tqdm

NOTICEABLE = 2.0
"""A step is announced once it has run for this many seconds."""


@contextmanager
def step(what: str) -> Iterator[None]:
    announcement = Timer(NOTICEABLE, tqdm.write, [f"{what}...", sys.stderr])
    announcement.start()
    try:
        yield
    finally:
        announcement.cancel()
