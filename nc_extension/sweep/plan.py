"""From flags and a grid to the list of runs."""

import itertools
import math
import re
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from nc_extension.config import Settings, resolve
from nc_extension.config.flags import FLAGS, flag_name, normalise, parse_known
from nc_extension.config.identity import identity
from nc_extension.config.models import method_fields
from nc_extension.errors import InputError, RunError
from nc_extension.files import remembering
from nc_extension.hosts.mammoth import command
from nc_extension.hosts.mammoth.model_code import model_code, runs_of_other_code
from nc_extension.hosts.mammoth.parsers import rehearses_in
from nc_extension.hosts.place import beside, data_digest, locate
from nc_extension.store.integrity import is_complete
from nc_extension.store.stored import Damaged
from nc_extension.store.summaries import read_run_summary, summary_path, write_run_summary

ALTERNATIVES = {"buffer_size": "buffer_percent", "n_epochs": "n_iters"}
ALTERNATIVES |= {b: a for a, b in ALTERNATIVES.items()}
MAX_RUNS = 100_000


@dataclass(frozen=True)
class Job:
    settings: Settings
    """The run's settings, including its run_dir."""
    label: str
    """The run's point in the grid, in words."""
    mammoth_command: list[str] | None
    """The command that starts Mammoth, or None if the run uses the built-in loop."""
    summary: Path | None = None
    """The file that holds its summary, or will, if the sweep keeps summaries."""

    @property
    def folder(self) -> Path:
        return Path(str(self.settings.run_dir))

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def state(self) -> Literal["to run", "complete", "damaged"]:
        try:
            return "complete" if self._is_finished() else "to run"
        except Damaged:
            return "damaged"

    @property
    def damage(self) -> str | None:
        """What is wrong with the files of an earlier attempt, or None if nothing is."""
        try:
            self._is_finished()
        except Damaged as error:
            return str(error)
        return None

    def of_other_code(self) -> list[Path]:
        """Find the folders and summaries of this run that other code of its model made."""
        places = [self.folder.parent, *([self.summary.parent] if self.summary else [])]
        return [path for place in places for path in runs_of_other_code(self.settings, place)]

    def check_code(self) -> None:
        """Refuse to start if the model is no longer the one after which the folder is named."""
        if self.mammoth_command is None:
            return
        mammoth = Path(self.mammoth_command[1]).parent
        if model_code(mammoth, self.settings) != self.settings.model_code:
            raise RunError(
                f"the code of {self.settings.model} has changed since this sweep began; give the "
                "command again to train the new code"
            )

    def summarise(self) -> None:
        """Write the summary of this complete run, if the sweep keeps summaries and lacks it."""
        if self.summary and not self.summary.exists():
            write_run_summary(self.folder, self.summary)

    def _is_finished(self) -> bool:
        if self.summary is None or not self.summary.exists():
            return is_complete(self.folder)
        config = read_run_summary(self.summary).config
        digests = {config.get("data_digest"), data_digest(self.settings)} - {None}
        if config["identity"] != identity(self.settings) or len(digests) > 1:
            problem = "belongs to a run with other settings, images or labels"
            raise Damaged(self.summary, problem, "give another --summaries")
        return True


def parse_grid(words: list[str]) -> dict[str, list[str]]:
    """Parse KEY=V1,V2 words. A later word replaces an earlier one, so it can override a script."""
    grid: dict[str, list[str]] = {}
    # After a comma and a space, the shell has begun a new word.
    for word in re.sub(",\0(?![^\0]*=)", ",", "\0".join(words)).split("\0") if words else ():
        typed, _, text = word.partition("=")
        key = flag_name(typed) if flag_name(typed) in FLAGS else typed.lstrip("-")
        values = [value.strip() for value in text.split(",")]
        if not key or not all(values):
            raise InputError(f"--grid {word} is not KEY=V1,V2; try seed=1000,2000")
        grid.pop(ALTERNATIVES.get(key, ""), None)
        grid[key] = values
    return grid


@remembering()
def plan(
    argv: list[str],
    grid: dict[str, list[str]],
    out: Path,
    mammoth: Path | None,
    summaries: Path | None = None,
) -> tuple[list[Job], list[str]]:
    """Return the distinct runs of a grid, and a note for each kind of run that is impossible.

    A plain flag replaces an axis of the same name, so `sweeps/x.sh PRESET --seed 1` runs one seed.
    """
    argv = normalise(argv)
    fixed = command.group_flags(argv)
    if "run_dir" in fixed.keys() | grid.keys():
        raise InputError("a sweep names its own run folders; give --out in place of --run_dir")
    if summaries and summaries.exists() and not summaries.is_dir():
        raise InputError(f"--summaries {summaries} is a file; give a folder")
    beaten = {flag_name(name) for name in fixed} | {ALTERNATIVES.get(name) for name in fixed}
    grid = {key: values for key, values in grid.items() if flag_name(key) not in beaten}
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(
            f"the grid has {count:,} runs, over the limit of {MAX_RUNS:,}; split it into several "
            "sweeps"
        )
    jobs: dict[str, Job] = {}
    notes: dict[str, None] = {}
    folders = _Folders(out.absolute(), compare=bool(grid.keys() & {"data_root", "data_path"}))
    for values in itertools.product(*grid.values()):
        point = _without_others_settings(dict(zip(grid, values, strict=True)), grid)
        words = [*argv, *normalise([f"--{key}={value}" for key, value in point.items()])]
        given, rest = parse_known(words, "nc-extension sweep")
        settings = resolve(**given)
        if mammoth is None:
            _check_builtin(settings, rest)
        else:
            # Without these, a stock model on Mammoth's own data would not ask for the extension.
            defaults = (("model", settings.model), ("measure", "on"))
            words += [f"--{k}={v}" for k, v in defaults if k not in given]
            try:
                settings = command.read_command(words, partial(rehearses_in, mammoth)).settings
            except command.Impossible as reason:
                notes[str(reason)] = None
                continue
            settings = replace(settings, model_code=model_code(mammoth, settings))
        folder = folders.claim(settings)
        launch = [sys.executable, str(mammoth / "main.py"), *words] if mammoth else None
        label = " ".join(f"{key}={value}" for key, value in point.items()) or folder.name
        summary = summaries and summary_path(folder, summaries.absolute())
        job = Job(replace(settings, run_dir=str(folder)), label, launch, summary)
        jobs.setdefault(folder.name, job)
    return list(jobs.values()), list(notes)


def _without_others_settings(point: dict[str, str], grid: dict[str, list[str]]) -> dict[str, str]:
    """Drop the axes that are settings of another model in the grid, and not of this point's."""
    if "model" not in grid or point.keys() <= FLAGS.keys():
        return point

    def own_settings(model: str) -> set[str]:
        return set(method_fields(flag_name(model)))

    of_others = set().union(*map(own_settings, grid["model"])) - own_settings(point["model"])
    return {key: value for key, value in point.items() if flag_name(key) not in of_others}


class _Folders:
    """Names the runs' folders, and keeps apart points of a grid that differ only in their data."""

    def __init__(self, out: Path, *, compare: bool) -> None:
        self._out, self._compare = out, compare
        self._digests: dict[Path, str | None] = {}

    def claim(self, settings: Settings) -> Path:
        folder = locate(settings, self._out)
        digest = data_digest(settings) if self._compare else None
        first = self._digests.setdefault(folder, digest)
        return beside(folder, digest) if first and digest and first != digest else folder


def _check_builtin(settings: Settings, rest: list[str]) -> None:
    if rest:
        name = rest[0].lstrip("-").split("=")[0]
        hint = "give it one value" if name in FLAGS else "Mammoth's own flags need --host mammoth"
        raise InputError(f"{rest[0]} is not a setting; {hint}")
    if not settings.is_ours or settings.dataset.startswith("seq-"):
        raise InputError(f"{settings.model} on {settings.dataset} needs --host mammoth")


def find_mammoth(given: Path | None) -> Path:
    places = [given] if given else [Path("mammoth"), Path(__file__).parents[2] / "mammoth"]
    for place in places:
        if (place / "datasets" / "nc_register.py").exists():
            return place.resolve()
    raise InputError(
        f"{places[0]} is not a patched Mammoth; run git submodule update --init --checkout and "
        "./run.sh setup, or give --mammoth DIR"
    )
