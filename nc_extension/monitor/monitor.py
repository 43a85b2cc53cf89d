"""Chooses the samples to pass through a model, and makes a snapshot of their features."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nc_extension import seeds
from nc_extension.config import Settings
from nc_extension.errors import InputError
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.stream import Split, Stream
from nc_extension.measure.linear import allowed_labels, restricted_argmax, spare_outputs
from nc_extension.measure.samples import Cells, Samples
from nc_extension.measure.snapshot import OfFeatures, Snapshot
from nc_extension.measure.values import Undefined
from nc_extension.monitor.heads import (
    CHECKED_ROWS,
    HEAD_PER_DOMAIN,
    NOT_LAST,
    HeadWeights,
    applied_to_features,
    head_weights,
)
from nc_extension.monitor.passes import HowToRead, Passes
from nc_extension.monitor.subject import Reading, Subject
from nc_extension.nets.undisturbed import NotFinite
from nc_extension.readouts.base import Weights

LDA_SAMPLES = 100
"""The LDA behind the stability gap is fitted to at most this many samples of each class."""
MOST_LOGITS = 2**24
"""Beyond this many samples × classes, the logits are held only if nothing else gives them."""
MADE_AT_THE_END = Undefined("the model predicts by a classifier that it makes as a task ends")
BYPASSES_HEAD = Undefined("the model predicts by its own classifier, and not by its head's logits")
UNOBSERVED = Undefined("the buffer is not read for this measurement")


class Monitor:
    """Reads the features, logits and head of a model on the data of one run."""

    def __init__(self, subject: Subject, stream: Stream, settings: Settings) -> None:
        self.subject, self.stream, self.settings = subject, stream, settings
        self.passes = Passes(subject, stream)
        self._batch_size = self.passes.batch_size
        self._task_labels = Cells.of(stream.train.labels, stream.train.tasks).task_labels()
        self.owned: Tensor | None = stream.train.labels.unique()
        """The labels of all tasks. If it is None, outputs that belong to no task are masked."""

    @property
    def has_head_per_domain(self) -> bool:
        return self.settings.scenario == "dil" and len(self.subject.heads) > 1

    @property
    def predicts_between_steps(self) -> bool:
        """Whether the logits within a task are those that the model is judged by at its end."""
        return not (self.subject.own_classifier or self.subject.predictor)

    def observed(self, task: int, stored: Stored) -> Stored:
        """Return a mask of the observed training samples: this task's, and the stored ones."""
        tasks = self.stream.train.tasks
        if isinstance(stored, Undefined):
            return stored if task else tasks == 0
        held = torch.zeros(len(tasks), dtype=torch.bool).index_fill_(0, stored, True)
        return (tasks == task) | (held & (tasks < task))

    def in_training(self, task: int, observed: Tensor) -> Snapshot:
        """Make a snapshot for the metrics that are logged during a task."""
        train, test = self.stream.train, self.stream.test
        rows = observed = self._capped(train, observed)
        if self.settings.track_population:
            rows = observed | self._capped(train, torch.ones_like(observed))
        # A model's own classifier may not exist until its task has ended, so NC4 waits for that.
        scored = None if self.subject.own_classifier else self._capped(test, test.tasks <= task)
        return self._snapshot(task, rows, observed[rows], scored)

    def at_start(self) -> Snapshot:
        """Read the features of all the data, before the first step. The head may be too narrow."""
        splits = self.stream.train, self.stream.test
        with seeds.fixed_random_streams():
            train, test = (self._read(s, s.tasks >= 0, 0, with_logits=False)[0] for s in splits)
        last = self.stream.n_tasks - 1
        return Snapshot(train, test, UNOBSERVED, self.settings.scenario, last)

    def for_tracking(self, task: int) -> Snapshot:
        """Read the test data so far with the model's predictions, and a few samples for an LDA."""
        train, test = self.stream.train, self.stream.test
        with seeds.fixed_random_streams():
            fitted = self.samples(self._capped(train, train.tasks <= task, LDA_SAMPLES), task)
            scored, reading = self._read(test, self._capped(test, test.tasks <= task), task)
        self.check_width(reading, task)
        predictions = self._predictions(reading.logits, scored.tasks, task)
        snapshot = Snapshot(fitted, scored, UNOBSERVED, self.settings.scenario, task)
        return replace(snapshot, test_predictions=predictions)

    def at_task_end(self, task: int, observed: Stored) -> Snapshot:
        """Make a snapshot of all training data, and of the test data of the tasks so far."""
        everything = torch.ones(len(self.stream.train), dtype=torch.bool)
        scored = self.stream.test.tasks <= task
        with seeds.fixed_random_streams():  # augmented samples then come alike at each task's end
            return self._snapshot(task, everything, observed, scored, self.settings.layer_names)

    def samples(self, rows: Tensor, task: int, weights: Weights | None = None) -> Samples:
        """Read the training samples that a mask selects, with other weights if they are given."""
        return self._read(self.stream.train, rows, task, weights=weights, with_logits=False)[0]

    def accuracy(self, samples: Tensor | list[Tensor], task: int) -> float:
        """Score the model's own output on test samples of one task. A list gives their batches."""
        test = self.stream.test
        groups = samples if isinstance(samples, list) else [*samples.split(self._batch_size)]
        batches = (
            (inputs, test.tasks[group[: len(inputs)]])
            for group in groups
            for inputs in test.batches(group, len(group))
        )
        reading, rows = self.subject.read(batches), torch.cat(groups)
        self.check_width(reading, task)
        is_right = self._predictions(reading.logits, test.tasks[rows], task) == test.labels[rows]
        return 100 * float(is_right.double().mean())

    def seconds_an_image(self) -> float:
        """Time a forward pass per image. It takes the faster of two, since the first is slow."""
        samples, seconds = self.stream.train.of_task(0)[: min(self._batch_size, 64)], []
        for _ in range(2):
            start = time.monotonic()
            self.subject.read(self.passes.batches(self.stream.train, samples, 0))
            seconds.append(time.monotonic() - start)
        return min(seconds) / len(samples)

    def _capped(self, split: Split, mask: Tensor, most: int | None = None) -> Tensor:
        """Keep at most `most` or `nc_samples` samples of each class, the same at every step."""
        if (most := most or self.settings.nc_samples) is None:
            return mask
        order = torch.from_numpy(seeds.stream(self.settings.seed, "cap").permutation(len(split)))
        order = order[mask[order]]
        classes = Cells.of(split.labels, split.tasks).of_row[order]
        by_class = order[classes.argsort(stable=True)].split(classes.bincount().tolist())
        kept = [rows[:most] for rows in by_class]
        return torch.zeros_like(mask).index_fill_(0, torch.cat(kept), True)

    def _snapshot(
        self,
        task: int,
        rows: Tensor,
        observed: Stored,
        scored: Tensor | None,
        layers: tuple[str, ...] = (),
    ) -> Snapshot:
        settings = self.settings
        on_device = {"layers": layers, "n_rows": int(rows.sum()) + len(self.stream.test)}
        train, seen, head, logits = self._read_with_head(rows, task, on_device)
        snapshot = Snapshot(
            train=train,
            test=None,
            observed=observed,
            scenario=settings.scenario,
            current_task=task,
            head_weight=head.weight,
            head_bias=head.bias,
            probe=settings.probe,
            probe_classes=settings.probe_classes,
            train_logits=logits,
            owned=self.owned,
        )
        if scored is None:
            return snapshot
        test, tested = self._read(
            self.stream.test, scored, task, by_own_classifier=True, **on_device
        )
        test_logits = BYPASSES_HEAD if self.subject.own_classifier else tested.logits
        return replace(
            snapshot,
            test=test,
            test_logits=test_logits,
            test_predictions=self._predictions(tested.logits, test.tasks, task),
            layers={name: (own, tested.layers[name]) for name, own in seen.layers.items()},
        )

    def _read_with_head(
        self, rows: Tensor, task: int, options: dict[str, Any]
    ) -> tuple[Samples, Reading, HeadWeights, Tensor | OfFeatures | None]:
        """Read training samples, with the head and any logits that its weights don't give."""
        split = self.stream.train
        if int(rows.sum()) * self.stream.n_outputs <= MOST_LOGITS:
            train, seen = self._read(split, rows, task, **options)
            head = self._head_weights(seen, task)
            return train, seen, head, None if head.exact else seen.logits

        # A few rows show whether the features give the logits, which then need not be held.
        stride = max(int(rows.sum()) // CHECKED_ROWS, 1)
        _, few = self._read(split, rows & (rows.cumsum(0) % stride == 0), task)
        head = self._head_weights(few, task)
        with self.subject.guard():
            of_features = None if head.exact else applied_to_features(self.subject.heads, few)
        holds_logits = not head.exact and of_features is None
        train, seen = self._read(split, rows, task, with_logits=holds_logits, **options)
        return train, seen, head, seen.logits if holds_logits else of_features

    def _predictions(self, logits: Tensor, tasks: Tensor, current_task: int) -> Tensor:
        scenario = self.settings.scenario
        allowed = allowed_labels(scenario, self._task_labels, current_task)[tasks]
        spare = spare_outputs(scenario, self.owned, logits.shape[1])
        return restricted_argmax(logits, allowed, spare).cpu()

    def _head_weights(self, reading: Reading, task: int) -> HeadWeights:
        """Find the head's weights. If they lack a label's row, they are only part of the head."""
        self.check_width(reading, task)
        with self.subject.guard():
            head = head_weights(self.subject.heads, reading.features, reading.logits)
        if not isinstance(head.weight, Tensor) or len(head.weight) <= self._highest_label(task):
            return HeadWeights(HEAD_PER_DOMAIN if self.has_head_per_domain else NOT_LAST)
        if not head.weight.isfinite().all():  # −inf times a positive feature looks like a mask
            raise NotFinite("weights behind the logits")
        # Only the logits tell which of the outputs that belong to no task the model masks or adds.
        width = max(len(head.weight), reading.logits.shape[1])
        has_spare = len(spare_outputs(self.settings.scenario, self.owned, width)) > 0
        return replace(head, exact=False) if has_spare else head

    def _highest_label(self, task: int) -> int:
        return int(self._task_labels[: task + 1].nonzero()[:, 1].max())

    def check_width(self, reading: Reading, task: int) -> None:
        """Refuse a network that has too few logits for the labels so far.

        A model's own classifier is not checked, since it may lack a class that it never saw.
        """
        highest = self._highest_label(task)
        if reading.logits.shape[1] <= highest:
            raise InputError(
                f"the model gives {reading.logits.shape[1]} logits after task {task}, whose labels "
                f"reach {highest}; labels must index the logits, so widen the head or renumber them"
            )

    def _read(
        self, split: Split, mask: Tensor, task: int, **options: Any
    ) -> tuple[Samples, Reading]:
        reading = self.passes.read(split, mask.nonzero().flatten(), HowToRead(task, **options))
        labels, tasks = split.labels[mask], split.tasks[mask]
        return Samples(reading.features, labels, tasks, self.subject.precision), reading
