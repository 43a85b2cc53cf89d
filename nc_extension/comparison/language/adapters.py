"""Reads a PEFT model as a plain model with updates, and puts repaired ones into its adapter."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from nc_extension.comparison.language.weights import (
    LowRank,
    Variant,
    assembled,
    is_linear,
    tensors_of,
    tie_if_equal,
)
from nc_extension.comparison.libraries import is_peft, merged_adapter
from nc_extension.errors import InputError
from nc_extension.hosts.own_model import unwrapped

KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to initialise LoRA, such as PiSSA, subtract the first adapter from the base."""
WRAPPED = ("token_adapter", "original_module", "base_layer")
"""The names under which PEFT's wrappers keep the module that they replace."""


@dataclass(frozen=True)
class LanguageModel:
    """A user's model as plain modules and their weights, which it shares with the user's."""

    net: Any
    variant: Variant
    adapted: Any = None
    """The user's PEFT model, if its adapter is in `variant.updates`."""


def both_models(before: nn.Module, after: nn.Module) -> tuple[LanguageModel, LanguageModel]:
    """If PEFT put the adapter of `after` into `before` itself, `before` is what lies under it."""
    earlier: Any = unwrapped(before)[0]
    later: Any = unwrapped(after)[0]
    if not is_peft(later) or later.get_base_model() is not earlier:
        return plain(earlier), plain(later)
    for config in later.peft_config.values():
        is_kept = getattr(config, "init_lora_weights", True) in KEEPS_THE_BASE
        if not is_kept or getattr(config, "bias", "none") != "none":
            raise InputError("after's adapter has changed the weights of before; load before again")
    if any(getattr(module, "merged", False) for module in later.modules()):
        raise InputError("after's adapter is merged into before; call after.unmerge_adapter()")
    return _of(_without_adapter(later, keeps_saved=False)), plain(later)


def plain(model: Any) -> LanguageModel:
    """Keep an ordinary LoRA adapter apart from its base, and merge any other into a copy."""
    if not is_peft(model):
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise InputError(
                "a model has an adapter's layers but is no PeftModel; load it again without the "
                "adapter, or with peft.PeftModel.from_pretrained"
            )
        return _of(assembled(model, tensors_of(model)))
    layers = _lora_layers(model)
    if not layers:
        return _of(merged_adapter(_with_own_adapted_layers(model)))
    adapter, tensors = model.active_adapter, tensors_of(model.get_base_model())
    updates = {
        name: LowRank(
            tensors[f"{name}.lora_A.{adapter}.weight"],
            tensors[f"{name}.lora_B.{adapter}.weight"] * layer.scaling[adapter],
        )
        for name, layer in layers.items()
    }
    unloaded = _of(_without_adapter(model, keeps_saved=True))
    return LanguageModel(unloaded.net, Variant(unloaded.variant.tensors, updates), model)


def fits_adapter(after: LanguageModel, variant: Variant) -> bool:
    """Tell whether all that these weights change is something that the adapter's file holds."""
    if after.adapted is None:
        return False
    saved = _saved_whole(after.adapted).values()
    own = after.variant.tensors
    return all(name in saved or value is own[name] for name, value in variant.tensors.items())


def with_adapter(after: LanguageModel, variant: Variant) -> nn.Module:
    """Return a PEFT model over the same base, with these weights in its adapter."""
    model, adapter = after.adapted, after.adapted.active_adapter
    tensors = tensors_of(model)
    for name, layer in _lora_layers(model).items():
        update, prefix = variant.updates[name], f"base_model.model.{name}"
        for factor, value in (("A", update.down), ("B", update.up / layer.scaling[adapter])):
            key = f"{prefix}.lora_{factor}.{adapter}.weight"
            tensors[key] = value.to(tensors[key], copy=True)
    for key, name in _saved_whole(model).items():
        tensors[key] = variant.tensors[name].to(tensors[key])
    return assembled(model, tensors)


def _of(net: Any) -> LanguageModel:
    tensors = tensors_of(net)
    tie_if_equal(net, tensors)
    return LanguageModel(net, Variant(tensors))


def _lora_layers(model: Any) -> dict[str, Any]:
    """Return the layers that have the adapter, if each simply adds `up @ down` to a linear one."""
    config, base = model.active_peft_config, model.get_base_model()
    if config.peft_type != "LORA" or len(model.active_adapters) > 1:
        return {}
    adapter = model.active_adapter
    layers = {name: own for name, own in base.named_modules() if hasattr(own, "base_layer")}
    is_simple = all(
        is_linear(layer.base_layer)
        and layer is not base.get_output_embeddings()
        and adapter in getattr(layer, "lora_A", ())
        and layer.lora_B[adapter].bias is None
        and not layer.use_dora[adapter]
        and not getattr(layer, "lora_variant", None)
        and not (layer.merged or layer.disable_adapters)
        for layer in layers.values()
    )
    return layers if is_simple else {}


def _saved_whole(model: Any) -> dict[str, str]:
    """Map the parameters of the adapter's `modules_to_save` to their names in the plain model."""
    inside = f".modules_to_save.{model.active_adapter}."
    names = (name for name, _ in model.named_parameters(remove_duplicate=False) if inside in name)
    return {name: name.removeprefix("base_model.model.").replace(inside, ".") for name in names}


def _with_own_adapted_layers(model: Any) -> Any:
    """Copy only the weights that merging will overwrite."""
    tensors = tensors_of(model)
    return assembled(
        model, {k: v.clone() if ".base_layer." in k else v for k, v in tensors.items()}
    )


def _without_adapter(model: Any, *, keeps_saved: bool) -> Any:
    """Return the plain model. `keeps_saved` takes the adapter's own copies of whole modules."""
    base = model.get_base_model()
    net = assembled(base, tensors_of(base))
    for name, wrapper in reversed([*net.named_modules()]):  # so an inner one comes first
        inside = dict(wrapper.named_children())
        kept = [inside[own] for own in WRAPPED if own in inside]
        if keeps_saved and model.active_adapter in inside.get("modules_to_save", ()):
            kept = [inside["modules_to_save"][model.active_adapter]]
        if kept:
            parent, _, own = name.rpartition(".")
            setattr(net.get_submodule(parent), own, kept[0])
    return net
