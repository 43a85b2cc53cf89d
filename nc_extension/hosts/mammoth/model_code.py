"""Tells the versions of a Mammoth model apart, so that an edited model is another method.

The files are read and never imported, so this also works outside Mammoth's process.
"""

import ast
import hashlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nc_extension.config import Settings
from nc_extension.config.identity import identity, run_name
from nc_extension.config.presets import DATASETS
from nc_extension.errors import InputError
from nc_extension.files import remembered
from nc_extension.store.stored import read_config
from nc_extension.store.summaries import SUFFIX, read_run_summary


def model_code(mammoth: Path, settings: Settings) -> str | None:
    """Return a digest of the files of the checkout that train this model, or None if it is ours.

    They are the model's file and configuration, Mammoth's training loop, its dataset and its
    backbones if the run uses those, and all that these files import from the checkout.
    """
    if settings.is_ours:
        return None
    dataset = None if settings.dataset in DATASETS else settings.dataset
    with_backbones = bool(dataset) or not settings.backbone_is_ours
    return _digest(mammoth, settings.model, dataset, with_backbones)


def runs_of_other_code(settings: Settings, parent: Path) -> list[Path]:
    """Find the run folders and summaries in `parent` that this command made with other code."""

    def trained_as(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in ("model_code", "probe")}

    if not settings.model_code:
        return []
    without_hash = run_name(settings).rpartition("-")[0]
    stored = {path: _stored_identity(path) for path in sorted(parent.glob(f"{without_hash}-*"))}
    return [
        path
        for path, values in stored.items()
        if values.get("model_code") != settings.model_code
        and trained_as(values) == trained_as(identity(settings))
    ]


def kept_note(earlier: Path, settings: Settings) -> str:
    """Say that an earlier run does not stand for this one."""
    return (
        f"{earlier} was trained with other code than {settings.model} has now. It is left as it "
        "is, and the present code gets a run of its own."
    )


def _stored_identity(path: Path) -> dict[str, Any]:
    try:
        config = read_run_summary(path).config if path.name.endswith(SUFFIX) else read_config(path)
    except InputError:  # no run, or a damaged one
        return {}
    return config["identity"]


@remembered
def _digest(mammoth: Path, model: str, dataset: str | None, with_backbones: bool) -> str:
    files = {*_declaring(mammoth / "models", model), *mammoth.glob("utils/training.py")}
    if dataset:
        files.update(_declaring(mammoth / "datasets", dataset))
    if with_backbones:
        files.update(mammoth.glob("backbone/*.py"))
    files = _with_imports(files, mammoth)
    files.update(mammoth.glob(f"models/config/{_either_spelling(model)}.yaml"))
    if dataset:
        files.update(mammoth.glob(f"datasets/configs/{_either_spelling(dataset)}/*.yaml"))
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(mammoth).as_posix() for path in files):
        digest.update(f"{name}\0{_text(mammoth / name)}\0".encode())
    return digest.hexdigest()[:16]


def _declaring(folder: Path, name: str) -> list[Path]:
    """Find the files that Mammoth may take a model or dataset from: by file name, or by NAME."""
    spelled = _either_spelling(name)
    declaration = re.compile(rf"""(\bNAME\b.*=\s*|register_\w+\(.*)['"]{spelled}['"]""")
    return [
        path
        for path in folder.glob("*.py")
        if path.is_file() and (re.fullmatch(spelled, path.stem) or declaration.search(_text(path)))
    ]


def _either_spelling(name: str) -> str:
    """Return a glob and regular expression in which `-` and `_` stand for each other."""
    return re.sub(r"[\W_]", "[-_]", name)


def _with_imports(files: set[Path], mammoth: Path) -> set[Path]:
    """Return these files and all those of the checkout that they import, directly or not."""
    found, waiting = set(files), list(files)
    while waiting:
        path = waiting.pop()
        for module in _imported(path, path.relative_to(mammoth).parent.parts):
            # A file may put its own folder on the path.
            new = {*_files_of(module, mammoth), *_files_of(module, path.parent)} - found
            found |= new
            waiting += new
    return found


def _imported(path: Path, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield the parts of each dotted name that a file of this package may import."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as an invalid escape in a string
            tree = ast.parse(_text(path))
    except (SyntaxError, ValueError):  # Mammoth reports it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*start, *module, alias.name] for alias in node.names)
    for name in re.findall(r"""import_module\(['"](\w[\w.]*)['"]\)""", _text(path)):
        yield name.split(".")


def _files_of(module: list[str], place: Path) -> Iterator[Path]:
    """Yield the files that importing this name from `place` runs, its packages' included."""
    for part in module:
        yield from filter(Path.is_file, (place / f"{part}.py", place / part / "__init__.py"))
        place /= part


def _text(path: Path) -> str:
    """Read a file, with the same line ends on every system."""
    return path.read_text(encoding="utf-8-sig", errors="backslashreplace")
