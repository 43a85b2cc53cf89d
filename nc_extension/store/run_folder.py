"""The run folder. docs/formats.md describes its files."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout
from torch import Tensor

from nc_extension.config.identity import RunIdentity, differing_settings
from nc_extension.errors import InputError, warn
from nc_extension.files import acquire, atomic, file_lock, write_json
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics, flat
from nc_extension.store import corrected_file, states, wandb_run
from nc_extension.store.board import Board
from nc_extension.store.features_file import save_features
from nc_extension.store.integrity import broken_pictures, has_rows, is_complete
from nc_extension.store.metrics_file import MetricsFile, Row, by_step, rows_before
from nc_extension.store.results import Results
from nc_extension.store.stored import ATTEMPT, FORMAT, read_config, read_summary
from nc_extension.store.wandb_run import WandbRun

Listener = Callable[[dict[str, float]], object]


class RunFolder:
    """The folder of one run.

    The constructor changes nothing on disk. It refuses a folder that holds something else.
    """

    def __init__(self, identity: RunIdentity) -> None:
        self.identity, self.path = identity, identity.path
        self.checkpoint = self.path / states.LATEST
        self._lock = file_lock(self.path / ".lock", timeout=0)
        self.listeners: list[Listener] = []
        """Each is called with every step's defined values."""
        self.wandb: WandbRun | None = None
        self._check_owner()

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of summary.json, or None if there is none yet."""
        return read_summary(self.path) if (self.path / "summary.json").exists() else None

    @property
    def complete(self) -> bool:
        """Whether the run has finished. A damaged run raises `Damaged`, which names the file."""
        return not self._holds_other_code() and is_complete(self.path)

    def claim(self, about: dict[str, Any]) -> None:
        """Lock the folder against other writers, and record the settings.

        If it holds a run of the same model before that was edited, that run is moved aside.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            acquire(self._lock)
        except Timeout:
            raise InputError(
                f"another process is writing {self.path}; wait for it, or give another --run_dir"
            ) from None
        except OSError as error:
            raise InputError(
                f"can't write {self.path} ({error}); give another --run_dir"
            ) from error
        try:
            self._check_owner()
            if not (self.path / "config.json").exists():
                self._write_config(about)
            elif self._holds_other_code() and (
                place := self.move_aside(about, self.checkpoint.name)
            ):
                warn(f"The model was edited, so it trains again. Its earlier run is in {place}.")
        except BaseException:
            self._lock.release()
            raise

    def move_aside(self, about: dict[str, Any], *further_files: str) -> Path | None:
        """Move an earlier attempt's results, if any, into a sub-folder, and return that.

        Files that the user has put into the run folder stay where they are.
        """
        place = None
        if has_rows(self.path / "metrics.csv"):
            places = (self.path / f"{ATTEMPT}{number}" for number in count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir()
            shutil.copy(self.path / "config.json", place)
            logs = ("tensorboard", "metrics.csv", "summary.json")
            for path in self._files(*further_files, *_OF_AN_ATTEMPT, *logs):
                path.rename(place / path.name)
        self._write_config(about)
        return place

    def discard_from(self, task: int) -> None:
        """Remove the files of this task and of later ones, which are about to be measured again."""
        settings = self.identity.settings
        features = ["features-task*.npz"] if settings["save_features"] == "all" else []
        for path in self._files(states.OF_A_TASK, "pictures-task*.npz", *features):
            number = path.stem.rpartition("task")[2]
            if number.isdecimal() and int(number) >= task:
                path.unlink()
        if settings["save_features"] != "none" and task < settings["n_tasks"]:
            (self.path / "features.npz").unlink(missing_ok=True)

    def start_over(self) -> None:
        """Delete what an unfinished attempt left, and open empty logs."""
        for path in self._files(self.checkpoint.name, *_OF_AN_ATTEMPT):
            path.unlink()
        self.open_logs()

    def open_logs(self, checkpoint: dict[str, Any] | None = None) -> list[Row]:
        """Truncate metrics.csv to the checkpoint with these notes, and rebuild TensorBoard.

        It returns the rows that remain.
        """
        log, rows = self.path / "metrics.csv", []
        if checkpoint:
            rows = rows_before(log, checkpoint, read_config(self.path).get("steps_per_task"))
        self.metrics = MetricsFile(log, rows)
        hparams = {k: v for k, v in self.identity.recorded.items() if k not in _PATHS}
        self._board = Board(self.path / "tensorboard", hparams)
        steps = by_step(rows)
        for step, metrics in steps.items():
            self._board.log(step, metrics)
        for path in (broken := broken_pictures(self.path)):
            warn(f"{path} can't be read, so the run continues without that task's pictures.")
        saved = (dict(np.load(p)) for p in self.path.glob("pictures-task*.npz") if p not in broken)
        for arrays in sorted(saved, key=lambda arrays: int(arrays["step"])):
            if int(arrays["step"]) in steps:
                self._board.pictures(int(arrays["step"]), arrays)
        if project := self.identity.settings.get("wandb_project"):
            self.wandb = WandbRun(project, self.path, hparams)
            tasks = {row.step: row.trained_task for row in rows}
            for step in steps if self.wandb.is_new else ():
                self.wandb.log(_as_logged(step, tasks[step], steps[step]))
        return rows

    def log(self, step: int, trained_task: int, metrics: Metrics) -> None:
        """Write one step's metrics to metrics.csv, TensorBoard, W&B and the listeners."""
        self.metrics.append(step, trained_task, metrics)
        self._board.log(step, metrics)
        for listener in (*self.listeners, *([self.wandb.log] if self.wandb else [])):
            listener(_as_logged(step, trained_task, metrics))

    def save_pictures(self, step: int, task: int, pictures: dict[str, Tensor]) -> None:
        if not pictures:
            return
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in pictures.items()}
        with atomic(self.path / f"pictures-task{task}.npz") as file:
            np.savez(file, step=step, **arrays)
        self._board.pictures(step, arrays)

    def save_features(self, snapshot: Snapshot, *, is_last: bool) -> None:
        wanted = self.identity.settings["save_features"]
        if wanted == "all" or (wanted == "final" and is_last):
            name = "features.npz" if is_last else f"features-task{snapshot.current_task}.npz"
            save_features(snapshot, self.path / name)

    def save_summary(self, status: str, results: Results, **more: str | int) -> None:
        content = {"format": FORMAT, "status": status} | results.as_json() | more
        write_json(self.path / "summary.json", content)

    def close(self, results: Results, error: str | None) -> None:
        """Mark the run as complete, or as failed with `error`, and release the folder."""
        try:
            if error is None:
                self.save_summary("complete", results, metrics_rows=self.metrics.sync())
                for path in self._files(states.OF_A_TASK):
                    path.unlink()
            else:
                with suppress(OSError):  # a full disk must not hide the first error
                    self.save_summary("failed", results, error=error)
        finally:
            self.release(failed=error is not None)

    def release(self, *, failed: bool = True) -> None:
        """Finish the W&B run, if there is one, and unlock the folder."""
        try:
            if self.wandb:
                self.wandb.finish(failed=failed)
        finally:
            self._lock.release()

    def _write_config(self, about: dict[str, Any]) -> None:
        identity = self.identity
        config = {"format": FORMAT, "settings": identity.recorded, "identity": identity.values}
        write_json(self.path / "config.json", config | about)

    def _files(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def _check_owner(self) -> None:
        remedy = "give another --run_dir (in Python, run_dir)"
        if not (self.path / "config.json").exists():
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} is in use and is not a run folder; {remedy}")
            return
        ours, theirs = self.identity.values, read_config(self.path)["identity"]
        differing = differing_settings(ours, theirs)
        if "model_code" in ours and "model_code" in theirs:
            differing.discard("model_code")  # `claim` moves such a run aside
        if differing:
            names = ", ".join(sorted(differing))
            raise InputError(f"{self.path} holds a run with other settings ({names}); {remedy}")

    def _holds_other_code(self) -> bool:
        code = self.identity.values.get("model_code")
        if code is None or not (self.path / "config.json").exists():
            return False
        return read_config(self.path)["identity"].get("model_code") != code


def _as_logged(step: int, trained_task: int, metrics: Metrics) -> dict[str, float]:
    return {"step": float(step), "trained_task": float(trained_task)} | flat(metrics)


_OF_AN_ATTEMPT = (
    *(corrected_file.FILE, states.OF_A_TASK, wandb_run.FILE),
    *("features.npz", "features-task*.npz", "pictures-task*.npz"),
)
_PATHS = ("data_root", "data_path", "run_dir")
