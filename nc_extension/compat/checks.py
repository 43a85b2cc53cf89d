"""Two checks on input, with the released name of their last parameter."""

import numpy as np

from nc_extension.inputs import labels as current_labels
from nc_extension.inputs import limits


def check_size(n_bytes: int, what: str, mend: str) -> None:
    limits.check_size(n_bytes, what, mend)


def keep_apart(labels: np.ndarray, tasks: np.ndarray, mend: str) -> None:
    current_labels.keep_apart(labels, tasks, mend)
