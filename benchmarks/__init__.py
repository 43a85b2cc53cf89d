"""Speed and memory, as ratios within one run. docs/performance.md has the method and figures."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

Row = tuple[str, str, str]
"""What was compared, the result, and the raw figures behind it."""


@dataclass(frozen=True)
class Clock:
    device: torch.device
    cpu_time: bool = False
    """Count this process's CPU time on one thread, so that other work matters far less."""

    @property
    def threads(self) -> int | None:
        return 1 if self.cpu_time else None

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.process_time() if self.cpu_time else time.perf_counter()

    @contextmanager
    def timing(self, seconds: list[float]) -> Iterator[None]:
        start = self.now()
        yield
        seconds.append(self.now() - start)


def peak_memory(device: torch.device) -> float:
    """Return the peak memory in GB of a GPU's tensors, or else of this process (on Linux)."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    # getrusage would count the peak of its parent too.
    fields = Path("/proc/self/status").read_text().split()
    return int(fields[fields.index("VmHWM:") + 1]) * 1024 / 1e9


def ratio(slow: Sequence[float], fast: Sequence[float]) -> str:
    """Format the median of the ratios of paired rounds, and their range."""
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
