"""Our values beside other people's, for runs that follow their protocols."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from nc_extension.config import resolve
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate
from nc_extension.report.runs.study import Study

_PROTOCOL = (
    *("model", "dataset", "scenario", "class_order", "backbone", "weights", "bottleneck_dim"),
    *("image_size", "resize_to", "interpolation", "normalize"),
)
"""A run follows a preset's protocol if it has these settings, and tasks of the same size."""


@dataclass(frozen=True)
class PublishedValue:
    preset: str
    classes_per_task: int
    readout: str
    n_classes: int
    """The number of classes that had been learned when the pooled accuracy was measured."""
    accuracy: float


# fmt: off
VALUES = (
    # The log of SimpleCIL in github.com/zhoudw-zdw/RevisitingCIL
    *(
        PublishedValue("cifar100-simplecil", 5, "ncm", n_classes, accuracy)
        for n_classes, accuracy in ((5, 97.8), (10, 95.0), (15, 94.0), (20, 92.2), (100, 81.28))
    ),
    # paper_tables in github.com/RanPAC/RanPAC
    *(
        PublishedValue("cifar100-ranpac", 10, readout, 100, accuracy)
        for readout, accuracy in (("ncm", 83.4), ("ridge", 87.0), ("ranpac", 89.0), ("probe", 87.9))
    ),
)
# fmt: on


def published_table(study: Study) -> pd.DataFrame:
    """Make a row for each published value and each group of runs that has reached it."""
    rows = []
    for value in VALUES:
        for group, ours in _reproductions(study, value):
            name = f"joint {group['probe']} probe" if value.readout == "probe" else value.readout
            row = {"preset": value.preset, "classifier": name, "classes": value.n_classes}
            row |= {"run": study.method(group).name, "seeds": ours.n, "ours": ours.mean}
            row |= {"published": value.accuracy, "difference": ours.mean - value.accuracy}
            rows.append(row)
    return pd.DataFrame(rows)


def _reproductions(study: Study, value: PublishedValue) -> Iterator[tuple[Group, Estimate]]:
    preset, task = resolve(preset=value.preset), value.n_classes // value.classes_per_task - 1
    for group in study.groups:
        if group["holdout"] or any(group[key] != getattr(preset, key) for key in _PROTOCOL):
            continue
        sizes = group.first.config["classes_per_task"]
        if set(sizes) != {value.classes_per_task} or task >= len(sizes):
            continue
        readout = "head" if group["classifier"] == value.readout else value.readout
        if (ours := group.at_ends(f"{readout}_pooled_accuracy")[task]).n:
            yield group, ours
