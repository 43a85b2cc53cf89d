import ast
import gzip
import json
import pickle
import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from PIL import Image
from pytest import approx
from safetensors.torch import load_file

from nc_extension.config import resolve
from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.hosts.builtin import train

ROOT = Path(__file__).parents[1]
MAIN = str(ROOT / "mammoth" / "main.py")
QUICK = {"preset": "digits", "n_iters": 30, "nc_every": 20, "device": "cpu", "threads": 1}
BETWEEN_STEPS = "tracked|anytime|stability|initial"
"""A pattern for the metrics that need the network at other times than the ends of tasks."""


def quick(**changes):
    return resolve(**QUICK | changes)


def flags(**changes):
    spelled = {
        k: {True: "on", False: "off"}[v] if isinstance(v, bool) else v
        for k, v in (QUICK | changes).items()
    }
    return [f"--{name}={value}" for name, value in spelled.items() if value is not None]


def run(folder, **changes):
    return train(quick(run_dir=str(folder), **changes)).path


def use_classifier(monkeypatch, name, make):
    """Let runs get the classifier of this name from `make`, as for a smaller one."""
    monkeypatch.setitem(CLASSIFIERS, name, SimpleNamespace(make=make, label=name))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def config(folder):
    return json.loads((folder / "config.json").read_text())


def metrics(folder):
    return pd.read_csv(folder / "metrics.csv")


def weights(folder):
    tensors = load_file(folder / "checkpoint.safetensors")
    return {name: value for name, value in tensors.items() if name.startswith("net.")}


def same_tensors(a, b):
    return bool(a) and a.keys() == b.keys() and all(torch.equal(a[k], b[k]) for k in a)


def same_run(a, b):
    same_log = (a / "metrics.csv").read_bytes() == (b / "metrics.csv").read_bytes()
    return same_log and same_tensors(weights(a), weights(b))


LEARN = {"n_classes": 4, "n_tasks": 2, "n_iters": 200, "nc_every": 100}


def learned(folder):
    """Tell whether a `LEARN` run's first loss fell, and its head knew each task at that task's end.

    A probe or a nearest mean can't show this, since they separate digits on untrained features too.
    """
    rows, head = metrics(folder), summary(folder)["accuracy"]["head"]
    loss = rows[rows.metric == "train_loss"].set_index("step").value
    return loss[200] < 0.7 * loss[100] and min(head[0][0], head[1][1]) > 80


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def logged(folder, n_bytes):
    path = folder / "metrics.csv"
    return lambda: path.exists() and path.stat().st_size > n_bytes


def blobs(seed=0, n_tasks=3, per_task=3, n=30, d=12, scenario="cil", stored=4):
    """Make a features file's arrays: Gaussian classes, with `stored` observed per past class."""
    rng = np.random.default_rng(seed)
    n_classes = n_tasks * per_task
    means, mixing = 2 * rng.normal(size=(n_classes, d)), rng.normal(size=(d, d)) / 2
    classes = np.repeat(np.arange(n_classes), n)
    labels = classes % per_task if scenario == "dil" else classes
    arrays = {"scenario": scenario, "head_weight": rng.normal(size=(labels.max() + 1, d))}
    for split in ("train", "test"):
        arrays[f"{split}_features"] = means[classes] + rng.normal(size=(len(classes), d)) @ mixing
        arrays[f"{split}_labels"], arrays[f"{split}_tasks"] = labels, classes // per_task
    arrays["observed"] = (classes // per_task == n_tasks - 1) | (
        np.arange(len(classes)) % n < stored
    )
    return arrays


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


# Small mock datasets, in the layouts of the official archives.


def write_cifar100(folder, per_class=2):
    folder.mkdir(parents=True)
    for seed, split in enumerate(("train", "test")):
        labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(100), per_class))
        batch = {
            "data": noise(len(labels), 3072, seed=seed),
            "fine_labels": labels.tolist(),
            "filenames": [f"{split}_{i:04}.png" for i in range(len(labels))],
        }
        (folder / split).write_bytes(pickle.dumps(batch, protocol=4))
    (folder / "meta").write_bytes(
        pickle.dumps({"fine_label_names": [f"c{i:02}" for i in range(100)]})
    )


def write_tiny_imagenet(folder, n_classes=20):
    """Write Tiny ImageNet's layout.

    Class c is a flat grey of level 10c, and its first image is a greyscale JPEG.
    """
    names = [f"n{c:08}" for c in range(n_classes)]
    for c, name in enumerate(names):
        flat = np.full((64, 64, 3), 10 * c, np.uint8)
        save_image(folder / "train" / name / "images" / f"{name}_0.JPEG", flat[..., 0])
        save_image(folder / "train" / name / "images" / f"{name}_1.JPEG", flat)
        (folder / "train" / name / f"{name}_boxes.txt").write_text("")
        save_image(folder / "val" / "images" / f"val_{n_classes - c}.JPEG", flat)
    save_image(folder / "test" / "images" / "test_0.JPEG", flat)
    (folder / "wnids.txt").write_text("\n".join(reversed(names)))
    lines = (f"val_{n_classes - c}.JPEG\t{name}\t0\t0\t9\t9\n" for c, name in enumerate(names))
    (folder / "val" / "val_annotations.txt").write_text("".join(lines))


def write_cub200(folder, n_classes=20):
    """Write CUB-200's layout.

    Class c is a flat grey of level 10c, with two training images and one test image.
    """
    tables = {name: [] for name in ("images", "image_class_labels", "train_test_split", "classes")}
    for c in range(n_classes):
        name = f"{c + 1:03}.Bird_{c}"
        tables["classes"].append(f"{c + 1} {name}")
        for i in range(3):
            save_image(
                folder / "images" / name / f"{i}.jpg", np.full((90 + i, 120, 3), 10 * c, np.uint8)
            )
            tables["images"].append(f"{3 * c + i + 1} {name}/{i}.jpg")
            tables["image_class_labels"].append(f"{3 * c + i + 1} {c + 1}")
            tables["train_test_split"].append(f"{3 * c + i + 1} {int(i != 1)}")
    for name, lines in tables.items():
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")


def write_idx(folder, suffix="", n=None):
    """Write scikit-learn's digits at 28 pixels as MNIST's four files, and return the arrays."""
    from nc_extension.data.official import digits

    data = digits()
    folder.mkdir(parents=True)
    arrays = {}
    for stem, split in (("train", "train"), ("t10k", "test")):
        images = getattr(data, f"{split}_images")[:n, ..., 0].repeat(3, 1).repeat(3, 2)
        arrays[f"{stem}-images-idx3"] = np.pad(images, ((0, 0), (2, 2), (2, 2)))
        arrays[f"{stem}-labels-idx1"] = getattr(data, f"{split}_labels")[:n].astype(np.uint8)
    for name, array in arrays.items():
        content = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )
        (folder / f"{name}-ubyte{suffix}").write_bytes(
            gzip.compress(content) if suffix else content
        )
    return arrays


def printed(output, scenario):
    """Parse the accuracy matrix that Mammoth printed."""
    column = {"cil": "Class-IL", "til": "Task-IL", "dil": "Domain-IL"}[scenario]
    lines = [line for line in output.splitlines() if line.startswith("\tRaw accuracy")]
    return [approx(ast.literal_eval(re.search(rf"{column} (\[.*?\])", line)[1])) for line in lines]
