"""Finds a head's weights from what the head computes, whatever its type."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from nc_extension.measure.device import full_precision
from nc_extension.measure.precision import HALF
from nc_extension.measure.snapshot import MILD_MASK, OfFeatures
from nc_extension.measure.values import Undefined
from nc_extension.monitor.subject import Reading, logits_in
from nc_extension.nets.undisturbed import undisturbed

NOT_LAST = Undefined("the model's logits are not a linear or cosine function of its head's input")
HEAD_PER_DOMAIN = Undefined("each domain has its own head, so a class has no single row of weights")
MASKED = -1e3
"""A logit at or below this value counts as masked."""
CHECKED_ROWS = 512
TOLERANCE = 1e-3
"""The error that is allowed in the logits, relative to their spread."""
HALF_TOLERANCE = 3e-2
"""The tolerance for a model that computes in half precision."""
REACH = 64
"""The length of the axis vectors that are fed to a head. Long ones reduce the rounding error."""
Block = tuple[Tensor, Tensor | None]
"""A (rows, d) weight matrix and its bias."""


@dataclass(frozen=True)
class HeadWeights:
    """A head's weight and bias, or the reason why it has no weight."""

    weight: Tensor | Undefined  # (labels, d); a cosine head's rows have norm 1
    bias: Tensor | None = None
    exact: bool = False
    """Whether they give the model's probabilities, and not only its ranking of the classes."""


@full_precision()
def head_weights(heads: list[nn.Module], features: Tensor, logits: Tensor) -> HeadWeights:
    """Return the heads' weights, if they map these (n, d) features to the logits up to a scale."""
    stride, d = max(1, len(features) // CHECKED_ROWS), features.shape[1]
    # Work on the CPU, since on a GPU each of the checks would wait for the device.
    x, logits = features[::stride].cpu().double(), _masks_marked(logits[::stride].cpu().double())
    stored = _if_they_fit([block for head in heads for block in _blocks(head, d)], x, logits)
    if stored.exact or all(map(_is_plain, heads)):
        return stored
    applied = _if_they_fit(_applied_maps(heads, x), x, logits)
    return stored if applied.weight is NOT_LAST else applied


def applied_to_features(heads: list[nn.Module], reading: Reading) -> OfFeatures | None:
    """Return a function that runs the heads alone, if that gives this reading's logits."""

    def logits(features: Tensor) -> Tensor:
        return torch.cat([_run(head, features) for head in heads], dim=1).to(features.device)

    try:
        found = logits(reading.features)
    except Exception:  # it takes further arguments, or another shape
        return None
    is_alike = found.shape == reading.logits.shape and found.allclose(reading.logits, atol=1e-5)
    return logits if is_alike else None


def _masks_marked(logits: Tensor) -> Tensor:
    """Set a milder mask, such as −100, to −inf. It shows as the same minimum in every row."""
    lowest = logits.masked_fill(logits <= MASKED, torch.inf).amin(1)
    is_mask = len(lowest) > 1 and lowest[0] <= MILD_MASK and bool((lowest == lowest[0]).all())
    return logits.masked_fill(logits == lowest[0], -torch.inf) if is_mask else logits


def _joined(blocks: list[Block]) -> HeadWeights:
    weight = torch.cat([rows.detach() for rows, _ in blocks]).float().cpu()
    if all(bias is None for _, bias in blocks):
        return HeadWeights(weight)
    biases = [rows.new_zeros(len(rows)) if bias is None else bias for rows, bias in blocks]
    return HeadWeights(weight, torch.cat(biases).detach().float().cpu())


def _if_they_fit(blocks: list[Block], x: Tensor, logits: Tensor) -> HeadWeights:
    if not blocks:
        return HeadWeights(NOT_LAST)
    head = _joined(blocks)
    weight = cast(Tensor, head.weight)
    bias = weight.new_zeros(len(weight)) if head.bias is None else head.bias
    width = min(len(weight), logits.shape[1])
    logits = logits[:, :width]
    linear = (x @ weight.double().T + bias)[:, :width]
    is_half = any((v == v.to(t)).all() for v in (x, logits) for t in HALF)
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    shifted = partial(_differ_by_a_shift, logits=logits, tolerance=tolerance)
    scaled = partial(_differ_by_a_scale, logits=logits, tolerance=tolerance, lengths=x.norm(dim=1))
    if shifted(linear):
        return replace(head, exact=_differ_by_a_shift(linear, logits, TOLERANCE))
    if head.bias is None and scaled((x @ normalize(weight).double().T)[:, :width]):
        return HeadWeights(normalize(weight))
    return head if scaled(linear) or shifted(linear.sigmoid()) else HeadWeights(NOT_LAST)


def _is_plain(head: nn.Module) -> bool:
    """Return whether the head applies only its stored weights. A hook may add an adapter."""
    return type(head) is nn.Linear and not head._forward_hooks and "forward" not in vars(head)


def _applied_maps(heads: list[nn.Module], x: Tensor) -> list[Block]:
    """Find the affine map that each head applies, such as a base weight plus a LoRA update.

    A head is run on 0 and on each axis. The list is empty unless every head is affine on `x`.
    """
    blocks: list[Block] = []
    for head in heads:
        try:
            found = _outputs(head, x)
            bias = _outputs(head, torch.zeros(2, x.shape[1]))[0]
            axes = (
                one_hot(ids, x.shape[1]) for ids in torch.arange(x.shape[1]).split(CHECKED_ROWS)
            )
            weight = torch.cat([_outputs(head, REACH * own) - bias for own in axes]).T / REACH
        except Exception:  # it takes further arguments, or another shape
            return []
        is_half = any(part.dtype in HALF for part in head.parameters())
        allowed = (HALF_TOLERANCE if is_half else TOLERANCE) * _spread(found, found > MASKED).max()
        if not (x @ weight.T + bias - found).abs().max() <= allowed:
            return []
        blocks.append((weight, bias if bias.any() else None))
    return blocks


def _outputs(head: nn.Module, x: Tensor) -> Tensor:
    return _run(head, x).cpu().double().clamp(min=10 * MASKED)


def _run(head: nn.Module, x: Tensor) -> Tensor:
    like = next(head.parameters(), torch.empty(0))
    with torch.inference_mode(False), undisturbed(head, like.device):
        return logits_in(head(x.to(like)), [], len(x))


def _blocks(module: nn.Module, width: int) -> list[Block]:
    """Return each (rows, width) matrix in a module, with its bias."""
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    if isinstance(weight, Tensor) and weight.ndim >= 2 and weight[0].numel() == width:
        return [(weight.flatten(1), bias if isinstance(bias, Tensor) else None)]
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    blocks: list[Block] = [(p, None) for p in own if p.shape[1:] == (width,)]
    return blocks + [block for child in module.children() for block in _blocks(child, width)]


def _spread(values: Tensor, live: Tensor) -> Tensor:
    """Return the range of each row's unmasked values, as (n, 1)."""
    high = values.masked_fill(~live, -torch.inf).amax(1, keepdim=True)
    return (high - values.masked_fill(~live, torch.inf).amin(1, keepdim=True)).clamp(min=0)


def _differ_by_a_shift(scores: Tensor, logits: Tensor, tolerance: float) -> bool:
    live = logits > MASKED
    return bool(_spread(logits - scores, live).max() <= tolerance * _spread(logits, live).max())


def _differ_by_a_scale(scores: Tensor, logits: Tensor, tolerance: float, lengths: Tensor) -> bool:
    """Return whether the scores equal the logits up to a scale and a shift.

    Each row may have its own scale, as it does when the features are normalised. But any two
    logits fit some scale and shift. So with two classes, the scale must be one constant, or one
    constant divided by the `lengths` of the features.
    """
    live = logits > MASKED
    tiny = torch.finfo(scores.dtype).tiny
    if live.sum(1).max() > 2:
        scale = _spread(logits, live) / _spread(scores, live).clamp(min=tiny)
        return _differ_by_a_shift(scale * scores, logits, tolerance)
    for candidate in (scores, scores / lengths[:, None].clamp(min=tiny)):
        scale = _spread(logits, live).sum() / _spread(candidate, live).sum().clamp(min=tiny)
        if _differ_by_a_shift(scale * candidate, logits, tolerance):
            return True
    return False
