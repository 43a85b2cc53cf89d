import os
import random
import resource
import signal

import pytest
import torch
from helpers import flags, logged, metrics, quick, run, same_run, summary, wait_until
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.setup import Setup
from nc_extension.store.checkpoint import Checkpoint


def test_sigkill_at_arbitrary_points(launch, tmp_path):
    options = {
        "backbone": "small-cnn",
        "augment": True,
        "optimizer": "adamw",
        "lr": 0.01,
        "corrected_head": True,
    }
    whole, broken = run(tmp_path / "whole", **options), tmp_path / "broken"
    size, rng = (whole / "metrics.csv").stat().st_size, random.Random(0)
    command = ["nc_extension", "train", *flags(run_dir=broken, checkpoint_every=0.02, **options)]
    for share in sorted(rng.uniform(0, 0.7) for _ in range(5)):

        def kill(pid, share=share):
            wait_until(logged(broken, share * size))
            os.kill(pid, signal.SIGKILL)

        assert launch(*command, meanwhile=kill).status == -signal.SIGKILL
    result = launch(*command)
    assert (result.status, "Resuming" in result.out) == (0, True)
    assert same_run(whole, broken)
    assert summary(whole) == summary(broken)


@pytest.mark.parametrize("saved_at", [100, 130])
def test_logged_to_150_and_resumed_from_earlier(tmp_path, saved_at):
    """The network has dropout, so the global random stream must be restored too."""
    options = {"n_iters": 200, "nc_every": 50, "n_tasks": 2}

    def attempt(folder, until):
        setup = Setup.load(quick(run_dir=str(folder), **options))
        net = setup.network()
        net.body.append(torch.nn.Dropout(0.3))
        with setup.trainer(net) as active:
            while active.task < 2:
                active.begin_task()
                while active.steps_left:
                    due = active.recorder.steps + 1 == saved_at
                    active._saved_at = float("-inf" if due else "inf")
                    active.take_step()
                    if active.recorder.steps == until:
                        raise KeyboardInterrupt
                active.end_task()

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    attempt(whole, None)
    with pytest.raises(KeyboardInterrupt):
        attempt(broken, 160)
    assert metrics(broken).step.max() == 150
    assert Checkpoint.load(broken / "checkpoint.safetensors").notes["step"] == saved_at
    attempt(broken, None)
    assert same_run(whole, broken)
    events = [
        e
        for path in (broken / "tensorboard").glob("events.*")
        for e in LegacyEventFileLoader(str(path)).Load()
    ]
    steps = [e.step for e in events for value in e.summary.value if value.tag == "nc1/nc1_within"]
    assert steps == list(range(50, 401, 50))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_exit_non_zero(launch, tmp_path, number):
    def stop(pid):
        wait_until(logged(tmp_path / "run", 100))
        os.kill(pid, number)

    result = launch("nc_extension", "train", *flags(run_dir="run", n_iters=5000), meanwhile=stop)
    assert result.status == 128 + number
    assert result.out.strip() == f"nc-extension: interrupted by {number.name}"
    assert summary(tmp_path / "run")["status"] == "failed"


def test_two_processes_cannot_share_a_folder(launch):
    folder = LocatedFolder(quick(run_dir="run"))
    folder.claim({})
    result = launch("nc_extension", "train", *flags(run_dir="run"))
    assert (result.status, "another process" in result.out) == (2, True)


def test_a_full_disk_loses_nothing(launch, tmp_path):
    """A limit on file size fails writes partway, as a full disk does."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux's prlimit")
    broken = tmp_path / "broken"

    def fill(pid):
        wait_until((broken / "checkpoint.safetensors").exists)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (50_000, 50_000))

    result = launch("nc_extension", "train", *flags(run_dir=broken, n_iters=200), meanwhile=fill)
    assert (result.status, "Traceback" in result.out) == (1, False)
    assert Checkpoint.load(broken / "checkpoint.safetensors").notes["step"] >= 200
    assert not list(broken.glob(".*.partial"))
    assert same_run(run(broken, n_iters=200), run(tmp_path / "whole", n_iters=200))
