"""Saves what a user's own loop needs to resume after any task, in one file per task.

The user restores their model and optimiser. These files hold only the monitor's state.
"""

from dataclasses import replace
from itertools import count
from pathlib import Path

import torch

from nc_extension.readouts.base import Weights
from nc_extension.readouts.depth import STATE as TEST_FEATURES
from nc_extension.store.checkpoint import Checkpoint
from nc_extension.store.metrics_file import read_rows
from nc_extension.store.results import Results
from nc_extension.store.stored import read_summary

PATTERN = "resume-task*.safetensors"


def save(run_dir: Path, task: int, state: Checkpoint) -> None:
    """Save the state after `task`. Of the test features for CKA, only that task's are written."""
    kept = state.parts.get(TEST_FEATURES, {})
    own = {key: value for key, value in kept.items() if key.partition("@")[0] == str(task)}
    parts = state.parts | {TEST_FEATURES: own}
    # safetensors can't hold a sparse tensor, so after resuming the model's present one is used.
    dense = {
        name: {k: v for k, v in part.items() if v.layout == torch.strided}
        for name, part in parts.items()
    }
    replace(state, parts=dense).save(_path(run_dir, task))


def n_ended(run_dir: Path) -> int:
    """Count the tasks whose results are stored."""
    first = len(_without_files(run_dir))
    return next(task for task in count(first) if not _path(run_dir, task).exists())


def load(run_dir: Path, n_tasks: int) -> Checkpoint:
    """Return the state from when this many tasks had ended."""
    if n_tasks <= len(earlier := _without_files(run_dir)):
        return earlier[n_tasks - 1]
    kept: Weights = {}
    for task in range(len(earlier), n_tasks):
        state = Checkpoint.load(_path(run_dir, task))
        kept |= state.parts.get(TEST_FEATURES, {})
    return replace(state, parts=state.parts | {TEST_FEATURES: kept})


def _path(run_dir: Path, task: int) -> Path:
    return run_dir / PATTERN.replace("*", str(task))


def _without_files(run_dir: Path) -> list[Checkpoint]:
    """Rebuild what can be known of the first tasks, if they have no files of their own."""
    log = run_dir / "metrics.csv"
    if _path(run_dir, 0).exists() or not (log.exists() and (run_dir / "summary.json").exists()):
        return []
    results, rows = Results.from_json(read_summary(run_dir)), read_rows(log, may_be_torn=True)
    ends = {row.trained_task: row.step for row in rows if row.metric == "probe_converged"}
    states = []
    for task in range(min(len(results.probe_converged), len(ends))):
        if _path(run_dir, task).exists():
            break
        notes = {
            "step": ends[task],
            "task": task + 1,
            "metrics_rows": sum(row.step <= ends[task] for row in rows),
            "results": results.of_first(task + 1).as_json(),
        }
        states.append(Checkpoint({}, notes))
    return states
