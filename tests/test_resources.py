"""A full disk or too little memory ends in one line with the cause, and the path or the input."""

import errno
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, flags, noise, quick, run, same_run

from nc_extension.data import cache, catalog
from nc_extension.data.download import Archive, provide
from nc_extension.errors import one_line

SHORT = {"n_classes": 4, "n_tasks": 2, "n_iters": 2, "measure": False}
OWN = {"preset": None, "data_path": "own.npz", "backbone": "mlp", "model": "frozen"}
OWN |= {"n_tasks": 2, "measure": False}
FULL = "(No space left on device); make room"


@pytest.fixture(autouse=True)
def images():
    x, y = noise(8, 32, 32, 3), np.arange(8) % 4
    np.savez("own.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return x


@pytest.fixture
def disk_full_at(monkeypatch):
    """Send what is written to files with some text in their path to a device that is full."""
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    real = Path.open

    @contextmanager
    def fill(text):
        def redirected(path, mode="r", *arguments, **options):
            is_full = mode in ("wb", "ab") and text in str(path)
            return real(Path("/dev/full") if is_full else path, mode, *arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", redirected)
            yield

    return fill


def last_line(result):
    assert result.status == 1
    return result.err.splitlines()[-1]


@pytest.mark.parametrize("file", ["metrics.csv", "tensorboard", "checkpoint.safetensors"])
def test_a_full_disk_names_the_runs_file_and_the_run_can_be_finished(cli, disk_full_at, file):
    with disk_full_at(file):
        said = last_line(cli("train", *flags(run_dir="run", **SHORT)))
    assert FULL in said and f"can't write {Path('run', file).absolute()}" in said
    assert same_run(run(Path("run"), **SHORT), run(Path("whole"), **SHORT))


@pytest.mark.parametrize("text", ["train_images", "features-"])
def test_a_full_disk_names_the_cache(cli, disk_full_at, text):
    with disk_full_at(text):
        said = last_line(cli("train", *flags(**OWN)))
    assert FULL in said and "can't write data/.cache/" in said and "partial" not in said


def test_a_write_that_stops_halfway_gives_the_systems_reason():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        with pytest.raises(OSError) as failure:
            catalog.load_dataset(quick(**OWN))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "data/.cache/" in one_line(failure.value)
    assert os.strerror(errno.EFBIG) in one_line(failure.value)


def test_a_full_disk_names_the_reports_file(cli, disk_full_at, example_run, no_pictures):
    shutil.copytree(example_run, "run")
    with disk_full_at(".html"):
        said = last_line(cli("report", "run"))
    assert FULL in said and ".html" in said and "partial" not in said


def test_a_full_disk_is_not_taken_for_a_failed_download(disk_full_at):
    archive = Archive(Path("own.npz").absolute().as_uri(), "")
    with disk_full_at("downloads"), pytest.raises(OSError) as failure:
        provide((archive,), Path("downloads"))
    assert one_line(failure.value).startswith(f"can't write downloads/own.npz {FULL}")


def exhaust(*_, **__):
    torch.empty(2**58)


@pytest.mark.parametrize(
    ("place", "words", "named"),
    [
        ("nc_extension.analysis.analyze", ["analyze", "f.npz"], "'f.npz'"),
        ("numpy.lib.format.read_array", ["analyze", "f.npz"], "'f.npz'"),
        ("torch.load", ["analyze", "f.pt"], "'f.pt'"),
        ("nc_extension.hosts.saved.analyze_tasks", ["analyze", "f.npz", "--run_dir=r"], "'f.npz'"),
        ("nc_extension.report.build.begin_report", ["report", "many"], "runs in many"),
        ("nc_extension.data.catalog.read_arrays", ["train", *flags(**OWN)], "read own.npz"),
        ("nc_extension.hosts.extraction.cached_features", ["train", *flags(**OWN)], "of own.npz"),
    ],
)
def test_too_little_memory_names_the_input(cli, monkeypatch, place, words, named):
    np.savez("f.npz", **blobs())
    torch.save({"train_features": torch.ones(2, 2)}, "f.pt")
    monkeypatch.setattr(place, exhaust)
    said = last_line(cli(*words))
    assert said.startswith("nc-extension: the machine ran out of memory")
    assert named in said and "--batch_size" not in said


def test_a_users_own_loop_is_given_no_advice_on_our_flags():
    assert "ran out of memory" in one_line(MemoryError()) and "--" not in one_line(MemoryError())


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("train_images.npy", lambda content: content[:-1]),
        ("train_images.npy", lambda content: content.replace(b"(8,", b"(7,")),
        ("train_images.npy", lambda content: content[:200] + bytes(len(content) - 200)),
        ("test_labels.npy", lambda content: content.replace(b"}", b"(")),
        ("test_labels.npy", lambda content: b""),
        ("about.json", lambda content: b"{}"),
        ("about.json", None),
    ],
)
def test_a_damaged_cache_of_pixels_is_written_again(images, file, damage):
    catalog.load_dataset(quick(**OWN))
    (path,) = Path("data/.cache").glob(f"*/{file}")
    whole = path.read_bytes()
    for written in path.parent.iterdir():
        os.utime(written, (1, 1))
    path.unlink()
    if damage:
        path.write_bytes(damage(whole))
    assert np.array_equal(catalog.load_dataset(quick(**OWN))[0].train_images, images)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("step", ["content_digest", "write_json"])
def test_a_cache_of_pixels_may_be_deleted_while_it_is_made(images, monkeypatch, step):
    real = getattr(cache, step)
    monkeypatch.setattr(cache, step, lambda *given: shutil.rmtree("data") or real(*given))
    assert np.array_equal(catalog.load_dataset(quick(**OWN))[0].train_images, images)
