"""Passes samples through one of the two models, with its own weights or with others."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nc_extension.comparison.examples import Examples
from nc_extension.errors import InputError, one_line
from nc_extension.hosts.own_model import name_of, subject_of, unwrapped
from nc_extension.inputs.model_inputs import AnyInputs
from nc_extension.monitor.head_search import ForwardPass, find_head
from nc_extension.monitor.subject import Batch, Reading, Subject, logits_in
from nc_extension.nets.undisturbed import NotFinite, undisturbed
from nc_extension.readouts.base import Weights

FIRST_LOOK = 16
"""This many samples are used to find the head, and the order in which the layers run."""
SMALLEST_BATCH = 16
"""With fewer samples and one thread, torch takes a slow path for 1 × 1 convolutions."""
BATCHES_AT_A_TIME = 64
"""The logits of this many batches are held at once. Only their largest entries are kept."""


@dataclass(frozen=True)
class Answers:
    """What a model makes of some samples."""

    predictions: Tensor  # (n,)
    features: Tensor  # (n, d)
    layers: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Reader:
    """A user's model, which is never changed. Other weights replace its own for one call only."""

    name: str
    subject: Subject
    seen: ForwardPass

    @classmethod
    def of(cls, model: nn.Module, name: str, head: str | None, old: Examples) -> "Reader":
        """Wrap the model, and find its head unless `head` names it."""
        net, prefixes = unwrapped(model)
        head_name = "" if head is None else name_of(head, net, prefixes)
        subject = subject_of(net, head_name, None, None, "check its inputs, or give batch=")
        batches = [_with_tasks(inputs) for inputs in old.batches(old.fit[:FIRST_LOOK], FIRST_LOOK)]
        seen = ForwardPass.of(subject, batches[0])
        if seen.n_logits == 1:
            raise InputError(f"{name} has one output; give a classifier with one for each class")
        if head is None:
            try:
                subject.head_name = find_head(subject, seen, batches, n_labels=2)
            except NotFinite as error:
                raise _not_finite(name, error) from error
        return cls(name, subject, seen)

    @property
    def net(self) -> nn.Module:
        return self.subject.net

    def weights(self) -> tuple[Weights, Weights]:
        """Return the backbone's and the head's tensors, without copying them."""
        named = (*self.net.named_parameters(), *self.net.named_buffers())
        prefix = f"{self.subject.head_name}."
        body = {name: value.detach() for name, value in named if not name.startswith(prefix)}
        head = {name: value.detach() for name, value in named if name.startswith(prefix)}
        return body, head

    def read(
        self,
        examples: Examples,
        rows: Tensor,
        weights: Weights | None = None,
        layers: tuple[str, ...] = (),
    ) -> Answers:
        """Return the answers for these rows. Raise `NotFinite` if other weights overflow."""
        batches = map(_with_tasks, self.batches(examples, rows))
        parts = []
        while some_batches := [*islice(batches, 1)]:
            chunk = _chain(some_batches[0], batches)
            try:
                reading = self.subject.read(chunk, weights, layers=layers)
            except NotFinite as error:
                raise error if weights else _not_finite(self.name, error) from None
            parts.append(Answers(reading.logits.argmax(1), reading.features, reading.layers))
        return Answers(
            torch.cat([part.predictions for part in parts]),
            torch.cat([part.features for part in parts]),
            {name: torch.cat([part.layers[name] for part in parts]) for name in parts[0].layers},
        )

    def first_look(self, examples: Examples) -> Reading:
        """Return the features and all the logits of a few samples."""
        batches = examples.batches(examples.fit[:FIRST_LOOK], FIRST_LOOK)
        try:
            return self.subject.read(map(_with_tasks, batches))
        except NotFinite as error:
            raise _not_finite(self.name, error) from None

    def batches(self, examples: Examples, rows: Tensor) -> Iterator[AnyInputs]:
        """Yield the rows' inputs in batches that suit the device, and show progress if slow."""
        size = max(self.subject.batch_size(next(examples.batches(rows[:1], 1))), SMALLEST_BATCH)
        with tqdm(total=len(rows), unit=" samples", delay=2, leave=False, disable=None) as bar:
            for inputs in examples.batches(rows, size):
                yield inputs
                bar.update(len(inputs))

    def logits_of(self, features: Tensor) -> Tensor:
        """Apply the model's own head to (n, d) features."""
        like = next(self.net.get_submodule(self.subject.head_name).parameters(), features)
        outputs = []
        with undisturbed(self.net.get_submodule(self.subject.head_name), like.device):
            for head in self.subject.heads:
                is_convolution = any(isinstance(part, nn.Conv2d) for part in head.modules())
                given = features[:, :, None, None] if is_convolution else features
                try:
                    output = head(given.to(like))
                except Exception as error:  # a user's head can fail in any way
                    raise self.not_the_head(one_line(error)[:120]) from error
                output = output.flatten(1) if is_convolution else output
                outputs.append(logits_in(output, [], len(features)).cpu())
        return torch.cat(outputs, 1)

    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([self.logits_of(part).argmax(1) for part in features.split(4096)])

    def not_the_head(self, why: str) -> InputError:
        return InputError(
            f"the module {self.subject.head_name!r} of {self.name} does not turn the features into "
            f"the model's answers ({why}); name the one module that does as head="
        )


def _chain(first: Batch, others: Iterator[Batch]) -> Iterator[Batch]:
    yield first
    yield from islice(others, BATCHES_AT_A_TIME - 1)


def _with_tasks(inputs: Any) -> Batch:
    return inputs, torch.zeros(len(inputs), dtype=torch.long)


def _not_finite(name: str, error: NotFinite) -> InputError:
    return InputError(
        f"the {error.what} of {name} are NaN or infinite; check its weights and the inputs"
    )
