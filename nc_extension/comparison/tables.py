"""What was lost, for each sample and for each class."""

import numpy as np
import pandas as pd
from torch import Tensor

from nc_extension.comparison.examples import SPLITS
from nc_extension.comparison.scoring import ScoredTask, paired_interval


def sample_table(task: ScoredTask, data: str, answers: dict[str, Tensor]) -> pd.DataFrame:
    """List a task's samples, with their splits, their right answers and the models' `answers`."""
    examples, rows = task.examples, task.examples.rows
    splits = np.empty(len(examples.source), object)
    for split in SPLITS:
        splits[getattr(examples, split).numpy()] = split
    table = pd.DataFrame({"data": data, "row": rows.numpy()})
    if examples.names is not None:
        table["sample"] = [examples.names[row] for row in rows.tolist()]
    table["split"] = splits[rows.numpy()]
    for column, by_row in {"label": task.targets, **answers}.items():
        table[column] = by_row[rows].numpy()
    return table


def lost_samples(samples: pd.DataFrame, names: list[str], later_names: list[str]) -> pd.DataFrame:
    """Keep the old samples that were answered rightly before and wrongly now."""
    lost = samples[samples.right_before & ~samples.right_after]
    lost = lost.drop(columns=["data", "before", "right_before", "right_after"])
    return lost.assign(
        **{"class": [names[label] for label in lost.label]},
        mistaken_for=[later_names[output] for output in lost.after],
    ).reset_index(drop=True)


def by_class(samples: pd.DataFrame, lost: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Give each old class's accuracies and its paired interval, with the worst class first."""
    gained = samples.right_after & ~samples.right_before
    classes = samples.assign(gained=gained).groupby("label")
    sizes, n_gained = classes.size(), classes.gained.sum()
    n_lost = lost.groupby("label").size().reindex(sizes.index, fill_value=0)
    low, high = paired_interval(n_lost, n_gained, sizes)
    mistakes = lost.groupby(["label", "mistaken_for"]).size().sort_values(kind="stable")
    most_common = dict(mistakes.index.tolist())  # a later entry of a label replaces an earlier one
    table = pd.DataFrame(
        {
            "class": [names[label] for label in sizes.index],
            "label": sizes.index,
            "samples": sizes,
            "before": 100 * classes.right_before.mean(),
            "after": 100 * classes.right_after.mean(),
            "forgetting": 100 * (n_lost - n_gained) / sizes,
            "low": low,
            "high": high,
            "lost": n_lost,
            "mistaken_for": [most_common.get(label, "") for label in sizes.index],
        }
    ).reset_index(drop=True)
    return table.sort_values(["forgetting", "lost"], ascending=False, ignore_index=True)
