"""A preset's whole run: how long it takes, and how much of that is measuring."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks import Clock, Row
from nc_extension.config import resolve
from nc_extension.hosts.setup import Setup
from nc_extension.monitor import task_end
from nc_extension.readouts.refits import refit_probes

STEPS = 201
"""The steps per task of a shortened run, which is enough to take the statistics twice."""


def compare(preset: str, root: Path, clock: Clock, *, shortened: bool) -> Iterator[Row]:
    """Time a run. If it is shortened, all but its task ends is scaled up to the preset's steps."""
    device, threads = str(clock.device), clock.threads
    setup = Setup.load(resolve(preset=preset, data_root=str(root), device=device, threads=threads))
    full = setup.settings.steps_per_task(len(setup.stream.train.of_task(0)))
    steps = min(STEPS, full) if shortened else full
    _timed(setup, clock, n_iters=3, nc_every=2, warm_up=True)
    refits: list[float] = []
    with patch.object(task_end, "refit_probes", clock.timing(refits)(refit_probes)):
        training, statistics, ends = _timed(setup, clock, steps, setup.settings.nc_every)
    training, statistics = (seconds * full / steps for seconds in (training, statistics))
    total = training + statistics + ends
    name = f"{preset} run" + (f", projected from {steps} steps per task" if steps < full else "")
    yield f"{name}: time", f"{total / 60:.1f} minutes", f"{training:.0f} s of it are steps"
    raw = f"{statistics:.0f} s during training, {ends:.0f} s at task ends"
    yield f"{name}: measuring's share", f"{(statistics + ends) / total:.0%}", raw
    fits, rest = sum(refits), total - sum(refits)
    raw = f"{fits:.1f} s / {rest:.0f} s, or {fits / (rest - statistics):.1%} with --nc_every 0"
    yield f"{name}: the three parts' probe fits / the rest", f"{fits / rest:.1%}", raw


def _timed(
    setup: Setup, clock: Clock, n_iters: int, nc_every: int, *, warm_up: bool = False
) -> tuple[float, float, float]:
    """Return the seconds spent on steps, on the statistics between them, and on task ends."""
    learning: list[float] = []
    statistics: list[float] = []
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = replace(
            setup.settings, n_iters=n_iters, n_epochs=None, nc_every=nc_every, run_dir=folder
        )
        setup = replace(setup, settings=settings)
        with setup.trainer(setup.network()) as run:
            timed = clock.timing(statistics)(run.recorder._in_training)
            run.recorder._in_training = timed  # type: ignore[method-assign]
            for _ in range(1 if warm_up else setup.stream.n_tasks):
                with clock.timing(learning):
                    run.begin_task()
                    while run.steps_left:
                        run.take_step()
                with clock.timing(ends):
                    run.end_task()
    return sum(learning) - sum(statistics), sum(statistics), sum(ends)
