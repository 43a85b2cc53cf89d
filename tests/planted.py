"""Methods with one known fault each, as a features file for each task's end."""

import numpy as np


def planted(
    scenario="cil", classes=(3, 3, 3), *, spread=6.0, noise=0.0, bias=0.0, scrambled=0.0, seed=0
):
    """Return one features file per task, of Gaussian classes under their best linear head.

    The head is the best one for the features without noise. `spread` is the length of the class
    means, in standard deviations. At each task's end, `noise` is added to the past tasks'
    features, `bias` to the newest task's logits, and `scrambled` moves the past tasks' head rows
    at random. With none of them, the features never change.
    """
    rng = np.random.default_rng(seed)
    task_of = np.repeat(np.arange(len(classes)), classes)
    label_of = np.arange(len(task_of)) % (classes[0] if scenario == "dil" else len(task_of))
    means = spread * np.eye(len(task_of))
    cells = {
        "train": np.tile(np.arange(len(means)), 40),
        "test": np.tile(np.arange(len(means)), 60),
    }
    clean = {split: rng.normal(means[rows]) for split, rows in cells.items()}
    files = []
    for task in range(len(classes)):
        arrays = {"scenario": scenario}
        for split, rows in cells.items():
            is_past, is_seen = task_of[rows] < task, task_of[rows] <= task
            features = clean[split] + noise * is_past[:, None] * rng.normal(size=clean[split].shape)
            arrays[f"{split}_features"] = features[is_seen]
            arrays[f"{split}_labels"] = label_of[rows][is_seen]
            arrays[f"{split}_tasks"] = task_of[rows][is_seen]
        rows = means + scrambled * (task_of < task)[:, None] * rng.normal(size=means.shape)
        seen = task_of <= task
        arrays["head_weight"] = np.array(
            [rows[seen & (label_of == label)].sum(0) for label in np.unique(label_of[seen])]
        )
        newest = np.isin(np.unique(label_of[seen]), label_of[task_of == task])
        arrays["head_bias"] = bias * newest
        arrays["observed"] = np.ones(len(arrays["train_labels"]), bool)
        files.append(arrays)
    return files
