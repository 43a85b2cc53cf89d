"""Prepares a user's own model for measuring: removes its wrappers and explains its errors."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.errors import EXPECTED, InputError, explained, one_line
from nc_extension.inputs.model_inputs import AnyInputs, as_given, call_with, cloned, moved
from nc_extension.monitor.subject import Subject
from nc_extension.nets.sharded import is_fsdp


def subject_of(
    model: nn.Module,
    head_name: str,
    transform: Callable[[Any], Any] | None,
    logits: Callable[[nn.Module, Any, Tensor], Any] | None,
    advice: str = "check its inputs, or give batch=, transform= or logits=",
) -> Subject:
    """Wrap a user's model and functions, so that their failures become clear `InputError`s."""

    def preprocess(inputs: AnyInputs) -> Any:
        given = cloned(as_given(inputs))  # the user's code may change it in place
        if transform is None:
            return given
        return moved(transform(given), subject.device)  # a tokeniser works on the CPU

    def call(inputs: Any, tasks: Tensor) -> Any:
        return logits(subject.net, inputs, tasks) if logits else call_with(subject.net, inputs)

    if logits:
        advice = "check logits(model, inputs, tasks), where tasks is a tensor of one id per sample"
    subject = Subject(
        model,
        head_name,
        _explaining(preprocess, "transform", "make it accept a batch of the inputs in train"),
        call=_explaining(call, "the model", advice),
    )
    return subject


def unwrapped(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """Remove the wrappers of torch.compile and data parallelism.

    Return the inner model, and the prefixes that the wrappers add to its modules' names.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; give a torch.nn.Module")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("TorchScript does not support hooks; give the model that it was made from")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        name = "module"
    elif is_fsdp(model):
        name = "_fsdp_wrapped_module"
    elif "_orig_mod" in dict(model.named_children()):
        name = "_orig_mod"
    else:
        return model, []
    inner, prefixes = unwrapped(model.get_submodule(name))
    return inner, [f"{name}.", *prefixes]


def name_of(head: str | nn.Module, model: nn.Module, prefixes: list[str]) -> str:
    """Return the head's name within the unwrapped model."""
    if isinstance(head, str):
        for prefix in prefixes:
            head = head.removeprefix(prefix)
        return head
    for name, module in model.named_modules():
        if module is head:
            return name
    raise InputError("head must be a module of the model, or its name in named_modules")


def has_several_heads(subject: Subject) -> bool:
    """Return whether the head is a list or dictionary of heads. An unknown name is refused."""
    if not subject.head_name or _is_placeholder(subject.net, subject.head_name):
        return False
    return subject.heads != [subject.net.get_submodule(subject.head_name)]


def _is_placeholder(model: nn.Module, name: str) -> bool:
    """Return whether the head is None. Some methods create it only when the first task begins."""
    try:
        return attrgetter(name)(model) is None
    except AttributeError:
        return False


def _explaining(function: Callable[..., Any], what: str, advice: str) -> Callable[..., Any]:
    def explain(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # the user's own code can fail in any way
            if isinstance(known := explained(error), EXPECTED):
                raise known from error
            raise InputError(
                f"{what} failed on a batch ({one_line(error)[:200]}); {advice}"
            ) from error

    return explain
