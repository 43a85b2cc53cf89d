"""Run folders with chosen values, written without any training."""

import json

import numpy as np

from nc_extension.config import resolve
from nc_extension.config.identity import RunIdentity
from nc_extension.store.stored import FORMAT

N_TASKS, STEPS = 3, 40
SETTINGS = {"preset": "digits", "n_classes": 9, "n_tasks": N_TASKS, "n_iters": STEPS}
FORGETTING = {"head": "shallow_forgetting", "probe": "deep_forgetting"}
USUAL = {"head_accuracy": 40, "probe_accuracy": 60, "shallow_forgetting": 30, "deep_forgetting": 9}


def write_run(folder, values=None, *, config=None, own=None, **settings):
    """Write a complete run folder with these values, and return its path.

    `values` is keyed by metric or (metric, task). Each is one number for all task ends, a list with
    one per task end, or a function of the step. `own` holds the settings of a user's own loop.
    """
    values, chosen = USUAL | (values or {}), resolve(**SETTINGS | settings)
    n_tasks = chosen.n_tasks
    accuracy = {
        name: _matrix(values[f"{name}_accuracy"], values[drop], n_tasks)
        for name, drop in FORGETTING.items()
    }
    rows = ["step,trained_task,metric,task,value"]
    for trained in range(n_tasks):
        for step in range(trained * STEPS + 10, (trained + 1) * STEPS + 1, 10):
            at_end = step % STEPS == 0
            found = {key: value(step) for key, value in values.items() if callable(value)}
            if at_end:
                found |= {
                    key: value[trained] if isinstance(value, list) else value
                    for key, value in values.items()
                    if not callable(value)
                }
                for name, matrix in accuracy.items():
                    found |= {(f"{name}_accuracy", j): v for j, v in enumerate(matrix[trained])}
            for key, value in found.items():
                metric, task = key if isinstance(key, tuple) else (key, "")
                rows.append(f"{step},{trained},{metric},{task},{float(value)}")
    described = RunIdentity.of(chosen, folder)
    about = {"host": "builtin", "settings": described.settings, "identity": described.values}
    if own is not None:
        known = {"model": "own_loop", "n_tasks": n_tasks, "tags": {}} | own
        about = {"host": "attached", "settings": known, "identity": known}
    classes = list(range(chosen.n_classes or 100))
    about |= {"format": FORMAT, "n_train": 1000, "class_order": classes, "class_names": classes}
    if own is None:
        about["classes_per_task"] = [len(block) for block in np.array_split(classes, n_tasks)]
    summary = {"format": FORMAT, "status": "complete", "accuracy": accuracy, "undefined": {}}
    summary |= {name: values[name] for name in FORGETTING.values()}
    folder.mkdir(parents=True)
    (folder / "metrics.csv").write_text("\n".join(rows) + "\n")
    (folder / "config.json").write_text(json.dumps(about | (config or {})))
    (folder / "summary.json").write_text(json.dumps(summary).replace("NaN", "null"))
    return folder


def _matrix(final, forgetting, n_tasks):
    fresh = final + np.nan_to_num(forgetting) * (n_tasks - 1) / n_tasks
    return [[fresh - np.nan_to_num(forgetting)] * i + [fresh] for i in range(n_tasks)]
