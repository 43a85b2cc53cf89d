"""Random data of real shapes and sizes. A step's speed doesn't depend on what the pixels show."""

import pickle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def write_datasets(root: Path) -> None:
    """Write random MNIST and CIFAR-100 files, where both Mammoth and our readers find them."""
    rng = np.random.default_rng(0)
    mnist, cifar = root / "MNIST" / "MNIST" / "raw", root / "CIFAR100" / "cifar-100-python"
    for folder in (mnist, cifar):
        folder.mkdir(parents=True)
    (root / "fashion-mnist").symlink_to(mnist)
    (root / "MNIST" / "MyMNIST").symlink_to(mnist.parent)  # Mammoth's training set
    for stem, n in (("train", 60_000), ("t10k", 10_000)):
        images = rng.integers(256, size=(n, 28, 28), dtype=np.uint8)
        for kind, array in (("images-idx3", images), ("labels-idx1", np.arange(n) % 10)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (mnist / f"{stem}-{kind}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())
    for split, n in (("train", 50_000), ("test", 10_000)):
        batch = {
            "data": rng.integers(256, size=(n, 3072), dtype=np.uint8),
            "fine_labels": [row % 100 for row in range(n)],
            "filenames": [str(row) for row in range(n)],
        }
        (cifar / split).write_bytes(pickle.dumps(batch, protocol=4))
    (cifar / "meta").write_bytes(pickle.dumps({"fine_label_names": [*map(str, range(100))]}))


def features(n: int, d: int, n_classes: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Draw overlapping classes after a ReLU, with a decaying spectrum. Seeds share the classes."""
    shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed + 1)
    mixing = torch.randn(d, d, generator=shared) / torch.arange(1, d + 1)[:, None] ** 0.7
    means = 4 / d**0.5 * torch.randn(n_classes, d, generator=shared)
    labels, result = torch.arange(n) % n_classes, torch.empty(n, d)
    for rows, classes in zip(result.split(4096), labels.split(4096), strict=True):
        rows.copy_(((torch.randn(rows.shape, generator=own) + means[classes]) @ mixing).relu())
    return result, labels
