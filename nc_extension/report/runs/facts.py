"""The facts that tell runs apart, and how to put them into words."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import fields
from pathlib import PurePath
from typing import Any, TypeVar

from nc_extension.config import Settings
from nc_extension.config.options import Role
from nc_extension.config.settings import settings_with
from nc_extension.report.runs.record import TAG, RunRecord

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

Facts = Mapping[str, Any]
"""A run's known settings, tags and Mammoth flags that affect its results, except its seed."""

MEASURING = settings_with(role=Role.MEASURING, scores=False)
"""The settings that add measurements, but change no value at a task's end."""

_TITLE_START = ("dataset", "data", "images", "set", "n_classes", "n_tasks", "class_order")
"""The order of the facts in a title. `data` and `images` are digests of the dataset, and `set`
numbers the datasets of users' own runs."""
_OF_DATA = [name for name in settings_with(role=Role.DATA, identity=True) if name != "scenario"]
BENCHMARK = tuple(dict.fromkeys([*_TITLE_START, *_OF_DATA, *settings_with(scores=True)]))
"""The settings that change what an accuracy means. Runs that differ in them are never compared.

The scenario is left out, since one figure shows the three scenarios side by side.
"""

BUFFER = ("buffer_size", "buffer_percent")
FROM_CHECKPOINTS = "from_checkpoints"

_SHARED = {item.name for item in fields(Settings)}
_IDLE = settings_with(identity=False)

_PHRASES = {
    "n_classes": "{} classes",
    "n_tasks": "{} tasks",
    "first_task_classes": "{} classes first",
    "classifier": "{} classifier",
    "holdout": "{}% held out",
    "probe": "{} probe",
    "probe_classes": "probe on {} classes",
    "image_size": "{} pixels",
    "augment": "augmentation {}",
    "backbone": "{}",
    "weights": "{} weights",
    "bottleneck_dim": "bottleneck {}",
    "head_init": "{} heads",
    "freeze_after": "frozen after task {}",
    "n_epochs": "{} epochs",
    "n_iters": "{} steps",
    "lr": "learning rate {}",
    "optim_wd": "weight decay {}",
    "buffer_percent": "buffer {}%",
    "buffer_size": "buffer of {}",
    "model_code": "code {:.6}",
    FROM_CHECKPOINTS: "from checkpoints",
}
_ABSENT = {
    "bottleneck_dim": "no bottleneck",
    "n_classes": "all classes",
    "holdout": "test set",
    "first_task_classes": "equal tasks",
    "freeze_after": "never frozen",
    "model_code": "code not recorded",
}


def facts_of(run: RunRecord) -> Facts:
    # A method's own settings count only if they differ from their defaults, as in the identity.
    ignored = {*_IDLE, *run.method_settings}
    settings = {key: value for key, value in run.settings.items() if key not in ignored}
    # The identity has a digest in place of a file's name.
    facts = settings | run.config["identity"]
    for flag in run.config["settings"].get("mammoth_flags") or ():
        name, _, value = flag.replace(" ", "=", 1).partition("=")
        if name == "(from":  # the name of the checkpoints, which differs from seed to seed
            name, value = FROM_CHECKPOINTS, ""
        facts[name] = value or True
    facts["holdout"] = facts["holdout"] or None  # a user's own loop is scored on its test set too
    dropped = ("seed", "tags", "mammoth_flags", *MEASURING)
    return {
        key: _plain(value)
        for key, value in facts.items()
        if key not in dropped and value is not None
    }


def _plain(value: Any) -> Any:
    """Make a value hashable, so that facts can be compared as sets."""
    return json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value


def split(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return dict(parts)


def without(facts: Facts, keys: Iterable[str]) -> Facts:
    dropped = set(keys)
    return {key: value for key, value in facts.items() if key not in dropped}


def differing(several: Iterable[Facts]) -> list[str]:
    several = list(several)
    keys = dict.fromkeys(key for facts in several for key in facts)
    return [key for key in keys if len({facts.get(key) for facts in several}) > 1]


def is_methods_own(key: str) -> bool:
    """Say whether a fact is a setting that one method declares for itself."""
    return key not in _SHARED and key not in BENCHMARK and not key.startswith((TAG, "--"))


def short_name(key: str) -> str:
    """Return a name as the user typed it, without the prefix of a tag or a Mammoth flag."""
    return key.removeprefix(TAG).removeprefix("--")


def spelled(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def phrase(key: str, value: Any, run: RunRecord | None = None) -> str:
    """Put a setting into words. A file's digest is shown with its name, which `run` supplies.

    >>> phrase("optim_wd", 0.001), phrase("--alpha", "0.3"), phrase("bottleneck_dim", None)
    ('weight decay 0.001', 'alpha 0.3', 'no bottleneck')
    """
    name = short_name(key) if key.startswith(TAG) else short_name(key).replace("_", " ")
    if value is None:
        return _ABSENT.get(key, f"{name} not given")
    text = spelled(value)
    source = run.settings.get("data_path" if key == "data" else key) if run else None
    if key in ("data", "weights") and source not in (None, value):
        text = f"{PurePath(str(source)).name} ({text[:6]})"
    elif key == "head_init":
        text = text.replace("_", "-")
    return _PHRASES[key].format(text) if key in _PHRASES else f"{name} {text}"


def sort_key(value: Any) -> tuple[int, float, str]:
    """Return a key that sorts None first, then numbers by size, then text."""
    if value is None:
        return 0, 0, ""
    try:
        return 1, float(value), ""
    except ValueError:
        return 2, 0, str(value)


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:80].strip("-")
