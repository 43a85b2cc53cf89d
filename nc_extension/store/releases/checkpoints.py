"""Checkpoints of format 1, and the states of a user's own loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nc_extension.measure.matrices import pooled_accuracy
from nc_extension.store.checkpoint import METHOD_MEMORY, NET, Checkpoint
from nc_extension.store.metrics_file import read_rows
from nc_extension.store.releases import logs
from nc_extension.store.results import Results
from nc_extension.store.stored import read_config, read_summary

Weights = dict[str, Tensor]
OWN_LOOPS_NOTES: dict[str, Any] = {
    "spare_outputs_compete": False,
    "class_sizes": None,
    "train_fingerprints": None,
    "test_fingerprints": None,
}
"""What holds for a user's own loop whose state does not say."""
OF_KEPT_HEAD = (
    "corrected",
    "trained_rows",
    "cell_rows",
    "means",
    "axes",
    "covariance",
    "squares",
)
"""The tensors that the head of `er_keep` held itself, with a row for each cell of any task."""


def upgraded(state: Checkpoint, run_dir: Path, test_sizes: Sequence[int]) -> Checkpoint:
    """Return a state of format 1 in today's form. `test_sizes` are those of the run's tasks."""
    config, notes = read_config(run_dir), OWN_LOOPS_NOTES | state.notes
    if "metrics_bytes" in notes:
        steps = config.get("steps_per_task")
        notes["metrics_rows"] = logs.row_count(run_dir / "metrics.csv", notes, steps)
    results = Results.from_json(notes["results"])
    for name, matrix in results.accuracy.items():
        if matrix and name not in results.pooled:
            results.pooled[name] = [pooled_accuracy(row, test_sizes[: len(row)]) for row in matrix]
    parts = {name: _with_ridge_rule(part) for name, part in state.parts.items()}
    if "memory" in parts:
        parts["corrected"] = _simple_classifier(
            parts.pop("memory"), parts.pop("live_corrected", {})
        )
    if NET in parts:
        memory = parts.setdefault(METHOD_MEMORY, {})
        parts[NET] = upgraded_weights(parts[NET], config, notes["task"], memory)
    return Checkpoint(parts, notes | {"results": results.as_json()})


def _with_ridge_rule(part: Weights) -> Weights:
    """A ridge regression that names no rule for λ began with RanPAC's, and continues with it."""
    prefixes = [name.removesuffix("gram") for name in part if name.split(".")[-1] == "gram"]
    ridges = [prefix for prefix in prefixes if f"{prefix}penalty" in part]
    return {f"{prefix}always_search": torch.tensor(True) for prefix in ridges} | part


def _simple_classifier(memory: Weights, live: Weights) -> Weights:
    """Return the state of what --corrected_head was: a linear head, with no axes for a class.

    Only a user's own loop kept its rows, in `live`. The next update fits them again.
    """
    n_cells, d = memory["means"].shape
    zeros = memory["means"].new_zeros
    form = {"rank": torch.tensor(0), "equal_shares": torch.tensor(True)}
    unsaved = {"weight": zeros(0, d), "bias": zeros(0), "drift_error": zeros(())}
    return unsaved | live | memory | form | {"axes": zeros(n_cells, 0, d)}


def upgraded_weights(
    weights: Weights, config: dict[str, Any], n_ended: int, memory: Weights, prefix: str = ""
) -> Weights:
    """Move the corrected head of `er_keep` from the network's head into that head's predictor.

    The network's weights begin with `prefix`. What the head needs of the method's `memory` is
    taken out of it.
    """
    head = f"{prefix}classifier."
    if f"{head}cell_rows" not in weights:
        return weights
    weights = dict(weights)
    kept = {name: weights.pop(head + name) for name in OF_KEPT_HEAD if head + name in weights}
    if config["settings"].get("classifier"):  # another classifier had the predictor already
        return weights
    state = _kept_classifier(kept, config, n_ended, memory)
    weights |= {f"{head}predictor.classifier.{name}": value for name, value in state.items()}
    set_aside = kept["trained_rows"] if kept["corrected"] else torch.empty(0)
    return weights | {f"{head}predictor.trained_rows": set_aside}


def _kept_classifier(
    kept: Weights, config: dict[str, Any], n_ended: int, memory: Weights
) -> Weights:
    settings, n_labels = config["settings"], len(kept["trained_rows"])
    is_dil = settings["scenario"] == "dil"
    sizes = [n_labels] * n_ended if is_dil else config["classes_per_task"][:n_ended]
    tasks = torch.arange(n_ended).repeat_interleave(torch.tensor(sizes, dtype=torch.long))
    n = len(tasks)
    rank = (settings.get("method_settings") or {}).get("shape_rank", 16)
    state = {
        "labels": torch.arange(n) % n_labels,
        "tasks": tasks,
        "weight": kept["cell_rows"][:n, :-1],
        "bias": kept["cell_rows"][:n, -1],
        "means": kept["means"][:n],
        "axes": kept["axes"][:n],
        "covariance": kept["covariance"],
        "drift_error": memory.pop("drift_error", torch.zeros(())),
        "rank": torch.tensor(0 if settings["ablate"] == "shapes" else rank),
        "equal_shares": torch.tensor(False),
    }
    if "squares" in kept:
        state |= {"squares": kept["squares"][:n], "missed": memory.pop("missed", torch.zeros(n))}
    return state


def unsaved_states(run_dir: Path, first_saved: int | None) -> list[Checkpoint]:
    """Rebuild what can be known of an own loop's first tasks. No state was saved before 0.2.0.

    `first_saved` is the first task that has a state of its own, if any has.
    """
    log = run_dir / "metrics.csv"
    if first_saved == 0 or not (log.exists() and (run_dir / "summary.json").exists()):
        return []
    results, rows = Results.from_json(read_summary(run_dir)), read_rows(log, may_be_torn=True)
    ends = {row.trained_task: row.step for row in rows if row.metric == "probe_converged"}
    states = []
    for task in range(min(len(results.probe_converged), len(ends)))[:first_saved]:
        notes = {
            "format": 1,
            "step": ends[task],
            "task": task + 1,
            "metrics_rows": sum(row.step <= ends[task] for row in rows),
            "results": _of_first(results, task + 1).as_json(),
        }
        states.append(Checkpoint({}, notes))
    return states


def _of_first(results: Results, n_tasks: int) -> Results:
    """Return the results as they were when this many tasks had ended."""
    if n_tasks == len(results.probe_converged):
        return results

    def first(each: dict[str, Any]) -> dict[str, Any]:
        return {name: rows[:n_tasks] for name, rows in each.items()}

    converged, pooled = results.probe_converged[:n_tasks], first(results.pooled)
    return Results(first(results.accuracy), converged, {}, first(results.layers), pooled=pooled)
