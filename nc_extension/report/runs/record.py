"""One run folder, read and checked: a value is final only if all of the run's files agree."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from nc_extension.config.identity import APPLY_TO_ANY_RUN, unnamed_values
from nc_extension.config.models import PAPER_ROLES
from nc_extension.inputs.data_record import DataRecord
from nc_extension.store.integrity import broken_pictures, check_final
from nc_extension.store.metrics_file import Row, read_rows
from nc_extension.store.releases import logs
from nc_extension.store.stored import Damaged, read_config, read_summary

COLUMNS = {"step": int, "trained_task": int, "metric": str, "task": "Int64", "value": float}
TAG = "tags."
"""The prefix of a user's own hyperparameter, when it is listed among the settings."""


@dataclass(frozen=True, eq=False)
class RunRecord:
    path: Path
    name: str
    """The run's path, relative to the folder that was searched."""
    config: dict[str, Any]

    IS_WHOLE: ClassVar[bool] = True
    """Whether every logged value and picture is available."""

    @classmethod
    def open(cls, path: Path, name: str) -> Self:
        config = read_config(path)
        if lacking := {"n_train", "class_order", "class_names"} - config.keys():
            raise Damaged(path / "config.json", f"has no {min(lacking)}")
        run = cls(path, name, config)
        try:
            _ = run.data and run.data.parsed
        except (TypeError, ValueError, AttributeError) as error:
            raise Damaged.by(path / "config.json", error) from error
        return run

    @property
    def status(self) -> str:
        """The run's status: `complete`, `running`, `failed` or `damaged`."""
        return self._state[0]

    @property
    def problem(self) -> str:
        """The reason why the run isn't complete, or an empty string if it is."""
        return self._state[1]

    @property
    def trained_here(self) -> bool:
        """Whether the built-in loop or Mammoth trained the run.

        If so, every setting is known, and one that its config leaves out had its unnamed value.
        """
        return self.config.get("host") in ("builtin", "mammoth")

    @property
    def paper_role(self) -> str | None:
        """Which of the paper's methods this is, if any. A name that a user gave never counts."""
        return PAPER_ROLES.get(self.settings["model"]) if self.trained_here else None

    @property
    def method_settings(self) -> dict[str, Any]:
        """The method's own settings, if the run recorded any."""
        return self.config["settings"].get("method_settings") or {}

    @cached_property
    def data(self) -> DataRecord | None:
        """What the run recorded of a user's own data, if anything."""
        return DataRecord(**stored) if (stored := self.config.get("data_record")) else None

    @property
    def warnings(self) -> list[str]:
        """The warnings that were stored with the run, such as those of the self-check."""
        return [" ".join(str(text).split()) for text in self.summary.get("warnings") or ()]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting, with None for those that are unknown, and every tag."""
        stored, defaults = self.config["settings"], unnamed_values()
        if not self.trained_here:
            defaults = {k: v if k in APPLY_TO_ANY_RUN else None for k, v in defaults.items()}
            stored = {key: value for key, value in stored.items() if value is not None}
        settings = defaults | stored
        del settings["method_settings"]
        settings |= self.method_settings
        tags = dict(settings.pop("tags", None) or {})
        if settings["seed"] is None and isinstance(tags.get("seed"), int):
            settings["seed"] = tags.pop("seed")  # to be averaged over, like any seed
        settings["mammoth_flags"] = " ".join(settings["mammoth_flags"] or ())
        return settings | {TAG + name: value for name, value in tags.items()}

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_summary(self.path)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return rows_as_table(self._read_rows())

    @cached_property
    def end_rows(self) -> pd.DataFrame:
        """The rows logged at each task's end. If no steps were counted, tasks may share a step."""
        rows = self.metrics
        return rows[rows.step == rows.groupby("trained_task").step.transform("max")]

    @cached_property
    def final(self) -> dict[str, float]:
        """The overall values after the last task."""
        rows = self.end_rows
        rows = rows[(rows.trained_task == rows.trained_task.max()) & rows.task.isna()]
        return dict(zip(rows.metric, rows.value, strict=True))

    def has_results_of(self, other: "RunRecord") -> bool:
        """Say whether each readout that both runs scored has the very same accuracies."""
        mine, theirs = self.summary["accuracy"], other.summary["accuracy"]
        return all(mine[readout] == theirs[readout] for readout in mine.keys() & theirs.keys())

    @cached_property
    def broken_pictures(self) -> list[str]:
        return [path.name for path in broken_pictures(self.path)]

    def _read_rows(self) -> list[Row]:
        return logs.upgraded(read_rows(self.path / "metrics.csv"), self.config)

    def pictures(self, task: int) -> dict[str, np.ndarray]:
        path = self.path / f"pictures-task{task}.npz"
        if not path.exists() or self.broken_pictures:
            return {}
        with np.load(path) as arrays:
            return dict(arrays)

    @cached_property
    def _state(self) -> tuple[str, str]:
        try:
            status = self.summary["status"]
            if status == "complete":
                rows = self._read_rows()
                check_final(self.path, self.settings, self.summary, rows)
                vars(self).setdefault("metrics", rows_as_table(rows))  # spares reading them again
                return status, ""
        except Damaged as damage:
            return "damaged", damage.brief
        if status == "failed":
            return status, f"it failed: {self.summary.get('error', 'no cause is recorded')}"
        return status, "it is still running, or was killed"


def rows_as_table(rows: list[Row]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)
