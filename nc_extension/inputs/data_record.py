"""What a run records of a user's data, and whether two such records are of one dataset.

A record does not depend on the order of the rows or on the numbers of the classes, and the
comparison allows for another split into training and test samples, since a seed may choose those.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError
from nc_extension.inputs.batches import LABELS_AT_A_TIME, LazySplit, TaskDataset
from nc_extension.inputs.marks import marks_of
from nc_extension.inputs.stream import Split, Stream
from nc_extension.measure.samples import Cells
from nc_extension.seeds import fixed_random_streams

KEPT = 512
"""A record lists the samples with the smallest hashes, so that all runs choose the same ones."""
READ_AGAIN = 16
"""The number of samples that are read once more, to see whether their hashes can be trusted."""
SHARED = 0.6
"""Two runs on one dataset have this share of each split in common, even if each seed sets a
validation set of its own aside."""
SIZE_TOLERANCE = 0.05
"""Such a validation set may change the number of samples by this share."""


class Sample(NamedTuple):
    mark: int
    is_test: int
    task: int
    label: int


@dataclass(frozen=True)
class DataRecord:
    n_test: int
    n_samples: int
    classes_recur: bool
    size_digests: list[str]
    """Digests of the classes' sizes, counted in several ways, of which a seed keeps one."""
    samples: str
    """Some samples, each as `hash,is_test,task,label`. It is empty if the inputs are unknown."""

    @classmethod
    def of(cls, stream: Stream, *, has_inputs: bool) -> Self:
        splits = stream.train, stream.test
        labels, tasks = torch.cat([s.labels for s in splits]), torch.cat([s.tasks for s in splits])
        is_test = torch.arange(len(labels)) >= len(stream.train)
        cells = Cells.of(labels, tasks)
        sizes = [
            _size_digest(cells.of_row, len(labels)),
            _size_digest(labels, len(labels)),
            _size_digest(cells.of_row[is_test], len(labels)),
        ]
        marks = _stable_marks(stream) if has_inputs else None
        samples = "" if marks is None else _listed(marks, is_test, tasks, labels)
        return cls(len(stream.test), len(labels), cells.share_labels, sizes, samples)

    def has_sizes_of(self, other: "DataRecord") -> bool:
        return bool(set(self.size_digests) & set(other.size_digests))

    def has_samples_of(self, other: "DataRecord") -> bool:
        """Say whether both records have mostly the same inputs, in the same classes."""
        sizes = self.n_samples, other.n_samples
        if min(sizes) < (1 - SIZE_TOLERANCE) * max(sizes):
            return False
        limit = min(self._listed_up_to, other._listed_up_to)
        mine, theirs = ([s for s in each.parsed if s.mark <= limit] for each in (self, other))
        return _are_among(mine, theirs) and _are_among(theirs, mine) and _same_classes(mine, theirs)

    @cached_property
    def parsed(self) -> list[Sample]:
        return [Sample(*map(int, word.split(","))) for word in self.samples.split()]

    @property
    def _listed_up_to(self) -> float:
        return self.parsed[-1].mark if len(self.parsed) == KEPT else np.inf


def _size_digest(classes: Tensor, n_samples: int) -> str:
    sizes = sorted(classes.unique(return_counts=True)[1].tolist())
    return hashlib.sha256(repr((n_samples, sizes)).encode()).hexdigest()[:8]


def _stable_marks(stream: Stream) -> np.ndarray | None:
    """Return each sample's hash, or None if it depends on chance or on the rest of its batch."""
    each = []
    for split in (stream.train, stream.test):
        spread = torch.linspace(0, len(split) - 1, READ_AGAIN).long().unique()
        with fixed_random_streams(seed=1):
            each.append(marks := _marks(split))
            try:
                again = np.concatenate([marks_of(alone) for alone in split.batches(spread, 1)])
            except InputError:  # a user's collate_fn need not take a single item
                return None
        if not np.array_equal(again, marks[spread.numpy()]):
            return None
    marks = np.concatenate(each)
    return marks if marks.any() else None  # no part of these inputs can be hashed


def _marks(split: Split) -> np.ndarray:
    """Hash every input. A dataset's were hashed when its labels were read."""
    each = []
    sources = split.sources if isinstance(split, LazySplit) else [None]
    for task, source in enumerate(sources):
        samples = torch.arange(len(split)) if source is None else split.of_task(task)
        if isinstance(source, TaskDataset):
            each.append(np.concatenate(source.marks)[split.rows[samples].numpy()])
        else:
            each += map(marks_of, split.batches(samples, LABELS_AT_A_TIME))
    return np.concatenate(each)


def _listed(marks: np.ndarray, *columns: Tensor) -> str:
    """List the samples with the smallest hashes. A repeated input gets −1 for task and label."""
    distinct, rows, counts = (part[:KEPT] for part in np.unique(marks, True, return_counts=True))
    is_test, tasks, labels = (column.long().numpy()[rows] for column in columns)
    tasks, labels = np.where(counts > 1, -1, [tasks, labels])
    samples = zip(distinct, is_test, tasks, labels, strict=True)
    return " ".join(",".join(map(str, sample)) for sample in samples)


def _are_among(samples: list[Sample], others: list[Sample]) -> bool:
    """Say whether most of each split, and some of each task, are among the other samples."""
    known = {other.mark for other in others}
    found = [sample for sample in samples if sample.mark in known]
    for is_test in (0, 1):
        n_found, n_all = (sum(s.is_test == is_test for s in each) for each in (found, samples))
        if n_found < SHARED * n_all:
            return False
    return {sample.task for sample in found} | {-1} == {sample.task for sample in samples} | {-1}


def _same_classes(mine: list[Sample], theirs: list[Sample]) -> bool:
    """Say whether the shared samples fall into the same classes, whatever their numbers are.

    A class is a label. In DIL, where a seed may choose the classes that share a label, it can also
    be a label within one task.
    """
    by_mark = {sample.mark: sample for sample in theirs if sample.label >= 0}
    pairs = [(s, by_mark[s.mark]) for s in mine if s.label >= 0 and s.mark in by_mark]
    labels = {(a.label, b.label) for a, b in pairs}
    cells = {((a.task, a.label), (b.task, b.label)) for a, b in pairs}
    return any(
        len(each) == len(dict(each)) == len({b for _, b in each}) for each in (labels, cells)
    )
