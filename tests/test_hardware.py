"""Choosing a device and fitting into its memory, with torch's answers about GPUs mocked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import ROOT, flags, quick, run, same_run

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.config.identity import run_name
from nc_extension.hosts import builtin
from nc_extension.nets.device import choose_device, usable_gpus
from nc_extension.nets.memory import activation_bytes, save_memory
from nc_extension.nets.pretrained import timm_body

GIB = 2**30


def test_a_gpu_under_an_old_driver_is_said_to_be_unusable(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    asked = cli("train", *flags(device="cuda"))
    assert (asked.status, asked.err.count("\n"), "driver is older" in asked.err) == (2, 1, True)
    default = cli("train", *flags(device=None, n_iters=1, measure=False))
    assert (default.status, default.err.count("Running on the CPU")) == (0, 1)


def test_apples_gpu_is_chosen_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [choose_device(name).type for name in (None, "mps", "cpu")] == ["mps", "mps", "cpu"]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="no Apple GPU"):
        choose_device("mps")


def exhaust_a_gpu(_):
    raise torch.cuda.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has\n…"
    )


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (exhaust_a_gpu, "the GPU ran out of memory asking for 2.00 GiB; lower --batch_size"),
        (lambda _: torch.empty(2**58), "the machine ran out of memory"),
        (lambda _: bytearray(2**62), "the machine ran out of memory"),
        (lambda _: torch.nn.BatchNorm1d(3)(torch.ones(1, 3)), "no last batch of one"),
    ],
)
def test_a_failure_that_the_user_can_avoid_is_one_line(cli, monkeypatch, failure, cause):
    monkeypatch.setattr(builtin.Setup, "network", failure)
    result = cli("train", *flags())
    assert (result.status, result.err.count("\n"), cause in result.err) == (1, 1, True)


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr(builtin, "train", lambda _: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        cli("train", *flags())


def test_a_vits_features_keep_no_other_token_alive():
    features = timm_body("test_vit", "scratch", (32, 32))(torch.zeros(4, 3, 32, 32))
    assert features.untyped_storage().nbytes() == features.nbytes


@pytest.mark.parametrize(("free", "recomputes"), [(16, True), (80, False)])
def test_the_vit_presets_blocks_are_recomputed_where_they_would_not_fit(
    monkeypatch, free, recomputes
):
    """One of the twelve blocks at twelve times the batch needs the same memory, and less work."""
    body = timm.create_model("vit_base_patch16_224", num_classes=0, depth=1, weight_init="skip")
    settings, shape = resolve(preset="cifar100-vit", batch_size=12 * 256), (3, 224, 224)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, free * GIB))
    save_memory(body, settings, shape, torch.device("cuda"))
    assert (settings.batch_size * activation_bytes(body, shape) < 8 * GIB) == recomputes


def test_recomputing_changes_neither_a_result_nor_a_name(tmp_path):
    vit = {"backbone": "timm:test_vit", "weights": "scratch", "image_size": 32, "batch_size": 8}
    vit |= {"n_iters": 2, "n_classes": 2, "n_tasks": 1, "measure": False}
    assert same_run(*(run(tmp_path / s, **vit, grad_checkpointing=s) for s in ("on", "off")))
    assert run_name(quick(grad_checkpointing="on")) == run_name(quick())


def test_setup_pins_a_torch_that_is_already_installed(tmp_path):
    for name in ("run.sh", "pyproject.toml", "requirements.txt"):
        shutil.copy(ROOT / name, name)
    (pip := Path(".venv/bin/pip")).parent.mkdir(parents=True)
    listing = r"torch==2.12.0+cu126\ntorchmetrics==1.0\ntorchvision==0.27.0+cu126\n"
    pip.write_text(
        f'#!/bin/bash\nif [[ $1 == list ]]; then printf "{listing}"; '
        'elif [[ ${*: -2:1} == -c ]]; then cat "${@: -1}"; fi\n'
    )
    pip.chmod(0o755)
    environment = os.environ | {"PYTHON": sys.executable}
    out = subprocess.check_output(["./run.sh", "setup"], env=environment, text=True)
    assert out.startswith("torch==2.12.0+cu126\ntorchvision==0.27.0+cu126\nReady")


def with_gpus(monkeypatch, *capabilities, builds=("sm_75", "sm_80", "sm_90a", "compute_90")):
    answers = {
        "device_count": lambda: len(capabilities),
        "is_available": lambda: True,
        "get_arch_list": lambda: list(builds),
        "get_device_capability": capabilities.__getitem__,
        "get_device_name": lambda _: "Tesla P100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)


def test_a_gpu_that_is_too_old_for_torch_is_named(cli, monkeypatch, capsys):
    with_gpus(monkeypatch, (6, 0))
    asked = cli("train", *flags(device="cuda"))
    assert (asked.status, asked.err.count("\n")) == (2, 1)
    assert "Tesla P100, whose compute capability is 6.0; install a torch" in asked.err
    assert choose_device(None).type == "cpu"


@pytest.mark.parametrize(
    ("capability", "builds", "usable"),
    [
        ((8, 6), ["sm_80"], True),
        ((8, 0), ["sm_86"], False),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 3), ["sm_100"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_which_kernels_serve_a_gpu(monkeypatch, capability, builds, usable):
    with_gpus(monkeypatch, capability, builds=builds)
    assert usable_gpus() == usable


def test_an_old_second_gpu_gets_no_run(monkeypatch):
    with_gpus(monkeypatch, (8, 6), (5, 2))
    assert (usable_gpus(), choose_device(None)) == (1, torch.device("cuda:0"))
