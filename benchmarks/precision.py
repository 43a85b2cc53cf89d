"""Whether training in bfloat16 changes the accuracy of a whole small run."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nc_extension as nc
from benchmarks import Clock, Row
from nc_extension.config import resolve
from nc_extension.errors import silenced
from nc_extension.hosts.builtin import train

PRESET = "fashion-mnist"
READOUTS = ("head_accuracy", "probe_accuracy")


def compare(data_root: Path | None, clock: Clock, n_seeds: int) -> Iterator[Row]:
    if data_root is None:
        yield f"{PRESET} run in bf16", "not measured", "needs real data; give --data_root"
        return
    fp32, bf16 = (
        np.array([_accuracies(precision, seed, data_root, clock) for seed in range(n_seeds)])
        for precision in ("fp32", "bf16")
    )
    for name, mixed, full in zip(READOUTS, bf16.T, fp32.T, strict=True):
        changes = mixed - full
        result = f"{changes.mean():+.2f} ({changes.min():+.2f} to {changes.max():+.2f})"
        raw = f"{mixed.mean():.2f} − {full.mean():.2f}, over {n_seeds} seeds"
        yield f"{PRESET} run, {name}: bf16 − fp32", result, raw


def _accuracies(precision: str, seed: int, data_root: Path, clock: Clock) -> list[float]:
    machine = {"data_root": str(data_root), "device": str(clock.device), "threads": clock.threads}
    with tempfile.TemporaryDirectory() as folder, silenced():
        chosen = {"preset": PRESET, "precision": precision, "seed": seed, "nc_every": 0}
        train(resolve(**chosen, **machine, run_dir=folder))
        return [nc.load_runs(folder)[name].item() for name in READOUTS]
