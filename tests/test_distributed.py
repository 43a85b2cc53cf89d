"""Two processes over gloo on the loopback interface, against one process with the same weights."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import distributed_script as job
import pandas as pd
import pytest
import torch
from helpers import metrics, summary

import nc_extension as nc

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Run the job once. Return its folder, and what each rank saw."""
    folder = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    line += ["--master-addr=127.0.0.1", f"--master-port={port}", job.__file__]
    loopback = socket.if_indextoname(1)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        line, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return folder, [torch.load(folder / f"seen{rank}.pt", weights_only=False) for rank in (0, 1)]


def in_one_process(states, stored):
    model, states = job.Counting(), iter(states)
    model.load_state_dict(next(states))
    with nc.attach(model, "head", job.TRAIN, job.TEST, "one", **job.OPTIONS) as monitor:
        for task in range(3):
            buffer = [row for row in stored if job.TRAIN[2][row] < task]
            for _ in range(job.STEPS):
                model.load_state_dict(next(states))
                monitor.step(buffer)
            monitor.end_task(buffer)
    return metrics(monitor._recorder.folder.path)


@pytest.mark.parametrize("kind", job.WRAPPERS)
def test_two_processes_give_the_metrics_of_one(two, kind):
    folder, (first, second) = two[0], (seen[kind] for seen in two[1])
    expected = in_one_process(first["states"], job.STORED[0] + job.STORED[1])
    pd.testing.assert_frame_equal(metrics(folder / kind), expected, rtol=1e-4, atol=1e-5)
    assert summary(folder / kind)["status"] == "complete"
    assert "warnings" not in summary(folder / kind)  # no share was read again
    assert "initial_probe_accuracy" not in summary(folder / kind)["undefined"]

    means = (seen["states"][-1]["body.1.running_mean"] for seen in (first, second))
    assert not torch.allclose(*means)  # so rank 1 has measured with rank 0's statistics
    assert second["samples"] > 3 * len(job.TRAIN[0]) / 2
    assert repr(first["last"]) == repr(second["last"])
    assert repr(first["results"]) == repr(second["results"])
    assert torch.equal(first["corrected"], second["corrected"])


def test_one_rank_may_name_the_buffer_for_all(two):
    folder, seen = two
    expected = in_one_process(seen[0]["one buffer"]["states"], job.STORED[1])
    pd.testing.assert_frame_equal(metrics(folder / "one buffer"), expected, rtol=1e-4, atol=1e-5)


def test_measuring_leaves_each_ranks_training_as_it_was(two):
    for seen in two[1]:
        states = seen["fully_shard"]["states"], seen["unmeasured"]["states"]
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_may_attach_alone(two, rank):
    folder, seen = two
    expected = in_one_process(seen[rank][f"rank {rank}"]["states"], job.STORED[rank])
    pd.testing.assert_frame_equal(metrics(folder / f"rank {rank}"), expected, rtol=1e-4, atol=1e-5)
    assert seen[1 - rank][f"rank {rank}"]["samples"] == 0


@pytest.mark.parametrize(("kind", "rank"), [("ddp", 0), ("fully_shard", 1), ("fsdp", 1)])
def test_a_failure_on_one_rank_ends_the_measuring_on_all(two, kind, rank):
    folder, seen = two
    name = f"failing {kind}"
    assert "memory" in seen[0][name] and ("rank 1" in seen[0][name]) == (rank == 1)
    assert seen[1][name] == f"measuring ended on rank 0: {seen[0][name]}"
    found = summary(folder / name)
    assert (found["status"], len(found["accuracy"]["head"])) == ("failed", 1)


def test_an_error_in_attach_reaches_the_other_ranks(two):
    first, second = (seen["bad head"] for seen in two[1])
    assert "tail" in first and second == f"measuring ended on rank 0: {first}"


def test_rank_0_is_refused_if_another_rank_already_writes(two):
    assert all("torch.distributed.barrier()" in seen["late"] for seen in two[1])


def test_ranks_with_their_own_parts_of_the_data_are_refused(two):
    assert all("were given different data" in seen["own part"] for seen in two[1])


def test_a_rank_with_another_model_does_not_count(two):
    folder, seen = two
    model = job.Counting()
    model.load_state_dict(seen[0]["shifted"]["state"])
    job.untrained("one", model)
    pd.testing.assert_frame_equal(metrics(folder / "shifted"), metrics(Path("one")), atol=1e-5)
    assert "Rank 1 reads the samples differently" in summary(folder / "shifted")["warnings"][0]


def test_a_model_that_its_first_batch_sets_up_is_left_alone_on_every_rank(two):
    for seen in two[1]:
        assert seen["changing"]["offset"] == 0
        torch.testing.assert_close(seen["changing"]["state"], seen["before"], rtol=0, atol=0)


def test_ranks_that_take_different_numbers_of_steps_are_refused(two):
    assert all("step 3 and to the end of task 0" in seen["uneven"] for seen in two[1])


def test_a_sharded_model_needs_every_rank(two):
    assert "every rank must call attach" in two[1][0]["sharded alone"]


def test_the_trainers_callback_measures_on_every_rank(two):
    tiny = pytest.importorskip("test_transformers")
    folder, (first, second) = two[0], (seen["trainer"] for seen in two[1])
    model = tiny.model_of()
    model.load_state_dict(first["state"])
    found = summary(folder / "trainer")
    assert found["status"] == "complete"
    assert found["accuracy"]["head"][-1] == tiny.trainers_accuracy(tiny.trainer_of(model, [], []))
    assert first["results"]["accuracy"] == second["results"]["accuracy"] == found["accuracy"]
    assert metrics(folder / "trainer").step.unique().tolist() == [3, 4, 6, 9, 12]
