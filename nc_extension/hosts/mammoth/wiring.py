"""Finds a Mammoth model's head, by watching two samples pass through the model."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from nc_extension.errors import InputError, one_line
from nc_extension.monitor.layers import find_module
from nc_extension.monitor.subject import Subject
from nc_extension.nets.undisturbed import undisturbed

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

    The head is the last module with weights that takes a vector for each sample. If the model's
    own forward bypasses it, as a nearest-mean classifier does, the network is called instead.
    """
    model, net = subject.net, subject.backbone
    by_model, failure = _trace(subject, model, inputs)
    by_net, _ = _trace(subject, net, inputs)
    if named is not None:
        in_net = f"net.{named}" in dict(model.named_modules(remove_duplicate=False))
        target = find_module(net if in_net else model, named, "its head")
        head = next(name for name, module in model.named_modules() if module is target)
        used = [name for name in (*by_model, *by_net) if head in (name, name.rpartition(".")[0])]
        if not used:
            raise InputError(
                f"--head_module {named} gets no vector of features; name the module that does"
            )
        direct = used[0] in by_model
    elif by_model or by_net:
        head, direct = _likely_head(by_model, by_net)
    else:
        cause = one_line(failure)[:160] if failure else "no module takes a vector for each sample"
        raise InputError(
            f"can't find the model's features on this dataset and backbone ({cause}); change "
            "--dataset or --backbone, or give --head_module"
        )
    subject.head_name = head
    subject.call = None if direct else lambda inputs, _tasks: net(inputs)
    subject.own_classifier = None if direct else model


def _likely_head(by_model: list[str], by_net: list[str]) -> tuple[str, bool]:
    """Choose among the modules that each call reached, and say whether the model's call does."""
    if not by_net:
        return by_model[-1], True
    nets_head = USUAL_HEAD if USUAL_HEAD in by_net else by_net[-1]
    if not by_model:
        return nets_head, False
    reaches_nets_head, has_its_own_head = nets_head in by_model, by_model[-1] not in by_net
    if reaches_nets_head or has_its_own_head:
        return by_model[-1], True
    return nets_head, False


def _trace(
    subject: Subject, call: Callable[[Tensor], Any], inputs: Tensor
) -> tuple[list[str], Exception | None]:
    """Return the modules with weights that took an (n, d) input, and the call's error if any.

    The modules are in the order in which they returned.
    """
    names: list[str] = []

    def note(name: str, _module: nn.Module, arguments: tuple[Any, ...], _output: Any) -> None:
        first = next(iter(arguments), None)
        if isinstance(first, Tensor) and first.ndim == 2 and len(first) == len(inputs):
            names.append(name)

    with subject.guard(), undisturbed(subject.net, subject.device), ExitStack() as hooks:
        for name, module in subject.net.named_modules():
            if any(weight.ndim > 1 for weight in module.parameters()):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        try:
            call(inputs)
        except Exception as error:  # a model's own classifier may not exist before it has trained
            return [], error
    return names, None
