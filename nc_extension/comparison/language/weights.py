"""A language model's weights, and copies of the model that have others but share the rest."""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.errors import InputError
from nc_extension.readouts.base import Weights


@dataclass(frozen=True)
class LowRank:
    """An update `up @ down` of a linear layer's weight, as in LoRA."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)


Updates = dict[str, LowRank]
"""Updates by the names of their layers."""


@dataclass(frozen=True)
class Variant:
    """All parameters of a model, and any updates that are added to them as it runs."""

    tensors: Weights
    updates: Updates = field(default_factory=dict)


def tensors_of(net: Any) -> Weights:
    """Return the parameters without copying them. Tied ones are one object under two names."""
    if getattr(net, "is_quantized", False):
        raise InputError("the model is quantised; load it in bfloat16, with any adapter over that")
    tensors: Weights = {}
    detached: dict[int, Tensor] = {}
    for prefix, module in net.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            if _is_offloaded(module):
                own = module._hf_hook.weights_map[name].detach()
            else:
                own = detached.setdefault(id(parameter), parameter.detach())
            tensors[f"{prefix}.{name}".lstrip(".")] = own
    return tensors


def assembled(net: Any, tensors: Weights) -> Any:
    """Return a copy of the model's modules, in eval mode, around these very tensors."""
    hooks = [module._hf_hook for module in net.modules() if _is_offloaded(module)]
    maps = [
        getattr(getattr(module, "_hf_hook", None), "tied_params_map", None)
        for module in net.modules()
    ]
    shared = chain(net.parameters(), net.buffers(), (hook.weights_map for hook in hooks), maps)
    model = deepcopy(net, {id(own): own for own in shared})

    parameters = {id(own): nn.Parameter(own, requires_grad=False) for own in tensors.values()}
    for prefix, module in model.named_modules():
        if "_original_forward" in vars(module):  # a Trainer leaves its mixed precision behind
            module.forward = vars(module).pop("_original_forward")
        names = [name for name, _ in module.named_parameters(recurse=False)]
        own = {name: tensors[f"{prefix}.{name}".lstrip(".")] for name in names}
        if _is_offloaded(module):
            hook = module._hf_hook
            buffers = module.named_buffers(recurse=False) if hook.offload_buffers else ()
            hook.weights_map = own | {k: hook.weights_map[k] for k, v in buffers if v.is_meta}
            own = {name: value.to("meta") for name, value in own.items()}
        for name, value in own.items():
            setattr(module, name, parameters.get(id(value), nn.Parameter(value, False)))
    return model.eval()


def _is_offloaded(module: Any) -> bool:
    """Tell whether `device_map` keeps this module's weights elsewhere until it runs."""
    return getattr(getattr(module, "_hf_hook", None), "offload", False)


def name_in(net: nn.Module, module: nn.Module) -> str:
    return next(name for name, own in net.named_modules() if own is module)


def embedding_names(net: Any) -> tuple[str, str]:
    """Return the names of the input embedding's weight and of the head's."""
    modules = (net.get_input_embeddings(), net.get_output_embeddings())
    first, second = (f"{name_in(net, module)}.weight" for module in modules)
    return first, second


def tie_if_equal(net: Any, tensors: Weights) -> None:
    """Make the embeddings one tensor again, if an adapter or offloading only made them two."""
    embedding, head = embedding_names(net)
    is_meant = getattr(net.config.get_text_config(), "tie_word_embeddings", False)
    if is_meant and torch.equal(tensors[embedding], tensors[head].to(tensors[embedding])):
        tensors[head] = tensors[embedding]


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers keep their weights as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D"


def blocks_of(net: nn.Module) -> dict[str, nn.Module]:
    """Return the transformer's blocks by name. They are its largest list of modules."""
    lists = {name: own for name, own in net.named_modules() if isinstance(own, nn.ModuleList)}
    if not lists:
        return {}
    name = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
    return {f"{name}.{number}": block for number, block in enumerate(lists[name])}
