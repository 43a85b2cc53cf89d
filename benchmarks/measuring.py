"""A run with the paper's probe, and the task ends of a long one, against an earlier release."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import Row
from benchmarks.release import BASELINE, ROOT, Race, row

RUN = """
from nc_extension.hosts import builtin
from nc_extension.readouts import probes

today = sys.modules.get("nc_extension.methods.trainer")
Trainer = (today or builtin).Trainer
timed(Trainer, "end_task")
timed(probes, "paper_probe")
if today:
    from nc_extension.readouts import helpers
    timed(helpers.FitsAhead, "_fitted")
    timed(helpers.Helpers, "_fit")
command(*{words!r})
"""
"""`_fitted` is the run's wait for a helper, and `_fit` is that helper's work."""


def default_run(race: Race, data_root: Path) -> Iterator[Row]:
    words = ["train", "--preset=fashion-mnist", f"--data_root={data_root}", "--device=cpu"]
    for code in (race.baseline, ROOT):  # fills each one's cache of decoded images
        race.times(RUN.format(words=[*words, "--n_iters=1", "--measure=off"]), code)
    yield from _compare(race, "fashion-mnist run", words, "process")
    yield from _compare(race, "the same with --threads 1", [*words, "--threads=1"], "process")


def task_ends(race: Race) -> Iterator[Row]:
    """Time 50 tasks of two classes, with 20 training images per class and 10 steps per task."""
    rng, arrays = np.random.default_rng(0), {}
    means = rng.integers(40, 215, (100, 16, 16, 1))
    for split, count in (("train", 20), ("test", 10)):
        pixels = rng.normal(means.repeat(count, axis=0), 40)
        arrays[f"x_{split}"] = pixels.clip(0, 255).astype(np.uint8)
        arrays[f"y_{split}"] = np.arange(100, dtype=np.uint8).repeat(count)
    np.savez(path := race.scratch / "fifty.npz", allow_pickle=False, **arrays)
    words = ["train", f"--data_path={path}", "--backbone=mlp", "--device=cpu"]
    yield from _compare(race, "50 task ends", [*words, "--n_tasks=50", "--n_iters=10"], "end_task")


def _compare(race: Race, name: str, words: list[str], whole: str) -> Iterator[Row]:
    then, today = race.run(RUN.format(words=[*words, "--probe=paper"]))
    yield row(f"{name}: {BASELINE} / today", then[whole], today[whole])
    # With only one core there is no helper, and the run makes the fits itself.
    waits = today.get("_fitted") or today["paper_probe"]
    fits = today.get("_fit") or today["paper_probe"]
    rest_then = np.subtract(then[whole], then["paper_probe"]).tolist()
    rest_today = np.subtract(today[whole], waits).tolist()
    yield row(f"{name}, apart from the paper's probe: {BASELINE} / today", rest_then, rest_today)
    waited, fitted, total = map(statistics.median, (waits, fits, today[whole]))
    raw = f"{waited:.1f} s of {total:.1f} s, for {fitted:.1f} s of fits"
    yield f"{name}: today's wait for the paper's probe", f"{waited / total:.0%}", raw
