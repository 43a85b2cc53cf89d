import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import sleep
from types import SimpleNamespace

import pytest
import submitit
import torch
from filelock import FileLock
from helpers import MAIN, ROOT, flags, run, same_run, summary, wait_until
from submitit.core.submission import process_job
from submitit.slurm.slurm import SlurmJobEnvironment

from nc_extension.config.flags import parse_known
from nc_extension.errors import RunError
from nc_extension.sweep import local, slurm, sweep, worker
from nc_extension.sweep.plan import parse_grid, plan

SHORT = ["--n_iters=1", "--measure=off"]


def jobs_for(*grid, argv=(), mammoth=None):
    return plan([*flags(), *argv], parse_grid(list(grid)), Path("out"), mammoth)


def test_six_runs_on_two_workers_with_one_that_fails(cli, tmp_path):
    out, alive, finished = tmp_path / "out", [], threading.Event()

    def watch():
        while not finished.wait(0.005):
            alive.append(
                sum(
                    summary(path.parent)["status"] == "running"
                    for path in out.glob("*/summary.json")
                )
            )

    command = [
        "sweep",
        "--out",
        out,
        *flags(),
        "--jobs",
        2,
        "--grid",
        "lr=0.1,1e30,0.2,0.3,0.4,0.05",
    ]
    watcher = threading.Thread(target=watch)
    watcher.start()
    result = cli(*command)
    finished.set()
    watcher.join()
    assert max(alive) == 2
    assert result.status == 1
    assert "lr=1e30: FAILED: the loss is nan at step 2" in result.err
    assert result.err.endswith("1 of 6 runs failed: lr=1e30\n")
    assert sorted(summary(folder)["status"] for folder in out.glob("er_nc*")) == [
        "complete"
    ] * 5 + ["failed"]
    assert same_run(jobs_for("lr=0.2")[0][0].folder, run(tmp_path / "alone", lr=0.2))
    assert "6 runs, of which 5 are already complete" in cli(*command).err


def test_workers_are_spread_over_the_gpus(monkeypatch):
    devices, placed = [], worker.placed

    def on_cpu(job, device, threads):
        devices.append(device)
        return placed(job, device, threads)  # the jobs ask for the CPU, which wins

    monkeypatch.setattr(worker, "placed", on_cpu)
    outcomes = list(local.run_locally(jobs_for("seed=1,2,3")[0], n_workers=3, n_gpus=2))
    assert devices == ["cuda:0", "cuda:1", "cuda:0"]
    assert [failure for _, failure in outcomes] == [None] * 3


def test_device_cuda_leaves_the_choice_of_a_gpu_to_the_sweep(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(local, "available_cores", lambda: 6)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    outcomes = {}
    for device in ("cuda", "cuda:0", "cpu"):
        jobs, _ = jobs_for(argv=["--device", device], mammoth=Path("m"))
        n_gpus = local.gpus_for(jobs)
        command = worker.command_of(worker.placed(jobs[0], "cuda:1", 1))
        taken = parse_known(command[2:], "test")[0]["device"]
        outcomes[device] = (n_gpus, local.default_workers(jobs), taken)
    assert outcomes == {"cuda": (2, 2, "cuda:1"), "cuda:0": (0, 1, "cuda:0"), "cpu": (0, 6, "cpu")}


@pytest.mark.parametrize(
    ("variable", "flag", "threads"), [("1", None, 1), ("3,1", None, 3), ("1", 2, 2), ("", None, 4)]
)
def test_a_run_has_the_threads_that_train_would_give_it(monkeypatch, variable, flag, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    (job,), _ = plan(flags(threads=flag), {}, Path("out"), None)
    assert worker.placed(job, None, threads=4).settings.threads == threads


def test_a_damaged_run_is_named_and_stops_no_other(cli):
    truncated, whole = jobs_for("seed=1,2", argv=SHORT)[0]
    run(truncated.folder, seed=1, n_iters=1, measure=False)
    (truncated.folder / "summary.json").write_text('{"format": 1, "sta')
    command = ["sweep", "--out", "out", *flags(), *SHORT, "--grid", "seed=1,2"]
    assert cli(*command, "--dry_run").out.startswith("damaged")
    result = cli(*command)
    assert (result.status, summary(whole.folder)["status"]) == (1, "complete")
    assert f"seed=1: DAMAGED: {truncated.folder / 'summary.json'}" in result.err


@pytest.mark.parametrize("host", ["builtin", pytest.param("mammoth", marks=pytest.mark.mammoth)])
def test_a_killed_sweep_leaves_no_orphan(launch, tmp_path, host):
    def statuses():
        return [summary(path.parent) for path in tmp_path.glob("out/*/summary.json")]

    def kill(pid):
        try:
            wait_until(statuses)
        finally:
            os.kill(pid, signal.SIGKILL)

    command = ["sweep", "--out=out", f"--host={host}", f"--mammoth={Path(MAIN).parent}"]
    Path("forking.py").write_text(  # to spare a fork server's imports
        "import multiprocessing, nc_extension.cli, nc_extension.sweep.local as local\n"
        "local._context = lambda: multiprocessing.get_context('fork')\n"
        "nc_extension.cli.main()"
    )
    launch("forking.py", *command, *flags(n_iters=100_000, measure=False), meanwhile=kill)
    wait_until(lambda: statuses()[0]["status"] != "running", seconds=30)
    assert statuses()[0]["error"] == "interrupted by SIGTERM"


def test_a_sweep_waits_for_a_run_that_is_still_being_written(monkeypatch):
    (job,), _ = jobs_for(argv=SHORT)
    job.folder.mkdir(parents=True)
    holder = FileLock(job.folder / ".lock", thread_local=False)
    holder.acquire()

    def release_later(text):
        assert "waiting for the process" in text
        threading.Thread(
            target=lambda: (wait_until(job.log.exists), sleep(1), holder.release())
        ).start()

    monkeypatch.setattr(local, "say", release_later)
    assert [failure for _, failure in local.run_locally([job], 1, 0)] == [None]
    assert not holder.is_locked


def test_where_there_is_no_fork_server_runs_are_spawned(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    assert local._context().get_start_method() == "spawn"


def test_weights_are_fetched_once_before_any_run(monkeypatch):
    events = []
    monkeypatch.setattr(sweep, "fetch_weights", events.append)
    jobs, _ = jobs_for("seed=1,2", "weights=pretrained,scratch", argv=["--backbone=timm:resnet18"])
    sweep.run_sweep(jobs, lambda todo: events.append(len(todo)) or ())
    assert events == ["resnet18", 4]


def test_the_grid():
    assert len(jobs_for("seed=1,2", "buffer_percent=5,5.0,1")[0]) == 4
    assert [job.settings.seed for job in jobs_for("seed=1,2", "seed=3")[0]] == [3]
    assert [
        job.settings.buffer_size
        for job in jobs_for("buffer_percent=1,5", argv=["--buffer_size", "9"])[0]
    ] == [9]


def test_impossible_pairs_are_left_out_with_a_note():
    jobs, notes = jobs_for(
        "model=der,icarl", "scenario=cil,dil", "buffer_percent=0,5", mammoth=Path("m")
    )
    assert [(j.settings.model, j.settings.scenario) for j in jobs] == [
        ("der", "cil"),
        ("der", "dil"),
        ("icarl", "cil"),
    ]
    assert any("icarl can't run dil" in note for note in notes)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--grid", "seed"], "KEY=V1,V2"),
        (["--grid", "sed=1"], "--sed=1 is not a setting"),
        (["--grid", "scenario=cil,x"], "--scenario"),
        (["--grid", "model=der"], "--host mammoth"),
        (["--jobs", "0"], "--jobs"),
        (["--device", "cuda:99"], "is not there"),
        (["--slurm", "--slurm-options", "time=4h"], "is not a time"),
        (["--grid", *(f"{key}={'1,' * 99}1" for key in ("seed", "lr", "optim_wd"))], "100,000"),
        (["--host", "mammoth", "--mammoth", "absent"], "not a patched Mammoth"),
    ],
)
def test_bad_sweeps_start_nothing(cli, tmp_path, words, cause):
    result = cli("sweep", "--out", "out", *flags(), *words)
    assert (result.status, cause in result.err) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("script", "count"),
    [
        ("buffer_size", 30),
        ("collapse_over_time", 3),
        ("no_replay", 3),
        ("weight_decay", 90),
        ("bottleneck", 6),
        ("head_init", 4),
        ("pretraining", 2),
        pytest.param("other_methods", 72, marks=pytest.mark.mammoth),
        pytest.param("compare_methods", 25, marks=pytest.mark.mammoth),
    ],
)
def test_scripts_take_a_preset_and_pass_flags_on(script, count):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "sweeps" / f"{script}.sh", "cub200", "--seed", "7", "--dry_run"]
    lines = subprocess.check_output(
        command, env=os.environ | {"PATH": path}, text=True
    ).splitlines()
    assert len(lines) == count
    assert all("cub200" in line and "seed7" in line for line in lines)


def test_a_slurm_task_runs_under_submitit_and_requeues_as_itself(tmp_path):
    (job,), _ = jobs_for()
    assert slurm.Task().checkpoint(job).args == (job,)
    executor = submitit.LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=5)
    executor.submit(slurm.Task(), job).result()
    assert summary(job.folder)["status"] == "complete"


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Return a function that gives the script which a sweep hands to a mock sbatch."""
    (tools := tmp_path / "bin").mkdir()
    for name, body in {"sbatch": 'cp "$1" script; echo job 7', "srun": "", "squeue": ""}.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)

    def call(argv, *options, out=Path("out")):
        jobs, _ = plan(argv, parse_grid(["seed=1,2"]), out, None)
        assert len(list(slurm.run_on_slurm(jobs, out, slurm.parse_options(options), None))) == 2
        return Path("script").read_text().splitlines()

    return call


@pytest.mark.parametrize(
    ("argv", "options", "asked"),
    [
        (["--preset=cifar100"], [], ["gres=gpu:1", "mem=16G"]),
        (["--preset=cifar100", "--device=cpu"], [], ["mem=32G"]),
        (["--preset=cifar100-cpu"], [], ["mem=8G"]),
        (["--preset=digits", "--device=cuda"], [], ["gres=gpu:1", "mem=4G"]),
        (
            ["--preset=cub200"],
            ["--gpus=a100:1", "mem-per-cpu=9G"],
            ["gpus=a100:1", "mem-per-cpu=9G"],
        ),
        (["--preset=cub200"], ["gpus_per_node=0"], ["mem=16G"]),
    ],
)
def test_slurm_asks_for_what_the_preset_needs_unless_told(submit, argv, options, asked):
    lines = [line.removeprefix("#SBATCH --") for line in submit(argv, *options)]
    assert [line for line in lines if line.startswith(("gres", "gpus", "mem"))] == asked


def test_slurm_takes_times_and_setup_lines_as_people_write_them(submit):
    lines = submit(flags(), "time=24:00:00", "setup=module load cuda", "setup=export A=b")
    assert {"#SBATCH --time=1440", "module load cuda", "export A=b"} <= set(lines)
    assert slurm.parse_options(["time=1-12"])["time"] == 36 * 60


def test_a_percent_sign_in_out_stays_text(submit):
    (line,) = (line for line in submit(flags(), out=Path("5%j")) if "SBATCH --output" in line)
    logs = Path(line.partition("=")[2]).parent
    assert ("%" in str(logs), logs.resolve()) == (False, Path("5%j/logs/slurm").resolve())
    assert len(list(logs.glob("7_*_submitted.pkl"))) == 2


def test_cpus_per_gpu_replaces_the_default_cpus_per_task(submit):
    lines = submit(["--preset=cifar100"], "gpus_per_task=1", "cpus-per-gpu=6")
    assert [line for line in lines if "--cpus" in line] == ["#SBATCH --cpus-per-gpu=6"]


def test_a_sweep_from_inside_a_job_passes_on_only_the_users_variables(submit, monkeypatch):
    Path("bin/sbatch").write_text('#!/bin/sh\ncp "$1" script; env > inherited; echo job 7\n')
    of_the_job = {"SLURM_JOB_ID": "3", "SLURM_MEM_PER_CPU": "100", "SRUN_CPUS_PER_TASK": "9"}
    of_the_user = {"SBATCH_ACCOUNT": "lab", "SLURM_CONF": "/etc/slurm.conf"}
    for name, value in (of_the_job | of_the_user).items():
        monkeypatch.setenv(name, value)
    submit(flags())
    inherited = {line.partition("=")[0] for line in Path("inherited").read_text().splitlines()}
    assert inherited & {*of_the_job, *of_the_user} == set(of_the_user)
    assert os.environ["SLURM_JOB_ID"] == "3"


@pytest.mark.parametrize(
    ("model", "time", "requeued"), [("er", "5", False), ("er", "600", True), ("er_nc", "5", True)]
)
def test_only_a_run_that_can_resume_is_requeued_at_its_time_limit(
    submit, monkeypatch, model, time, requeued
):
    """submitit takes its signal for a time-out in a job of 5 minutes, and else for a preemption."""
    (job,), _ = jobs_for(argv=[f"--model={model}"], mammoth=Path("m"))
    signalling = ["sh", "-c", f"sleep 0.1; kill -USR2 {os.getpid()}; exec sleep 60"]
    job, requeues = replace(job, mammoth_command=signalling), []
    monkeypatch.setattr(SlurmJobEnvironment, "_requeue", lambda _, left: requeues.append(left))
    outcomes = slurm.run_on_slurm([job], Path("out"), slurm.parse_options([f"time={time}"]), None)

    def run_the_job(_seconds):
        for name, value in {"SLURM_JOB_ID": "7", "SUBMITIT_EXECUTOR": "slurm"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("SUBMITIT_FOLDER", "")
        numbers = (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)
        handlers = {number: signal.getsignal(number) for number in numbers}
        with suppress(SystemExit, RunError):
            process_job("out/logs/slurm")
        for number, handler in handlers.items():
            signal.signal(number, handler)

    monkeypatch.setattr(slurm, "time", SimpleNamespace(sleep=run_the_job))
    ((_, failure),) = outcomes
    assert len(requeues) == requeued
    assert failure.startswith("er reached the job's time limit") != requeued


def scheduled(first_time):
    """Make a job whose command does this the first time, and succeeds the second time."""
    script = f"echo >> starts; test $(wc -l < starts) = 2 || {{ {first_time}; }}"
    return replace(jobs_for()[0][0], mammoth_command=["sh", "-c", script])


@pytest.mark.parametrize("notice", ["exit 143", "kill -TERM $$", "kill -USR2 $$"])
def test_a_command_that_the_schedulers_notice_stops_is_started_again(notice):
    slurm.Task()(scheduled(notice))
    assert Path("starts").read_text() == "\n\n"


def test_a_command_that_fails_by_itself_fails_its_job():
    with pytest.raises(subprocess.CalledProcessError):
        slurm.Task()(scheduled("exit 1"))
    assert Path("starts").read_text() == "\n"


@pytest.mark.mammoth
def test_a_preempted_mammoth_job_resumes(launch, tmp_path):
    """SLURM sends SIGTERM to every process of the job, and submitit ignores its own."""
    options = {"n_iters": 1500, "n_classes": 4, "n_tasks": 2, "measure": False}
    Path("job.py").write_text(
        "import os, signal, sys\n"
        "from pathlib import Path\n"
        "from nc_extension.sweep import plan, slurm\n"
        "os.setsid()\n"
        "signal.signal(signal.SIGTERM, lambda *_: None)\n"
        "(job,), _ = plan.plan(sys.argv[2:], {}, Path('out').resolve(), Path(sys.argv[1]))\n"
        "slurm.Task()(job)\n"
    )

    def preempt(pid):
        wait_until(lambda: any(tmp_path.glob("out/*/checkpoint.safetensors")))
        os.killpg(pid, signal.SIGTERM)

    result = launch("job.py", Path(MAIN).parent, *flags(**options), meanwhile=preempt)
    assert (result.status, "Resuming" in result.out) == (0, True), result.out
    (folder,) = tmp_path.glob("out/er_nc*")
    assert same_run(folder, run(tmp_path / "unbroken", **options))
