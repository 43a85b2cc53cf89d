"""Chooses a run's folder, so that a run on different data is never mistaken for it.

A folder's name comes from the settings alone. Its config holds a digest of the decoded data.
"""

from pathlib import Path
from typing import Any

from nc_extension.config import Settings
from nc_extension.config.data_kind import CROPPED, holds_features
from nc_extension.config.identity import identity, run_name, run_path
from nc_extension.errors import InputError, warn
from nc_extension.store.releases.defaults import point_to_earlier_run
from nc_extension.store.stored import (
    FORMAT,
    OTHER_DATA,
    Damaged,
    Difference,
    read_config,
    says_complete,
)


def locate(settings: Settings, parent: Path = Path("runs")) -> Path:
    """Return the folder of the run with these settings.

    It is `run_dir` if that was given. Otherwise it is `parent`/<name>, or `parent`/<name>-<digest>
    if the first holds a run on different data.
    """
    point_to_earlier_run(settings, parent)
    if settings.run_dir:
        difference = _difference(folder := run_path(settings), settings)
        if difference and _can_continue(folder, difference):
            warn(f"{folder} holds a run {difference.words}, and continues as it began.")
        elif difference:
            raise InputError(f"{folder} holds a run {difference.words}; give another --run_dir")
        return folder

    folder = parent / run_name(settings)
    if not any(parent.glob(f"{folder.name}*")) or _is_features_file(settings):
        return folder
    second = beside(folder, data_digest(settings) or "again")
    if second.exists():
        return second
    if not (difference := _difference(folder, settings)):
        return folder
    if difference != OTHER_DATA:
        flag = f" To continue it instead, add --run_dir {folder}."
        warn(
            f"{folder} holds a run {difference.words}. It is left as it is, and this run gets a "
            f"folder of its own.{flag if _can_continue(folder, difference) else ''}"
        )
    return second


def beside(folder: Path, digest: str) -> Path:
    """Return the folder for a run with the same name as `folder`, on the data with this digest."""
    mark = CROPPED if digest.endswith(CROPPED) else ""
    return folder.with_name(f"{folder.name}-{digest[:8]}{mark}")


def data_digest(settings: Settings) -> str | None:
    """Return a digest of the data, or None if they aren't read from files or aren't present."""
    from nc_extension.data.catalog import find_digest  # slow, and a new sweep's plan needs none

    digest = find_digest(settings)
    return f"{digest}{CROPPED}" if is_cropped(settings) else digest


def is_cropped(settings: Settings) -> bool:
    """Return whether the run resizes the user's own images, and they are not square."""
    resizes = settings.backbone.startswith("timm:") or settings.image_size or settings.resize_to
    if settings.data_path is None or not resizes:
        return False
    from nc_extension.data.catalog import find_images

    images = find_images(settings)
    assert images is not None
    height, width = images.train_images.shape[1:3]
    return height not in (width, 1)  # flat vectors and features have a height of 1


def recipe_to_continue(settings: Settings) -> dict[str, Any] | None:
    """Return the preprocessing of the run in `run_dir`, if that continues with other than usual."""
    if not settings.run_dir or not is_cropped(settings):
        return None
    difference = _difference(folder := run_path(settings), settings)
    return read_config(folder)["recipe"] if difference and difference.can_continue else None


def _difference(folder: Path, settings: Settings) -> Difference | None:
    """Say how the run in `folder` differs from the one with these settings, if it has them too."""
    try:
        config = read_config(folder)
    except InputError:  # no run yet, or a damaged one, which opening it will name
        return None
    if config["identity"] != identity(settings) or _is_features_file(settings):
        return None
    if "recipe" not in config:  # it measured a user's own loop, and read no dataset
        return None
    now = data_digest(settings)
    if now == config.get("data_digest", ""):
        return None
    if config["format"] == FORMAT:
        return OTHER_DATA if now else None
    from nc_extension.store.releases import data  # slow

    return data.difference(folder, config, settings, now, resumes=_is_unfinished(folder))


def _can_continue(folder: Path, difference: Difference) -> bool:
    return difference.can_continue and _is_unfinished(folder)


def _is_features_file(settings: Settings) -> bool:
    """Return whether the data are a features file, whose bytes are already in the identity."""
    return settings.data_path is not None and holds_features(Path(settings.data_path))


def _is_unfinished(folder: Path) -> bool:
    try:
        return not says_complete(folder)
    except Damaged:  # opening the run will name the file
        return False
