"""Loads causal language models, their adapters and tokenizers, and a Trainer's checkpoints."""

import filecmp
import re
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from nc_extension.comparison.from_files.models import (
    ADAPTER_CONFIG,
    adapter_base,
    adapter_config,
    check_is_model,
    from_pretrained,
    is_weights_file,
    loading,
    transformers_config,
)
from nc_extension.comparison.language.adapters import KEEPS_THE_BASE, LanguageModel, plain
from nc_extension.comparison.language.weights import assembled, copies, embedding_names, tensors_of
from nc_extension.errors import InputError, some
from nc_extension.files import read_json

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def is_causal(given: str) -> bool:
    """Tell from its configuration whether this names a causal language model, or its adapter."""
    path = Path(given).expanduser()
    if given.startswith("timm:") or is_weights_file(given):
        return False
    with loading(given):
        if (path / ADAPTER_CONFIG).is_file():
            config = adapter_config(given)
            if task := config.get("task_type"):
                return task == "CAUSAL_LM"
            mapping = config.get("auto_mapping") or {}
            return "base_model_class" in mapping and _is_causal_class(mapping["base_model_class"])
        check_is_model(given)
        if path.is_dir() and "model_type" not in read_json(path / "config.json"):
            return False
        return any(map(_is_causal_class, transformers_config(given).architectures or ()))


def _is_causal_class(name: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def checkpoints_in(given: str) -> dict[Path, int]:
    """Return a Trainer's checkpoints and their steps, with the folder's own model if it is another.

    That model counts as being of the last step.
    """
    folder = Path(given).expanduser()
    steps = {
        path: int(match[1])
        for path in (folder.iterdir() if folder.is_dir() else ())
        if path.is_dir() and (match := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    steps = dict(sorted(steps.items(), key=lambda item: item[1]))
    files = [file.name for file in folder.glob("*model*.safetensors")] if steps else []
    are_same = (filecmp.cmpfiles(folder, path, files, shallow=False)[0] == files for path in steps)
    if files and not any(are_same):
        steps[folder] = max(steps.values())
    return steps


@dataclass
class LanguageLoader:
    """Loads BEFORE once, and other models after it. An adapter over BEFORE shares its weights."""

    before: str
    device: torch.device | None
    """Where the models go, or None to spread each over the GPUs."""

    @cached_property
    def earlier(self) -> LanguageModel:
        return self.load(self.before)

    def load(self, given: str) -> LanguageModel:
        is_adapter = (Path(given).expanduser() / ADAPTER_CONFIG).is_file()
        with loading(given):
            return plain(self._adapter(given) if is_adapter else self._whole(given))

    def tokenizers(self, after: list[str]) -> tuple[Any, Any]:
        """Return each model's tokenizer, or the other's. The later one is the first in `after`."""
        first = _tokenizer(self.before)
        second: Any = next(filter(None, map(_tokenizer, after)), None)
        if first is None and (Path(self.before) / ADAPTER_CONFIG).is_file():
            first = _tokenizer(adapter_base(self.before, None))
        if first is None and second is None:
            raise InputError(f"neither model has a tokenizer; save one into {self.before}")
        first, second = first or deepcopy(second), second or deepcopy(first)
        if not first.get_vocab().items() <= second.get_vocab().items():
            raise different_tokenizers(self.before, after[0])
        added = second.get_vocab().keys() - first.get_vocab().keys()
        if not any(token in str(second.chat_template) for token in added):
            first.chat_template = first.chat_template or second.chat_template
        second.chat_template = second.chat_template or first.chat_template
        return first, second

    def _whole(self, given: str) -> Any:
        check_is_model(given)
        from transformers import AutoModelForCausalLM

        if not is_causal(given):
            raise InputError(f"{given} is not a causal language model; give two of one kind")
        options: dict[str, Any] = {"torch_dtype": "auto"}
        if self.device is None:
            options["device_map"] = "auto"
        net, missing = from_pretrained(AutoModelForCausalLM, given, **options)
        if missing:
            raise InputError(f"{given} has no weights for {some(sorted(missing))}; save it again")
        return net if self.device is None else net.to(self.device)

    def _adapter(self, given: str) -> Any:
        keeps_base = adapter_config(given).get("init_lora_weights", True) in KEEPS_THE_BASE
        import peft

        folder, named = str(Path(given).expanduser()), adapter_base(given, self.before)
        base = self.earlier.net if named == self.before else self._whole(named)
        saved = peft.load_peft_weights(folder, device="cpu")
        held = {re.sub(r"^base_model\.model\.|\.base_layer", "", key): saved[key] for key in saved}
        tensors = tensors_of(base)
        # Loading overwrites the base's tensors that the file holds, and PiSSA changes them all.
        at_risk = {id(tensors[name]) for name in tensors if name in held or not keeps_base}
        overwritten = {name: tensor for name, tensor in tensors.items() if id(tensor) in at_risk}
        net = assembled(base, tensors | copies(overwritten))
        for name in held.keys() & embedding_names(net):
            if len(held[name]) != len(net.get_parameter(name)):
                net.resize_token_embeddings(len(held[name]), mean_resizing=False)
        adapted = peft.PeftModel.from_pretrained(net, folder, torch_device="cpu")
        adapted.active_peft_config.base_model_name_or_path = named  # in case the base has moved
        return adapted


def different_tokenizers(before: str, after: str) -> InputError:
    return InputError(
        f"{before} and {after} have different tokenizers, so their losses can't be compared; give "
        "a model and a fine-tuned copy of it, which may have added tokens"
    )


def _tokenizer(given: str) -> Any:
    from transformers import AutoTokenizer

    path = Path(given).expanduser()
    if is_weights_file(given):
        raise InputError(f"{given} is a weights file; give the folder that save_pretrained writes")
    if not path.is_dir():
        check_is_model(given)
    elif not any((path / name).exists() for name in TOKENIZER_FILES):
        return None
    with loading(given):
        return AutoTokenizer.from_pretrained(
            path if path.is_dir() else given, trust_remote_code=False
        )
