"""Whole commands with default settings, on one thread: their CPU time and their peak memory."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import Row, synthetic

HERE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Job:
    title: str
    flags: str
    shape: tuple[int, int, int] | None = None
    """The samples, features and classes of its synthetic features, if it reads any."""


FROZEN = "--model frozen --n_tasks 10"
JOBS = {
    "small": (
        Job("a fashion-mnist run", "--preset fashion-mnist"),
        Job("50 tasks of 20 steps", "--backbone mlp --n_tasks 50 --n_iters 20", (10_000, 64, 100)),
    ),
    "large": (Job("a frozen run of 128,000 × 768 × 1,000", FROZEN, (128_000, 768, 1000)),),
    "imagenet": (Job("a frozen run of 1,280,000 × 768 × 1,000", FROZEN, (1_280_000, 768, 1000)),),
}


def compare(section: str, data_root: Path, other: Path | None) -> Iterator[Row]:
    """Run a section's jobs. `other` is another checkout of this project, to run them too."""
    for job in JOBS[section]:
        with tempfile.TemporaryDirectory() as scratch:
            flags = [*job.flags.split(), f"--data_root={data_root}", "--threads=1", "--device=cpu"]
            if job.shape:
                flags.append(f"--data_path={_write_features(Path(scratch), *job.shape)}")
            seconds, memory = _run(HERE, flags, Path(scratch, "here"))
            yield f"{job.title}: time and peak memory", f"{seconds:.0f} s", f"{memory:.2f} GB"
            if other:
                theirs, their_memory = _run(other, flags, Path(scratch, "other"))
                raw = f"{theirs:.0f} s / {seconds:.0f} s, {their_memory:.2f} GB / {memory:.2f} GB"
                yield f"{job.title}: {other.name} / this checkout", f"{theirs / seconds:.2f}×", raw


def _write_features(folder: Path, n: int, d: int, n_classes: int) -> Path:
    arrays: dict[str, np.ndarray] = {}
    for seed, (split, size) in enumerate((("train", n), ("test", max(n // 25, 10 * n_classes)))):
        features, labels = synthetic.features(size, d, n_classes, seed)
        arrays |= {f"{split}_features": features.numpy(), f"{split}_labels": labels.numpy()}
    np.savez(folder / "features.npz", **arrays)  # type: ignore[arg-type]
    return folder / "features.npz"


def _run(checkout: Path, flags: list[str], run_dir: Path) -> tuple[float, float]:
    """Return the command's CPU seconds, with those of its own processes, and its peak GB."""
    # A child inherits its parent's peak memory, so a small process starts the command and counts.
    counter = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9)"
    )
    command = [sys.executable, "-m", "nc_extension", "train", *flags, f"--run_dir={run_dir}"]
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute()), "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", counter, *command], cwd=run_dir.parent, env=environment, text=True
    )
    seconds, memory = map(float, printed.split())
    return seconds, memory
