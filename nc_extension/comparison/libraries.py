"""What timm's and Transformers' models know of their labels, and how they are saved."""

import json
import re
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file
from torch import nn

from nc_extension.errors import InputError, one_line
from nc_extension.hosts.own_model import unwrapped
from nc_extension.seeds import random_streams_kept

WEIGHTS = "model.safetensors"


def is_transformers(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "id2label")


def is_timm(model: nn.Module) -> bool:
    return not is_transformers(model) and "architecture" in getattr(model, "pretrained_cfg", ())


def is_peft(model: nn.Module) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def are_language_models(before: nn.Module, after: nn.Module) -> bool:
    """Tell whether both are Transformers' causal language models, and refuse it if only one is."""
    first, second = (_is_language_model(unwrapped(model)[0]) for model in (before, after))
    if first != second:
        only = "before" if first else "after"
        raise InputError(f"only {only} is a language model; give two models of one kind")
    return first


def _is_language_model(model: Any) -> bool:
    model = model.get_base_model() if is_peft(model) else model
    if not is_transformers(model) or model.get_output_embeddings() is None:
        return False
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(
            f"a {type(model).__name__} does not simply predict the next token; give a causal "
            "language model or a classifier"
        )
    return True


def merged_adapter(model: Any) -> nn.Module:
    """Merge a PEFT model's adapter into its weights, in place, and return the plain model."""
    if model.active_peft_config.is_prompt_learning:
        raise InputError(
            "this PEFT model learns a prompt, which changes no weight of its base model, so "
            "nothing is forgotten without the prompt; give an adapter that can be merged, like LoRA"
        )
    return model.merge_and_unload()


def n_classes_of(model: Any) -> int:
    return model.config.num_labels if is_transformers(model) else model.num_classes


def set_n_classes(model: Any, n_classes: int) -> None:
    """Record a head's width. Putting another layer in its place leaves the old width on record."""
    if is_transformers(model) and model.config.num_labels != n_classes:
        model.config.num_labels = model.num_labels = n_classes
    elif is_timm(model) and model.num_classes != n_classes:
        model.num_classes = n_classes


def label_names(model: Any) -> list[str] | None:
    """Return the names of the model's outputs, if it has any of its own."""
    if is_transformers(model):
        names = [str(name) for _, name in sorted(model.config.id2label.items())]
        return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names
    if not is_timm(model):
        return None
    from timm.data import ImageNetInfo, infer_imagenet_subset

    given = model.pretrained_cfg.get("label_names")
    if isinstance(given, dict):
        given = [given.get(str(output), str(output)) for output in range(model.num_classes)]
    if given and len(given) == model.num_classes:
        return [str(name) for name in given]
    if subset := infer_imagenet_subset(model):
        return [*ImageNetInfo(subset).label_descriptions()]
    return None


def save(model: Any, folder: Path, processor: Any, shown: Path) -> str:
    """Save the model as its library does, and return the Python that loads it from `shown`."""
    folder.mkdir()
    if is_transformers(model):
        if processor is not None:
            processor.save_pretrained(folder)
        if is_peft(model):
            return _save_adapter(model, folder, shown)
        model.save_pretrained(folder)
        kind = type(model)
        library = "transformers." if kind.__module__.startswith("transformers.") else ""
        return f"{library}{kind.__name__}.from_pretrained({_quoted(shown)})"
    tensors = model.state_dict().items()
    save_file({name: value.cpu().contiguous().clone() for name, value in tensors}, folder / WEIGHTS)
    if is_timm(model) and _write_timm_config(model, folder):
        return f"timm.create_model({_quoted(f'local-dir:{shown}')}, pretrained=True)"
    return f"model.load_state_dict(safetensors.torch.load_file({_quoted(shown / WEIGHTS)}))"


def check_generation_config(model: Any) -> None:
    """Refuse now what Transformers would refuse to save once all the work is done."""
    if (config := getattr(unwrapped(model)[0], "generation_config", None)) is not None:
        try:
            with TemporaryDirectory() as folder:
                config.save_pretrained(folder)
        except ValueError as error:
            raise InputError(
                f"the generation_config of after can't be saved ({one_line(error)[:240]}); fix it"
            ) from error


def _save_adapter(model: Any, folder: Path, shown: Path) -> str:
    """Save the active adapter. PEFT puts it in a subfolder, unless its name is `default`."""
    with TemporaryDirectory(dir=folder) as name:
        model.save_pretrained(name, selected_adapters=[model.active_adapter])
        for file in [*Path(name).rglob("adapter_*.*")]:
            file.rename(folder / file.name)
    if model.active_peft_config.base_model_name_or_path:
        return f"peft.AutoPeftModelForCausalLM.from_pretrained({_quoted(shown)})"
    return f"peft.PeftModel.from_pretrained(base_model, {_quoted(shown)})"


def _write_timm_config(model: Any, folder: Path) -> bool:
    """Write timm's record of the model, unless timm would build another model from it."""
    import timm
    from timm.models._hub import save_config_for_hf

    config = folder / "config.json"
    try:
        with random_streams_kept():
            save_config_for_hf(deepcopy(model), config)  # type: ignore[arg-type]
            built = timm.create_model(f"local-dir:{folder}")
        is_the_same = _layout(built) == _layout(model)
    except (TypeError, ValueError, RuntimeError, AssertionError):  # an older timm, or other layers
        is_the_same = False
    if not is_the_same:
        config.unlink(missing_ok=True)
    return is_the_same


def _layout(model: nn.Module) -> dict[str, Any]:
    return {name: value.shape for name, value in model.state_dict().items()}


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)
