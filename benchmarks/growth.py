"""How each feature's time grows with ten times the samples, the classes, the tasks or the width."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import nc_extension as nc
from benchmarks import Clock, Row, synthetic
from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.errors import silenced
from nc_extension.report.build import begin_report

Data = tuple[Tensor, Tensor, Tensor]
N_RANDOM = 1000
"""A tenth of RanPAC's random features, whose number would hide every other cost."""


@dataclass(frozen=True)
class Size:
    samples: int = 4000
    classes: int = 20
    tasks: int = 2
    width: int = 64


class Job:
    """Features of one size, and everything that can be done with them."""

    def __init__(self, size: Size, folder: Path) -> None:
        self.size, self.folder = size, folder
        self.train, self.test = self._data(size.samples, 2), self._data(size.samples // 4, 3)
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(size.width, size.width), nn.ReLU())
        self.model.append(nn.Linear(size.width, size.classes))

    def work(self) -> dict[str, Callable[[], object]]:
        """Return what is timed. The report reads the run that `attach` has written."""
        whole = {"attach": self.attach, "report": self.report, "analyze": self.analyze}
        each = {name: partial(self.classify, name) for name in CLASSIFIERS}
        return {**whole, "compare": self.compare, **each}

    def attach(self) -> None:
        with nc.attach(self.model, "2", self.train, self.test, self.folder / "run") as monitor:
            for task in range(self.size.tasks):
                monitor.end_task(self._stored(task))

    def report(self) -> None:
        begin_report(self.folder).add_figures()

    def analyze(self) -> None:
        last, parts = self.size.tasks - 1, ("features", "labels", "tasks")
        arrays = {f"train_{name}": value for name, value in zip(parts, self.train, strict=True)}
        arrays |= {f"test_{name}": value for name, value in zip(parts, self.test, strict=True)}
        nc.analyze(**arrays, observed=self._stored(last) | (self.train[2] == last))  # type: ignore[arg-type]

    def compare(self) -> None:
        after = copy.deepcopy(self.model)
        for weight in after.parameters():
            weight.data += 0.3 * weight.std().item() * torch.randn_like(weight)
        nc.compare(self.model, after, self.train[0])

    def classify(self, name: str) -> None:
        """Learn every task while the features drift, and then score the test samples."""
        (x, y, tasks), classifier = self.train, CLASSIFIERS[name].make()
        if name == "ranpac":
            classifier = nc.RandomProjectionClassifier(n_random=N_RANDOM)
        for task in range(self.size.tasks):
            own = x[tasks == task]
            previous = own.roll(task - 1, 1) if task else None
            classifier.update(own.roll(task, 1), y[tasks == task], previous)
        classifier(self.test[0])

    def _data(self, n: int, seed: int) -> Data:
        features, labels = synthetic.features(n, self.size.width, self.size.classes, seed)
        return features, labels, labels * self.size.tasks // self.size.classes

    def _stored(self, task: int) -> Tensor:
        return (self.train[2] < task) & (torch.arange(self.size.samples) < self.size.samples // 10)


def compare(clock: Clock) -> Iterator[Row]:
    usual = Size()
    _seconds(replace(usual, samples=400), clock)  # to warm up
    at_first = _seconds(usual, clock)
    larger = {
        each.name: _seconds(replace(usual, **{each.name: 10 * getattr(usual, each.name)}), clock)
        for each in fields(usual)
    }
    for name, seconds in at_first.items():
        ratios = ", ".join(f"{way} {own[name] / seconds:.1f}×" for way, own in larger.items())
        yield f"{name}: time with ten times as many / at the usual size", ratios, f"{seconds:.2f} s"


def _seconds(size: Size, clock: Clock) -> dict[str, float]:
    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as scratch, silenced():
        work = Job(size, Path(scratch)).work()
        for function in work.values():
            with clock.timing(seconds):
                function()
    return dict(zip(work, seconds, strict=True))
