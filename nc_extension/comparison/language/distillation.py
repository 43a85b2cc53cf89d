"""Repair by distillation: low-rank updates teach a mixture to be each model on that one's text.

Only the updates are trained, so the optimiser needs next to no memory.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint
from tqdm import trange

from nc_extension.comparison.language.corpus import Corpus, Window, cut
from nc_extension.comparison.language.decoder import Decoder, batched
from nc_extension.comparison.language.pair import LanguagePair
from nc_extension.comparison.language.weights import (
    LowRank,
    ModelWeights,
    Updates,
    blocks_of,
    is_linear,
    is_transposed,
)
from nc_extension.comparison.repairs.distillation import pace
from nc_extension.seeds import torch_generator

STEP_TOKENS = 256
"""A step reads about this many old tokens, and as many new ones. Plain text is cut to fit."""
EPOCHS, FEWEST_STEPS, MOST_STEPS = 2, 60, 400
"""Sixty steps win back nearly all that a small model forgot."""
RANK = 16
"""The rank of the updates, if the fine-tuning has no LoRA adapter whose own can be trained."""
RATE = 0.05
"""Adam's rate for a factor, as a share of the size that it needs to make the layer's change."""
NEW_WEIGHT = 3.0
"""The new text counts this much more than the old one, since it may lose only a percent."""


def distil(pair: LanguagePair, old: Corpus, new: Corpus, share: float, seed: int) -> Updates:
    """Return updates for the mixture with this share of the later model."""
    draws = torch_generator(seed, "distillation")
    updates, groups = _trainable(pair, share, draws)
    if not updates:
        return {}
    student = _student(pair, share, updates)
    opening = getattr(student.net.config.get_text_config(), "bos_token_id", None)
    old_windows, new_windows = _short(old.fit, opening), _short(new.fit, opening)
    n_tokens = sum(len(window.tokens) for window in (*old_windows, *new_windows))
    n_steps = min(max(EPOCHS * n_tokens // (2 * STEP_TOKENS), FEWEST_STEPS), MOST_STEPS)

    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(pace, n_steps=n_steps))
    old_batches, new_batches = _endless(old_windows, draws), _endless(new_windows, draws)
    with _computed_again(student):
        for _ in trange(n_steps, unit=" steps", delay=2, leave=False, disable=None):
            optimizer.zero_grad()
            _add_gradient(student, pair.earlier, next(old_batches), 1.0)
            _add_gradient(student, pair.later, next(new_batches), NEW_WEIGHT)
            optimizer.step()
            schedule.step()
    return {name: LowRank(own.down.detach(), own.up.detach()) for name, own in updates.items()}


def _student(pair: LanguagePair, share: float, updates: Updates) -> Decoder:
    """Mix a block's weights only as it runs, which leaves room for the gradients."""
    net = pair.after.net
    blocks = tuple(f"{name}." for name in blocks_of(net))
    in_blocks = {name for name in pair.changed if name.startswith(blocks)}
    lazy = {name for name in in_blocks if not net.get_parameter(name).is_meta}  # not offloaded
    student = Decoder(net, ModelWeights(pair.with_mixed(pair.changed - lazy, share), updates))
    for name in lazy:
        layer, _, tensor = name.rpartition(".")
        mixing = _Mixing(partial(pair.start_of, name), share)
        register_parametrization(student.net.get_submodule(layer), tensor, mixing, unsafe=True)
    return student


class _Mixing(nn.Module):
    def __init__(self, start: Callable[[], Tensor], share: float) -> None:
        super().__init__()
        self.start, self.share = start, share

    def forward(self, end: Tensor) -> Tensor:
        return torch.lerp(self.start(), end, self.share)


@contextmanager
def _computed_again(student: Decoder) -> Iterator[None]:
    """Run each block again in the backward pass, so that one block's activations are held."""
    blocks = blocks_of(student.net).values()
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward  # the cycle would keep the student's weights alive


def _trainable(
    pair: LanguagePair, share: float, draws: torch.Generator
) -> tuple[Updates, list[dict]]:
    """Return the first updates, and the optimiser's groups for them."""
    updates, groups = {}, []
    for name, full_size in (pair.after.weights.updates or _sized_like_changes(pair, draws)).items():
        starting = share if pair.after.weights.updates else 0.0
        down = full_size.down.float().clone().requires_grad_()
        up = (starting * full_size.up.float()).requires_grad_()
        updates[name] = LowRank(down, up)
        for factor, like in ((down, full_size.down), (up, full_size.up)):
            size = float(like.float().square().mean().sqrt())
            groups.append({"params": [factor], "lr": RATE * size})
    return updates, groups


def _sized_like_changes(pair: LanguagePair, draws: torch.Generator) -> Updates:
    """Make a random update for each linear layer that changed, as large as that change."""
    updates = {}
    for name, layer in pair.after.net.named_modules():
        weight = f"{name}.weight"
        if is_linear(layer) and weight in pair.changed and weight not in pair.by_token:
            change = pair.end_of(weight).float() - pair.start_of(weight).float()
            n_outputs, n_inputs = change.T.shape if is_transposed(layer) else change.shape
            down = torch.randn(RANK, n_inputs, generator=draws) / math.sqrt(n_inputs)
            up = torch.full((n_outputs, RANK), float(change.norm()) / math.sqrt(n_outputs * RANK))
            updates[name] = LowRank(down.to(change.device), up.to(change.device))
    return updates


def _short(windows: list[Window], opening: int | None) -> list[Window]:
    """Cut plain text into pieces. An answer is no use without its prompt, so chats stay whole."""
    pieces = []
    for window in windows[: MOST_STEPS * STEP_TOKENS]:
        if window.tokens.is_plain:
            pieces += [
                Window(own, window.document) for own in cut(window.tokens, STEP_TOKENS, opening)
            ]
        else:
            pieces.append(window)
    return pieces


def _endless(windows: list[Window], draws: torch.Generator) -> Iterator[list[Window]]:
    """Yield batches of windows of like length, so that little of a step is padding."""
    while True:
        shuffled = [windows[place] for place in torch.randperm(len(windows), generator=draws)]
        batches = [*batched(sorted(shuffled, key=lambda window: len(window.tokens)), STEP_TOKENS)]
        for place in torch.randperm(len(batches), generator=draws):
            yield batches[place]


def _add_gradient(student: Decoder, teacher: Decoder, batch: list[Window], weight: float) -> None:
    """Add the gradient of the divergence from the teacher's next tokens to the student's."""
    taught = teacher.features(batch)
    with torch.enable_grad():
        features = student.features(batch)
    size = student.logit_tokens
    pieces = zip(features.detach().split(size), taught.split(size), strict=True)
    gradients = [
        _gradient_at(own, student, teacher.logits(target).softmax(1)) for own, target in pieces
    ]
    # Adam ignores the common factor, which keeps float16 from rounding small gradients to 0.
    features.backward(torch.cat(gradients) * (weight * STEP_TOKENS / len(features)))


def _gradient_at(features: Tensor, student: Decoder, shares: Tensor) -> Tensor:
    """At the logits, the divergence's gradient is the student's shares less the teacher's."""
    with torch.enable_grad():
        logits = student.logits(features.requires_grad_())
    errors = logits.detach().softmax(1)
    n_shared = min(errors.shape[1], shares.shape[1])
    errors[:, :n_shared] -= shares[:, :n_shared].to(errors.device)
    return torch.autograd.grad(logits, features, errors)[0]
