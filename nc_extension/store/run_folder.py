"""The run folder. docs/formats.md describes its files."""

from contextlib import suppress
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.config.identity import RunIdentity
from nc_extension.errors import InputError, warn
from nc_extension.files import acquire, atomic, write_json
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics
from nc_extension.readouts.base import Rule
from nc_extension.store import corrected_file
from nc_extension.store.board import Board
from nc_extension.store.features_file import save_features
from nc_extension.store.integrity import broken_pictures, is_complete
from nc_extension.store.metrics_file import MetricsFile, by_step, rows_before
from nc_extension.store.results import Results
from nc_extension.store.stored import FORMAT, read_config, read_summary


class RunFolder:
    """Making one changes nothing on disk, and refuses a folder that belongs to something else."""

    def __init__(self, identity: RunIdentity) -> None:
        self.identity, self.path = identity, identity.path
        self.checkpoint = self.path / "checkpoint.safetensors"
        self._lock = FileLock(self.path / ".lock", timeout=0, thread_local=False)
        self._check_owner()

    @property
    def summary(self) -> dict[str, Any] | None:
        return read_summary(self.path) if (self.path / "summary.json").exists() else None

    @property
    def complete(self) -> bool:
        """Raises `Damaged`, which names the file, rather than pass a damaged run for either."""
        return is_complete(self.path)

    def claim(self, about: dict[str, Any]) -> None:
        """Become the only writer, and record the settings."""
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
        self._check_owner()
        if not (self.path / "config.json").exists():
            config = {
                "format": FORMAT,
                "settings": self.identity.recorded,
                "identity": self.identity.values,
            }
            write_json(self.path / "config.json", config | about)

    def start_over(self) -> None:
        """Without what an unfinished attempt left."""
        for pattern in (self.checkpoint.name, corrected_file.FILE, "features*.npz", "pictures-*"):
            for path in self.path.glob(pattern):
                path.unlink()
        self.open_logs()

    def open_logs(self, checkpoint: dict[str, Any] | None = None) -> None:
        """Cut metrics.csv back to a checkpoint's notes, and rebuild TensorBoard from the rest."""
        log, rows = self.path / "metrics.csv", []
        if checkpoint:
            rows = rows_before(log, checkpoint, read_config(self.path)["steps_per_task"])
        self.metrics = MetricsFile(log, rows)
        hparams = {k: v for k, v in self.identity.recorded.items() if k not in _PATHS}
        self._board = Board(self.path / "tensorboard", hparams)
        steps = by_step(rows)
        for step, metrics in steps.items():
            self._board.scalars(step, metrics)
        for path in (broken := broken_pictures(self.path)):
            warn(f"{path} can't be read, so the run goes on without that task's pictures.")
        saved = (dict(np.load(p)) for p in self.path.glob("pictures-task*.npz") if p not in broken)
        for arrays in sorted(saved, key=lambda arrays: int(arrays["step"])):
            if int(arrays["step"]) in steps:
                self._board.pictures(int(arrays["step"]), arrays)

    def log(self, step: int, trained_task: int, metrics: Metrics) -> None:
        self.metrics.append(step, trained_task, metrics)
        self._board.scalars(step, metrics)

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

    def save_rules(self, rules: dict[str, Rule]) -> None:
        """Of the readouts, only the corrected head is for use after the run."""
        if isinstance(head := rules.get("corrected"), CorrectedHead):
            corrected_file.save_corrected_head(head, self.path)

    def save_summary(self, status: str, results: Results, **more: str | int) -> None:
        content = {"format": FORMAT, "status": status} | results.as_json() | more
        write_json(self.path / "summary.json", content)

    def close(self, results: Results, error: str | None) -> None:
        try:
            if error is None:
                self.save_summary("complete", results, metrics_rows=self.metrics.sync())
            else:
                with suppress(OSError):  # a full disk must not hide the first error
                    self.save_summary("failed", results, error=error)
        finally:
            self.release()

    def release(self) -> None:
        self._lock.release()

    def _check_owner(self) -> None:
        mend = "give another --run_dir"
        if not (self.path / "config.json").exists():
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} is in use and is not a run folder; {mend}")
            return
        ours, theirs = self.identity.values, read_config(self.path)["identity"]
        keys = sorted(ours.keys() | theirs.keys())
        if differing := [key for key in keys if ours.get(key) != theirs.get(key)]:
            raise InputError(
                f"{self.path} holds a run with other settings ({', '.join(differing)}); {mend}"
            )


_PATHS = ("data_root", "data_path", "run_dir")
