"""Chooses a run's folder, so that a run on different data is never mistaken for it.

A folder's name comes from the settings alone. Its config holds a digest of the decoded data.
"""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nc_extension.config import Settings
from nc_extension.config.data_kind import holds_features
from nc_extension.config.identity import identity, run_name, run_path
from nc_extension.config.parts import DatasetSettings
from nc_extension.errors import InputError, warn
from nc_extension.store.stored import Damaged, read_config, says_complete

if TYPE_CHECKING:
    from nc_extension.data.images import Images
    from nc_extension.data.preprocess import Recipe


def locate(settings: Settings, parent: Path = Path("runs")) -> Path:
    """Return the folder of the run with these settings.

    It is `run_dir` if that was given. Otherwise it is `parent`/<name>, or `parent`/<name>-<digest>
    if the first holds a run on different data.
    """
    if settings.run_dir:
        if _on_other_data(folder := run_path(settings), settings):
            raise InputError(
                f"{folder} holds a run on other images or labels; give another --run_dir"
            )
        return folder
    folder = parent / run_name(settings)
    if any(parent.glob(f"{folder.name}*")) and not _is_features_file(settings):
        digest = data_digest(settings)
        second = beside(folder, digest) if digest else folder
        if (digest and second.exists()) or _on_other_data(folder, settings):
            return second
    return folder


def beside(folder: Path, digest: str) -> Path:
    """Return the folder for a run with the same name as `folder`, on the data with this digest."""
    return folder.with_name(f"{folder.name}-{digest[:8]}")


def data_digest(settings: Settings) -> str | None:
    """Return a digest of the data, or None if they aren't read from files or aren't present."""
    from nc_extension.data.catalog import find_digest  # slow, and a new sweep's plan needs none

    return find_digest(settings.part(DatasetSettings))


def _is_features_file(settings: Settings) -> bool:
    """Return whether the data are a features file, whose bytes are already in the identity."""
    return settings.data_path is not None and holds_features(Path(settings.data_path))


def _find(settings: Settings) -> "tuple[Images, Recipe] | None":
    from nc_extension.data.catalog import find_dataset

    return find_dataset(settings.part(DatasetSettings))


def _on_other_data(folder: Path, settings: Settings) -> bool:
    try:
        config = read_config(folder)
    except InputError:  # no run yet, or a damaged one, which opening it will name
        return False
    if config["identity"] != identity(settings) or _is_features_file(settings):
        return False
    from_file = settings.weights not in ("scratch", "pretrained")
    if from_file and settings.backbone.startswith("timm:") and "data_digest" not in config:
        warn(
            f"{folder} was written by release 0.1.0, which trained from random weights if the keys "
            "in the --weights file were prefixed or nested. If that is true of this file, move the "
            "run folder elsewhere and train again."
        )
    if (digest := data_digest(settings)) is None:
        return False
    if config.get("data_digest"):
        return config["data_digest"] != digest
    if _records_differ(folder, config, settings) or _data_then(config, settings) not in (
        None,
        digest,
    ):
        return True
    warn(
        "An existing run has no digest of its data. It is assumed to have used these images, since "
        "its classes and sizes agree. If the images have changed since then, move its folder "
        "elsewhere."
    )
    return False


def _records_differ(folder: Path, config: dict[str, Any], settings: Settings) -> bool:
    """Return whether a config of release 0.1.0, which has no digest, shows different data."""
    found = _find(settings)
    assert found is not None
    images, recipe = found
    ids = {name: index for index, name in enumerate(images.class_names)}
    order = [ids.get(name) for name in config["class_names"]]
    if None in order or (order != config["class_order"] and _is_unfinished(folder)):
        return True
    sizes = Counter(images.train_labels.tolist())
    n_train = sum(sizes[label] for label in order)
    if not settings.holdout and n_train != config["n_train"]:
        return True
    if settings.backbone.startswith("timm:"):  # its recipe is the backbone's, not the data's
        return False
    then, now = (r["mean"] + r["std"] for r in (config["recipe"], vars(recipe)))
    return len(then) != len(now) or not all(map(math.isclose, then, now))


def _is_unfinished(folder: Path) -> bool:
    try:
        return not says_complete(folder)
    except Damaged:  # opening the run will name the file
        return False


def _data_then(config: dict[str, Any], settings: Settings) -> str | None:
    """Return the digest of the data that are now at the path from which the run read its own."""
    places = {name: config["settings"][name] for name in ("data_root", "data_path")}
    try:
        return data_digest(replace(settings, **places))
    except (InputError, OSError):
        return None
