"""A language model's weights, and copies of the model that have others but share the rest."""

from copy import deepcopy
from dataclasses import dataclass, field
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
class ModelWeights:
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
    shared = [*net.parameters(), *net.buffers()]
    for module in net.modules():
        hook = getattr(module, "_hf_hook", None)
        shared += [getattr(hook, name, None) for name in ("weights_map", "tied_params_map")]
    model = deepcopy(net, {id(part): part for part in shared})

    parameters = {id(tensor): nn.Parameter(tensor, False) for tensor in tensors.values()}
    for prefix, module in model.named_modules():
        if "_original_forward" in vars(module):  # a Trainer leaves its mixed precision behind
            module.forward = vars(module).pop("_original_forward")
        names = [name for name, _ in module.named_parameters(recurse=False)]
        weights = {name: tensors[f"{prefix}.{name}".lstrip(".")] for name in names}
        if _is_offloaded(module):
            _offload(module, weights)
        else:
            for name, tensor in weights.items():
                setattr(module, name, parameters[id(tensor)])
    return model.eval()


def _offload(module: Any, weights: Weights) -> None:
    """Give these weights to the hook that fetches the module's own each time that it runs."""
    hook, buffers = module._hf_hook, module.named_buffers(recurse=False)
    hook.weights_map = weights | {
        name: hook.weights_map[name] for name, own in buffers if own.is_meta
    }
    for name, tensor in weights.items():
        setattr(module, name, nn.Parameter(tensor.to("meta"), False))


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


def are_tied(net: Any, tensors: Weights) -> bool:
    embedding, head = embedding_names(net)
    return tensors[embedding] is tensors[head]


def copies(tensors: Weights) -> Weights:
    """Copy the tensors, and keep tied ones tied."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copied = {key: tensor.clone() for key, tensor in distinct.items()}
    return {name: copied[id(tensor)] for name, tensor in tensors.items()}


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
