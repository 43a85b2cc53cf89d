"""Messages between the processes of a distributed job that measure the same run.

They go through torch.distributed's store, and not through a collective. So a process that never
attaches is not waited for, no timeout ends a long probe, and a failure reaches whoever is waiting.
"""

import math
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nc_extension.errors import RunError, one_line
from nc_extension.monitor.console import say

PATIENCE = 60.0
"""A process waits this many seconds for rank 0 to open the run, and then opens it itself."""
TOO_LATE = (
    "rank 0 opened the run over a minute after another rank; call torch.distributed.barrier() "
    "just before the monitor opens"
)
PIECE = 2**22
"""A value is stored in pieces of this many bytes, since the store limits their size."""
_opened: Counter[str] = Counter()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_first_process() -> bool:
    return not is_distributed() or dist.get_rank() == 0


@contextmanager
def failure_shared(run_dir: str | Path) -> Iterator[None]:
    """Tell the other processes if this one fails within the block, before it opens the run."""
    try:
        yield
    except Exception as error:
        if is_distributed():
            _note_failure(_store_of(run_dir), one_line(error))
        raise


def _store_of(run_dir: str | Path) -> Any:
    """Return a new part of the store. Every process that opens this folder again gets the same."""
    name = os.path.normpath(str(run_dir))
    _opened[name] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"nc-extension/{attempt}/{_opened[name]}/{name}"
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def _note_failure(store: Any, why: str) -> None:
    store.compare_set("failure", "", f"measuring ended on rank {dist.get_rank()}: {why}")
    store.add("failed", 1)


class Team:
    """The processes that have opened one run folder. One leads, and the others answer it."""

    def __init__(self, run_dir: str) -> None:
        self._store = store = _store_of(run_dir)
        self.rank, self.size, self._n_messages = dist.get_rank(), dist.get_world_size(), 0
        store.add(f"present/{self.rank}", 1)
        if self.rank and not self._wait(lambda: self._has("led"), PATIENCE):
            say(f"Rank 0 has not opened {run_dir}, so another rank writes it.")
        self.leads = int(store.compare_set("leader", "", str(self.rank))) == self.rank
        store.add("led", 1)
        if self.rank == 0 and not self.leads:  # what it logs would be lost
            self.fail(TOO_LATE)
            raise RunError(TOO_LATE)

    def others(self, patience: float = 0) -> list[int]:
        """Return the other ranks that have opened the run, after waiting this long for all."""
        keys = {rank: f"present/{rank}" for rank in range(self.size) if rank != self.rank}
        self._wait(lambda: all(map(self._has, keys.values())), patience)
        return [rank for rank, key in keys.items() if self._has(key)]

    def tell(self, message: Any) -> None:
        """Send the leader's next message to all the others, including any that come later."""
        self.check()
        self._n_messages += 1
        self._put(f"{self._n_messages}", message)

    def listen(self) -> Any:
        """Wait for the leader's next message."""
        self._n_messages += 1
        return self._take(f"{self._n_messages}", n_readers=self.size - 1)

    def answer(self, value: Any) -> None:
        """Answer the leader's latest message."""
        self._put(f"{self._n_messages}/{self.rank}", value)

    def answer_of(self, rank: int, patience: float = math.inf) -> Any:
        """Wait for one rank's answer to the latest message, for at most this many seconds."""
        key = f"{self._n_messages}/{rank}"
        if not self._wait(lambda: self._has(f"{key}:pieces"), patience):
            raise RunError(
                f"rank {rank} has not come to this measurement; call step and end_task on every "
                "rank that attaches"
            )
        return self._take(key, n_readers=1)

    def fail(self, why: str) -> None:
        """End the measuring in every process. Only the first reason is kept."""
        _note_failure(self._store, why)

    def check(self) -> None:
        if self._has("failed"):
            raise RunError(self._store.get("failure").decode())

    def _has(self, counter: str) -> bool:
        """Tell whether a counter has been raised. A store's `check` needs torch 2.3."""
        return self._store.add(counter, 0) > 0

    def _put(self, key: str, value: Any) -> None:
        data = pickle.dumps(value)
        starts = range(0, len(data), PIECE)
        for number, start in enumerate(starts):
            self._store.set(f"{key}:{number}", data[start : start + PIECE])
        self._store.add(f"{key}:pieces", len(starts))

    def _take(self, key: str, n_readers: int) -> Any:
        """Wait for a value and read it. Its last reader deletes it."""
        store = self._store
        self._wait(lambda: self._has(f"{key}:pieces"))
        pieces = [f"{key}:{number}" for number in range(store.add(f"{key}:pieces", 0))]
        data = b"".join(map(store.get, pieces))
        if store.add(f"{key}:readers", 1) == n_readers:
            for used in (*pieces, f"{key}:pieces", f"{key}:readers"):
                store.delete_key(used)
        return pickle.loads(data)

    def _wait(self, has_come: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Wait for something, for at most this long. Raise `RunError` if a process fails."""
        start = time.monotonic()
        while not has_come():
            self.check()
            if (waited := time.monotonic() - start) >= seconds:
                return False
            time.sleep(min(0.001 + waited / 20, 0.2))
        return True
