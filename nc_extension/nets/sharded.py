"""Lets each process run a model under FSDP or DDP, without the others taking part."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nc_extension.errors import InputError
from nc_extension.nets.undisturbed import attributes_kept

FSDP = "torch.distributed.fsdp"


def is_fsdp(module: nn.Module, kind: str = "FullyShardedDataParallel") -> bool:
    """Tell whether a module is FSDP's wrapper, or of another of its classes, without an import."""
    return isinstance(module, getattr(sys.modules.get(FSDP), kind, ()))


def is_sharded(model: nn.Module) -> bool:
    return any(is_fsdp(module) or is_fsdp(module, "FSDPModule") for module in model.modules())


@contextmanager
def whole_weights(model: nn.Module) -> Iterator[None]:
    """Gather the weights, and switch FSDP and DDP off within this block.

    With FSDP, every rank must enter it. The ranks may then take different numbers of batches, and
    one that fails holds up no other.
    """
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise InputError("DeepSpeed's ZeRO-3 is not supported; use FSDP, or ZeRO's stage 1 or 2")
    wrappers: list[Any] = [module for module in model.modules() if is_fsdp(module)]
    in_place: list[Any] = [module for module in model.modules() if is_fsdp(module, "FSDPModule")]
    replicas = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    with ExitStack() as stack:
        if wrappers:
            stack.enter_context(wrappers[0].summon_full_params(model, writeback=False))
            stack.enter_context(attributes_kept(model.modules()))
            _widen_buffers(model, wrappers[0].mixed_precision.buffer_dtype)
        stack.enter_context(attributes_kept(replicas))
        for wrapper in (*wrappers, *replicas):
            vars(wrapper)["forward"] = wrapper.module.__call__
        if in_place:
            for module in in_place:
                module.reshard()  # a gathered weight may be in half precision
            stack.enter_context(attributes_kept(model.modules()))
            _make_plain(model)
        yield


def _widen_buffers(model: nn.Module, narrow: torch.dtype | None) -> None:
    """FSDP's wrapper holds buffers in its mixed precision, but gathers the weights in their own."""
    dtype = next(model.parameters()).dtype
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.dtype == narrow:
                module._buffers[name] = buffer.to(dtype)


@torch.no_grad()
def _make_plain(model: nn.Module) -> None:
    """Replace the shards of `fully_shard` by whole tensors, and remove its hooks."""

    @cache  # a weight that two modules share is gathered once
    def gathered(weight: Any) -> nn.Parameter:
        return nn.Parameter(weight.to(weight.device_mesh.device_type).full_tensor(), False)

    for module in model.modules():
        for name, weight in module._parameters.items():
            if hasattr(weight, "full_tensor"):
                module._parameters[name] = gathered(weight)
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(module, kind).items()
            vars(module)[kind] = OrderedDict((key, h) for key, h in hooks if not _is_fsdps(h))


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(FSDP)
