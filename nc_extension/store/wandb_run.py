"""Logs a run to Weights & Biases. The run folder holds every value, so W&B is allowed to fail."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nc_extension.errors import one_line, warn
from nc_extension.files import read_json, write_json
from nc_extension.seeds import random_streams_kept

FILE = "wandb.json"
"""This file holds the id of the W&B run, so that a resumed run continues it."""


class WandbRun:
    """A connection to one W&B run. After a failure, it warns and logs nothing more."""

    def __init__(self, project: str, run_dir: Path, settings: Mapping[str, Any]) -> None:
        self.run: Any = None
        """W&B's own object for the run, or None if it has finished or failed."""
        self.is_new = False
        """Whether W&B has none of this run's earlier values."""
        with self._tolerating_failure():
            import wandb

            stored = read_json(run_dir / FILE) if (run_dir / FILE).exists() else {}
            self.is_new = stored.get("project") != project
            run_id = secrets.token_hex(8) if self.is_new else stored["id"]
            self.run = wandb.init(
                project=project,
                id=run_id,
                name=os.environ.get("WANDB_NAME") or run_dir.name,
                config=dict(settings),
                dir=run_dir,
                resume="allow",
                reinit="create_new",  # a run that the user has opened stays theirs
                settings=wandb.Settings(console="off", quiet=True),
            )
            # W&B's own step can't go back, as ours does when a run resumes from its checkpoint.
            self.run.define_metric("*", step_metric="step")
            write_json(run_dir / FILE, {"project": project, "id": run_id})

    def add_config(self, settings: Mapping[str, Any]) -> None:
        """Add those of another program's settings whose names are still free."""
        if self.run is not None:
            with self._tolerating_failure():
                self.run.config.setdefaults(dict(settings))

    def log(self, values: dict[str, Any]) -> None:
        if self.run is not None:
            with self._tolerating_failure():
                self.run.log(values)

    def finish(self, *, failed: bool) -> None:
        run, self.run = self.run, None
        if run is not None:
            with self._tolerating_failure():
                run.finish(exit_code=int(failed))

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            with random_streams_kept():
                yield
        except Exception as error:  # the package, the login or the network can fail in any way
            self.run = None
            is_absent = isinstance(error, ModuleNotFoundError)
            cause = "install it with: pip install wandb" if is_absent else one_line(error)[:160]
            warn(f"Weights & Biases failed ({cause}). The run continues without it.")
