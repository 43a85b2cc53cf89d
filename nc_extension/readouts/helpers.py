"""Processes that fit scikit-learn's probes, each of which can use only one core.

Threads can't be used, since a fit changes the warning filters and the BLAS threads of its process.
"""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nc_extension.measure.samples import Samples, among
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Undefined
from nc_extension.readouts import probes
from nc_extension.readouts.base import Context, Readout
from nc_extension.readouts.table import PROBE

Fit = Future[probes.Probe | None]
"""A probe that is being fitted. The result is None if its helper process has died."""


class Helpers:
    """A pool of up to `count` processes that fit probes.

    One starts at once, so that its imports are done in time. The others start when they are needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count)  # each waits for one process at a time
        self._lock = threading.Lock()
        self._processes = [_start()]
        self._idle = list(self._processes)

    def submit(self, features: np.ndarray, labels: np.ndarray, rows: np.ndarray, probe: str) -> Fit:
        """Start fitting a probe to the rows that the mask `rows` selects."""
        return self._threads.submit(self._fit, features, labels, rows, probe)

    def close(self) -> None:
        """Cancel the waiting fits, and end all of the processes."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self.count = 0
            for process in self._processes:
                process.kill()
        self._threads.shutdown()
        for process in self._processes:
            with suppress(BrokenPipeError), process:  # closes its pipes, and waits for it
                pass

    def _fit(
        self, features: np.ndarray, labels: np.ndarray, rows: np.ndarray, probe: str
    ) -> probes.Probe | None:
        with self._lock:
            if not self.count:
                return None
            if not self._idle:
                self._processes.append(_start())
                self._idle.append(self._processes[-1])
            process = self._idle.pop()
        assert process.stdin and process.stdout
        try:
            request = features[rows], labels[rows], probes.OPTIONS[probe]
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            fitted = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):  # a scheduler's signal may kill it
            process.kill()
            return None
        with self._lock:
            self._idle.append(process)
        return probes.Probe.of_scikit_learn(*fitted)


def _start() -> subprocess.Popen[bytes]:
    """Start a helper in a process session of its own, so that Ctrl-C reaches only the run."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "nc_extension.readouts.scikit_fit"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


class FitsAhead:
    """The fits that the run's probe will need on one snapshot, started in the helpers."""

    def __init__(self, helpers: Helpers, snapshot: Snapshot, *, with_refits: bool) -> None:
        train, wanted = snapshot.train, list(snapshot.heads)
        if snapshot.scenario != "til" and snapshot.probe_classes == "all":
            wanted = [snapshot.cells.tasks.unique().tolist()]
        elif snapshot.scenario != "til" and with_refits:  # the largest first
            wanted = [snapshot.seen_tasks[: task + 1] for task in reversed(snapshot.seen_tasks)]
        features, labels = train.features.cpu().numpy(), train.labels.numpy()
        self._fits: dict[tuple[int, ...], Fit] = {}
        for tasks in wanted:
            rows = among(train.tasks, tasks).numpy()
            if len(np.unique(labels[rows])) > 1:
                self._fits[tuple(tasks)] = helpers.submit(features, labels, rows, snapshot.probe)

    def __len__(self) -> int:
        return len(self._fits)

    @property
    def done(self) -> bool:
        return all(fit.done() for fit in self._fits.values())

    @property
    def probe(self) -> Readout:
        """The probe as a readout that waits for these fits. It is for this snapshot only."""
        return replace(PROBE, fit=self._fitted)

    def _fitted(self, context: Context, train: Samples) -> probes.Probe | Undefined:
        started = self._fits.get(tuple(train.tasks.unique().tolist()))
        return (started and started.result()) or probes.fit(context, train)
