"""The same runs as one SLURM array, through submitit."""

import hashlib
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import (
    FailedJobError,
    FailedSubmissionError,
    UncompletedJobError,
    pickle_load,
)

from nc_extension.config import Settings
from nc_extension.config.flags import flag_name
from nc_extension.errors import InputError, RunError, one_line
from nc_extension.monitor.console import say
from nc_extension.sweep.local import Outcome
from nc_extension.sweep.plan import Job
from nc_extension.sweep.worker import work_in_place

DEFAULTS = {"time": 24 * 60, "cpus_per_task": 2, "job_name": "nc-extension"}
MAX_REQUEUES = 100
POLL_SECONDS = 20

CPU_BACKBONES = ("mlp", "small-cnn")
GPU_OPTIONS = {"gres", "gpus", "gpus_per_node", "gpus_per_task", "num_gpus"}
MEMORY_OPTIONS = {"mem", "mem_per_cpu", "mem_per_gpu"}
SMALL_DATASETS = ("digits", "fashion-mnist")
BEYOND_SUBMITIT = ("gpus", "reservation", "begin", "nice", "tmp")
"""Options of sbatch that submitit has no name for."""
USERS_VARIABLES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SUBMITIT_PREEMPT_SIGNAL")
"""The prefixes of the environment variables that a user or a site sets, and that no job sets."""


class Task(submitit.helpers.Checkpointable):
    """One run of one of our methods as a SLURM task.

    After a time-out or preemption it is requeued unchanged, and resumes from its run folder.
    """

    def __call__(self, job: Job) -> None:
        work_in_place(job)


def restarting_task(job: Job) -> None:
    """Run one of Mammoth's own models, which can't resume, as a SLURM task.

    submitit requeues a plain function after a preemption, but not after a time-out.
    """
    try:
        work_in_place(job)
    except UncompletedJobError:
        raise RunError(
            f"{job.settings.model} reached the job's time limit, and Mammoth's own models can't "
            "resume; give a longer time in --slurm_options"
        ) from None


def parse_options(words: list[str]) -> dict[str, Any]:
    """Parse KEY=VALUE words, whose keys are named as sbatch's options are."""
    options: dict[str, Any] = dict(DEFAULTS)
    named = set()
    for word in words:
        typed, _, value = word.partition("=")
        key = flag_name(typed)
        if not value:
            raise InputError(f"--slurm_options {word} is not KEY=VALUE; try partition=gpu")
        if key == "time":
            options[key] = minutes(value)
        elif key in ("setup", "teardown"):  # each value is one line of the script
            options.setdefault(key, []).append(value)
        elif key == "srun_args":
            options[key] = value.split()
        elif value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        else:
            options[key] = int(value) if value.isdecimal() else value
        named.add(key)
    if "cpus_per_gpu" in named and "cpus_per_task" not in named:  # sbatch takes only one of them
        del options["cpus_per_task"]
    return options


def minutes(text: str) -> int:
    """Convert a time in any of sbatch's forms to minutes.

    submitit needs minutes to tell a time-out from a preemption.

    >>> [minutes(text) for text in ("90", "1:30", "24:00:00", "2-12", "1-0:30")]
    [90, 2, 1440, 3600, 1470]
    """
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise InputError(f"--slurm_options time={text} is not a time; try 240 or 4:00:00")
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def parameters(jobs: list[Job], options: dict[str, Any]) -> dict[str, Any]:
    """Return submitit's parameters: the options, plus a GPU and memory if they name none.

    The GPU and the memory are chosen by what the runs need.
    """
    needs: dict[str, Any] = {}
    on_gpu = any(_wants_gpu(job.settings) for job in jobs)
    if on_gpu and not options.keys() & GPU_OPTIONS:
        needs["gres"] = "gpu:1"  # unlike --gpus-per-node, this works with every node selector
    if not options.keys() & MEMORY_OPTIONS:
        needs["mem"] = f"{max(_gigabytes(job.settings) for job in jobs)}G"
    switched_off = [key for key in (*GPU_OPTIONS, "exclusive") if options.get(key) in (0, "none")]
    chosen = needs | {key: value for key, value in options.items() if key not in switched_off}
    further = {key: chosen.pop(key) for key in BEYOND_SUBMITIT if key in chosen}
    return chosen | {"additional_parameters": further}


def _wants_gpu(settings: Settings) -> bool:
    return settings.device != "cpu" if settings.device else settings.backbone not in CPU_BACKBONES


def _gigabytes(settings: Settings) -> int:
    if settings.backbone in CPU_BACKBONES:
        return 4 if settings.dataset in SMALL_DATASETS else 8
    return 32 if settings.device == "cpu" else 16  # on a CPU, the activations count too


def log_folder(out: Path) -> Path:
    """Return `out`/logs/slurm, or a link to it if SLURM would see a pattern such as %j in it."""
    logs = out.absolute() / "logs" / "slurm"
    plain = next(place for place in (logs, *logs.parents) if not re.search(r"[%\\]", str(place)))
    if plain == logs:
        return logs
    logs.mkdir(parents=True, exist_ok=True)
    link = plain / f".slurm-{hashlib.sha256(bytes(logs)).hexdigest()[:8]}"
    if not link.is_symlink():
        link.symlink_to(logs)
    return link


def run_on_slurm(
    jobs: list[Job], out: Path, options: dict[str, Any], at_once: int | None
) -> Iterator[Outcome]:
    if shutil.which("sbatch") is None:
        raise InputError("--slurm needs sbatch, which is not on the PATH; run it on a login node")
    executor = submitit.SlurmExecutor(log_folder(out), max_num_timeout=MAX_REQUEUES)
    chosen = {"array_parallelism": at_once or len(jobs)} | parameters(jobs, options)
    try:
        executor.update_parameters(**chosen)
        with _outside_any_job(), executor.batch():  # one array
            submitted = [
                executor.submit(Task() if job.settings.is_ours else restarting_task, job)
                for job in jobs
            ]
    except (ValueError, FailedJobError, FailedSubmissionError) as error:
        raise InputError(
            f"the SLURM job array was refused ({one_line(error)[:200]}); check --slurm_options"
        ) from error
    array = submitted[0].job_id.split("_")[0]
    asked = (f"{key}={chosen[key]}" for key in chosen if key in GPU_OPTIONS | MEMORY_OPTIONS)
    say(f"Each run asks for {', '.join(asked)} and {chosen['time']} minutes.")
    say(f"Submitted SLURM job {array}. It continues if you stop waiting; scancel {array} ends it.")
    yield from _outcomes(array, list(zip(submitted, jobs, strict=True)))


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the variables of a job that this sweep runs in, which the new jobs would inherit."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(USERS_VARIABLES)}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


def _outcomes(array: str, waiting: list[tuple[Any, Job]]) -> Iterator[Outcome]:
    """Yield each job's outcome from its run folder and the queue, as sacct may be unavailable."""
    while waiting:
        time.sleep(POLL_SECONDS)
        queued = _is_queued(array)
        for handle, job in list(waiting):
            if job.state == "complete" or handle.paths.result_pickle.exists() or not queued:
                waiting.remove((handle, job))
                yield job, None if job.state == "complete" else _failure(handle)


def _failure(handle: Any) -> str:
    """Say why a job failed, from the traceback that submitit has kept if there is one."""
    if handle.paths.result_pickle.exists():
        outcome, trace = pickle_load(handle.paths.result_pickle)
        if outcome == "error":
            cause = trace.strip().splitlines()[-1].split(": ", 1)[-1]
            return f"{cause} (log: {handle.paths.stderr})"
    return f"see {handle.paths.stderr}"


def _is_queued(array: str) -> bool:
    answer = subprocess.run(["squeue", "-h", "-j", array], capture_output=True, text=True)
    if answer.returncode:  # a busy controller is no sign that the job has ended
        return "Invalid job id" not in answer.stderr
    return bool(answer.stdout.strip())
