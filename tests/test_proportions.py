"""A photo reaches the network in its own proportions, and a stretched run stays what it was."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import config, quick, same_run, save_image
from PIL import Image, ImageDraw

import nc_extension as nc
from nc_extension.data.preprocess import Recipe
from nc_extension.hosts.builtin import train
from nc_extension.hosts.setup import Setup
from nc_extension.monitor.recorder import Recorder
from nc_extension.report.runs.groups import group_by_seed
from nc_extension.report.runs.load import open_runs
from nc_extension.sweep.plan import plan

PHOTOS = {"preset": None, "backbone": "timm:test_resnet", "weights": "scratch", "n_tasks": 2}
PHOTOS |= {"n_iters": 1, "batch_size": 2, "measure": False, "class_order": "natural"}
SMALL = PHOTOS | {"data_path": "set.npz", "backbone": "mlp", "image_size": 8}
WIDE, TALL = (640, 360), (360, 640)


def disc(size):
    image, (x, y), radius = Image.new("RGB", size), np.divide(size, 2), min(size) // 4
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), "white")
    return np.array(image)


def write(path, *sizes):
    """Write each size's disc once for each of two classes, in both splits."""
    if path.endswith(".npz"):
        x, y = np.stack([disc(size) for size in sizes] * 2), np.repeat([0, 1], len(sizes))
        np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y)
        return
    for number, size in enumerate(sizes):
        save_image(Path(path, "train", "a", f"{number}.bmp"), disc(size))
    shutil.copytree(Path(path, "train", "a"), Path(path, "train", "b"))
    shutil.copytree(Path(path, "train"), Path(path, "test"))


def shapes(inputs):
    """Return the height over the width of each image's bright part."""
    bright = inputs[:, 0] > (inputs[:, 0].max() + inputs[:, 0].min()) / 2
    return (bright.any(2).sum(1) / bright.any(1).sum(1)).tolist()


def inputs_of(model, images):
    seen = []
    with model.net.body.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        model.features(images)
    return seen[-1]


@pytest.mark.parametrize(
    ("path", "sizes", "options"),
    [
        ("set", [WIDE], {}),
        ("set", [TALL, TALL, WIDE, (300, 300)], {}),
        ("set", [WIDE], {"resize_to": 200, "interpolation": "bicubic"}),
        ("set", [WIDE], {"backbone": "small-cnn", "resize_to": 256}),
        ("set.npz", [(160, 90)], {}),
        ("set.npz", [(90, 160)], {"backbone": "small-cnn", "image_size": 96}),
        ("set.npz", [(160, 90)], {"image_size": 96, "resize_to": 112}),
    ],
)
def test_a_disc_stays_round(path, sizes, options):
    write(path, *sizes)
    setup = Setup.load(quick(**PHOTOS | {"data_path": path} | options))
    images, preprocess = setup.stream.train.store, setup.preprocess
    room = np.subtract(images.shape[1:3], preprocess.recipe.crop) // 2 + preprocess.recipe.padding
    views = torch.tensor([[room[0] + 2, room[1] - 3, 1]] * len(images))
    for inputs in (preprocess(images), preprocess(images, views)):
        assert inputs.shape[1:] == preprocess.recipe.input_shape
        assert shapes(inputs) == pytest.approx([1] * len(images), abs=0.04)


@pytest.mark.parametrize("model", ["er_nc", "frozen"])
def test_photos_are_as_sharp_as_with_image_size_in_training_and_afterwards(model):
    write("set", WIDE, WIDE, TALL)
    options = PHOTOS | {"data_path": "set", "model": model}
    loaded = nc.load_model(train(quick(**options)).path)
    told = Setup.load(quick(**options, image_size=160))
    expected = told.preprocess(told.stream.train.store)
    untold = Setup.load(quick(**options))
    assert torch.equal(untold.preprocess(untold.stream.train.store), expected)
    for row, size in ((0, WIDE), (2, TALL)):
        assert torch.equal(inputs_of(loaded, disc(size)[None])[0], expected[row])


def test_square_images_and_flat_vectors_are_resized_whole():
    write("set.npz", (12, 12))
    x = np.arange(20, dtype=np.uint8).reshape(2, 10)
    np.savez("flat.npz", x_train=x, y_train=[0, 1], x_test=x, y_test=[0, 1])
    for path, crop in (("set.npz", (12, 12)), ("flat.npz", (1, 10))):
        setup = Setup.load(quick(**SMALL | {"data_path": path, "resize_to": 9}))
        assert (setup.preprocess.recipe.crop, setup.preprocess.recipe.enlarged) == (crop, (9, 9))
        assert len(setup.stream.digest) == 16


@pytest.fixture
def stretched(monkeypatch):
    """Make a run as the releases did that stretched photos, and perhaps cut it off."""
    write("set.npz", (32, 18), (32, 18))
    save = Recorder.save_state

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    def make(cut_off=False, **changes):
        with monkeypatch.context() as patch:
            patch.setattr("nc_extension.store.run_folder.FORMAT", 1)
            patch.setattr(Recipe, "undistorted", lambda recipe: recipe, raising=False)
            patch.setattr("nc_extension.hosts.place.is_cropped", lambda _: False, raising=False)
            patch.setattr("nc_extension.hosts.setup.is_cropped", lambda _: False, raising=False)
            if not cut_off:
                return train(quick(**SMALL | changes)).path
            patch.setattr(Recorder, "save_state", save_and_stop)
            with pytest.raises(KeyboardInterrupt):
                train(quick(**SMALL | changes))
        return next(Path("runs").iterdir()).absolute()

    return make


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("model", ["er_nc", "frozen"])
def test_a_stretched_run_is_kept_apart_and_loads_with_its_own_pixels(stretched, model):
    options = {"model": model, "measure": True, "save_features": "final"}
    old = stretched(**options)
    before, new = contents(old), train(quick(**SMALL | options)).path
    assert new != old and train(quick(**SMALL | options)).path == new
    with pytest.raises(nc.InputError, match="stretched photos; give another --run_dir"):
        train(quick(**SMALL | options, run_dir=str(old)))
    assert contents(old) == before
    for folder, shape in ((old, 32 / 18), (new, 1)):
        loaded, photo = nc.load_model(folder), disc((32, 18))[None]
        assert shapes(inputs_of(loaded, photo)) == pytest.approx([shape], abs=0.3)
        saved = np.load(folder / "features.npz")["test_features"]
        assert loaded.features(photo)[0].numpy() == pytest.approx(saved[0], abs=1e-5)
    train(quick(**SMALL | options, seed=2))
    groups, left_out = group_by_seed(open_runs(Path("runs"))[0])
    assert (sorted(len(group.trials) for group in groups), left_out) == ([1, 2], [])


@pytest.mark.parametrize("model", ["er_nc", "frozen"])
def test_a_cut_off_stretched_run_continues_only_when_it_is_named(stretched, capsys, model):
    old = stretched(cut_off=True, model=model)
    before = contents(old)
    assert train(quick(**SMALL, model=model)).path != old and contents(old) == before
    assert f"--run_dir runs/{old.name}" in capsys.readouterr().err
    train(quick(**SMALL, model=model, run_dir=str(old)))
    assert same_run(old, stretched(model=model, run_dir="whole"))
    assert config(old)["recipe"]["crop"] == [18, 32]


def test_a_sweep_does_not_take_the_summary_of_a_stretched_run_for_its_own(stretched):
    words = [f"--{name}={value}" for name, value in SMALL.items() if value]

    def job():
        return plan(words, {}, Path("out"), None, Path("kept"))[0][0]

    first = job()
    stretched(**{name: value for name, value in vars(first.settings).items() if value is not None})
    first.summarise()
    shutil.rmtree("out")
    assert "other settings, images or labels" in job().damage
