"""A features file as a dataset, so that embeddings of any kind can be learned in tasks."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nc_extension.data.images import Images, content_digest
from nc_extension.errors import InputError
from nc_extension.inputs.features_file import read_features
from nc_extension.inputs.from_arrays import IN_FLOAT32, choice, largest_in, to_snapshot
from nc_extension.inputs.ignored import without_ignored
from nc_extension.inputs.npz import require
from nc_extension.inputs.numbering import Numbering
from nc_extension.measure.samples import Samples

_USED = (
    *(f"{split}_{part}" for split in ("train", "test") for part in ("features", "labels", "tasks")),
    "scenario",
)
"""The keys that are used. A file's tasks and scenario only decide which labels are one class."""


def read_embeddings(path: Path) -> Images:
    """Read and check the file as `analyze` does. Each row becomes a (1, d, 1) float32 image."""
    arrays = {key: value for key, value in read_features(path).items() if key in _USED}
    arrays = without_ignored(arrays)
    require(arrays, "train_features", "train_labels", "test_features", "test_labels")
    snapshot = to_snapshot(arrays)
    assert snapshot.test is not None
    numbering = Numbering.of(arrays, len(snapshot.train), choice(arrays, "scenario"))
    notes = []
    if "train_tasks" in arrays:
        notes.append(
            f"The tasks in {path} are ignored: --n_tasks and --class_order define the tasks."
        )
    images = Images(
        *_as_images(snapshot.train, "train_features"),
        *_as_images(snapshot.test, "test_features"),
        _class_names(numbering),
        notes,
    )
    return replace(images, digest=content_digest(images))


def _as_images(samples: Samples, key: str) -> tuple[np.ndarray, np.ndarray]:
    largest, (least, most) = largest_in(samples.features.numpy()), IN_FLOAT32
    if not least < largest < most:
        raise InputError(
            f"{key}'s largest value is {largest:.3g}, and a network needs {least:g} to {most:g}; "
            "multiply the features by a constant that brings them into that range"
        )
    return samples.features.float().numpy()[:, None, :, None], samples.labels.numpy()


def _class_names(numbering: Numbering) -> list[str]:
    if not numbering.restarts:
        return [str(label) for label in numbering.labels]
    tasks, labels = np.nonzero(numbering.numbers >= 0)
    pairs = zip(numbering.labels[labels], numbering.ids[tasks], strict=True)
    return [f"{label} of task {task}" for label, task in pairs]
