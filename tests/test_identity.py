"""A run on other data is another run, and one on the same data is found again."""

import errno
import fcntl
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import config, noise, quick, save_image, summary, write_idx
from PIL import Image

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.config.identity import identity, run_name
from nc_extension.data import catalog
from nc_extension.hosts.builtin import train
from nc_extension.hosts.place import locate
from nc_extension.sweep.plan import parse_grid, plan

TINY = {"preset": None, "backbone": "mlp", "n_tasks": 1, "n_iters": 1, "measure": False}


def run(**changes):
    return train(quick(**TINY | changes)).path


def write_bmps(folder, seed, splits=("train", "test")):
    """Write images whose names, sizes and modification times are the same for every seed."""
    for s, split in enumerate(splits):
        for index, image in enumerate(noise(4, 4, 4, 3, seed=10 * seed + s)):
            save_image(path := Path(folder, split, f"c{index % 2}", f"{index}.bmp"), image)
            os.utime(path, ns=(0, 0))


def link_splits(folder, seed):
    write_bmps(f"{folder}-store", seed)
    Path(folder).mkdir()
    for split in ("train", "test"):
        Path(folder, split).symlink_to(Path(f"{folder}-store", split).absolute())


def write_fashion(root, n):
    write_idx(Path(root, "fashion-mnist"), n=n)
    return {"dataset": "fashion-mnist", "data_root": root}


def without_digest(folder):
    """Rewrite a run's config as release 0.1.0 wrote it."""
    content = config(folder)
    del content["data_digest"]
    (folder / "config.json").write_text(json.dumps(content | {"format": 1}))
    return folder


@pytest.mark.parametrize("made_by", [lambda folder: folder, without_digest])
class TestOtherDataIsAnotherRun:
    def test_linked_splits(self, made_by):
        link_splits("a", 0)
        link_splits("b", 1)
        first, second = made_by(run(data_path="a")), run(data_path="b")
        assert first != second
        assert (run(data_path="a"), run(data_path="b")) == (first, second)

    def test_images_edited_in_place(self, made_by):
        write_bmps("set", 0)
        first = made_by(run(data_path="set"))
        write_bmps("set", 1, ["train"])
        assert config(run(data_path="set"))["recipe"] != config(first)["recipe"]
        with pytest.raises(InputError, match="other images or labels"):
            run(data_path="set", run_dir=str(first))

    def test_another_data_root(self, made_by):
        here, there = write_fashion("a", 60), write_fashion("b", 60)
        path = Path("b/fashion-mnist/t10k-images-idx3-ubyte")
        path.write_bytes(path.read_bytes()[:-1] + b"\xff")
        first = made_by(run(**here))
        assert first.name == run_name(quick(**TINY | here))
        assert run(**there).name.startswith(f"{first.name}-")

    def test_but_the_same_data_elsewhere_or_absent_is_not(self, made_by, monkeypatch):
        first = made_by(run(**write_fashion("a", 60)))
        written = (first / "summary.json").stat().st_mtime_ns
        assert run(**write_fashion("b", 60)) == first
        monkeypatch.delattr(catalog, "provide")  # nothing is downloaded only to be compared
        assert run(dataset="fashion-mnist", data_root="absent") == first
        assert (first / "summary.json").stat().st_mtime_ns == written


def test_a_folders_part_in_a_runs_name_never_changes():
    write_bmps("set", 0)
    Path("set/.hidden").write_text("left out")
    Path("set/notes.txt").write_text("counted")
    Path("set/link").symlink_to("train")
    assert identity(resolve(data_path="set"))["data"] == "bde87d14d048778b"


def swap_test_classes():
    for old, new in (("c0", "x"), ("c1", "c0"), ("x", "c1")):
        Path("store/test", old).rename(Path("store/test", new))


def mirror_a_training_image():
    path = Path("store/train/c0/0.bmp")
    save_image(path, np.array(Image.open(path))[:, ::-1].copy())


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize(
    "edit", [lambda: write_bmps("store", 1, ["test"]), mirror_a_training_image, swap_test_classes]
)
def test_a_run_without_a_digest_is_reused_only_while_its_files_are_untouched(edit, is_copied):
    write_bmps("store", 0)
    Path("set").mkdir()
    for split in ("train", "test"):
        Path("set", split).symlink_to(Path("store", split).absolute())
    first = without_digest(run(data_path="set"))
    assert run(data_path="set") == first
    time.sleep(0.02)  # a file's times are rounded to the kernel's tick
    edit()
    if is_copied:
        (first / "config.json").touch()
    with pytest.raises(InputError, match="may have been changed since; give another --run_dir"):
        run(data_path="set", run_dir=str(first))
    assert run(data_path="set") != first and "data_digest" not in config(first)


def test_a_run_without_a_digest_is_reused_on_a_copy_of_an_npz_or_of_a_benchmark(monkeypatch):
    x = noise(2, 4, 4, 1)
    np.savez("set.npz", x_train=x, y_train=[0, 1], x_test=x, y_test=[0, 1])
    own = without_digest(run(data_path="set.npz"))
    assert run(data_path=shutil.move("set.npz", "moved.npz")) == own

    first = run(**write_fashion("a", 60))
    official = {**vars(catalog.BENCHMARKS["fashion-mnist"]), "digest": config(first)["data_digest"]}
    without_digest(first)
    shutil.rmtree("a")
    copy = quick(**TINY | write_fashion("b", 60))
    assert locate(copy).absolute() != first
    monkeypatch.setitem(catalog.BENCHMARKS, "fashion-mnist", catalog.Benchmark(**official))
    assert locate(copy).absolute() == first


@pytest.mark.parametrize(
    ("wrap", "was_loaded"),
    [
        (lambda state: state, True),
        (lambda state: {"state_dict": state}, True),
        (lambda state: {"model": state}, False),
        (lambda state: {f"module.{key}": value for key, value in state.items()}, False),
    ],
)
def test_a_released_run_is_reused_only_if_its_weights_were_loaded(wrap, was_loaded, capsys):
    torch.save(wrap(timm.create_model("test_resnet").state_dict()), "w.pt")
    settings = quick(backbone="timm:test_resnet", weights="w.pt")
    (old := Path("runs", run_name(settings))).mkdir(parents=True)
    config = {"format": 1, "settings": {}, "identity": identity(settings)}
    (old / "config.json").write_text(json.dumps(config | {"recipe": {"resize": [160, 160]}}))
    assert (locate(settings) == old) == was_loaded
    assert ("random weights" in capsys.readouterr().err) != was_loaded


def test_a_grid_over_data_has_a_run_for_each():
    for seed, name in enumerate("ab"):
        link_splits(name, seed)
    shutil.copytree("a", "copy", symlinks=True)
    jobs, _ = plan([], parse_grid(["data_path=a,b,copy"]), Path("out"), None)
    assert [job.label for job in jobs] == ["data_path=a", "data_path=b"]


def test_an_npz_rewritten_with_the_same_size_and_time_gives_the_new_pixels():
    for seed in (0, 1):
        x = noise(2, 4, 4, 1, seed=seed)
        np.savez("set.npz", x_train=x, y_train=[0, 1], x_test=x, y_test=[0, 1])
        os.utime("set.npz", ns=(0, 0))
        assert np.array_equal(catalog.load_dataset(resolve(data_path="set.npz"))[0].test_images, x)


def test_a_command_looks_at_a_folder_once(monkeypatch):
    write_bmps("set", 0)
    listed, list_folder = [], catalog.list_folder
    monkeypatch.setattr(catalog, "list_folder", lambda f: listed.append(f) or list_folder(f))
    run(data_path="set")
    plan(["--data_path=set"], parse_grid(["seed=1,2", "data_root=data"]), Path("out"), None)
    assert len(listed) == 2


@pytest.mark.parametrize("code", ["ENOLCK", "ENOSYS", "EOPNOTSUPP"])
def test_a_file_system_without_locks_warns_once_and_goes_on(cli, monkeypatch, code):
    def no_locks(*_):
        raise OSError(getattr(errno, code), "No locks available")

    Path("run").mkdir()
    Path("run/.lock").write_text("4321\nanother-node\n")  # as a soft lock's killed holder leaves it
    write_bmps("set", 0)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    result = cli("train", "--data_path=set", "--n_tasks=1", "--n_iters=1", "--run_dir=run")
    assert (result.status, result.err.count("has no locks")) == (0, 1)
    assert summary(Path("run"))["status"] == "complete"
