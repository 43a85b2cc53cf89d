"""Backbones from timm. It is slow to import, so each function imports it only when called."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from nc_extension.errors import InputError, one_line
from nc_extension.files import remembered
from nc_extension.nets.weights import check_loaded, check_spare, misfit, read_backbone


def timm_config(name: str) -> Any:
    """Return timm's record of a model's input size and normalisation."""
    import timm

    if not hasattr(timm.models, "PretrainedCfg"):
        raise InputError(
            f"--backbone timm:{name} needs timm 0.9 or newer, and {timm.__version__} is installed; "
            "run pip install --upgrade timm, or choose another --backbone"
        )
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError as error:  # a known model with an unknown tag
        raise InputError(f"--backbone timm:{name}: {error} See timm.list_pretrained()") from error
    return config or _config_by_building(name)


@remembered
def _config_by_building(name: str) -> Any:
    """Ask the model itself, since timm's registry has no record of an alias or a hub's model."""
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(
            f"--backbone timm:{name} is unknown; choose from timm.list_models(), or give "
            "timm:hf-hub:OWNER/NAME"
        )
    try:
        with torch.random.fork_rng(devices=[]):
            record = vars(timm.create_model(name))["pretrained_cfg"]
    except Exception as error:  # the hub's clients and timm's loaders share no error type
        raise InputError(
            f"timm can't build --backbone timm:{name} ({one_line(error)[:200]}); check its name"
        ) from error
    sequences: dict[str, Any] = {key: tuple(record[key]) for key in ("input_size", "mean", "std")}
    return timm.models.PretrainedCfg(fixed_input_size=record["fixed_input_size"], **sequences)


def timm_body(name: str, weights: str, size: tuple[int, int]) -> nn.Module:
    """Build a timm model without its head. `weights` is "scratch", "pretrained" or a path."""
    options: dict[str, Any] = {"num_classes": 0}
    if timm_config(name).fixed_input_size:
        options["img_size"] = size
    if weights in ("scratch", "pretrained"):
        body = _create(name, weights, options)
    else:
        body = _from_file(name, Path(weights), options)
    body.register_forward_hook(_own_storage)
    return body


def fetch_weights(name: str) -> None:
    """Download pretrained weights into the hub's cache, where runs on offline nodes find them."""
    timm_config(name)  # it refuses an unknown name, and a timm that is too old
    _create(name, "pretrained", {"num_classes": 0})


def _create(name: str, weights: str, options: dict[str, Any]) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained=weights == "pretrained", **options)
    except Exception as error:  # the hub's clients and timm's loaders share no error type
        raise InputError(
            f"could not build timm:{name} with --weights {weights} ({one_line(error)[:200]}); "
            "give a file of this model's timm weights, or scratch"
        ) from error


def _from_file(name: str, path: Path, options: dict[str, Any]) -> nn.Module:
    """Load weights through timm, which resizes position embeddings and translates foreign keys."""
    import timm

    with torch.random.fork_rng(devices=[]):
        body = _create(name, "scratch", options)
    keys = set(body.state_dict())
    state = read_backbone(path, keys)
    if keys <= state.keys():  # timm's translation would drop some spare tensors, or fail on them
        check_spare(body, path, state, [key for key in state if key not in keys])
    # With a source, timm would load the hub's weights and ignore these.
    overlay = {"state_dict": dict(state), "custom_load": False, "source": ""}
    try:
        with _unmatched_keys() as (missing, unused):
            body = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # each model's translation fails in its own way
        raise misfit(path, error) from error
    vars(body)["pretrained_cfg"].pop("state_dict")  # a second copy of the weights
    check_loaded(body, path, state, missing, unused)
    return body


@contextmanager
def _unmatched_keys() -> Iterator[tuple[list[str], list[str]]]:
    """Collect the missing and unused keys of a model that is built and loaded in this block."""
    missing: list[str] = []
    unused: list[str] = []

    def note(_module: nn.Module, keys: Any) -> None:  # the outermost module is called last
        missing[:], unused[:] = keys

    with ExitStack() as hooks:

        def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(note))

        log = logging.getLogger("timm.models._builder")  # it would print every unused key
        hooks.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        hooks.enter_context(register_module_module_registration_hook(watch))
        yield missing, unused


def _own_storage(_body: nn.Module, _inputs: Any, features: Tensor) -> Tensor:
    """Copy the features. A ViT's class token is a view, which keeps all other tokens in memory."""
    return features.clone()
