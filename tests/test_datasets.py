import hashlib
import http.server
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from helpers import noise, save_image, write_cifar100, write_cub200, write_idx, write_tiny_imagenet

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.data import catalog
from nc_extension.data.cache import cached
from nc_extension.data.download import Archive
from nc_extension.data.images import Images
from nc_extension.data.stream import split_into_tasks

WRITERS = {"cifar100": write_cifar100, "tiny-imagenet": write_tiny_imagenet, "cub200": write_cub200}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every download in these tests goes to this loopback server."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            served.requests.append(self.path)

    handler = partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as served:
        served.requests = []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        served.official = dict(catalog.BENCHMARKS)
        for name, benchmark in served.official.items():
            local = tuple(
                replace(a, url=f"http://127.0.0.1:{served.server_port}/{a.name}")
                for a in benchmark.archives
            )
            monkeypatch.setitem(catalog.BENCHMARKS, name, replace(benchmark, archives=local))
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


def load(name):
    return catalog.load_dataset(resolve(dataset=name))[0]


def publish(tmp_path, name, *, right_checksum=True):
    (archive,) = catalog.BENCHMARKS[name].archives
    WRITERS[name](tmp_path / "source" / archive.unpacks_to)
    made = shutil.make_archive(
        "made", "zip" if archive.name.endswith("zip") else "gztar", tmp_path / "source"
    )
    (tmp_path / "served").mkdir()
    path = (tmp_path / made).rename(tmp_path / "served" / archive.name)
    if right_checksum:
        local = Archive(archive.url, hashlib.md5(path.read_bytes()).hexdigest(), archive.unpacks_to)
        catalog.BENCHMARKS[name] = replace(catalog.BENCHMARKS[name], archives=(local,))


def test_addresses_and_checksums_equal_torchvisions(server):
    (cifar,), theirs = server.official["cifar100"].archives, torchvision.datasets.CIFAR100
    assert (cifar.url, cifar.md5, cifar.unpacks_to) == (
        theirs.url,
        theirs.tgz_md5,
        theirs.base_folder,
    )
    theirs = torchvision.datasets.FashionMNIST
    expected = [(theirs.mirrors[0] + name, md5) for name, md5 in theirs.resources]
    assert [(a.url, a.md5) for a in server.official["fashion-mnist"].archives] == expected


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("cifar100", (200, 32, 32, 3)),
        ("tiny-imagenet", (40, 64, 64, 3)),
        ("cub200", (40, 256, 256, 3)),
    ],
)
def test_runs_that_start_together_download_once(tmp_path, server, name, shape):
    publish(tmp_path, name)
    with ThreadPoolExecutor(3) as pool:
        copies = list(pool.map(load, [name] * 3))
    assert len(server.requests) == 1
    for images in copies:
        assert images.train_images.shape == shape
        assert isinstance(images.train_images, np.memmap)
    if name != "cifar100":
        assert (images.train_images[:, 9, 9, 1] == 10 * images.train_labels).all()
        assert (images.test_images[:, 9, 9, 1] == 10 * images.test_labels).all()
        assert len(images.test_labels) == 20


def test_failed_downloads_leave_nothing(tmp_path):
    with pytest.raises(InputError, match=r"could not download .*404.*--data_root"):
        load("cifar100")
    publish(tmp_path, "cifar100", right_checksum=False)
    with pytest.raises(InputError, match="wrong checksum"):
        load("cifar100")
    assert {path.name for path in (tmp_path / "data" / "cifar100").iterdir()} <= {".lock"}


def test_an_unknown_layout_is_left_alone(tmp_path, server):
    save_image(tmp_path / "data" / "cifar100" / "mine.png", noise(4, 4))
    with pytest.raises(InputError, match="neither the official layout"):
        load("cifar100")
    assert server.requests == []


def test_cifar100_is_the_same_as_an_archive_and_as_folders(tmp_path, monkeypatch):
    source = tmp_path / "data" / "CIFAR100" / "cifar-100-python"  # where Mammoth keeps it
    write_cifar100(source)
    official = load("cifar100")
    for split in ("train", "test"):
        batch = pickle.loads((source / split).read_bytes())
        for row, label, name in zip(
            batch["data"], batch["fine_labels"], batch["filenames"], strict=True
        ):
            save_image(
                tmp_path / "other" / "cifar100" / split / f"c{label:02}" / name,
                np.dstack(row.reshape(3, 32, 32)),
            )
    monkeypatch.setenv("NC_DATA_ROOT", "other")
    np.testing.assert_equal(vars(load("cifar100")), vars(official))


def test_a_pickle_that_holds_more_than_arrays_is_refused(tmp_path):
    write_cifar100(tmp_path / "data" / "cifar100")
    (tmp_path / "data" / "cifar100" / "meta").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(InputError, match="no part of CIFAR-100"):
        load("cifar100")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_fashion_mnist(tmp_path, suffix):
    arrays = write_idx(tmp_path / "data" / "fashion-mnist", suffix)
    images = load("fashion-mnist")
    assert np.array_equal(images.test_images[..., 0], arrays["t10k-images-idx3"])
    assert np.array_equal(images.train_labels, arrays["train-labels-idx1"])


def test_mammoths_preprocessed_files(tmp_path):
    pixels, labels = noise(4, 64, 64, 3), np.array([1, 0, 2, 1])
    (tiny := tmp_path / "data" / "TINYIMG" / "processed").mkdir(parents=True)
    (cub := tmp_path / "data" / "CUB200").mkdir()
    for split in ("train", "val"):
        for shard in (0, 1):
            np.save(
                tiny / f"x_{split}_0{shard + 1}.npy",
                pixels[2 * shard : 2 * shard + 2] / np.float32(255),
            )
            np.save(tiny / f"y_{split}_0{shard + 1}.npy", labels[2 * shard : 2 * shard + 2])
    for split in ("train", "test"):
        np.savez(
            cub / f"{split}_data.npz", data=pixels, targets=labels, classes=np.array({1: "pickled"})
        )
    assert np.array_equal(load("tiny-imagenet").train_images, pixels)
    assert (
        load("tiny-imagenet").test_labels.tolist()
        == load("cub200").test_labels.tolist()
        == [1, 0, 2, 1]
    )
    assert load("cub200").train_images.shape == (4, 256, 256, 3)


def test_cache_decodes_once_and_notices_a_change(tmp_path):
    source, calls = tmp_path / "source", []

    def read():
        calls.append(1)
        return Images(noise(2, 3, 3, 1), np.arange(2), noise(2, 3, 3, 1), np.arange(2), ["a", "b"])

    source.write_text("one")
    with ThreadPoolExecutor(4) as pool:
        first, *_ = pool.map(lambda _: cached(tmp_path, [source], None, read), range(4))
    first.train_images[:] = 0  # must not reach the file
    assert cached(tmp_path, [source], None, read).train_images.any()
    assert len(calls) == 1
    source.write_text("another")
    cached(tmp_path, [source], None, read)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "names",
    [
        "0 1 2 3 4 5 6 7 8 9",
        "T-shirt_top Trouser Pullover Dress Coat Sandal Shirt Sneaker Bag Ankle-boot",
        "tshirt trouser pullover dress coat sandal shirt sneaker bag ankle_boot",
    ],
)
def test_fashion_mnist_is_the_same_as_class_folders(tmp_path, monkeypatch, names):
    arrays = write_idx(tmp_path / "data" / "fashion-mnist", n=120)
    official = load("fashion-mnist")
    for split, stem in (("training", "train"), ("testing", "t10k")):
        folder = tmp_path / "other" / "fashion-mnist" / "unzipped" / split
        pairs = zip(arrays[f"{stem}-images-idx3"], arrays[f"{stem}-labels-idx1"], strict=True)
        for index, (image, label) in enumerate(pairs):
            save_image(folder / names.split()[label] / f"{index}.png", image)
    monkeypatch.setenv("NC_DATA_ROOT", "other")
    folders, settings = load("fashion-mnist"), resolve(dataset="fashion-mnist")
    ours, theirs = (split_into_tasks(images, settings) for images in (folders, official))
    assert (ours.class_names, ours.digest) == (theirs.class_names, theirs.digest)
    samples = torch.arange(120)
    assert torch.equal(ours.train.images(samples), theirs.train.images(samples))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tiny-imagenet", "train/n00000003/images/n00000003_1.JPEG"),
        ("tiny-imagenet", "val/images/val_7.JPEG"),
        ("cub200", "images/004.Bird_3/2.jpg"),
    ],
)
def test_the_cache_notices_any_image_that_is_overwritten_in_place(tmp_path, name, file):
    WRITERS[name](tmp_path / "data" / name)
    first = load(name)
    assert max(first.train_images.max(), first.test_images.max()) < 250
    save_image(tmp_path / "data" / name / file, np.full((64, 64, 3), 255, np.uint8))
    second = load(name)
    assert max(second.train_images.max(), second.test_images.max()) == 255
    assert second.digest != first.digest


@pytest.mark.parametrize("name", ["tiny-imagenet", "cub200"])
def test_index_files_saved_again_on_windows(tmp_path, name):
    WRITERS[name](tmp_path / "data" / name)
    clean = load(name)
    for path in (tmp_path / "data" / name).rglob("*.txt"):
        path.write_text(f"{path.read_text()}\n \n", encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_equal(vars(load(name)), vars(clean))


@pytest.mark.parametrize(
    ("names", "order", "bad"),
    [
        ("abcd", "0,1,x,3", "x"),
        ("abcd", "3,-1,0,2", "-1"),
        ("abcd", "0,1,2.0,3", "2.0"),
        ("abcd", "a,b,2,d", "2"),
        ("5678", "5,6,7,9", "9"),
        ("1234", "4,3,2,9", "9"),
    ],
)
def test_a_class_order_with_one_bad_item_names_only_that(names, order, bad):
    pixels, labels = noise(4, 1, 1, 1), np.arange(4)
    images = Images(pixels, labels, pixels, labels, list(names))
    with pytest.raises(InputError, match=f"has '{bad}';"):
        split_into_tasks(images, resolve(n_tasks=2, class_order=order))
