"""Reads a PEFT model as a plain model with updates, and puts repaired ones into its adapter."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from nc_extension.comparison.language.weights import (
    LowRank,
    ModelWeights,
    Updates,
    are_tied,
    assembled,
    copies,
    is_linear,
    tensors_of,
    tie_if_equal,
)
from nc_extension.comparison.libraries import is_peft, merged_adapter
from nc_extension.errors import InputError, warn
from nc_extension.hosts.own_model import unwrapped

KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to initialise LoRA, such as PiSSA, subtract the first adapter from the base."""
WRAPPED = ("token_adapter", "original_module", "base_layer")
"""The names under which PEFT's wrappers keep the module that they replace."""


@dataclass(frozen=True)
class LanguageModel:
    """A user's model as plain modules and their weights, which it shares with the user's.

    `weights` has updates only if `given` is a PEFT model with an ordinary LoRA adapter.
    """

    given: Any
    net: Any
    weights: ModelWeights

    @property
    def is_tied(self) -> bool:
        return are_tied(self.net, self.weights.tensors)


def both_models(before: nn.Module, after: nn.Module) -> tuple[LanguageModel, LanguageModel]:
    """If PEFT put the adapter of `after` into `before` itself, `before` is what lies under it."""
    earlier: Any = unwrapped(before)[0]
    later: Any = unwrapped(after)[0]
    if earlier is later:
        warn("before and after are one object. Training changes a model, so load before again.")
    if not is_peft(later) or later.get_base_model() is not earlier:
        return plain(earlier), plain(later)
    for config in later.peft_config.values():
        is_kept = getattr(config, "init_lora_weights", True) in KEEPS_THE_BASE
        is_kept &= not getattr(config, "layer_replication", None)
        if not is_kept or getattr(config, "bias", "none") != "none":
            raise InputError("after's adapter has changed the weights of before; load before again")
    if any(getattr(module, "merged", False) for module in later.modules()):
        raise InputError("after's adapter is merged into before; call after.unmerge_adapter()")
    return _of(earlier, _without_adapter(later, keeps_saved=False), {}), plain(later)


def plain(model: Any) -> LanguageModel:
    """Keep an ordinary LoRA adapter apart from its base, and merge any other into a copy."""
    if not is_peft(model):
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise InputError(
                "a model has an adapter's layers but is no PeftModel; load it again without the "
                "adapter, or with peft.PeftModel.from_pretrained"
            )
        return _of(model, assembled(model, tensors_of(model)), {})
    layers = _lora_layers(model)
    if not layers:
        return _of(model, _merged(model), {})
    adapter, tensors = model.active_adapter, tensors_of(model.get_base_model())
    updates = {
        name: LowRank(
            tensors[f"{name}.lora_A.{adapter}.weight"],
            tensors[f"{name}.lora_B.{adapter}.weight"] * layer.scaling[adapter],
        )
        for name, layer in layers.items()
    }
    return _of(model, _without_adapter(model, keeps_saved=True), updates)


def fits_adapter(after: LanguageModel, weights: ModelWeights) -> bool:
    """Tell whether all that these weights change is something that the adapter's file holds."""
    if not after.weights.updates or after.is_tied != are_tied(after.net, weights.tensors):
        return False
    saved, later = _saved_whole(after.given).values(), after.weights.tensors
    return all(name in saved or value is later[name] for name, value in weights.tensors.items())


def with_adapter(after: LanguageModel, weights: ModelWeights) -> nn.Module:
    """Return a PEFT model over the same base weights, with these weights in its adapter."""
    given, adapter = after.given, after.given.active_adapter
    tensors = tensors_of(given)
    for name, layer in _lora_layers(given).items():
        update, prefix = weights.updates[name], f"base_model.model.{name}"
        for factor, value in (("A", update.down), ("B", update.up / layer.scaling[adapter])):
            key = f"{prefix}.lora_{factor}.{adapter}.weight"
            tensors[key] = value.to(tensors[key], copy=True)
    saved = _saved_whole(given)
    copied = copies({name: weights.tensors[name] for name in saved.values()})
    model = assembled(given, tensors | {key: copied[name] for key, name in saved.items()})
    for name, parameter in given.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    for layer in _lora_layers(model).values():
        layer.merge = partial(_merge_into_a_copy, layer)
    return model


def _merge_into_a_copy(layer: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT merges in place, which would overwrite the base of the user's other models."""
    layer.base_layer.weight.data = layer.base_layer.weight.data.clone()
    type(layer).merge(layer, *args, **kwargs)


def _of(given: Any, net: Any, updates: Updates) -> LanguageModel:
    tensors = tensors_of(net)
    tie_if_equal(net, tensors)
    return LanguageModel(given, net, ModelWeights(tensors, updates))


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


def _merged(model: Any) -> Any:
    """Merge the adapter, with copies of only those weights that this overwrites."""
    tensors = tensors_of(model)
    adapted = {name: tensor.clone() for name, tensor in tensors.items() if ".base_layer." in name}
    copy = assembled(model, tensors | adapted)
    # PEFT would take two equal copies of the embeddings for untied ones.
    config = copy.config
    is_tied, config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False), False
    merged = merged_adapter(copy)
    config.tie_word_embeddings = is_tied
    return merged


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
