"""Runs under the real Mammoth."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    MAIN,
    ROOT,
    blobs,
    config,
    flags,
    logged,
    metrics,
    printed,
    run,
    same_run,
    same_tensors,
    summary,
    wait_until,
    weights,
    write_cifar100,
    write_idx,
)

pytestmark = pytest.mark.mammoth
PAIRS = [
    (m, s)
    for m in ("er", "der", "fdr", "icarl")
    for s in ("cil", "til", "dil")
    if (m, s) != ("icarl", "dil")
]
WITH_BATCH_NORM = {"backbone": "small-cnn", "augment": True, "n_iters": 25, "nc_every": 10}


@pytest.fixture
def mammoth(launch, tmp_path):
    def call(*words, status=0, **options):
        result = launch(MAIN, *words, f"--base_path={tmp_path / 'base'}", **options)
        assert result.status == status, result.out
        return result.out

    return call


def write_mnist(base):
    for reader in ("MNIST", "MyMNIST"):  # torchvision names the folder after the reading class
        write_idx(base / "MNIST" / reader / "raw")


def test_the_patch_only_adds_our_file():
    status = subprocess.check_output(
        ["git", "-C", ROOT / "mammoth", "status", "--short"], text=True
    )
    assert status == "?? datasets/nc_register.py\n"


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_both_hosts_give_the_same_numbers(mammoth, tmp_path, scenario):
    options = WITH_BATCH_NORM | {
        "scenario": scenario,
        "head_init": "norm_matched",
        "bottleneck_dim": 8,
    }
    output = mammoth(*flags(model="er_nc", run_dir="run", **options))
    assert same_run(tmp_path / "run", run(tmp_path / "builtin", **options))
    assert summary(tmp_path / "run")["accuracy"]["head"] == printed(output, scenario)
    assert "The three parts of shallow forgetting" in output
    assert "Error in model" not in output
    assert "tensorboard --logdir run/tensorboard" in output


@pytest.mark.parametrize("model", ["der", "icarl"])
def test_a_stock_models_accuracy_is_tracked_without_changing_it(mammoth, tmp_path, model):
    options = WITH_BATCH_NORM | {"model": model, "n_classes": 4, "n_tasks": 2}
    mammoth(*flags(run_dir="tracked", track_accuracy=True, **options))
    mammoth(*flags(run_dir="bare", measure=False, **options))
    assert same_tensors(weights(tmp_path / "tracked"), weights(tmp_path / "bare"))
    rows = metrics(tmp_path / "tracked").dropna(subset="value")
    steps = rows[rows.metric == "tracked_lda_accuracy_past"].step
    assert steps.tolist() == [26, 27, 29, 30, 33, 40, 41, 50]
    final = set(rows[rows.step == 50].metric)
    of_logits = {"stability_gap", "anytime_accuracy", "debiased_accuracy"}
    assert {"stability_gap_features", "initial_probe_accuracy"} < final
    assert final & of_logits == (of_logits if model == "der" else set())


@pytest.mark.parametrize(
    "options",
    [
        {"model": "frozen", "backbone": "small-cnn", "classifier": "gaussian", "layers": "auto"},
        {"model": "frozen", "scenario": "dil"},
        {"model": "er_nc", "classifier": "ridge", "first_task_classes": 4, "n_tasks": 3},
        {"model": "frozen", "preset": None, "data_path": "features.npz", "scenario": "til"},
    ],
)
def test_both_hosts_give_the_same_classifiers(mammoth, tmp_path, options):
    arrays = blobs(n_tasks=5, per_task=2)
    np.savez(
        "features.npz", **{k: v for k, v in arrays.items() if "features" in k or "labels" in k}
    )
    options = options | {"class_order": "numpy:1993"}
    output = mammoth(*flags(run_dir="run", **options))
    assert same_run(tmp_path / "run", run(tmp_path / "builtin", **options))
    own = printed(output, options.get("scenario", "cil"))
    assert summary(tmp_path / "run")["accuracy"]["head"] == own


@pytest.mark.parametrize("preset", ["cifar100-simplecil", "cifar100-ranpac"])
def test_a_frozen_preset_needs_no_training_length(mammoth, tmp_path, preset):
    options = {"preset": preset, "dataset": "digits", "backbone": "mlp", "classifier": "ncm"}
    options |= {"n_tasks": 5, "resize_to": 10, "n_iters": None}
    mammoth(*flags(run_dir="run", **options))
    assert same_run(tmp_path / "run", run(tmp_path / "builtin", **options))


def test_frozen_on_mammoths_own_data_and_backbone(mammoth, tmp_path):
    write_mnist(tmp_path / "base")
    output = mammoth("--model=frozen", "--dataset=seq-mnist", "--classifier=ridge", "--run_dir=run")
    head = summary(tmp_path / "run")["accuracy"]["head"]
    assert head == printed(output, "cil") and min(head[-1]) > 70


@pytest.mark.parametrize("model", ["er", "icarl"])
def test_a_stock_model_follows_the_published_protocols(mammoth, tmp_path, model):
    options = {"first_task_classes": 4, "n_tasks": 4, "class_order": "numpy:1993"}
    output = mammoth(*flags(model=model, run_dir="run", readouts="ncm", **options))
    found = config(tmp_path / "run")
    assert found["class_order"] == np.random.RandomState(1993).permutation(10).tolist()
    assert found["classes_per_task"] == [4, 2, 2, 2]
    assert summary(tmp_path / "run")["accuracy"]["head"] == printed(output, "cil")
    assert summary(tmp_path / "run")["pooled"]["ncm"][-1] > 60


def test_a_model_that_needs_equal_tasks(mammoth):
    short = {"model": "hal", "n_iters": 3, "measure": False, "buffer_percent": 10}
    assert "needs equal tasks" in mammoth(*flags(first_task_classes=4, **short), status=2)
    assert "Task 2/2 done" in mammoth(*flags(scenario="dil", n_classes=6, n_tasks=2, **short))


def test_a_stock_model_is_refused_a_features_file(mammoth):
    np.savez("f.npz", **blobs(n_tasks=5))
    assert "--data_path holds features" in mammoth("--model=er", "--data_path=f.npz", status=2)


@pytest.mark.parametrize(("model", "scenario"), PAIRS)
def test_stock_models_are_measured_and_not_disturbed(mammoth, tmp_path, model, scenario):
    options = WITH_BATCH_NORM | {"model": model, "scenario": scenario}
    output = mammoth(*flags(run_dir="on", save_features="final", corrected_head=True, **options))
    mammoth(*flags(run_dir="off", measure=False, **options))
    on = tmp_path / "on"
    assert same_tensors(weights(on), weights(tmp_path / "off"))
    assert summary(on)["accuracy"]["head"] == printed(output, scenario)
    assert len(summary(on)["accuracy"]["corrected"]) == 5
    parts = [summary(on)[f"forgetting_{part}"] for part in ("features", "competition", "head")]
    assert sum(parts) == pytest.approx(summary(on)["shallow_forgetting"])
    rows = metrics(on)
    assert not rows.duplicated(["step", "metric", "task"]).any()
    assert {10, 25, 120, 125} <= set(rows[rows.metric == "nc1_within"].step)
    saved = np.load(on / "features.npz")
    assert 20 < saved["observed"][saved["train_tasks"] < 4].sum() <= 70  # the buffer's slots


@pytest.mark.parametrize("model", ["er", "der", "fdr", "icarl"])
def test_til_is_truly_multi_head(mammoth, tmp_path, model):
    """Without weight decay, a head gets no gradient at all before its task begins."""
    mammoth(*flags(model=model, scenario="til", optim_wd=0, save_features="all", run_dir="run"))
    names = [*(f"features-task{task}.npz" for task in range(4)), "features.npz"]
    heads = np.stack([np.load(tmp_path / "run" / name)["head_weight"] for name in names])
    for task in range(1, 5):
        changed = (heads[task] != heads[task - 1]).any(1)
        assert changed[: 2 * task + 2].all()  # replay reaches the earlier heads
        assert not changed[2 * task + 2 :].any()


@pytest.mark.parametrize("warns", [True, False])
def test_mammoths_own_schedule_draws_a_warning_if_it_ends_short(mammoth, tmp_path, warns):
    for reader in ("MNIST", "MyMNIST"):
        arrays = write_idx(tmp_path / "base" / "MNIST" / reader / "raw", n=200)
    size = (arrays["train-labels-idx1"] < 2).sum() - 1 if warns else 200
    words = f"--model=sgd --dataset=seq-mnist --lr=0.1 --batch_size={size} --num_workers=0"
    output = mammoth(*words.split(), "--measure=on", "--nc_every=0")
    assert (f"last step had a batch of 1, not {size}." in output) == warns
    assert ("last step had" in output) == warns


def test_bottleneck_and_norm_matching_on_a_stock_model(mammoth, tmp_path):
    options = {"lr": 0, "bottleneck_dim": 4, "head_init": "norm_matched", "save_features": "final"}
    mammoth(*flags(model="icarl", run_dir="run", **options))
    norms = weights(tmp_path / "run")["net.classifier.weight"].norm(dim=1)
    assert torch.allclose(norms[2:], norms[:2].mean())
    assert np.load(tmp_path / "run" / "features.npz")["train_features"].shape[1] == 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "icarl", "scenario": "dil"}, "icarl can't run dil"),
        ({"model": "icarl", "buffer_size": 9}, "a slot for each of 10 classes"),
        ({"model": "er_nc", "buffer_size": 9999}, "larger than"),
        ({"model": "er_nc", "colour": "red"}, "--colour"),
        ({"model": "er_nc", "backbone": "vgg"}, "--backbone"),
        ({"model": "nothing"}, "--model"),
        ({"model": "pnn"}, "pnn"),
        ({"model": "derpp"}, "--alpha"),
    ],
)
def test_refusals_exit_2(mammoth, tmp_path, changes, cause):
    output = mammoth(*flags(**changes), status=2)
    assert cause in output.splitlines()[-1]
    assert "Traceback" not in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("model", ["er_nc", "er"])
def test_a_nan_loss_names_the_step(mammoth, model):
    assert "the loss is nan at step 2" in mammoth(*flags(model=model, lr=1e30), status=1)


@pytest.mark.parametrize(("model", "said"), [("er_nc", "Resuming"), ("der", "restarting")])
def test_an_interrupted_run(mammoth, tmp_path, model, said):
    words = flags(model=model, n_iters=150, checkpoint_every=0.02)
    mammoth(*words, "--run_dir=whole")
    size = (tmp_path / "whole" / "metrics.csv").stat().st_size
    for number, status, share in ((signal.SIGTERM, 143, 0.2), (signal.SIGKILL, -9, 0.5)):

        def stop(pid, number=number, share=share):
            wait_until(logged(tmp_path / "broken", share * size))
            os.kill(pid, number)

        mammoth(*words, "--run_dir=broken", meanwhile=stop, status=status)
    assert said in mammoth(*words, "--run_dir=broken")
    assert same_run(tmp_path / "whole", tmp_path / "broken")
    assert "already complete" in mammoth(*words, "--run_dir=broken")


def test_seq_mnist_with_any_number_of_workers(mammoth, tmp_path):
    write_mnist(tmp_path / "base")
    words = flags(preset=None, model="er_nc", dataset="seq-mnist")
    outputs = [mammoth(*words, f"--num_workers={n}", f"--run_dir={n}") for n in (0, 2)]
    first, second = config(tmp_path / "0"), config(tmp_path / "2")
    assert first["class_order"] == second["class_order"] != sorted(first["class_order"])
    assert first["settings"]["backbone"] == "mnistmlp"
    assert same_run(tmp_path / "0", tmp_path / "2")
    assert summary(tmp_path / "0")["accuracy"]["head"] == printed(outputs[0], "cil")


@pytest.mark.parametrize("model", ["der --alpha 0.3", "fdr --alpha 0.3"])
def test_measuring_a_stock_dataset_changes_nothing(mammoth, tmp_path, model):
    write_mnist(tmp_path / "base")
    words = f"--model {model} --dataset seq-mnist --lr 0.1 --buffer_size 50 --seed 3"
    words = [
        *words.split(),
        "--num_workers=0",
        "--n_epochs=3",
        "--savecheck=last",
        f"--checkpoint_path={tmp_path / 'saved'}",
    ]
    plain = mammoth(*words, "--measure", "off", "--ckpt_name=off")
    assert not (tmp_path / "runs").exists()
    mammoth(*words, "--measure", "on", "--ckpt_name=on", "--nc_every=5", "--run_dir=run")
    on, off = (
        torch.load(next((tmp_path / "saved").glob(f"{name}_*.pt")))["model"]
        for name in ("on", "off")
    )
    assert same_tensors(on, off)
    assert summary(tmp_path / "run")["accuracy"]["head"] == printed(plain, "cil")


@pytest.mark.parametrize("model", ["er_nc", "er_keep", "icarl"])
def test_seq_cifar100_from_another_folder(tmp_path, model):
    """It runs in a fresh interpreter with a stale $PWD. torchvision is told to accept the mocks."""
    write_cifar100(tmp_path / "my data" / "CIFAR100" / "cifar-100-python")
    (tmp_path / "sitecustomize.py").write_text(
        "import torchvision.datasets.cifar as c\nc.check_integrity = lambda *_: True\n"
    )
    words = flags(
        preset=None,
        model=model,
        dataset="seq-cifar100",
        backbone="small-cnn" if model == "icarl" else "reduced-resnet18",
        n_iters=2,
        lr=0.01,
        batch_size=20,
        buffer_size=100,
        data_root="my data",
        num_workers=0,
        measure=True,
        probe="converged",
        bottleneck_dim=16,
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PWD": "/"}
    done = subprocess.run(
        [sys.executable, MAIN, *words],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert summary(folder)["accuracy"]["head"] == printed(done.stderr, "cil")
    assert config(folder)["recipe"]["padding"] == 4
    assert config(folder)["commits"]["mammoth"] == "ea967c34ac56d97d52e4baeb82274169cdface6e"


def test_a_sweep_on_the_mammoth_host(cli, tmp_path):
    grid = ["--grid", "model=er_nc,icarl", "scenario=dil"]
    result = cli(
        "sweep",
        "--out",
        "out",
        "--host",
        "mammoth",
        *flags(backbone="timm:test_resnet", weights="scratch", image_size=16, n_iters=3),
        *grid,
    )
    assert (result.status, "Left out: icarl can't run dil" in result.err) == (0, True), result.err
    (folder,) = (tmp_path / "out").glob("er_nc*")
    assert (config(folder)["host"], summary(folder)["status"]) == ("mammoth", "complete")
