"""A user's images as an .npz of x_train, y_train, x_test and y_test."""

import re
from pathlib import Path

import numpy as np

from nc_extension.config.data_kind import IMAGE_WORDS
from nc_extension.data.images import Images
from nc_extension.data.pixels import Extent, Scale, losses, own_scale, usual_scale
from nc_extension.errors import InputError, some
from nc_extension.inputs import npz
from nc_extension.inputs.ignored import labelled
from nc_extension.inputs.labels import column, encode

ROLES = {"x": IMAGE_WORDS, "y": "y|labels?|targets?"}
SPLITS = {"train": "train|training", "test": "test|testing", "val": "val|valid|validation"}


def read_arrays(path: Path) -> Images:
    """Read and check an .npz of images and labels, and convert the images to 8 bits."""
    found = npz.keys_of(path)
    x_train, y_train, x_test, y_test = keys = _keys(found)
    arrays = npz.read_npz(path, keys)
    if missing := [key for key in keys if key not in arrays]:
        raise InputError(
            f"{missing[0]} is missing: {path} holds {some(found, 8)}; save x_train, y_train, "
            "x_test and y_test with np.savez, or, if this is a features file from torch.save, "
            "rename it to end in .pt"
        )
    train, test = (_channels_last(npz.numbers(arrays[k], k), k) for k in (x_train, x_test))
    if train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"{x_test} has images of shape {test.shape[1:]} and {x_train} of {train.shape[1:]}; "
            "give both splits the same image shape"
        )
    # Text sorts by character code. That must not change: a seed's class order permutes the ids.
    train, labels = _labelled(train, arrays[y_train], y_train)
    test, tested = _labelled(test, arrays[y_test], y_test)
    names, train_labels = np.unique(labels, return_inverse=True)
    test_labels = encode(tested, names, y_test, y_train)
    scale, notes = _scale({x_train: train, x_test: test})
    return Images(
        _as_bytes(train, scale),
        train_labels,
        _as_bytes(test, scale),
        test_labels,
        [str(name) for name in names],
        notes,
    )


def read_held_out(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Read the images to score a model on, as 8-bit pixels, with their labels if there are any.

    They are x and y, or the test split of a file that `read_arrays` can read.
    """
    found = npz.keys_of(path)
    x, y = ([key for key in found if re.fullmatch(words, key, re.I)] for words in ROLES.values())
    if not x:
        x, y = ([key] if key in found else [] for key in _keys(found)[2:])
    if len(x) != 1 or len(y) > 1 or (not y and len(found) > 1):
        raise InputError(
            f"{path} holds {some(found, 8)}; use np.savez with images as x and any labels as y"
        )
    arrays = npz.read_npz(path, x + y)
    images = _channels_last(npz.numbers(arrays[x[0]], x[0]), x[0])
    is_whole = images.dtype == np.uint8 or _whole(images)
    top = 1 if images.max() <= 1 and images.dtype != np.uint8 else 255
    if images.min() < 0 or images.max() > top or (top == 255 and not is_whole):
        raise InputError(
            f"{x[0]} in {path} runs from {images.min():.3g} to {images.max():.3g}; give pixels "
            "from 0 to 255 or from 0 to 1, since the model's own normalisation is applied to them"
        )
    images = _as_bytes(images, Scale(0, top))
    return images, column(arrays[y[0]], y[0], len(images)) if y else None


def _labelled(images: np.ndarray, given: np.ndarray, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and their column of labels, without those that are to be ignored."""
    labels = column(given, key, len(images))
    kept = labelled(labels, key)
    return (images, labels) if kept.all() else (images[kept], labels[kept])


def _keys(found: list[str]) -> list[str]:
    """Find the file's keys for x_train, y_train, x_test and y_test, which may be named otherwise.

    For example, X_train and test_labels are recognised.
    """

    def named(role: str, split: str) -> list[str]:
        if f"{role}_{split}" in found:
            return [f"{role}_{split}"]
        a, b = ROLES[role], SPLITS[split]
        pattern = re.compile(f"({a})[-_ ]?({b})|({b})[-_ ]?({a})", re.IGNORECASE)
        return list(filter(pattern.fullmatch, found))

    keys = []
    has_test = named("x", "test") or named("y", "test") or not named("x", "val")
    for split in ("train", "test" if has_test else "val"):
        for role in ROLES:
            if len(matches := named(role, split)) > 1:
                raise InputError(
                    f"{role}_{split} could be any of {some(matches)}; keep only one of them"
                )
            keys += matches or [f"{role}_{split}"]
    return keys


def _channels_last(images: np.ndarray, key: str) -> np.ndarray:
    if images.ndim == 2:  # flat vectors, for the MLP
        return images[:, None, :, None]
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{key} has shape {images.shape}; give (n, H, W), or 1 or 3 channels first or last"
    )


def _scale(splits: dict[str, np.ndarray]) -> tuple[Scale, list[str]]:
    """Choose one scale for both splits from the training split, and return it with any notes."""
    (key, train), (test_key, test) = splits.items()
    if train.dtype == test.dtype == np.uint8:
        return Scale(0, 255), []
    extents = {name: Extent.of(images) for name, images in splits.items()}
    highs = extents[key].high, extents[test_key].high
    if highs[0] <= 1 < highs[1] / 2 or (train.dtype == np.uint8 and highs[1] <= 1 < highs[0]):
        raise InputError(
            f"only one of {key} and {test_key} is in 0..1; put both splits on the same scale"
        )
    tops = (255,) if train.dtype == np.uint8 else (1, 255) if _whole(train) else (1,)
    if scale := usual_scale(extents[key], tops):
        return scale, losses(scale, extents)
    scale, note = own_scale(extents[key], key)
    return scale, [note, *losses(scale, extents)]


def _whole(values: np.ndarray) -> bool:
    return all((chunk == np.rint(chunk)).all() for chunk in np.array_split(values, 64))


def _as_bytes(images: np.ndarray, scale: Scale) -> np.ndarray:
    if images.dtype == np.uint8 and scale == Scale(0, 255):
        return images
    return np.concatenate([scale.to_bytes(chunk) for chunk in np.array_split(images, 64)])
