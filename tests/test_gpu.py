import os
import signal

import numpy as np
import pytest
import torch
from fine_tuned import after, before, new_task, task
from helpers import LEARN, MAIN, config, flags, learned, logged, quick, run, summary, wait_until

import nc_extension as nc
from nc_extension.hosts.setup import Setup

pytestmark = pytest.mark.gpu
SCENARIOS = ["cil", "til", "dil"]


def final(folder):
    return {name: np.mean(rows[-1]) for name, rows in summary(folder)["accuracy"].items()}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_agrees_with_the_cpu(tmp_path, scenario):
    options = {"scenario": scenario, "n_iters": 100, "probe": "converged", "corrected_head": True}
    cpu, gpu = (run(tmp_path / device, device=device, **options) for device in ("cpu", "cuda"))
    assert config(gpu)["device"] == "cuda:0"
    assert final(gpu) == pytest.approx(final(cpu), abs=3)


@pytest.mark.parametrize(
    "changes",
    [{}, {"fast_kernels": "on"}, {"precision": "bf16"}, {"compile": True, "fast_kernels": "on"}],
    ids=str,
)
def test_options_learn(tmp_path, changes):
    assert learned(run(tmp_path / "run", device="cuda", backbone="small-cnn", **LEARN, **changes))


def test_a_step_never_waits_for_the_device():
    setup = Setup.load(quick(device="cuda", backbone="resnet18", augment=True, fast_kernels="on"))
    method = setup.method(setup.network())
    method.begin_task(1)
    losses = [method.step(0)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses.append(method.step(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_a_comparison_agrees_with_the_cpu(monkeypatch):
    monkeypatch.setattr("nc_extension.comparison.repairs.tracing.FEWEST_FOR_BFLOAT16", 0)
    cpu, gpu = (
        nc.compare(before().to(device), after("kept").to(device), task(0), new_task("kept"))
        for device in ("cpu", "cuda")
    )
    assert gpu.repaired.head.weight.is_cuda
    for key in ("forgetting", "forgetting_drift", "old_repaired", "new_repaired"):
        assert gpu.summary[key] == pytest.approx(cpu.summary[key], abs=3)


def test_resume(launch, cli, tmp_path):
    options = {"device": "cuda", "n_iters": 200, "checkpoint_every": 0.05}

    def kill(pid):
        wait_until(logged(tmp_path / "broken", 20_000))
        os.kill(pid, signal.SIGKILL)

    assert (
        launch("nc_extension", "train", *flags(run_dir="broken", **options), meanwhile=kill).status
        == -9
    )
    assert "Resuming" in cli("train", *flags(run_dir="broken", **options)).err
    assert final(tmp_path / "broken") == pytest.approx(
        final(run(tmp_path / "whole", **options)), abs=1
    )


@pytest.mark.mammoth
@pytest.mark.parametrize(
    ("model", "scenario"),
    [
        *(("er_nc", s) for s in SCENARIOS),
        ("er", "dil"),
        ("der", "til"),
        ("fdr", "til"),
        ("icarl", "cil"),
    ],
)
def test_under_mammoth(launch, tmp_path, model, scenario):
    words = flags(model=model, scenario=scenario, device="cuda", run_dir="run", **LEARN)
    result = launch(MAIN, *words)
    assert result.status == 0, result.out
    assert config(tmp_path / "run")["device"] == "cuda:0"
    assert learned(tmp_path / "run")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_frozen_run_agrees_with_the_cpu(tmp_path, precision):
    options = {"model": "frozen", "classifier": "ranpac", "readouts": "ncm,ridge,gaussian"}
    options |= {"n_classes": 4, "n_tasks": 2}
    cpu = run(tmp_path / "cpu", data_root="cpu-data", **options)
    gpu = run(tmp_path / "gpu", device="cuda", precision=precision, **options)
    assert final(gpu) == pytest.approx(final(cpu), abs=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model_is_repaired_as_on_the_cpu(dtype):
    from tiny_language import NEW, OLD, fine_tuned, pretrained, tokenizer

    def summary_on(*place):
        models = (model.to(*place) for model in (pretrained("llama"), fine_tuned("llama")))
        return nc.compare(*models, OLD, NEW, tokenizer=tokenizer(), tolerance=10).summary

    cpu, gpu = summary_on("cpu"), summary_on("cuda", dtype)
    assert gpu["forgetting"] == pytest.approx(cpu["forgetting"], abs=0.05)
    assert gpu["old_repaired"] == pytest.approx(cpu["old_repaired"], abs=0.2)
