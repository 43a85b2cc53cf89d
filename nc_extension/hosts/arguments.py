"""Checks the settings and tags that a user gives from Python."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from nc_extension.config import Settings
from nc_extension.errors import InputError
from nc_extension.inputs.labels import as_array

NOT_GUESSED = frozenset(
    {"augment", "holdout", "weights", "head_init", "batch_size", "lr", "optimizer", "optim_wd"}
    | {"seed", "precision", "compile", "fast_kernels", "checkpoint_every", "method_settings"}
    | {"interpolation", "normalize"}
)
"""Settings of someone else's training. A run records them only if they were given."""


def settings_of(
    given: dict[str, Any],
    n_tasks: int,
    run_dir: str | Path,
    layers: str | Sequence[str] = (),
    tags: Mapping[str, Any] | None = None,
) -> Settings:
    """Build a run's `Settings` from a user's keywords."""
    if not isinstance(run_dir, str | Path):
        raise InputError(f"run_dir is a {type(run_dir).__name__}; give a path")
    if given.get("n_tasks", n_tasks) != n_tasks:
        raise InputError(f"n_tasks is {given['n_tasks']}, but the data has {n_tasks}; leave it out")
    refuse_unknown_keywords(given)
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
    try:
        for name, names in (("layers", layers), ("readouts", values.get("readouts"))):
            values[name] = (names if isinstance(names, str) else ",".join(names or ())) or None
        values |= {"n_tasks": n_tasks, "run_dir": str(run_dir), "tags": _tags(tags)}
        return Settings(**values)
    except TypeError as error:
        raise InputError(f"a setting has the wrong type ({error}); see docs/flags.md") from error


def refuse_unknown_keywords(given: Iterable[str], also: Iterable[str] = ()) -> None:
    """Raise `InputError` for a keyword that is neither a setting nor in `also`."""
    known = {*(item.name for item in fields(Settings)), *also}
    if unknown := sorted(set(given) - known):
        close = get_close_matches(unknown[0], known, n=1, cutoff=0.8)
        usual_advice = "see docs/flags.md, and give your own hyperparameters as tags="
        advice = f"did you mean {close[0]}?" if close else usual_advice
        raise InputError(f"{unknown[0]} is not a setting; {advice}")


def says_no_replay(buffer_size: int | None, buffer_percent: float | None) -> bool:
    """Tell whether a user has said that nothing was replayed, by giving either size as 0."""
    return {buffer_size, buffer_percent} - {None} == {0}


def check_functions(**functions: Any) -> None:
    """Raise `InputError` if an argument is neither a function nor None."""
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} is a {type(function).__name__}; give a function")


def checked_accuracy(given: Any, n_tasks: int) -> dict[int, float] | None:
    """Return a user's own accuracy on each task so far, by task."""
    if given is None:
        return None
    values = as_array(given, "accuracy").ravel()
    are_percent = values.dtype.kind in "iuf" and ((values >= 0) & (values <= 100)).all()
    if len(values) != n_tasks or not are_percent:
        raise InputError(f"accuracy must hold a percentage for each of the {n_tasks} tasks so far")
    return dict(enumerate(values.astype(float).tolist()))


def _tags(tags: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return the tags as config.json will hold them, so that they match when they are read back."""

    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value.tolist()

    try:
        return json.loads(json.dumps(dict(tags or {}), allow_nan=False, default=plain)) or None
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"tags must map names to numbers, text or lists ({error})") from error
