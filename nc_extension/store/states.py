"""Reads and writes the states from which a run resumes.

Our own methods keep the latest, with the network's weights. A user's own loop keeps one for each
task, and no weights, since the user restores their model and optimiser.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch

from nc_extension.readouts.base import Weights
from nc_extension.readouts.depth import STATE as TEST_FEATURES
from nc_extension.store.checkpoint import NET, Checkpoint
from nc_extension.store.releases import checkpoints as earlier
from nc_extension.store.stored import FORMAT, read_config

LATEST = "checkpoint.safetensors"
OF_A_TASK = "resume-task*.safetensors"


def read_latest(run_dir: Path, test_sizes: Sequence[int]) -> Checkpoint:
    """Return the latest state of one of our methods. `test_sizes` are those of its tasks."""
    return _todays(Checkpoint.load(run_dir / LATEST), run_dir, test_sizes)


def read_weights(run_dir: Path) -> Weights:
    """Return the network's weights in the latest state."""
    state = Checkpoint.load(run_dir / LATEST)
    return earlier.upgraded_weights(state.parts[NET], read_config(run_dir), state.notes["task"], {})


def save_after(run_dir: Path, task: int, state: Checkpoint) -> None:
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
    first = len(_unsaved(run_dir))
    return next(task for task in count(first) if not _path(run_dir, task).exists())


def read_after(run_dir: Path, n_tasks: int, test_sizes: Sequence[int]) -> Checkpoint:
    """Return the state from when this many tasks had ended."""
    if n_tasks <= len(unsaved := _unsaved(run_dir)):
        return _todays(unsaved[n_tasks - 1], run_dir, test_sizes)
    kept: Weights = {}
    for task in range(len(unsaved), n_tasks):
        state = Checkpoint.load(_path(run_dir, task))
        kept |= state.parts.get(TEST_FEATURES, {})
    return _todays(replace(state, parts=state.parts | {TEST_FEATURES: kept}), run_dir, test_sizes)


def _todays(state: Checkpoint, run_dir: Path, test_sizes: Sequence[int]) -> Checkpoint:
    is_todays = state.notes["format"] == FORMAT
    return state if is_todays else earlier.upgraded(state, run_dir, test_sizes)


def _path(run_dir: Path, task: int) -> Path:
    return run_dir / OF_A_TASK.replace("*", str(task))


def _unsaved(run_dir: Path) -> list[Checkpoint]:
    numbers = (path.stem.rpartition("task")[2] for path in run_dir.glob(OF_A_TASK))
    saved = [int(number) for number in numbers if number.isdecimal()]
    return earlier.unsaved_states(run_dir, min(saved, default=None))
