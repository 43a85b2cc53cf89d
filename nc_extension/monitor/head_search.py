"""Finds the head of any model, by watching a few samples pass through the model."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.errors import InputError
from nc_extension.measure.device import send
from nc_extension.measure.precision import coarsest
from nc_extension.monitor.heads import head_weights
from nc_extension.monitor.subject import Batch, Reading, Subject, logits_in
from nc_extension.nets.undisturbed import undisturbed

MAX_CANDIDATES = 8
"""How many modules are tried as the head. Those as wide as the logits and run last come first."""


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module during a forward pass."""

    name: str
    module: nn.Module
    n_outputs: int | None
    """The width of its output, if that has a row for each sample."""


@dataclass(frozen=True)
class ForwardPass:
    """What was observed during one forward pass of a model."""

    calls: list[ModuleCall]
    """The calls, in the order in which they returned."""
    precision: torch.dtype
    """The coarsest format of any module's output."""
    n_logits: int

    @classmethod
    def of(cls, subject: Subject, batch: Batch) -> "ForwardPass":
        """Pass one batch through the model, and record the call of each module."""
        (inputs, tasks), device = batch, subject.device
        calls: list[ModuleCall] = []
        formats: set[torch.dtype] = set()

        def note(name: str, module: nn.Module, _arguments: Any, output: Any) -> None:
            output = output.get("logits") if isinstance(output, dict) else output
            is_plain = isinstance(output, Tensor) and not output.is_nested
            has_rows = is_plain and output.ndim > 1 and len(output) == len(tasks)
            width = output.shape[-1 if output.ndim < 4 else 1] if has_rows else None
            calls.append(ModuleCall(name, module, width))
            if isinstance(output, Tensor):
                formats.add(output.dtype)

        with subject.guard(), undisturbed(subject.net, device), ExitStack() as hooks:
            for name, module in subject.net.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(note, name)))
            assert subject.call is not None
            output = subject.call(subject.preprocess(send(inputs, device)), send(tasks, device))
        try:
            n_logits = logits_in(output, [], len(tasks)).shape[1]
        except InputError:  # it returns several tensors, and we need its head to choose one
            n_logits = 0
        return cls(calls, coarsest(*formats), n_logits)

    def runs_of(self, modules: Sequence[nn.Module]) -> Counter[nn.Module]:
        """Count how often each of these modules was called."""
        return Counter(call.module for call in self.calls if call.module in modules)


def gives_the_logits(subject: Subject, batches: list[Batch], n_labels: int) -> bool:
    """Return whether the head's weights turn the features into the model's output."""
    if (reading := _reading(subject, batches)) is None:
        return False
    weight = head_weights(subject.heads, reading.features, reading.logits).weight
    return isinstance(weight, Tensor) and len(weight) >= n_labels


def find_head(subject: Subject, seen: ForwardPass, batches: list[Batch], n_labels: int) -> str:
    """Return the name of the smallest module whose weights give the logits.

    If there is none, take the last module with weights, or its innermost last part, that has
    one output per logit.
    """
    weighted = [call for call in seen.calls if any(t.ndim > 1 for t in _tensors(call.module))]
    last = weighted[::-1][:MAX_CANDIDATES]
    wide_enough = [call for call in weighted[::-1] if (call.n_outputs or 0) >= n_labels]
    wide_enough.sort(key=lambda call: call.n_outputs != seen.n_logits)
    candidates = {call.name: call.module for call in wide_enough[:MAX_CANDIDATES]}
    for parent in dict.fromkeys(call.name.rpartition(".")[0] for call in last):
        if isinstance(heads := subject.net.get_submodule(parent), nn.ModuleList | nn.ModuleDict):
            candidates[parent] = heads
    by_size = sorted(candidates, key=lambda name: sum(map(torch.numel, _tensors(candidates[name]))))
    for name in by_size:
        if gives_the_logits(replace(subject, head_name=name), batches, n_labels):
            return name
    # A module returns after those within it, so these are the last one and its own last parts.
    final = [*takewhile(lambda call: call.module in last[0].module.modules(), last)]
    if fitting := [call.name for call in final if call.n_outputs == seen.n_logits]:
        # One of a list of heads does not run for the other tasks' samples, so take the list.
        parent = fitting[-1].rpartition(".")[0]
        always_runs = _reading(replace(subject, head_name=fitting[-1]), batches) is not None
        return parent if parent in candidates and not always_runs else fitting[-1]
    raise InputError(
        "can't find the model's head, since no module with weights gives an output for each "
        "class; name the module that takes the features as head="
    )


def _reading(subject: Subject, batches: list[Batch]) -> Reading | None:
    """Read the batches, or return None if that can't be done with this head."""
    try:
        return subject.read(batches)
    except InputError:
        return None


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
