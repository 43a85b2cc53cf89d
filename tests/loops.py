"""A small problem with three tasks, and the ways in which tests of untidy loops measure it."""

import copy
from functools import cache
from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from nc_extension import attach
from nc_extension.measure.values import Undefined

RNG = torch.Generator().manual_seed(0)
LABELS = torch.arange(6).repeat_interleave(20)
TASKS = LABELS // 2
MEANS = 1.5 * torch.randn(6, 5, generator=RNG)
TRAIN, TEST = ((MEANS[LABELS] + torch.randn(120, 5, generator=RNG), LABELS, TASKS) for _ in "ab")
STORED = [0, 1, 2, 20, 21, 22, 40, 41, 60, 61]
FOLDERS = (f"run{number}" for number in count())


def fitted(model, x=TRAIN[0], y=LABELS):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def net(*middle, head=None):
    """A trained model, whose head is its last module."""
    torch.manual_seed(0)
    return fitted(nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), head or nn.Linear(8, 6)))


_plain = cache(net)


def plain():
    """A copy of `net()`, which is trained only once."""
    return copy.deepcopy(_plain())


@pytest.fixture
def no_probe(monkeypatch, no_pictures):
    """Fitting probes takes half of a short run's time."""
    monkeypatch.setattr("nc_extension.readouts.probes.converged_probe", lambda *_: Undefined("off"))
    monkeypatch.setattr("nc_extension.monitor.task_end.pictures_of", lambda _: {})


def datasets(data):
    x, y, tasks = data
    return [TensorDataset(x[tasks == task], y[tasks == task]) for task in range(3)]


def measured(model=None, train=TRAIN, test=TEST, buffer=STORED, **options):
    """Return the last task's metrics, for a model that does not change."""
    model = plain() if model is None else model
    options = {"run_dir": next(FOLDERS), "head": None, "probe": "converged"} | options
    with attach(model, train=train, test=test, **options) as monitor:
        monitor.end_task()
        monitor.end_task()
        return monitor.end_task(buffer)


def accuracy(model, batches):
    with torch.no_grad():
        hits = torch.cat([model.eval()(x).argmax(1) == y for x, y in batches])
    return 100 * float(hits.double().mean())
