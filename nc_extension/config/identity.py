"""What makes two runs the same run, and the folder name that follows from it."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from nc_extension.config.models import method_options
from nc_extension.config.settings import Settings
from nc_extension.errors import InputError
from nc_extension.files import remembered

APPLY_TO_ANY_RUN = (
    "scenario",
    "n_tasks",
    "measure",
    "nc_every",
    "track_population",
    "track_accuracy",
    "probe",
    "probe_classes",
    "save_features",
    "corrected_head",
    "run_dir",
)
"""Settings whose defaults did apply to a run that was trained elsewhere."""


def unnamed_values() -> dict[str, Any]:
    """Return the value that each setting had in a run whose identity or config does not name it.

    >>> unnamed_values()["probe"], Settings().probe
    ('paper', 'converged')
    """
    return {item.name: item.metadata["unnamed"] for item in fields(Settings)}


def identity(settings: Settings) -> dict[str, Any]:
    """Return the settings that affect the results, except for those at their unnamed values.

    A file is represented by a digest of its content, so that moving it changes nothing.
    """
    values = {
        item.name: getattr(settings, item.name)
        for item in fields(settings)
        if item.metadata["identity"] and getattr(settings, item.name) != item.metadata["unnamed"]
    }
    values |= values.pop("method_settings", {})
    if settings.data_path is not None:
        values["data"] = _digest(Path(settings.data_path), "--data_path")
    if settings.weights not in ("scratch", "pretrained"):
        values["weights"] = _digest(Path(settings.weights), "--weights")
    return json.loads(json.dumps(values, sort_keys=True))


@dataclass(frozen=True)
class RunIdentity:
    """The description of a run that its folder is given: its path and its settings."""

    path: Path
    """The run folder."""
    values: dict[str, Any]
    """What `identity` gives. A folder that holds other values is never written to."""
    settings: dict[str, Any]
    """Every setting by name, with all of the method's own under `method_settings`."""
    unknown: frozenset[str] = frozenset()
    """The settings that nobody gave, such as the learning rate of a user's own loop."""

    @classmethod
    def of(
        cls, settings: Settings, path: Path, unknown: frozenset[str] = frozenset()
    ) -> "RunIdentity":
        every = asdict(settings)
        if settings.is_ours:
            options = method_options(settings.model, settings.method_settings)
            every["method_settings"] = asdict(options) or None
        return cls(path.absolute(), identity(settings), every, unknown)

    @property
    def recorded(self) -> dict[str, Any]:
        """The settings as config.json holds them, with null for the unknown ones."""
        return self.settings | dict.fromkeys(self.unknown)


def differing_settings(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    """Return the names of the settings in which two identities differ."""
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def run_name(settings: Settings) -> str:
    buffer = settings.buffer_size or 0
    if settings.buffer_percent is not None:
        share = f"{settings.buffer_percent:g}pct"
    else:
        share = f"buf{buffer}"
    words = [settings.model, settings.dataset, settings.scenario, share, f"seed{settings.seed}"]
    digest = hashlib.sha256(json.dumps(identity(settings)).encode()).hexdigest()
    return re.sub(r"[^\w.-]", "_", "-".join([*words, digest[:8]]))


def run_path(settings: Settings) -> Path:
    return Path(settings.run_dir or Path("runs", run_name(settings))).expanduser()


@remembered
def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@remembered
def _digest(path: Path, flag: str) -> str:
    """Hash a file's bytes, or the names and sizes of a folder's visible files.

    Stored runs are named by this, so it must never change. It misses edits in place and linked
    folders, which the digest of the pixels in each run's config tells apart.
    """
    if path.is_file():
        return file_digest(path)
    if not path.is_dir():
        raise InputError(f"{flag} {path} does not exist; check the path")
    listing = sorted(_names_and_sizes(str(path), ""))
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]


def _names_and_sizes(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    with suppress(PermissionError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if entry.is_dir(follow_symlinks=False):
                yield from _names_and_sizes(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_file():
                yield prefix + entry.name, entry.stat().st_size
