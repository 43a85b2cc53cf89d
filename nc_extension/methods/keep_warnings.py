"""The conditions under which `er_keep` can do worse than plain replay, each with its warning."""

import torch
from torch import Tensor

from nc_extension.errors import warn

COLLAPSED = 1 / 4
"""Features have collapsed if they vary in less than this share of the possible directions."""
FLAT = 1e-9
"""A direction with less than this share of the largest variance counts as not varying."""
FEW_SAMPLES = 5
"""With fewer training samples than this, a class's spread can't be estimated."""


def check_task(labels: Tensor) -> None:
    """Warn if a task's training labels show only one class, or a class with few samples."""
    sizes = labels.unique(return_counts=True)[1]
    if len(sizes) == 1:
        warn(
            "A task has only one class, so er_keep can't estimate well how the other classes' "
            "features drift. It may then do worse than er_nc. Use fewer tasks if you can."
        )
    if sizes.min() < FEW_SAMPLES:
        count = "one training sample" if sizes.min() == 1 else f"{sizes.min()} training samples"
        warn(
            f"A class has only {count}, too few for er_keep to estimate its spread. It may then "
            "do worse than er_nc. Add samples, or leave the class out."
        )


def check_features(features: Tensor, lr: float) -> None:
    """Warn if the (n, d) features have collapsed, as they do when too large a step kills units."""
    possible = min(len(features) - 1, features.shape[1])
    stride = len(features) // (8 * features.shape[1]) + 1  # a few rows for each feature will do
    sample = features[::stride].cpu().double()
    centred = sample - sample.mean(0)
    variances = torch.linalg.eigvalsh(centred.T @ centred)
    varying = int((variances > FLAT * variances.max()).sum())
    if varying < COLLAPSED * possible:
        warn(
            f"The features have collapsed: most of their {features.shape[1]} dimensions no longer "
            f"vary. The usual cause is too high an --lr, here {lr:g}. Try a lower one: er_keep "
            "can need a lower learning rate than er_nc."
        )
