"""Tells whether a run of an earlier release had today's images and weights, and so may be reused.

The first release stored no digest of its data. Before 0.3.0, photos were stretched and not cropped.
"""

import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nc_extension.config import Settings
from nc_extension.config.data_kind import CROPPED
from nc_extension.data.catalog import BENCHMARKS, find_dataset, find_digest, source_folders
from nc_extension.errors import InputError
from nc_extension.inputs.tensor_files import load_saved
from nc_extension.nets.pretrained import timm_body
from nc_extension.nets.weights import REMEDY
from nc_extension.store.releases.configs import FIRST, gave_timm_a_file
from nc_extension.store.stored import OTHER_DATA, Difference

STRETCHED = Difference("on stretched photos", can_continue=True)
UNKNOWN_DATA = Difference("on images that may have been changed since")
OTHER_WEIGHTS = Difference("that may have started from random weights, and not from --weights")


def difference(
    folder: Path, config: dict[str, Any], settings: Settings, now: str | None, *, resumes: bool
) -> Difference | None:
    """Say how the run differs from one with these settings, on the data whose digest is `now`."""
    then = config.get("data_digest")
    if config["release"] == FIRST and not _loaded_its_weights(config, settings):
        return OTHER_WEIGHTS
    if now and not then:
        if _records_differ(config, settings, resumes=resumes):
            return OTHER_DATA
        if not (then := _digest_then(folder, config, settings)):
            return UNKNOWN_DATA
    if now in (None, then):
        return None
    return STRETCHED if now == f"{then}{CROPPED}" else OTHER_DATA


def _loaded_its_weights(config: dict[str, Any], settings: Settings) -> bool:
    """Return False if the run gave timm a file with wrapped keys, which timm silently ignored."""
    if not gave_timm_a_file(vars(settings)):
        return True
    size = tuple(config["recipe"]["resize"])
    with torch.random.fork_rng(devices=[]):
        body = timm_body(settings.backbone.removeprefix("timm:"), "scratch", size)
    saved = load_saved(Path(settings.weights), f"give --weights {REMEDY}")
    state = saved.get("state_dict", saved) if isinstance(saved, Mapping) else {}
    return all(key in state or f"net.body.{key}" in state for key in body.state_dict())


def _records_differ(config: dict[str, Any], settings: Settings, *, resumes: bool) -> bool:
    """Return whether the run's classes, sizes or normalisation show that it had other data."""
    found = find_dataset(settings)
    assert found is not None
    images, recipe = found
    ids = {name: index for index, name in enumerate(images.class_names)}
    order = [ids.get(name) for name in config["class_names"]]
    if None in order or (order != config["class_order"] and resumes):
        return True
    sizes = Counter(images.train_labels.tolist())
    n_train = sum(sizes[label] for label in order)
    if not settings.holdout and n_train != config["n_train"]:
        return True
    if settings.backbone.startswith("timm:"):  # its recipe is the backbone's, not the data's
        return False
    then, now = (r["mean"] + r["std"] for r in (config["recipe"], vars(recipe)))
    return len(then) != len(now) or not all(map(math.isclose, then, now))


def _digest_then(folder: Path, config: dict[str, Any], settings: Settings) -> str | None:
    """Return the digest of the data that the run read, or None if that can't be known.

    It is known for a single file, whose bytes are in the run's identity, for an unaltered
    benchmark, and for folders in which nothing has changed since the run began.
    """
    if settings.data_path is not None and Path(settings.data_path).is_file():
        return find_digest(settings)
    places = {name: config["settings"][name] for name in ("data_root", "data_path")}
    then = replace(settings, **places)
    digest = None
    with suppress(InputError, OSError):  # the data have been moved
        digest = find_digest(then)
    if settings.data_path is None:
        official = BENCHMARKS[settings.dataset].digest
        if official and (digest or find_digest(settings)) == official:
            return official
    return digest if _last_change(source_folders(then)) <= _start(folder) else None


def _last_change(folders: list[Path]) -> int:
    """Return the latest change time in these folders. Unlike an mtime, it can't be set back."""
    latest = 0
    for folder in folders:
        for parent, subfolders, files in os.walk(folder, followlinks=True):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for name in ("", *(name for name in files if not name.startswith("."))):
                with suppress(FileNotFoundError):  # a link to nothing
                    latest = max(latest, Path(parent, name).stat().st_ctime_ns)
    return latest


def _start(folder: Path) -> int:
    """Return when the run began. Copying renews a file's time, but not the time in its name."""
    logs = folder.glob("tensorboard/events.out.tfevents.*.nc-extension")
    named = [int(path.name.split(".")[-2]) for path in logs]
    return min([(folder / "config.json").stat().st_mtime_ns, *named])
