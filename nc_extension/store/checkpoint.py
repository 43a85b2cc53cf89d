"""Checkpoints: one safetensors file, replaced atomically. Loading one runs no code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from nc_extension.errors import InputError
from nc_extension.files import atomic
from nc_extension.store.stored import FORMAT

NET, WITHIN_TASK, METHOD_MEMORY, FOR_CLASSIFIER = "net", "learner", "method", "classifier"
OF_TRAINING = (NET, WITHIN_TASK, METHOD_MEMORY, FOR_CLASSIFIER)
"""The parts that belong to training. Every other part of a run's checkpoint is a readout's."""


@dataclass(frozen=True)
class Checkpoint:
    """Groups of tensors, with notes that can be written as JSON."""

    parts: dict[str, dict[str, Tensor]]
    """Tensors by owner, such as `net` and `learner`. The file's keys are `<owner>.<name>`."""
    notes: dict[str, Any]

    def save(self, path: Path) -> None:
        tensors = {
            f"{owner}.{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for owner, part in self.parts.items()
            for name, tensor in part.items()
        }
        with atomic(path) as file:
            file.write(save(tensors, {"notes": json.dumps({"format": FORMAT} | self.notes)}))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        parts: dict[str, dict[str, Tensor]] = {}
        try:
            with safe_open(path, "pt") as file:
                notes = json.loads((file.metadata() or {})["notes"])
                for key in list(file.keys()):
                    owner, name = key.split(".", 1)
                    parts.setdefault(owner, {})[name] = file.get_tensor(key).clone()
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged ({error}); delete it to start over") from error
        if notes["format"] > FORMAT:
            raise InputError(
                f"{path} has format {notes['format']}, from a later release; upgrade nc-extension"
            )
        return cls(parts, notes)
