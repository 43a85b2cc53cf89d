"""The old and new tasks of the fine-tunings, as lists of (input, label)."""

import gzip
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from timm.data import ImageNetInfo

Item = tuple[Any, int]
N_HELD_OUT = 1000
"""How many samples of each task `compare` gets. No model was fine-tuned on them."""


@dataclass(frozen=True)
class Task:
    """An image is a function that opens it, and a text is a string."""

    train: list[Item]
    held_out: list[Item]
    n_classes: int


def _task(items: list[Item], n_classes: int) -> Task:
    random.Random(0).shuffle(items)
    return Task(items[N_HELD_OUT:], items[:N_HELD_OUT], n_classes)


def _opener(path: Path) -> Callable[[], Image.Image]:
    return partial(Image.open, path)


def imagenet(root: Path) -> Task:
    """One image of each of ImageNet's classes."""
    files = sorted((root / "imagenet-sample-images").glob("n*.JPEG"))
    return _task([(_opener(path), label) for label, path in enumerate(files)], 1000)


def tiny_imagenet(root: Path) -> Task:
    """Every fourth class of Tiny ImageNet, under its label in ImageNet."""
    wordnet_ids = ImageNetInfo().label_names()
    items: list[Item] = []
    for folder in sorted((root / "tiny-imagenet-200/train").glob("n*"))[::4]:
        label = wordnet_ids.index(folder.name)
        items += [(_opener(path), label) for path in sorted(folder.glob("images/*.JPEG"))]
    return _task(items, 1000)


def cifar100(root: Path) -> Task:
    items: list[Item] = []
    for label, folder in enumerate(sorted((root / "cifar100/train").iterdir())):
        items += [(_opener(path), label) for path in sorted(folder.glob("*.png"))]
    return _task(items, 100)


def fashion_mnist(root: Path) -> Task:
    file = root / "fashion-mnist/train-{}-ubyte.gz"
    pixels, labels = (
        np.frombuffer(gzip.decompress(Path(str(file).format(name)).read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    images = pixels[16:].reshape(-1, 28, 28)  # the files start with 16 and 8 bytes of header
    openers = [partial(Image.fromarray, image) for image in images]
    return _task([*zip(openers, labels[8:].tolist(), strict=True)], 10)


def intents(root: Path, classes: range, first_label: int, n_classes: int) -> Task:
    """Some of CLINC150's intents, in a fixed random order, labelled from `first_label`."""
    queries = json.loads((root / "oos-eval/data/data_full.json").read_bytes())["train"]
    names = sorted({intent for _, intent in queries})
    random.Random(0).shuffle(names)
    labels = {names[place]: label for label, place in enumerate(classes, first_label)}
    return _task([(text, labels[name]) for text, name in queries if name in labels], n_classes)
