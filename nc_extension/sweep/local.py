"""A bounded pool of workers on this machine."""

import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from nc_extension.monitor.console import say
from nc_extension.nets.device import asked_threads, available_cores, choose_device, usable_gpus
from nc_extension.sweep import worker
from nc_extension.sweep.plan import Job

Outcome = tuple[Job, str | None]
"""A job, and why it failed if it did."""


def gpus_for(jobs: Sequence[Job]) -> int:
    """Count the GPUs that can be shared among the jobs that name no particular device."""
    devices = _devices(jobs)
    for device in devices - {None}:
        choose_device(device)  # one that isn't there fails once, and not in every run
    return usable_gpus() if devices & set(worker.ANY_GPU) else 0


def default_workers(jobs: Sequence[Job] = ()) -> int:
    """Choose the number of workers: one per GPU, or on a CPU as many as fit its cores, up to 8."""
    if n_gpus := gpus_for(jobs):
        return n_gpus
    devices = {choose_device(name) for name in _devices(jobs)}
    if all(device.type != "cpu" for device in devices):
        return len(devices)
    threads = max((asked_threads(job.settings) or 1 for job in jobs), default=1)
    return min(max(available_cores() // threads, 1), 8)


def _devices(jobs: Sequence[Job]) -> set[str | None]:
    return {job.settings.device for job in jobs} or {None}


def run_locally(jobs: list[Job], n_workers: int, n_gpus: int) -> Iterator[Outcome]:
    """Run the jobs and yield the outcomes. Each has its own process, so a crash stops no other."""
    context = _context()
    threads = min(max(1, available_cores() // n_workers), 8)
    waiting, free = list(jobs), list(range(min(n_workers, len(jobs))))
    running: dict[int, tuple[BaseProcess, Job, int]] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.pop(0), free.pop(0)
                device = f"cuda:{slot % n_gpus}" if n_gpus else None
                job.log.parent.mkdir(parents=True, exist_ok=True)
                if worker.is_being_written(job):
                    say(f"{job.label}: waiting for the process that is writing {job.folder}.")
                job = worker.placed(job, device, threads)
                started = context.Process(target=worker.work, args=(job,))
                started.start()
                running[started.sentinel] = (started, job, slot)
            for sentinel in running.keys() & wait(list(running)):
                process, job, slot = running.pop(sentinel)
                process.join()
                free.append(slot)
                yield job, _failure(job, process.exitcode)
    finally:
        for process, _, _ in running.values():
            process.terminate()
        for process, _, _ in running.values():
            process.join()


def _context() -> Any:
    """Start runs from a fork server that has done the imports, or on Windows in a fresh Python."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(worker.PRELOAD)
    return context


def _failure(job: Job, status: int | None) -> str | None:
    if not status:
        return None
    if status < 0:
        return f"killed by signal {-status} (log: {job.log})"
    lines = job.log.read_text(errors="replace").strip().splitlines() or [f"exit status {status}"]
    return f"{lines[-1].removeprefix('nc-extension: ')} (log: {job.log})"
