"""Readers for the benchmarks' own layouts, and for Mammoth's preprocessed copies.

Each takes (folder, cache root), and returns None if its layout isn't in that folder.
"""

import gzip
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nc_extension.data.cache import cached
from nc_extension.data.decode import Listing, fit
from nc_extension.data.images import Images
from nc_extension.errors import InputError
from nc_extension.inputs import npz
from nc_extension.inputs.labels import column, encode
from nc_extension.seeds import random_streams_kept

CUB_SIDE = 256
"""CUB-200 is stored at this size, and cropped to 224."""
FASHION_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle_boot"),
)


def digits() -> Images:
    """Load scikit-learn's 1,797 digits, with the same stratified 70/30 split for every seed."""
    with random_streams_kept():  # importing scikit-learn draws a random number
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

    bunch = load_digits()
    images = np.rint(bunch.images * 255 / 16).astype(np.uint8)[..., None]
    x_train, x_test, y_train, y_test = train_test_split(
        images, bunch.target, test_size=0.3, stratify=bunch.target, random_state=0
    )
    return Images(x_train, y_train, x_test, y_test, [str(digit) for digit in range(10)])


def fashion_mnist(folder: Path, cache_root: Path) -> Images | None:
    """Read Fashion-MNIST's four IDX files, gzipped or not."""
    stems = [
        f"{s}-{kind}-ubyte" for s in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
    ]
    paths = [folder / stem if (folder / stem).exists() else folder / f"{stem}.gz" for stem in stems]
    if not all(path.exists() for path in paths):
        return None

    def read() -> Images:
        x_train, y_train, x_test, y_test = map(_idx, paths)
        if (len(x_train), len(x_test)) != (len(y_train), len(y_test)):
            raise InputError(
                f"the numbers of images and labels in {folder} differ; replace the files with "
                "fresh copies"
            )
        return Images(x_train[..., None], y_train, x_test[..., None], y_test, [*FASHION_NAMES])

    return cached(cache_root, paths, None, read)


def as_fashion_mnist(listing: Listing) -> Listing:
    """Make class folders match the IDX files: grey, with the same order of classes and images."""

    def letters(name: str) -> str:
        return re.sub("[^a-z]", "", name.lower()).removesuffix("top")

    def file_numbers(item: tuple[str, int]) -> tuple[int, list[int]]:
        return item[1], [int(number) for number in re.findall("[0-9]+", item[0])]

    ids = {letters(name): label for label, name in enumerate(FASHION_NAMES)}
    ids |= {str(label): label for label in range(10)}
    names = listing.class_names
    labels = [ids.get(letters(name) or name, -1) for name in names]
    if sorted(labels) == list(range(10)):
        names = [*FASHION_NAMES]
    else:
        labels = list(range(len(names)))
    train, test = (
        sorted(((path, labels[label]) for path, label in files), key=file_numbers)
        for files in (listing.train, listing.test)
    )
    return Listing(train, test, names, grey=True)


def _idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape).copy()


def cifar100(folder: Path, cache_root: Path) -> Images | None:
    paths = [folder / name for name in ("train", "test", "meta")]
    if not all(path.is_file() for path in paths):
        return None

    def split(batch: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        labels = np.array(batch["fine_labels"])
        order = np.lexsort((batch["filenames"], labels))  # the order of a copy as class folders
        return batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)[order], labels[order]

    def read() -> Images:
        train, test, meta = map(_unpickle_arrays, paths)
        return Images(*split(train), *split(test), meta["fine_label_names"])

    return cached(cache_root, paths, None, read)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain containers, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
        }
        if module.split(".")[0] != "numpy" or name not in known:
            raise pickle.UnpicklingError(f"{module}.{name} is no part of CIFAR-100")
        return known[name]


def _unpickle_arrays(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


def tiny_imagenet(folder: Path, cache_root: Path) -> Images | None:
    """Read Tiny ImageNet, testing on its validation split, since its test images have no labels."""
    annotations = folder / "val" / "val_annotations.txt"
    if not (annotations.exists() and (folder / "val" / "images").is_dir()):
        return None
    names = sorted(set(_text(folder / "wnids.txt").split()))
    rows = sorted(line.split()[:2] for line in _text(annotations).splitlines() if line.strip())
    labels = {name: label for label, name in enumerate(names)}
    train = [
        (str(path), labels[name])
        for name in names
        for path in sorted((folder / "train" / name).rglob("[!.]*.JPEG"))
    ]
    test = [(str(folder / "val" / "images" / file), labels[name]) for file, name in rows]
    return Listing(train, test, names).load(cache_root, 64)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def tiny_imagenet_mammoth(folder: Path, cache_root: Path) -> Images | None:
    """Read Mammoth's processed/{x,y}_{train,val}_NN.npy, whose pixels are in 0..1."""
    shards = [sorted(folder.glob(f"processed/x_{split}_*.npy")) for split in ("train", "val")]
    if not all(shards):
        return None

    def labels_of(path: Path) -> Path:
        return path.with_name("y" + path.name[1:])

    def split(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
        images = [np.rint(255 * np.load(path)).astype(np.uint8) for path in paths]
        labels = [np.load(labels_of(path)).ravel().astype(np.int64) for path in paths]
        return np.concatenate(images), np.concatenate(labels)

    sources = [path for paths in shards for x in paths for path in (x, labels_of(x))]
    return cached(
        cache_root, sources, None, lambda: _numbered(*split(shards[0]), *split(shards[1]))
    )


def cub200(folder: Path, cache_root: Path) -> Images | None:
    if not (folder / "train_test_split.txt").exists():
        return None

    def table(name: str) -> dict[str, str]:
        lines = _text(folder / f"{name}.txt").splitlines()
        return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())

    classes, labels, is_train = map(table, ("classes", "image_class_labels", "train_test_split"))
    index = {class_id: label for label, class_id in enumerate(classes)}
    splits: dict[str, list[tuple[str, int]]] = {"1": [], "0": []}
    for image, file in table("images").items():
        splits[is_train[image]].append((str(folder / "images" / file), index[labels[image]]))
    return Listing(splits["1"], splits["0"], list(classes.values())).load(cache_root, CUB_SIDE)


def cub200_mammoth(folder: Path, cache_root: Path) -> Images | None:
    """Read Mammoth's {train,test}_data.npz, skipping its pickled class names and its masks."""
    paths = [folder / "train_data.npz", folder / "test_data.npz"]
    if not all(path.exists() for path in paths):
        return None

    def split(path: Path) -> tuple[np.ndarray, np.ndarray]:
        arrays = npz.read_npz(path, ("data", "targets"))
        npz.require(arrays, "data", "targets")
        images = [fit(Image.fromarray(image), (CUB_SIDE, CUB_SIDE)) for image in arrays["data"]]
        return np.stack(images), column(arrays["targets"], "targets", len(images))

    return cached(cache_root, paths, None, lambda: _numbered(*split(paths[0]), *split(paths[1])))


def _numbered(
    x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> Images:
    names, labels = np.unique(y_train, return_inverse=True)
    test_labels = encode(y_test, names, "the test split", "the training split")
    return Images(x_train, labels, x_test, test_labels, [str(name) for name in names])
