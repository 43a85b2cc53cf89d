"""The dataset type that every reader returns."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from nc_extension import seeds


@dataclass(frozen=True)
class Images:
    """A whole dataset's images and labels, before it is split into tasks."""

    train_images: np.ndarray  # (n, height, width, channels) uint8
    train_labels: np.ndarray  # (n,) indices into class_names
    test_images: np.ndarray
    test_labels: np.ndarray
    class_names: list[str]
    notes: list[str] = field(default_factory=list)
    """Warnings for the user about how the data were changed while they were read."""
    digest: str | None = None
    """The `content_digest` of data that was read from files."""


def content_digest(images: Images) -> str:
    """Hash each class's pixels. Any format or layout that gives the same run has the same hash."""
    digest = hashlib.sha256()
    for pixels, labels in (
        (images.train_images, images.train_labels),
        (images.test_images, images.test_labels),
    ):
        digest.update(repr((pixels.shape, np.bincount(labels).tolist())).encode())
        for rows in np.array_split(np.argsort(labels, kind="stable"), 64):
            digest.update(pixels[rows].tobytes())
    return digest.hexdigest()[:16]


def held_out(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Return a mask that holds out about `share` of each class.

    Each class keeps at least one sample, and has at least one held out if it has two or more.
    """
    mask = np.zeros(len(labels), dtype=bool)
    rng = seeds.stream(seed, "split")
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        count = min(max(round(share * len(rows)), 1), len(rows) - 1)
        mask[rng.permutation(rows)[:count]] = True
    return mask
