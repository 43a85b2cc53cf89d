"""The two models, and weights that lie between theirs."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.libraries import set_n_classes
from nc_extension.comparison.reader import Answers, Reader
from nc_extension.readouts.base import Weights

HeadChange = Literal["kept", "widened", "replaced"]


@dataclass(frozen=True)
class Blend:
    """One backbone with a head for each task."""

    body: Weights
    head: Weights
    """The head of the later model."""
    old_head: Weights
    """The head of the earlier model. It is used only if the later one has other labels."""


@dataclass(frozen=True)
class ModelPair:
    """A model before and after fine-tuning."""

    before: Reader
    after: Reader
    n_old: int
    """The number of the earlier model's outputs."""
    n_new: int
    places: Tensor | None
    """The later model's output for each old class, or None if its head was replaced."""

    @property
    def head_change(self) -> HeadChange:
        if self.places is None:
            return "replaced"
        return "kept" if self.n_new == self.n_old else "widened"

    @cached_property
    def later(self) -> Blend:
        """The later model's weights."""
        return Blend(*self.after.weights(), self.before.weights()[1])

    @cached_property
    def earlier(self) -> Blend:
        """The earlier model's weights, with its head in the later one's shape, unless replaced."""
        body, old_head = self.before.weights()
        body = {name: value.to(self.later.body[name]) for name, value in body.items()}
        return Blend(body, self.as_later_head(old_head), old_head)

    def as_later_head(self, old_head: Weights) -> Weights:
        """Put an old head's rows into the later head. Each added class gets their mean row.

        The mean row's logit is never above the largest, so the head answers as the old one does.
        """
        if self.places is None:
            return self.later.head
        head = dict(self.later.head)
        for name, value in old_head.items():
            name = self.after.subject.head_name + name.removeprefix(self.before.subject.head_name)
            if name not in head or value.shape[1:] != head[name].shape[1:]:
                continue
            value = value.to(head[name])
            if value.shape[:1] == (self.n_old,) and len(head[name]) == self.n_new:
                head[name] = value.mean(0).expand_as(head[name]).clone()
                head[name][self.places] = value
            elif value.shape == head[name].shape:
                head[name] = value
        return head

    @property
    def old_reader(self) -> Reader:
        """The model that answers the old task: the later one, unless its head was replaced."""
        return self.before if self.places is None else self.after

    def old_weights(self, blend: Blend) -> Weights:
        return blend.body | (blend.old_head if self.places is None else blend.head)

    def on_old(self, blend: Blend, old: Examples, rows: Tensor) -> Answers:
        """Read old samples. A prediction is an old class, and −1 − k is the added output k."""
        answers = self.old_reader.read(old, rows, self.old_weights(blend))
        if self.places is None:
            return answers
        classes = -1 - torch.arange(self.n_new)
        classes[self.places] = torch.arange(self.n_old)
        return Answers(classes[answers.predictions], answers.features)

    def on_new(self, blend: Blend, new: Examples, rows: Tensor) -> Answers:
        return self.after.read(new, rows, blend.body | blend.head)

    def as_outputs(self, predictions: Tensor) -> Tensor:
        """Turn the predictions of `on_old` back into the outputs of the model that made them."""
        if self.places is None:
            return predictions
        return torch.where(predictions < 0, -1 - predictions, self.places[predictions.clamp(min=0)])

    def models_of(self, blend: Blend) -> tuple[nn.Module, nn.Module]:
        """Return new models with these weights: the later one, and one for the old task."""
        repaired = _with_weights(self.after.net, blend.body | blend.head)
        set_n_classes(repaired, self.n_new)
        if self.places is not None:
            return repaired, repaired
        for_old = _with_weights(self.before.net, blend.body | blend.old_head)
        set_n_classes(for_old, self.n_old)
        return repaired, for_old


def mixed(start: Blend, end: Blend, share: float) -> Blend:
    """Return (1 − share) · start + share · end. Counters and other integers are those of `end`."""

    def mix(first: Weights, second: Weights) -> Weights:
        return {
            name: torch.lerp(first[name], value, share) if differ(first[name], value) else value
            for name, value in second.items()
        }

    parts = zip(vars(start).values(), vars(end).values(), strict=True)
    return Blend(*(mix(first, second) for first, second in parts))


def differ(first: Tensor, second: Tensor) -> bool:
    return first.is_floating_point() and not torch.equal(first, second)


def _with_weights(net: nn.Module, weights: Weights) -> nn.Module:
    model = deepcopy(net).eval()
    model.zero_grad()
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not torch.equal(tensor, weights[name].to(tensor)):  # an expanded one can't be set
                tensor.copy_(weights[name])
    return model
