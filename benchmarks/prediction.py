"""The memory that each classifier needs to score 100,000 rows, beyond its input and its output."""

import ctypes
import multiprocessing
from collections.abc import Iterator
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks import Clock, Row, peak_memory, synthetic
from nc_extension.config.classifiers import CLASSIFIERS

N_ROWS, N_FEATURES, N_CLASSES = 100_000, 256, 100


def compare(clock: Clock) -> Iterator[Row]:
    for name in CLASSIFIERS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, memory = pool.apply(_measure, (name, clock))
        title = f"{name}, {N_ROWS:,} × {N_FEATURES} × {N_CLASSES}: further memory to predict"
        yield title, f"{memory:.2f} GB", f"{seconds:.1f} s"


def _measure(name: str, clock: Clock) -> tuple[float, float]:
    threadpool_limits(clock.threads)
    features, labels = synthetic.features(N_ROWS, N_FEATURES, N_CLASSES)
    classifier, cpu = CLASSIFIERS[name].make(), torch.device("cpu")
    classifier.update(features[:2000], labels[:2000])
    ctypes.CDLL(None).malloc_trim(0)  # freed memory would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    before, seconds = peak_memory(cpu), list[float]()
    with clock.timing(seconds):
        scores = classifier(features)
    return seconds[0], max(peak_memory(cpu) - before - scores.nbytes / 1e9, 0)
