"""The table of what each model answered for each sample."""

import numpy as np
import pandas as pd
from torch import Tensor

from nc_extension.comparison.examples import SPLITS
from nc_extension.comparison.scoring import ScoredTask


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
