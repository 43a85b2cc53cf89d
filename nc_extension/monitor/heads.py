"""A head's weights, found by what it computes and not by its type."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from nc_extension.measure.device import full_precision
from nc_extension.measure.values import Undefined

NOT_LAST = Undefined("the model's logits are no linear or cosine function of its head's input")
MASKED = -1e3
"""A logit at or below this has been switched off."""
CHECKED_ROWS = 512
TOLERANCE = 1e-3
"""Relative to the spread of the logits."""
HALF_TOLERANCE = 3e-2
"""For a model that computes in half precision."""


@dataclass(frozen=True)
class HeadWeights:
    weight: Tensor | Undefined  # (labels, d); a cosine head's rows have norm 1
    bias: Tensor | None = None
    exact: bool = False
    """They give the model's own probabilities, and not only its ranking of the classes."""


@full_precision()
def head_weights(heads: list[nn.Module], features: Tensor, logits: Tensor) -> HeadWeights:
    """The heads' rows, if they give the model's logits for these (n, d) features, up to a scale."""
    blocks = [block for head in heads for block in _blocks(head, features.shape[1])]
    if not blocks:
        return HeadWeights(NOT_LAST)
    weight = torch.cat([rows.detach() for rows, _ in blocks]).float().cpu()
    biases = [rows.new_zeros(len(rows)) if bias is None else bias for rows, bias in blocks]
    bias = torch.cat(biases).detach().float().cpu()
    has_bias = any(own is not None for _, own in blocks)

    stride, width = max(1, len(features) // CHECKED_ROWS), min(len(weight), logits.shape[1])
    # On the CPU, since each of the checks would wait for a GPU.
    x, logits = features[::stride].cpu().double(), logits[::stride, :width].cpu().double()
    linear = (x @ weight.double().T + bias)[:, :width]
    is_half = any((v == v.to(t)).all() for v in (x, logits) for t in (torch.half, torch.bfloat16))
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    shifted, scaled = (
        partial(differ, logits=logits, tolerance=tolerance)
        for differ in (_differ_by_a_shift, _differ_by_a_scale)
    )
    if shifted(linear):
        exact = _differ_by_a_shift(linear, logits, TOLERANCE)
        return HeadWeights(weight, bias if has_bias else None, exact)
    if not has_bias and scaled((x @ normalize(weight).double().T)[:, :width]):
        return HeadWeights(normalize(weight))
    # In DIL, a KeptHead predicts by several rows for each label, and its weight is their mean.
    mixes = getattr(heads[0], "mixes_rows", False)
    if mixes or scaled(linear) or shifted(linear.sigmoid()):
        return HeadWeights(weight, bias if has_bias else None)
    return HeadWeights(NOT_LAST)


def _blocks(module: nn.Module, width: int) -> list[tuple[Tensor, Tensor | None]]:
    """Each (rows, width) matrix in a module, with its bias."""
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    if isinstance(weight, Tensor) and weight.ndim >= 2 and weight[0].numel() == width:
        return [(weight.flatten(1), bias if isinstance(bias, Tensor) else None)]
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    blocks: list[tuple[Tensor, Tensor | None]] = [(p, None) for p in own if p.shape[1:] == (width,)]
    return blocks + [block for child in module.children() for block in _blocks(child, width)]


def _spread(values: Tensor, live: Tensor) -> Tensor:
    """(n, 1) range of each row's live values."""
    high = values.masked_fill(~live, -torch.inf).amax(1, keepdim=True)
    return (high - values.masked_fill(~live, torch.inf).amin(1, keepdim=True)).clamp(min=0)


def _differ_by_a_shift(scores: Tensor, logits: Tensor, tolerance: float) -> bool:
    live = logits > MASKED
    return bool(_spread(logits - scores, live).max() <= tolerance * _spread(logits, live).max())


def _differ_by_a_scale(scores: Tensor, logits: Tensor, tolerance: float) -> bool:
    """And a shift. Each row may have its own, as when the features are normalised."""
    live = logits > MASKED
    tiny = torch.finfo(scores.dtype).tiny
    scale = _spread(logits, live) / _spread(scores, live).clamp(min=tiny)
    return _differ_by_a_shift(scale * scores, logits, tolerance)
