"""Repair by distillation: one model learns to be `before` on old inputs and `after` on new ones."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss
from tqdm import trange

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.pair import Blend, ModelPair, differ
from nc_extension.comparison.repairs.tracing import Trace, trace
from nc_extension.comparison.repairs.variations import varied
from nc_extension.inputs.model_inputs import AnyInputs
from nc_extension.methods.optimizer import CAN_FUSE
from nc_extension.nets.undisturbed import undisturbed
from nc_extension.readouts.base import Weights
from nc_extension.seeds import torch_generator

BATCH = 16
"""A step takes this many old samples, and as many new ones."""
EPOCHS, FEWEST_STEPS, MOST_STEPS = 15, 100, 4000
"""More steps go on helping. In float32, an epoch costs about one evaluation of both models."""
RATE = 0.05
"""Adam's rate for a tensor, as a share of the root mean square of its change. So it suits mild and
harsh fine-tunings alike, and a tensor that was frozen stays as it is."""
WARM_UP = 0.1
"""The rate rises in this share of the steps, and then falls to 0."""
NEW_WEIGHT = 4.0
"""The new task counts this much more than the old one, since it may lose only a point."""


def distil(pair: ModelPair, old: Examples, new: Examples, start: Blend, seed: int) -> Blend:
    """Train the tensors that the fine-tuning changed, from `start`, on the fitting splits."""
    changes, weights = _changes(pair), start.body | start.head
    if not changes:
        return start
    trained = {name: weights[name].float().clone().requires_grad_() for name in changes}
    groups = [{"params": [trained[name]], "lr": RATE * size} for name, size in changes.items()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=CAN_FUSE)
    n_steps = EPOCHS * (len(old.fit) + len(new.fit)) // (2 * BATCH)
    n_steps = min(max(n_steps, FEWEST_STEPS), MOST_STEPS)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: pace(step, n_steps))
    draws = torch_generator(seed, "distillation")
    old_batches, new_batches = _endless(old, draws), _endless(new, draws)
    before, after = pair.before, pair.after

    with (
        undisturbed(before.net, before.subject.device),
        undisturbed(after.net, after.subject.device),
    ):
        for _ in trange(n_steps, unit=" steps", delay=2, leave=False, disable=None):
            old_inputs, new_inputs = next(old_batches), next(new_batches)
            old_target, new_target = trace(before, old_inputs, {}), trace(after, new_inputs, {})
            optimizer.zero_grad()
            with torch.enable_grad():
                student = _with(start, trained)
                on_old = trace(pair.old_reader, old_inputs, pair.old_weights(student))
                on_new = trace(after, new_inputs, student.body | student.head)
                old_loss = _distance(on_old, old_target, pair.places).to(after.subject.device)
                (old_loss + NEW_WEIGHT * _distance(on_new, new_target, None)).backward()
            optimizer.step()
            schedule.step()
    return _with(start, {name: value.detach() for name, value in trained.items()})


def _changes(pair: ModelPair) -> dict[str, float]:
    """Return the root mean square of each parameter's change, for those that changed."""
    earlier, later = (blend.body | blend.head for blend in (pair.earlier, pair.later))
    return {
        name: float((later[name].float() - earlier[name].float()).square().mean().sqrt())
        for name, _ in pair.after.net.named_parameters()
        if differ(earlier[name], later[name])
    }


def pace(step: int, n_steps: int) -> float:
    return min((step + 1) / (WARM_UP * n_steps), (n_steps - step) / ((1 - WARM_UP) * n_steps))


def _endless(examples: Examples, draws: torch.Generator) -> Iterator[AnyInputs]:
    while True:
        order = torch.randperm(len(examples.fit), generator=draws)
        for inputs in examples.batches(examples.fit[order], BATCH):
            yield varied(inputs, draws)


def _with(blend: Blend, trained: Weights) -> Blend:
    """Put the trained tensors into the blend, in the precision of those that they replace."""
    body, head = (
        {name: trained.get(name, value).to(value) for name, value in part.items()}
        for part in (blend.body, blend.head)
    )
    return replace(blend, body=body, head=head)


def _distance(student: Trace, teacher: Trace, places: Tensor | None) -> Tensor:
    """Add the cross-entropy of the outputs to the relative squared error of the features.

    `places` has the student's output for each of the teacher's, if those differ.
    """
    device = student.logits.device
    shares, features = teacher.logits.softmax(1).to(device), teacher.features.to(device)
    if places is not None:
        shares = torch.zeros_like(student.logits).index_copy_(1, places.to(device), shares)
    error = mse_loss(student.features, features) / features.var().clamp(min=1e-12)
    return cross_entropy(student.logits, shares) + error
