"""One run of a sweep, in a process of its own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

from filelock import Timeout

from nc_extension.errors import RunError, report_errors
from nc_extension.files import acquire, file_lock
from nc_extension.hosts.builtin import train
from nc_extension.monitor.console import say
from nc_extension.nets.device import asked_threads
from nc_extension.sweep.plan import Job

PRELOAD = [
    *(__name__, "nc_extension.readouts.scikit_fit", "torch._dynamo"),
    *("sklearn.datasets", "sklearn.model_selection"),
]
"""What the fork server imports once, so that no run has to. Optimisers import torch._dynamo."""
ANY_GPU = (None, "cuda")
"""Values of --device that leave the choice of a GPU to the sweep."""


def placed(job: Job, device: str | None, threads: int | None) -> Job:
    """Return the job on this device and with this many threads, unless the user chose others."""
    settings = job.settings
    if device is None or settings.device not in ANY_GPU:
        device = settings.device
    threads = asked_threads(settings) or threads
    settings = replace(settings, device=device, threads=threads)
    if job.mammoth_command is None:
        return replace(job, settings=settings)
    added = [
        f"--{name}={getattr(settings, name)}"
        for name in ("device", "threads")
        if getattr(settings, name) != getattr(job.settings, name)
    ]
    return replace(job, settings=settings, mammoth_command=[*job.mammoth_command, *added])


def command_of(job: Job) -> list[str]:
    assert job.mammoth_command is not None
    return [*job.mammoth_command, f"--run_dir={job.folder}"]


def is_being_written(job: Job, *, wait: bool = False) -> bool:
    """Say whether another sweep, or a run that outlived its sweep, is writing the job's folder."""
    if (job.folder / ".lock").exists():
        lock = file_lock(job.folder / ".lock", timeout=-1 if wait else 0)
        try:
            acquire(lock)
        except Timeout:
            return True
        lock.release()
    return False


def work(job: Job) -> None:
    """Run one job in a local worker. Its output goes to its log, and it exits with its status."""
    with job.log.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    with report_errors():
        threading.Thread(target=_end_with_the_sweep, daemon=True).start()
        is_being_written(job, wait=True)
        if job.mammoth_command is None:
            train(job.settings)
        elif (status := _supervised(job)) < 0:
            raise RunError(f"killed by signal {-status}")
        else:
            sys.exit(status)


def _end_with_the_sweep() -> None:
    """Stop this worker when the sweep's process ends, since a killed sweep can't stop its runs."""
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _supervised(job: Job) -> int:
    """Run Mammoth and return its exit status. If this process is stopped, so is Mammoth."""
    job.check_code()
    with subprocess.Popen(command_of(job)) as process:
        try:
            return process.wait()
        finally:
            process.terminate()
            process.wait()


def work_in_place(job: Job) -> None:
    """Run one job for a scheduler that owns the process and its output, and raise on failure."""
    if job.mammoth_command is None:
        train(job.settings)
        return
    while _is_stopped_by_the_scheduler(job):
        say("The scheduler's notice has stopped Mammoth, so it is started again.")


def _is_stopped_by_the_scheduler(job: Job) -> bool:
    """Run Mammoth, and say whether the scheduler stopped it. Raise if it fails by itself.

    SLURM announces a preemption to every process of a job. A job that ends on that notice is
    not requeued, so this process must outlive Mammoth.
    """
    notices: list[int] = []
    before = signal.signal(signal.SIGTERM, lambda number, _: notices.append(number))
    try:
        status = _supervised(job)
    finally:
        signal.signal(signal.SIGTERM, before)
    by_signal = (128 + signal.SIGTERM, -signal.SIGTERM, -signal.SIGUSR1, -signal.SIGUSR2)
    if status and not notices and status not in by_signal:
        raise subprocess.CalledProcessError(status, "Mammoth")
    return bool(status)
