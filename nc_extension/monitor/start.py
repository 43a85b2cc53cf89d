"""Guards the reading of a user's model before its first step, when it may be far from ready."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from nc_extension.errors import RunError
from nc_extension.measure.values import Undefined
from nc_extension.monitor.subject import Subject
from nc_extension.nets.undisturbed import attributes_kept, is_of_a_library

MANY_WRITES = 8
"""A weight that was written this often has been trained, and not just initialised and loaded."""

NOT_TRAINED_HERE = Undefined(
    "the first task was not seen to be trained within the monitor's block, so the weights before "
    "it are unknown; if it was, call monitor.step"
)
OTHER_HEAD = Undefined("the head that was found before the first step is not the later one")


@contextmanager
def left_as_it_was(net: nn.Module) -> Iterator[None]:
    """Undo what a first forward pass may set up. Raise `RunError` if it has set any weights."""
    if any(map(nn.parameter.is_lazy, (*net.parameters(), *net.buffers()))):
        raise RunError("it has lazy modules")
    weights = [(own, own.detach().to("cpu", copy=True)) for own in _users_weights(net)]
    try:
        with attributes_kept(net.modules()):
            yield
    finally:
        changed = [(own, kept) for own, kept in weights if not torch.equal(own.cpu(), kept)]
        for own, kept in changed:
            own.data = kept.to(own.device)
    if changed:
        raise RunError("it sets weights from its first batch")


@dataclass(frozen=True)
class Start:
    """What is remembered of the model as it was read, to check at the first task's end."""

    head: tuple[str, int]
    writes: dict[str, int]
    """torch's count of the writes to each weight. A fused optimiser's writes are not counted."""
    has_gradients: bool

    @classmethod
    def of(cls, subject: Subject) -> Self:
        weights = subject.net.named_parameters()
        writes = {name: own._version for name, own in weights if not own.is_inference()}
        has_gradients = any(own.grad is not None for own in subject.net.parameters())
        return cls((subject.head_name, subject.head_call), writes, has_gradients)

    def doubt(self, subject: Subject, *, has_stepped: bool) -> Undefined | None:
        """Return the reason, if any, why those were not the initial features of this run."""
        now = Start.of(subject)
        if now.head != self.head:
            return OTHER_HEAD
        further = (count - self.writes.get(name, 0) for name, count in now.writes.items())
        is_written = max(further, default=0) >= MANY_WRITES
        has_new_gradients = now.has_gradients and not self.has_gradients
        return None if has_stepped or is_written or has_new_gradients else NOT_TRAINED_HERE


def _users_weights(module: nn.Module) -> Iterator[nn.Parameter]:
    if not is_of_a_library(type(module)):
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _users_weights(child)
