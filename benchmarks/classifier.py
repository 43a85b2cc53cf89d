"""Time and peak memory of the corrected classifier, for 1,000 classes of 768 features."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks import Clock, Row, peak_memory
from nc_extension.classifiers.corrected import CorrectedClassifier

N_CLASSES, N_FEATURES, PER_CLASS, STORED = 1000, 768, 100, 5


@dataclass(frozen=True)
class Measured:
    seconds: list[float]
    """The time of each task's end."""
    memory: float
    accuracy: float


def compare(clock: Clock) -> Iterator[Row]:
    """Measure each case in its own process, so that their peak memories are separate."""
    cases = ((10, "recipe 1"), (10, "recipe 2"), (2, "recipe 1"), (1, "recipe 1"))
    for n_tasks, form in cases:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found = pool.apply(_measure, (n_tasks, form, clock))
        name = f"CorrectedClassifier, {form}"
        title = f"{name}, {N_CLASSES:,} × {N_FEATURES} in {n_tasks} task(s)"
        ends = ", ".join(f"{seconds:.1f}" for seconds in found.seconds)
        result = f"{found.seconds[-1]:.1f} s, {found.memory:.2f} GB"
        raw = f"each end: {ends} s; accuracy {found.accuracy:.1f}%"
        yield f"{title}: the last task's end, and peak memory", result, raw
        if n_tasks == 10:
            half, whole = found.seconds[4], found.seconds[9]
            raw = f"{whole:.1f} s / {half:.1f} s"
            yield f"{name}: a task's end at 1,000 classes / at 500", f"{whole / half:.1f}×", raw


def _measure(n_tasks: int, form: str, clock: Clock) -> Measured:
    threadpool_limits(clock.threads)
    torch.manual_seed(0)
    means = 0.2 * torch.randn(N_CLASSES, N_FEATURES)
    classifier = CorrectedClassifier(N_FEATURES, recipe=2 if form == "recipe 2" else 1)

    def features(labels: Tensor) -> Tensor:
        return torch.randn(len(labels), N_FEATURES).add_(means[labels]).to(clock.device)

    seconds: list[float] = []
    for task, new in enumerate(torch.arange(N_CLASSES).chunk(n_tasks)):
        labels = torch.cat([torch.arange(int(new[0])).repeat(STORED), new.repeat(PER_CLASS)])
        current = features(labels)
        # Each task moves the features on by one place, which loses every class if it is missed.
        previous = current.roll(task - 1, 1) if task else None
        current = current.roll(task, 1)
        with clock.timing(seconds):
            classifier.update(current, labels, previous)
    labels = torch.arange(N_CLASSES).repeat(5)
    predicted = classifier(features(labels).roll(n_tasks - 1, 1)).argmax(1).cpu()
    accuracy = 100 * float((predicted == labels).double().mean())
    return Measured(seconds, peak_memory(clock.device), accuracy)
