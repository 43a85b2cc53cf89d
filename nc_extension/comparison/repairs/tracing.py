"""One fast forward pass with other weights, through which gradients can flow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.comparison.reader import Reader
from nc_extension.inputs.model_inputs import AnyInputs
from nc_extension.monitor.subject import log_of_shares, logits_in
from nc_extension.nets.device import has_bfloat16
from nc_extension.readouts.base import Weights

FEWEST_FOR_BFLOAT16 = 1_000_000
"""A model with fewer weights than this gains no time from bfloat16."""


@dataclass(frozen=True)
class Trace:
    """What a model computes for one batch."""

    logits: Tensor
    features: Tensor


def trace(reader: Reader, inputs: AnyInputs, weights: Weights) -> Trace:
    """Run the reader's model, with `weights` in place of those of its own that they name."""
    taken: list[Tensor] = []
    of_heads: list[Any] = []

    def note_head(_module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        taken.append(next(iter((*args, *kwargs.values()))))
        of_heads.append(output)

    with _fast(reader), ExitStack() as hooks:
        for head in reader.subject.heads:
            hooks.enter_context(head.register_forward_hook(note_head, with_kwargs=True))
        output = reader.subject.output(inputs, weights)
    scores = logits_in(output, of_heads, len(inputs))
    logits = log_of_shares(scores + 1e-30).clamp(min=-1e4)  # log 0 and −inf have no gradient
    return Trace(logits, taken[-1].float())


@contextmanager
def _fast(reader: Reader) -> Iterator[None]:
    """Compute in bfloat16 where that is fast. No score is ever computed in it."""
    device, size = reader.subject.device, sum(p.numel() for p in reader.net.parameters())
    with ExitStack() as stack:
        if size >= FEWEST_FOR_BFLOAT16 and has_bfloat16(device):
            # Within `undisturbed`, a cache would keep the weights of the first step.
            stack.enter_context(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
            if device.type == "cpu":  # where the fused attention has a slow bfloat16 gradient
                from torch.nn.attention import SDPBackend, sdpa_kernel

                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield
