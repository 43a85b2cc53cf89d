"""What measuring and correcting cost, beside the work that they can't avoid."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import Clock, Row, ratio
from nc_extension.config import resolve
from nc_extension.hosts.setup import Setup
from nc_extension.methods.trainer import Trainer
from nc_extension.monitor.earlier import ObservedFeatures
from nc_extension.readouts import classifiers
from nc_extension.readouts.base import Context, Inputs


def compare(root: Path, clock: Clock, rounds: int) -> Iterator[Row]:
    """Run both comparisons. Each begins with a warm-up round, which is not counted."""
    device = clock.device

    def last_task(**settings: Any) -> Trainer:
        settings |= {"run_dir": str(root / "unused"), "threads": clock.threads}
        setup = Setup.load(resolve(data_root=str(root), device=str(device), **settings))
        run = setup.trainer(setup.network())
        run.recorder.task = setup.stream.n_tasks - 1
        return run

    # A CPU needs minutes for the uncapped forward passes. The cap only raises the ratio.
    yield _statistics(
        last_task(preset="cifar100", nc_samples=5 if device.type == "cpu" else None), clock, rounds
    )
    yield _correction(last_task(preset="cifar100-cpu", corrected_head=True), clock, rounds)


def _statistics(run: Trainer, clock: Clock, rounds: int) -> Row:
    inside: list[float] = []
    run.method.net.register_forward_pre_hook(lambda *_: inside.append(-clock.now()))
    run.method.net.register_forward_hook(lambda *_: inside.append(clock.now()))
    totals, forwards = [], []
    for _ in range(1 + rounds):
        inside.clear()
        start = clock.now()
        run.recorder._in_training()
        totals.append(clock.now() - start)
        forwards.append(sum(inside))
    totals, forwards = totals[1:], forwards[1:]
    raw = f"{statistics.median(totals):.2f} s / {statistics.median(forwards):.2f} s"
    return "resnet18 in-training statistics / their forward passes", ratio(totals, forwards), raw


def _correction(run: Trainer, clock: Clock, rounds: int) -> Row:
    """Time the updates on all five tasks against their training, of which a fifteenth is run."""
    method, monitor = run.method, run.monitor
    updates, training = [0.0] * (1 + rounds), [0.0] * (1 + rounds)
    for turn in range(1 + rounds):
        state: dict[str, Any] = {}
        for task in range(method.stream.n_tasks if turn else 2):
            method.begin_task(task)
            start = clock.now()
            for index in range(method.steps_per_task // 15):
                method.step(index)
            training[turn] += 15 * (clock.now() - start)
            train = monitor.samples(torch.ones(len(method.stream.train), dtype=torch.bool), task)
            middle = clock.now()  # a run has read those features already
            observed = monitor.observed(task, method.buffer.during(task))
            assert isinstance(observed, torch.Tensor)
            context = Context("cil", task, "converged", method.device, state=state)
            features = ObservedFeatures(monitor, task, observed, train, rebuilds=True)
            inputs = Inputs(features.now, features.earlier, features.remembered, None, {})
            classifiers.fit("corrected", context, inputs)
            updates[turn] += clock.now() - middle
    updates, training = updates[1:], training[1:]
    raw = f"{statistics.median(updates):.1f} s / {statistics.median(training):.0f} s"
    return "cifar100-cpu corrected head / training", ratio(updates, training), raw
