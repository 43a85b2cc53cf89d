"""Finds a model's modules by name, and reads the outputs of its inner layers."""

from collections import Counter
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from nc_extension.errors import InputError, some

BULK = 0.8
"""A module that holds this share of its parent's weights is split into its own blocks."""
POOLINGS = (nn.MaxPool2d, nn.AvgPool2d)


def find_module(net: nn.Module, name: str, what: str) -> nn.Module:
    """Return the module with this name. The error says that it was wanted as `what`."""
    modules = dict(net.named_modules(remove_duplicate=False))
    if name not in modules:
        near = get_close_matches(name, modules, cutoff=0.5) or [*filter(None, modules)][::-1]
        raise InputError(
            f"the network has no module named {name!r} to take as {what}; "
            f"named_modules has {some(near)}"
        )
    return modules[name]


def main_blocks(module: nn.Module, heads: list[nn.Module], prefix: str = "") -> list[str]:
    """Return the names of a backbone's stages, such as a ResNet's layers or a ViT's blocks."""
    of_heads = {id(p) for head in heads for p in head.parameters()}

    def sizes(parent: nn.Module) -> dict[str, int]:
        each = {
            name: sum(p.numel() for p in child.parameters() if id(p) not in of_heads)
            for name, child in parent.named_children()
        }
        return {name: size for name, size in each.items() if size}

    names, own = [], sizes(module)
    kinds = Counter(type(module.get_submodule(name)) for name in own)
    for name, size in own.items():
        child = module.get_submodule(name)
        is_bulk = size >= BULK * sum(own.values()) and (len(own) == 1 or len(sizes(child)) > 2)
        is_container = isinstance(child, nn.ModuleList) or prefix + name == "body"
        is_encoder = kinds[type(child)] == 1 and _wraps_a_stack(child)
        if poolings := _ends_of_stages(child):
            names += [f"{prefix}{name}.{pooling}" for pooling in poolings]
        elif sizes(child) and (is_bulk or is_container or is_encoder):
            names += main_blocks(child, heads, f"{prefix}{name}.")
        else:
            names.append(prefix + name)
    return names


def _ends_of_stages(module: nn.Module) -> list[str]:
    """Name the poolings of a flat sequence of layers, as in a VGG, if it has several."""
    layers = dict(module.named_children())
    is_flat = isinstance(module, nn.Sequential) and not any(map(_has_children, layers.values()))
    poolings = [name for name, layer in layers.items() if isinstance(layer, POOLINGS)]
    has_only_stages = not any(isinstance(layer, nn.Linear) for layer in layers.values())
    return poolings if is_flat and has_only_stages and len(poolings) > 1 else []


def _wraps_a_stack(module: nn.Module) -> bool:
    """Return whether the module holds a list of blocks of one type, as a transformer does."""
    for inner in module.modules():
        blocks = [*inner.children()]
        is_list = isinstance(inner, nn.ModuleList | nn.Sequential) and len(blocks) > 1
        are_alike = len({type(block) for block in blocks}) == 1
        if inner is not module and is_list and are_alike and _has_children(blocks[0]):
            return True
    return False


def _has_children(module: nn.Module) -> bool:
    return any(True for _ in module.children())


def pooled(module: nn.Module, output: Any, n: int) -> Tensor | None:
    """Average a layer's output to (n, d), or return None if it has no row for each sample.

    An (n, d, H, W) output is averaged over positions, and an (n, T, d) one over tokens. Swin's
    (n, H, W, d) and Conv1d's (n, d, T) are recognised by the width of the module's last weight.
    """
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != n:
        return None
    if output.ndim == 2:
        return output.float().clone()  # a later in-place ReLU would change it
    return output.float().movedim(_feature_axis(module, output), 1).flatten(2).mean(2)


def _feature_axis(module: nn.Module, output: Tensor) -> int:
    """Take the usual axis, unless only the other has the width of the module's last weight."""
    usual, other = (-1, 1) if output.ndim == 3 else (1, -1)
    widths = [len(weight) for weight in module.parameters() if weight.ndim]
    if widths and output.shape[other] == widths[-1] and output.shape[usual] != widths[-1]:
        return other
    return usual
