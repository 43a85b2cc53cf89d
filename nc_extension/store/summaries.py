"""A finished run in one small file, which can be committed and merged across machines.

It holds what the report's tables, advice and verdicts read: every final value, and the earlier
values of a few metrics. It is JSON, in which null is undefined and `snr/0` is `snr` on task 0.

format               2
config               part of config.json, with the settings that differ from their defaults;
                     a missing probe means paper
results              from summary.json: status, accuracy, refits_converged, warnings and undefined
task_ends            the step at which each task ended
final                every overall value after the last task, each task's three parts, and snr/0
at_earlier_ends      the values at the other tasks' ends that the report needs
curve_steps, curves  the metrics of CURVES, at every step at which they were logged
pictures             the last task confusions, and without replay the second task's Gram matrices
"""

import json
import math
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nc_extension.config.identity import unnamed_values
from nc_extension.config.options import Role
from nc_extension.config.settings import settings_with
from nc_extension.files import atomic, strict
from nc_extension.store.integrity import broken_pictures
from nc_extension.store.metrics_file import Row, read_rows
from nc_extension.store.releases import configs, logs
from nc_extension.store.stored import FORMAT, Damaged, read_config, read_summary, read_versioned

SUFFIX = ".summary.json"
DIGITS = 6
"""The number of significant digits in each value. The accuracy matrices are not rounded."""

CURVES = ("nc1_ratio", "nc2_cos_std", "nc3_distance")
"""These are kept at every step at which they were logged."""
AT_TASK_ENDS = (
    "train_loss",
    "probe_converged",
    "mean_norm_observed",
    "projection_norm_past",
    "projection_norm_current",
    "projection_norm_future",
    "projection_norm_authors_past",
    "projection_norm_authors_current",
    "projection_norm_authors_future",
)

_OF_CONFIG = ("host", "identity", "n_train", "data_digest", "class_order", "classes_per_task")
_OF_SUMMARY = ("status", "accuracy", "refits_converged", "undefined", "buffer_note", "warnings")


@dataclass(frozen=True)
class RunSummary:
    """The part of each of a run's files that its summary has kept."""

    config: dict[str, Any]
    results: dict[str, Any]
    """What was kept of the run's summary.json."""
    rows: list[Row]
    pictures: dict[int, dict[str, np.ndarray]]
    """The arrays of the kept pictures, by task."""


def summary_path(run_folder: Path, summaries: Path) -> Path:
    return summaries / f"{run_folder.name}{SUFFIX}"


def write_run_summary(run_folder: Path, path: Path) -> None:
    """Summarise a complete run. The file has one line for each of its keys."""
    config, results = read_config(run_folder), read_summary(run_folder)
    values = _kept_values(logs.upgraded(read_rows(run_folder / "metrics.csv"), config))
    reasons = results.get("undefined", {})
    results["undefined"] = {label: reasons[label] for label in values["final"] if label in reasons}
    content = {
        "format": FORMAT,
        "config": _kept_config(config),
        "results": {key: results[key] for key in _OF_SUMMARY if key in results},
        **values,
        "pictures": _kept_pictures(run_folder, config["settings"]),
    }
    lines = [
        f'"{key}":{json.dumps(strict(value), separators=(",", ":"))}'
        for key, value in content.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_run_summary(path: Path) -> RunSummary:
    content = read_versioned(path, config=dict, results=dict)
    try:
        config = content["config"]
        if lacking := {"settings", "identity", "host", "n_train", "class_order"} - config.keys():
            raise KeyError(min(lacking))
        if content["format"] < FORMAT:
            config = configs.upgraded_summary(config)
        pictures = {
            int(task): {name: np.array(array, dtype=float) for name, array in arrays.items()}
            for task, arrays in content["pictures"].items()
        }
        results = content["results"] | {"accuracy": dict(content["results"]["accuracy"])}
        return RunSummary(config, results, _rows(content), pictures)
    except KeyError as error:
        raise Damaged(path, f"has no {error.args[0]}") from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise Damaged.by(path, error) from error


def _kept_config(config: dict[str, Any]) -> dict[str, Any]:
    """Leave out the settings that are at their unnamed values, and those of the machine."""
    unnamed = json.loads(json.dumps(unnamed_values()))
    of_machine = settings_with(role=Role.HARDWARE)
    settings = {
        name: value
        for name, value in config["settings"].items()
        if name not in of_machine and value != unnamed.get(name)
    }
    kept = {key: config[key] for key in (*_OF_CONFIG, *configs.ADDED) if key in config}
    return {"settings": settings, **kept, "commits": config.get("commits")}


def _kept_values(rows: list[Row]) -> dict[str, Any]:
    task_ends = list({row.trained_task: row.step for row in rows}.values())
    values = {(row.step, _label(row)): _rounded(row.value) for row in rows}

    def series(labels: list[str], steps: list[int]) -> dict[str, list[float | None]]:
        return {label: [values.get((step, label)) for step in steps] for label in labels}

    final = [_label(row) for row in rows if row.step == task_ends[-1] and _is_kept_last(row)]
    earlier = {_label(row) for row in rows if _is_kept_at_task_ends(row)}
    curves = [row for row in rows if row.metric in CURVES and row.task is None]
    curve_steps = sorted({row.step for row in curves})
    return {
        "task_ends": task_ends,
        "final": {label: values[task_ends[-1], label] for label in final},
        "at_earlier_ends": series(sorted(earlier), task_ends[:-1]),
        "curve_steps": curve_steps,
        "curves": series(sorted({row.metric for row in curves}), curve_steps),
    }


def _is_kept_last(row: Row) -> bool:
    is_a_part = row.metric.startswith("forgetting_")
    return row.task is None or is_a_part or _is_kept_at_task_ends(row)


def _is_kept_at_task_ends(row: Row) -> bool:
    if row.task is not None:
        return (row.metric, row.task) == ("snr", 0)
    return row.metric in AT_TASK_ENDS or row.metric.endswith("_pooled_accuracy")


def _kept_pictures(run_folder: Path, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Keep the last task confusion, and without replay the second task's Gram matrices."""
    wanted = [(settings["n_tasks"] - 1, ["confusion_head", "confusion_probe"])]
    if not settings["buffer_size"] and not settings["buffer_percent"]:
        wanted.append((1, ["gram", "gram_task0", "gram_task1"]))
    kept: dict[int, dict[str, Any]] = {}
    broken = broken_pictures(run_folder)
    for task, names in wanted:
        path = run_folder / f"pictures-task{task}.npz"
        if path.exists() and not broken:
            with np.load(path) as arrays:
                for name in (name for name in names if name in arrays):
                    matrix = [[_rounded(value) for value in row] for row in arrays[name]]
                    kept.setdefault(task, {})[name] = matrix
    return kept


def _rows(content: dict[str, Any]) -> list[Row]:
    """Rebuild the rows of metrics.csv that a summary holds."""
    task_ends = content["task_ends"]
    values = {(task_ends[-1], label): value for label, value in content["final"].items()}
    for key, steps in (("at_earlier_ends", task_ends[:-1]), ("curves", content["curve_steps"])):
        for label, series in content[key].items():
            values |= {(step, label): value for step, value in zip(steps, series, strict=True)}
    rows = []
    for (step, label), value in values.items():
        metric, _, task = label.partition("/")
        number = math.nan if value is None else float(value)
        trained_task = bisect_left(task_ends, step)
        rows.append(Row(step, trained_task, metric, int(task) if task else None, number))
    return sorted(rows, key=lambda row: row.step)


def _label(row: Row) -> str:
    """Name a metric's overall value as `snr`, and its value on the first task as `snr/0`."""
    return row.metric if row.task is None else f"{row.metric}/{row.task}"


def _rounded(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")
