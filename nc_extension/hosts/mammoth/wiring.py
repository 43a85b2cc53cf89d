"""Decides whether a Mammoth model's head is reached by calling the model or its network."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.errors import InputError, one_line
from nc_extension.monitor.head_search import ForwardPass, find_head
from nc_extension.monitor.layers import find_module
from nc_extension.monitor.subject import Subject
from nc_extension.nets.undisturbed import NotFinite

USUAL_HEAD = "net.classifier"


class _Whole(nn.Module):
    """A module that wraps a model whose `net` is a plain object, with the modules in that `net`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        held = {k: v for k, v in vars(model.net).items() if isinstance(v, nn.Module)}
        self.net, self.model = nn.ModuleDict(held), model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs)


def whole(model: Any) -> nn.Module:
    """Return a module that has all of a model's weights, with its network's under `net`."""
    return model if isinstance(model.net, nn.Module) else _Whole(model)


def wire(subject: Subject, inputs: Tensor, named: str | None) -> None:
    """Set the subject's head, and how to reach it. Call this whenever the model may have changed.

    The head is the network's, unless the model has one of its own. If the model's forward bypasses
    the head, as a nearest-mean classifier does, the network is called instead.
    """
    model, net = subject.net, subject.backbone
    by_model, by_net = _Trial.of(subject, model, inputs), _Trial.of(subject, net, inputs)
    if named is not None:
        head = _full_name(subject, named)
        if not by_model.reaches(head) and not by_net.reaches(head):
            raise InputError(
                f"--head_module {named} gets no vector of features; name the module that does"
            )
    elif by_model.head and not (by_net.head and by_net.reaches(by_model.head)):
        head = by_model.head
    elif by_net.head:
        head = by_net.head
    elif isinstance(by_model.failure, NotFinite):
        raise by_model.failure
    else:
        raise InputError(
            "can't find the model's features on this dataset and backbone "
            f"({by_model.cause}); change --dataset or --backbone, or give --head_module"
        )
    is_direct = by_model.reaches(head)
    subject.head_name = head
    subject.call = None if is_direct else lambda inputs, _tasks: net(inputs)
    subject.own_classifier = None if is_direct else model


def _full_name(subject: Subject, named: str) -> str:
    """Name a module within the model. The user may have named it within the network."""
    model = subject.net
    is_in_net = f"net.{named}" in dict(model.named_modules(remove_duplicate=False))
    target = find_module(subject.backbone if is_in_net else model, named, "its head")
    return next(name for name, module in model.named_modules() if module is target)


@dataclass
class _Trial:
    """What one way of calling the model shows."""

    ran: list[str] = field(default_factory=list)
    """The names of the modules that were called."""
    head: str | None = None
    failure: Exception | None = None
    """Why no head was found."""

    @classmethod
    def of(cls, subject: Subject, call: Callable[[Tensor], Any], inputs: Tensor) -> "_Trial":
        subject = replace(subject, preprocess=nn.Identity(), call=lambda x, _tasks: call(x))
        trial, batch = cls(), (inputs, torch.zeros(len(inputs), dtype=torch.long))
        try:
            seen = ForwardPass.of(subject, batch)
            trial.ran = [each.name for each in seen.calls]
            trial.head = find_head(subject, seen, [batch], n_labels=2)
        except Exception as error:  # a model's own classifier may not exist before it has trained
            trial.failure = error
        return trial

    @property
    def cause(self) -> str:
        """The failure in one line, without its advice."""
        assert self.failure is not None
        return one_line(self.failure).partition("; ")[0][:160]

    def reaches(self, head: str) -> bool:
        """Tell whether this module ran, or one of the heads that it lists."""
        return any(head in (name, name.rpartition(".")[0]) for name in self.ran)
