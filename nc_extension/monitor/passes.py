"""Passes any number of samples through a model, a round at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from nc_extension.inputs.stream import Split, Stream
from nc_extension.measure.device import send, take
from nc_extension.monitor.subject import Batch, Reading, Subject, joined
from nc_extension.readouts.base import Weights

BATCHES_IN_A_ROUND = 64
"""Only one round's results are ever held twice. A user's loader starts once for each round."""


@dataclass(frozen=True)
class HowToRead:
    """How some samples are to be read. `Subject.read` explains all but the first."""

    task: int
    """The task that is being learned."""
    with_logits: bool = True
    weights: Weights | None = None
    by_own_classifier: bool = False
    layers: tuple[str, ...] = ()
    n_rows: int | None = None


class Passes:
    """Reads one model on the samples of one stream."""

    def __init__(self, subject: Subject, stream: Stream) -> None:
        self.subject, self.stream = subject, stream
        self.batch_size = subject.batch_size(stream.train.images(torch.arange(1)))

    def read(self, split: Split, samples: Tensor, how: HowToRead) -> Reading:
        """Return these samples' features, logits and layers, in their order."""
        order = torch.arange(len(samples))
        if self.subject.task_labels is not None:  # one task at a time
            order = split.tasks[samples].argsort(stable=True)
        bar = tqdm(
            desc="Reading", total=len(samples), unit=" samples", delay=2, leave=False, disable=None
        )
        with bar:
            return _assembled(self.rounds(split, samples[order], how, bar), order)

    def rounds(self, split: Split, samples: Tensor, how: HowToRead, bar: tqdm) -> Iterator[Reading]:
        """Yield the readings of consecutive parts of the samples."""
        for own in self.divided(samples):
            yield self.one_round(split, own, how, bar)

    def one_round(
        self, split: Split, samples: Tensor, how: HowToRead, bar: tqdm | None = None
    ) -> Reading:
        batches = self.batches(split, samples, how.task)
        return self.subject.read(
            batches if bar is None else _counted(batches, bar),
            how.weights,
            by_own_classifier=how.by_own_classifier,
            layers=how.layers,
            n_rows=how.n_rows,
            with_logits=how.with_logits,
        )

    def divided(self, samples: Tensor, n_readers: int = 1) -> tuple[Tensor, ...]:
        """Divide samples into rounds. A rest of less than a batch a reader joins the last."""
        least = n_readers * self.batch_size
        size = BATCHES_IN_A_ROUND * least
        return samples.tensor_split([*range(size, len(samples) - least + 1, size)])

    def batches(self, split: Split, samples: Tensor, task: int) -> Iterator[Batch]:
        """Yield inputs and tasks. A future task has no head yet, so it uses the current task's."""
        groups = [samples]
        if self.subject.task_labels is not None:
            groups = [*samples.split(split.tasks[samples].unique(return_counts=True)[1].tolist())]
        for group in groups:
            tasks = split.tasks[group].clamp(max=task)
            for inputs in split.batches(group, self.batch_size):
                own, tasks = tasks[: len(inputs)], tasks[len(inputs) :]
                yield inputs, own


def _counted(batches: Iterator[Batch], bar: tqdm) -> Iterator[Batch]:
    for inputs, tasks in batches:
        yield inputs, tasks
        bar.update(len(tasks))


def _assembled(parts: Iterator[Reading], order: Tensor) -> Reading:
    """Join the readings of the rows in `order`, so that the rows are in their own order again."""
    logits, done = [], 0
    for part in parts:
        if not done:
            features = _room_for(part.features, len(order))
            layers = {name: _room_for(rows, len(order)) for name, rows in part.layers.items()}
        layers = {name: rows for name, rows in layers.items() if name in part.layers}
        places = order[done : done + len(part.features)]
        pairs = ((whole, part.layers[name]) for name, whole in layers.items())
        for whole, rows in ((features, part.features), *pairs):
            whole.index_copy_(0, send(places, whole.device), rows.to(whole.device))
        logits.append(part.logits.to(features.device))
        done += len(places)
    is_in_order = torch.equal(order, torch.arange(len(order)))
    all_logits = joined(logits) if is_in_order else take(joined(logits), order.argsort())
    return Reading(features, all_logits, layers)


def _room_for(rows: Tensor, n_rows: int) -> Tensor:
    return rows.new_empty(n_rows, rows.shape[1])
