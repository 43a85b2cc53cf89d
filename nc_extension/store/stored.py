"""Reads a run folder's config and summary, without importing any heavy library."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nc_extension.errors import InputError, one_line
from nc_extension.store.releases import configs

FORMAT = 2
"""The version of a run's files, and of its summary."""
ATTEMPT = "attempt-"
"""The prefix of a numbered sub-folder that holds the results of a run's earlier attempt."""


class Damaged(InputError):
    """A file of a run can't be trusted."""

    def __init__(
        self, path: Path, problem: str, remedy: str = "restore it, or delete the run to start over"
    ) -> None:
        super().__init__(path, problem, remedy)
        self.brief = f"{path.name} {problem}"
        """A short form of the message, for a list that already names the run."""

    def __str__(self) -> str:
        return "{} {}; {}".format(*self.args)

    @classmethod
    def by(cls, path: Path, error: Exception) -> Self:
        """Describe the file at `path` as missing or unreadable, according to `error`."""
        if isinstance(error, FileNotFoundError):
            return cls(path, "is missing")
        return cls(path, f"can't be read ({one_line(error)})")


@dataclass(frozen=True)
class Difference:
    """How a stored run differs from a new one that has its settings."""

    words: str
    """What follows "a run" in a message."""
    can_continue: bool = False
    """Whether a user who names its folder may finish it, with the preprocessing that it records."""


OTHER_DATA = Difference("on other images or labels")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.exists():
        raise Damaged(path, "is missing", "give the path of a run folder")
    config = read_versioned(path, settings=dict, identity=dict)
    return config if config["format"] == FORMAT else configs.upgraded(config)


def read_versioned(path: Path, **kinds: type) -> dict[str, Any]:
    """Read a JSON file whose format is known. `kinds` gives required keys and types."""
    version = _read(path, format=int)["format"]
    if version > FORMAT:
        raise Damaged(path, f"has format {version}, from a later release", "upgrade nc-extension")
    return _read(path, **kinds)


def read_summary(folder: Path) -> dict[str, Any]:
    return _read(folder / "summary.json", status=str)


def says_complete(folder: Path) -> bool:
    """Return whether summary.json says so. `integrity.is_complete` also checks the values."""
    return (folder / "summary.json").exists() and read_summary(folder)["status"] == "complete"


def _read(path: Path, **kinds: type) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Damaged.by(path, error) from error
    for key, kind in kinds.items():
        if not isinstance(content, dict) or not isinstance(content.get(key), kind):
            raise Damaged(path, f"has no {key}")
    return content
