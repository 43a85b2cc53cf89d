"""Records which data and code produced a run."""

import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from nc_extension.data.preprocess import Recipe
from nc_extension.inputs.data_record import DataRecord
from nc_extension.inputs.stream import Stream
from nc_extension.measure.samples import Cells

PACKAGES = ("nc-extension", "torch", "torchvision", "timm", "numpy", "scikit-learn")


@dataclass(frozen=True)
class Origin:
    """What the training loop knows about its run."""

    host: str
    device: str | None = None
    steps_per_task: int | None = None
    recipe: Recipe | None = None
    mammoth: Path | None = None
    feature_precision: str | None = None
    """The precision in which a frozen backbone computed its features."""


def about(origin: Origin, stream: Stream) -> dict[str, Any]:
    """Return the facts about a run's data and code that go into config.json."""
    known = {k: v for k, v in asdict(origin).items() if v is not None and k != "mammoth"}
    has_label = Cells.of(stream.train.labels, stream.train.tasks).task_labels()
    if has_label.sum() > len(stream.class_names):  # a class that recurs counts in its first task
        has_label = has_label & (has_label.cumsum(0) == 1)
    if origin.host in ("attached", "saved"):  # the other hosts' settings say what their data are
        known["data_record"] = asdict(DataRecord.of(stream, has_inputs=origin.host == "attached"))
    return known | {
        "n_train": len(stream.train),
        "data_digest": stream.digest,
        "class_order": stream.class_order,
        "class_names": stream.class_names,
        "classes_per_task": has_label.sum(1).tolist(),
        "versions": _versions(),
        "commits": _commits(origin.mammoth),
    }


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _commits(mammoth: Path | None) -> dict[str, str]:
    """Return our commit and Mammoth's, each only if that code runs from a git checkout."""
    checkouts = {"nc-extension": Path(__file__).parents[2], "mammoth": mammoth}
    found = {name: _commit(path) for name, path in checkouts.items() if path is not None}
    return {name: commit for name, commit in found.items() if commit}


def _commit(checkout: Path) -> str | None:
    if not (checkout / ".git").exists():
        return None
    try:
        import git  # raises ImportError where git itself is not installed
    except ImportError:
        return None
    try:
        with git.Repo(checkout) as repo:
            return repo.head.commit.hexsha + ("-dirty" if repo.is_dirty() else "")
    except (git.GitError, ValueError):  # no commit yet, or another user's repository
        return None
