"""What the GPU path needs, checked without one."""

import os
import subprocess
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, blobs, quick, run, summary
from torch import nn

import nc_extension as nc
from nc_extension.classifiers import logistic
from nc_extension.data.preprocess import Preprocess
from nc_extension.hosts.setup import Setup
from nc_extension.nets.device import fast_kernels

META = torch.device("meta")


@pytest.mark.parametrize("data_fits", [True, False])
@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_a_step_stays_on_the_device_and_reads_nothing_back(scenario, data_fits):
    """A meta tensor has no values, so reading one or mixing it with a CPU tensor raises."""
    setup = Setup.load(quick(backbone="resnet18", augment=True, scenario=scenario, batch_size=8))
    stream = setup.stream.on(META) if data_fits else setup.stream
    preprocess = Preprocess(setup.preprocess.recipe, channels_last=True).to(META)
    method = replace(setup, preprocess=preprocess, stream=stream).method(setup.network().to(META))
    method.begin_task(1)
    method.step(0)
    assert all(p.grad.device == META for p in method.net.parameters())
    assert method._rows.device == stream.train.store.device


@pytest.mark.parametrize("scenario", ["cil", "til"])
def test_one_graph_serves_every_task(scenario, monkeypatch):
    graphs = []
    compile_ = torch.compile

    def counting(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, mode, dynamic: compile_(f, backend=counting, fullgraph=True, dynamic=dynamic),
    )
    setup = Setup.load(quick(backbone="small-cnn", augment=True, scenario=scenario, compile=True))
    losses = []
    for settings in (setup.settings, replace(setup.settings, compile=False)):
        method = replace(setup, settings=settings).method(setup.network())
        for task in range(5):
            method.begin_task(task)
            last_two = [method.step(0), method.step(1)]
        losses.append(torch.stack(last_two))
    assert len(graphs) == 1
    assert torch.equal(*losses)


def test_bf16_trains_differently_and_as_well(tmp_path):
    full, half = (
        summary(run(tmp_path / p, precision=p, n_iters=100))["accuracy"]["head"]
        for p in ("fp32", "bf16")
    )
    assert (tmp_path / "fp32/metrics.csv").read_text() != (
        tmp_path / "bf16/metrics.csv"
    ).read_text()
    assert sum(half[-1]) / 5 == pytest.approx(sum(full[-1]) / 5, abs=5)


def test_what_has_never_run_on_a_gpu_is_off_there():
    settings = quick()
    assert not fast_kernels(settings, torch.device("cuda"))
    assert (settings.compile, settings.precision) == (False, "fp32")


def precisions():
    backends = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    return tuple(switch.fp32_precision for switch in switches)


@pytest.fixture
def tf32():
    before = precisions()
    torch.set_float32_matmul_precision("high")
    yield precisions()
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision, _, torch.backends.mkldnn.matmul.fp32_precision = (
        before
    )


class Rounding(nn.Linear):
    """Keeps 10 bits of its input and output while TF32 is on, about as a GPU's product would."""

    def forward(self, inputs):
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return super().forward(inputs.half().float()).half().float()
        return super().forward(inputs)


def test_tf32_is_off_while_measuring_and_on_again_after(tf32, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(Rounding(10, 64), nn.Linear(64, 2))
    data = torch.randn(400, 10), torch.arange(400) % 2, torch.arange(400) % 2
    rounded = {"train_features": model[0](data[0]), "feature_precision": "float32"}
    assert nc.analyze(**rounded, train_labels=data[1])["cov_rank_population", None] == 64
    with nc.attach(model, "1", data, data, tmp_path / "run") as monitor:
        monitor.end_task()
        assert monitor.end_task()["cov_rank_population", None] == 10
    assert precisions() == tf32
    assert torch.backends.cuda.matmul.allow_tf32  # raises if the old and new switches disagree


def test_analyze_fits_its_probe_in_full_precision(tf32, monkeypatch):
    seen, solve = set(), logistic.solve

    def noting(*arguments, **options):
        seen.add((*precisions(), torch.is_autocast_enabled("cpu")))
        return solve(*arguments, **options)

    monkeypatch.setattr(logistic, "solve", noting)
    with torch.autocast("cpu"):
        nc.analyze(**blobs(n_tasks=2), probe="converged")
    assert seen == {("ieee", "ieee", "ieee", False)}
    assert precisions() == tf32


@pytest.mark.parametrize(("n_iters", "warns"), [(10**6, True), (1, False)])
def test_a_long_run_on_a_cpu_is_announced_before_its_first_step(capsys, n_iters, warns):
    options = {"dataset": "digits", "backbone": "small-cnn", "n_iters": n_iters}
    setup = Setup.load(quick(preset="cifar100", run_dir="run", **options))
    with setup.trainer(setup.network()):
        assert ("On this CPU the run will take about" in capsys.readouterr().err) == warns


def test_table_4_stops_when_its_time_is_up_and_reports_when_it_is_done(tmp_path):
    """This tests the script's own logic, with mocks for the commands that it calls."""
    commands = {"nc-extension": 'echo "$@"', "timeout": 'echo "$4"; shift 4; "$@"; exit "$STATUS"'}
    for name, line in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)

    def piece(status):
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        env = {"PATH": path, "MINUTES": "10", "STATUS": str(status)}
        done = subprocess.run([ROOT / "sweeps/table4.sh"], env=env, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines()

    status, (seconds, sweep) = piece(124)
    assert (status, seconds) == (75, "585")
    assert "--preset cifar100-bottleneck" in sweep and "scenario=cil,til,dil" in sweep
    assert piece(0) == (0, [seconds, sweep, "report runs/cifar100-bottleneck"])
    assert piece(1) == (1, [seconds, sweep])


class OwnKernels(nn.Linear):
    def forward(self, inputs):
        self.seen = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(inputs)


def test_a_forward_pass_may_read_and_set_torchs_older_switches(tf32, tmp_path):
    model = nn.Sequential(OwnKernels(10, 8), nn.Linear(8, 2))
    data = torch.randn(40, 10), torch.arange(40) % 2, torch.zeros(40, dtype=torch.long)
    with nc.attach(model, "1", data, data, tmp_path / "run") as monitor:
        assert monitor.end_task()["nc1_ratio", None] > 0
    assert model[0].seen == ("highest", False)
    assert precisions() == tf32
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", True)
