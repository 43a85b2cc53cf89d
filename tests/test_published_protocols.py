"""The class orders, task sizes and resizing that published results use."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, config, noise, quick, run, summary, write_cifar100
from made_up import write_run
from PIL import Image
from pytest import approx
from torchvision import transforms

import nc_extension as nc
from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.data.stream import task_sizes
from nc_extension.hosts.setup import Setup


@pytest.fixture
def cifar(tmp_path):
    write_cifar100(tmp_path / "data/cifar100/cifar-100-python")


def test_numpys_order_is_that_of_all_the_classes(cifar):
    for options in ({}, {"seed": 5, "n_classes": 20, "n_tasks": 4}):
        order = Setup.load(resolve(class_order="numpy:1993", **options)).stream.class_order
        assert order[:4] == [68, 56, 78, 8]
        assert order == np.random.RandomState(1993).permutation(100)[: len(order)].tolist()


@pytest.mark.parametrize("typed", ["numpy:1993", "NumPy: 1993", " numpy:01993 "])
def test_numpys_order_as_it_is_typed(typed):
    assert resolve(class_order=typed).class_order == "numpy:1993"


@pytest.mark.parametrize("typed", ["numpy:", "numpy:-1", "numpy:x", "numpy:4294967296"])
def test_a_seed_that_numpy_does_not_take(typed):
    with pytest.raises(InputError, match="as in numpy:1993"):
        resolve(class_order=typed)


def sizes(first, n_tasks, scenario="cil"):
    settings = resolve(first_task_classes=first, n_tasks=n_tasks, scenario=scenario)
    return task_sizes(100, settings)


def test_the_other_tasks_share_the_rest():
    assert sizes(50, 6) == [50, 10, 10, 10, 10, 10]
    assert sizes(50, 4) == [50, 17, 17, 16]
    assert sizes(1, 2) == [1, 99]
    assert sizes(100, 1) == [100]
    assert sizes(25, 4, "dil") == [25] * 4


@pytest.mark.parametrize(
    ("case", "allowed"),
    [
        ((96, 6), "1 to 95"),
        ((91, 6, "til"), "2 to 90"),
        ((1, 6, "til"), "2 to 90"),
        ((50, 1), "100"),
        ((50, 4, "dil"), "25"),
    ],
)
def test_a_first_task_that_does_not_fit(case, allowed):
    with pytest.raises(InputError, match=f"--first_task_classes .* give {allowed}\\."):
        sizes(*case)


@pytest.mark.parametrize("model", ["er_nc", "er_keep", "frozen"])
def test_a_larger_first_task_is_trained_and_loaded(tmp_path, model):
    options = {"model": model, "first_task_classes": 6, "n_tasks": 3, "scenario": "til"}
    folder = run(tmp_path / "run", **options)
    assert config(folder)["classes_per_task"] == [6, 2, 2]
    test = Setup.load(quick(**options)).stream.test
    predicted = nc.load_model(folder).predict(test.images(torch.arange(len(test))), test.tasks)
    accuracy = 100 * float((predicted == test.labels).double().mean())
    assert accuracy == approx(summary(folder)["pooled"]["head"][-1])


@pytest.mark.parametrize(
    ("preset", "side"), [("cifar100-simplecil", 256), ("cifar100-ranpac", 224)]
)
def test_the_presets_give_the_pixels_that_pillow_gives(cifar, preset, side):
    images = noise(4, 32, 32, 3)  # noise overshoots far more than a photograph does
    resize = transforms.Resize(side, transforms.InterpolationMode.BICUBIC)
    theirs = transforms.Compose([resize, transforms.CenterCrop(224), transforms.ToTensor()])
    expected = torch.stack([theirs(Image.fromarray(image)) for image in images])
    ours = Setup.load(resolve(preset=preset, device="cpu")).preprocess(torch.from_numpy(images))
    levels = 255 * (ours - expected).abs()
    assert levels.max() < 1.001 and (levels > 0.01).double().mean() < 1e-3


def test_an_input_cannot_be_cropped_from_a_smaller_image():
    with pytest.raises(InputError, match="--resize_to 4 is smaller than the input of 8 pixels"):
        Setup.load(quick(resize_to=4))


def test_only_runs_of_a_protocol_stand_beside_its_published_values(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nc_extension.report.build.plan_figures", lambda *_: [])

    def write(name, preset, sizes, values, **more):
        more |= {"preset": preset, "n_tasks": len(sizes), "n_classes": sum(sizes)}
        write_run(tmp_path / name, values, config={"classes_per_task": sizes}, **more)

    two_points = {"head_pooled_accuracy": [97.0, 95.5]}
    write("begun", "cifar100-simplecil", [5, 5], two_points)
    write("held out", "cifar100-simplecil", [5, 5], two_points, holdout=10)
    write("normalised", "cifar100-simplecil", [5, 5], two_points, normalize=True)
    write("other classifier", "cifar100-simplecil", [5, 5], two_points, classifier="ridge")
    write("other tasks", "cifar100-simplecil", [10, 10], two_points)
    finals = {"head_pooled_accuracy": 88.0, "ridge_pooled_accuracy": 87.25}
    write("whole", "cifar100-ranpac", [10] * 10, finals)
    result = cli("report", ".")
    table = pd.read_csv("report/published.csv")
    assert table.classifier.tolist() == ["ncm", "ncm", "ridge", "ranpac"]
    assert table.classes.tolist() == [5, 10, 100, 100]
    assert table.difference.tolist() == approx([-0.8, 0.5, 0.25, -1])
    assert "87.25" in result.out and "87.25" in (tmp_path / "report/index.html").read_text()


@pytest.mark.parametrize(("tasks", "status", "n_runs"), [("", 0, 2), ("4", 0, 2), ("21", 2, 0)])
def test_the_script_runs_both_presets(tasks, status, n_runs):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "SIMPLECIL_TASKS": tasks}
    command = [ROOT / "sweeps/published.sh", "--dry_run"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    names = {line for line in result.stdout.splitlines() if "frozen-cifar100" in line}
    assert (result.returncode, len(names)) == (status, n_runs)
