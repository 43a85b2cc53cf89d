"""Runs a model for measuring, without affecting its training."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.errors import RunError
from nc_extension.measure.device import full_precision
from nc_extension.seeds import random_streams_kept

LIBRARIES = ("transformers", "peft", "timm", "torchvision")
"""Their models set no weights in `train` or in a forward pass, and may be too large to copy."""


def is_of_a_library(defined: Any) -> bool:
    """Tell whether one of those libraries defines this class or function."""
    return str(getattr(defined, "__module__", "")).partition(".")[0] in LIBRARIES


@contextmanager
def undisturbed(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Run a block in eval mode and full precision, without gradients or compilation.

    Afterwards the modules' modes, their buffers and the random streams are restored.
    """
    modes = [(module, module.training) for module in net.modules()]
    # A forward pass may update a counter in a buffer. A custom train() may merge an adapter into
    # the weights, and unmerging it leaves rounding errors. So both are saved and restored.
    switching = (module for module, _ in modes if _has_own_train(module))
    exposed = {*net.buffers(), *(p for module in switching for p in module.parameters())}
    kept = [(t, t.detach().clone()) for t in exposed if not nn.parameter.is_lazy(t)]
    with (
        random_streams_kept(device),
        torch.no_grad(),
        full_precision(),
        torch.autocast(device.type, enabled=False),
        _uncompiled(),
    ):
        try:
            net.eval()
            yield
        finally:
            for module, training in modes:  # parents first, since train() reaches their children
                if module.training != training:
                    module.train(training)
            for module, training in modes:
                module.training = training
            for tensor, value in kept:
                if tensor.shape == value.shape and all(tensor.stride()):
                    tensor.data.copy_(value)


@contextmanager
def attributes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards, give these modules back the attributes, children and tensors that they had."""
    tables: list[dict[str, Any]] = []
    for module in modules:
        tables += [vars(module), module._modules, module._parameters, module._buffers]
    contents = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)


def _has_own_train(module: nn.Module) -> bool:
    train = type(module).train
    return train is not nn.Module.train and not is_of_a_library(train)


def _uncompiled() -> AbstractContextManager[Any]:
    """Bypass compiled code, which would skip our hooks. torch can do that from version 2.6."""
    has_compiled = "torch._dynamo" in sys.modules  # importing it would take a second
    if has_compiled and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def reading_batch_size(n_values: int, device: torch.device) -> int:
    """Choose how many inputs of this size to read at once, to fit a CPU's cache or fill a GPU."""
    budget = 2**19 if device.type == "cpu" else 2**23
    return min(max(budget // n_values, 8), 2048)


class NotFinite(RunError):
    """The error that is raised when a model's features or logits are NaN or infinite."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"the {self.what} are NaN or infinite; try a lower --lr"


def check_finite(features: Tensor) -> None:
    # Any NaN or infinity shows in the extremes, which are far quicker to find than a mask.
    if features.numel() and not torch.stack(features.aminmax()).isfinite().all():
        raise NotFinite("features")


def check_logits(logits: Tensor) -> None:
    """Raise `NotFinite` for NaN or +inf. A model may mask an output with −inf."""
    if not logits.max() < torch.inf:
        raise NotFinite("logits")
