"""Folders of images, with one subfolder for each class."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from nc_extension.data.decode import Listing
from nc_extension.data.images import held_out
from nc_extension.errors import InputError, some, warn

SUFFIXES = (
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)
UNREAD_SUFFIXES = (
    ".avif",
    ".dcm",
    ".dng",
    ".exr",
    ".heic",
    ".heif",
    ".jp2",
    ".jxl",
    ".pbm",
    ".tga",
)
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
TEST_SHARE = 0.2

ByClass = dict[str, list[str]]


def has_splits(folder: Path) -> bool:
    return any(child.name.lower() in TRAIN_NAMES for child in _subfolders(folder))


def contents(folder: Path) -> str:
    """Describe what a folder holds, for use in a message."""
    children = sorted(child for child in folder.glob("*") if _visible(child.name))
    return some(f"{child.name}/" if child.is_dir() else child.name for child in children)


def unwrapped(folder: Path, keep: Collection[str] = TRAIN_NAMES + TEST_NAMES) -> Path:
    """Descend through folders that only wrap one other folder, as unpacked archives often do.

    A folder whose name is in `keep` is never entered.
    """
    while len(inner := _subfolders(folder)) == 1 and _subfolders(inner[0]):
        if {inner[0].name.lower(), _composed(inner[0].name)} & set(keep):
            break
        folder = inner[0]
    return folder


def list_folder(folder: Path) -> Listing:
    """List a folder's images by class. If it has no test split, hold out part of each class."""
    folder = unwrapped(folder)
    train_folder, test_folders = _splits(folder)
    train = _by_class(train_folder)
    if len(train) < 2:
        raise InputError(
            f"{train_folder} has {len(train)} class folder(s) with images, and holds "
            f"{contents(train_folder)}; lay it out as train/<class>/ and test/<class>/, "
            "or as <class>/"
        )
    names = sorted(train)
    for test_folder in test_folders:
        test = _by_class(unwrapped(test_folder, keep=names))
        if unknown := test.keys() - train.keys():
            raise InputError(
                f"class {min(unknown)!r} is in {test_folder} but not in {train_folder}, which "
                f"has {some(names)}; rename or remove it"
            )
        if test:
            return Listing(_labelled(train, names), _labelled(test, names), names)
    warn(
        f"{folder} has no labelled test split: testing on {TEST_SHARE:.0%} of each class, "
        f"the same images for every seed. The classes are {some(names)}."
    )
    files = _labelled(train, names)
    is_test = held_out(np.array([label for _, label in files]), TEST_SHARE, seed=0)
    return Listing(
        [files[i] for i in np.flatnonzero(~is_test)],
        [files[i] for i in np.flatnonzero(is_test)],
        names,
    )


def list_held_out(folder: Path) -> ByClass:
    """List the images to score a model on: the test split if there is one, and else all of them.

    Images that are in no class folder are listed under the name "".
    """
    folder = unwrapped(folder)
    children = {child.name.lower(): child for child in _subfolders(folder)}
    tests = [children[name] for name in TEST_NAMES if name in children]
    labelled_tests = [test for test in tests if _subfolders(test)]
    trains = [children[name] for name in TRAIN_NAMES if name in children]
    if splits := labelled_tests or [train for train in trains if _subfolders(train)]:
        warn(f"Reading the images in {splits[0]}.")
        folder = unwrapped(splits[0], keep=())
    loose = [entry.path for entry in _entries(folder) if entry.name.lower().endswith(SUFFIXES)]
    by_class = _by_class(folder)
    if by_class and loose:
        warn(f"Skipping {some(Path(path).name for path in loose)} in {folder}: no class is given.")
    if not by_class and not loose:
        raise InputError(
            f"{folder} has no images, and holds {contents(folder)}; give a folder of images, with "
            "a subfolder for each class if they have labels"
        )
    return by_class or {"": loose}


def _splits(folder: Path) -> tuple[Path, list[Path]]:
    """Return the folder of the training classes, and the folders that may hold test classes."""
    children = {child.name.lower(): child for child in _subfolders(folder)}
    tests = [children[name] for name in TEST_NAMES if name in children]
    train = next((children[name] for name in TRAIN_NAMES if name in children), None)
    like_tests = any(_is_like(name, TEST_NAMES) for name in children)
    if train and (like_tests or _subfolders(train)):  # else it is a class, as in CIFAR-100
        return unwrapped(train, keep=()), tests
    if any(_subfolders(test) for test in tests):
        raise InputError(
            f"{folder} has {tests[0].name}/ but no train/; put the training images in a folder "
            "named train/"
        )
    if like_tests and any(_is_like(name, TRAIN_NAMES) for name in children):
        raise InputError(
            f"{folder} holds {contents(folder)}, which could be splits or classes; "
            "name the splits train/ and test/"
        )
    return folder, []


def _is_like(name: str, splits: tuple[str, ...]) -> bool:
    """Tell whether a name contains one of the splits' names, as seg_train and test1 do."""
    return any(word in splits for word in re.findall("[a-z]+", name))


def _labelled(by_class: ByClass, names: list[str]) -> list[tuple[str, int]]:
    return [(path, label) for label, name in enumerate(names) for path in by_class.get(name, [])]


def _by_class(split: Path) -> ByClass:
    """List each class's images, in an order that depends on neither file system nor suffixes."""
    by_class: ByClass = {}
    unread = []
    for child in _entries(split):
        found = []
        for parent, file in _files(child.path) if child.is_dir() else ():
            if (lower := file.name.lower()).endswith(SUFFIXES):
                found.append((parent, _composed(file.name.rpartition(".")[0]), file.path))
            elif lower.endswith(UNREAD_SUFFIXES):
                unread.append(file.name)
        if found:
            by_class.setdefault(_composed(child.name), []).extend(p for *_, p in sorted(found))
    if unread:
        warn(f"Skipping {some(unread)} in {split}. To use them, convert them to PNG or JPEG.")
    return by_class


def _subfolders(folder: Path) -> list[Path]:
    """Return the subfolders that contain an image, at any depth."""
    return [
        Path(child)
        for child in _entries(folder)
        if child.is_dir() and any(f.name.lower().endswith(SUFFIXES) for _, f in _files(child.path))
    ]


def _files(folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield (parent folder, file) for every file under `folder`, following symbolic links."""
    if (real := os.path.realpath(folder)) in above:
        raise InputError(f"{folder} links back to {real}; remove the link")
    parent = _composed(folder)
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry.path, (*above, real))
        else:
            yield parent, entry


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        entries = sorted((entry for entry in found if _visible(entry.name)), key=lambda e: e.name)
    for entry in entries:
        if "." not in entry.name and entry.is_symlink() and not Path(entry).exists():
            raise InputError(
                f"{entry.path} links to nothing; point the link at an existing folder, or remove it"
            )
    return entries


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in CLUTTER


def _composed(name: str) -> str:
    """Normalise a name, since macOS stores é as two code points and other systems as one."""
    return unicodedata.normalize("NFC", name)
