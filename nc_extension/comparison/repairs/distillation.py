"""Repair by distillation: one model learns to be `before` on old inputs and `after` on new ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from tqdm import trange

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.pair import Blend, Pair, differ
from nc_extension.comparison.reader import Reader
from nc_extension.comparison.repairs.variations import varied
from nc_extension.inputs.model_inputs import AnyInputs
from nc_extension.monitor.subject import log_of_shares, logits_in
from nc_extension.nets.device import has_bfloat16
from nc_extension.nets.undisturbed import undisturbed
from nc_extension.readouts.base import Weights
from nc_extension.seeds import torch_generator

BATCH = 16
STEPS = 100
FEWEST_STEPS = 100
RATE = 0.03
WARM_UP = 0.1
DENSE, DENSE_NEW, FEAT, NEW, T, KL = 1, 1, 1, 1, 1, 1
VARY = 1
SH = 0
ROWS = 0
VEC = 0
MUON = 0
HALF = True
BETAS = (0.9, 0.99)


@dataclass(frozen=True)
class Trace:
    """What a model computes for one batch."""

    logits: Tensor
    inner: dict[str, Tensor]
    """The output of each block at every position, and under "" the input of the head."""


def distil(pair: Pair, old: Examples, new: Examples, start: Blend, seed: int) -> Blend:
    """Train the tensors that the fine-tuning changed, from `start`, on the fitting splits."""
    weights = start.body | start.head
    changes = _changes(pair)
    trained = {name: weights[name].float().clone().requires_grad_() for name in changes}
    changes = {k: max(v, VEC) if weights[k].ndim == 1 else v for k, v in changes.items()}
    groups = [{"params": [trained[name]], "lr": RATE * size} for name, size in changes.items()]
    e_, l_ = (b.body | b.head for b in (pair.earlier, pair.later))
    delta = {k: (l_[k] - e_[k]).float() for k in trained if SH}
    sh = {k: [torch.zeros(s, requires_grad=True) for s in ([(), (len(d), *[1] * (d.ndim - 1)), (1, d.shape[1], *[1] * (d.ndim - 2))] if d.ndim > 1 and ROWS and "emb" not in k else [()])] for k, d in delta.items()}
    if SH:
        groups.append({"params": [v[0] for v in sh.values()], "lr": SH})
        if ROWS:
            groups.append({"params": [x for v in sh.values() for x in v[1:]], "lr": ROWS})
    optimizer = torch.optim.Adam(groups, betas=BETAS, fused=True)
    n_steps = STEPS
    momenta = {}
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _pace(step, n_steps))
    draws = torch_generator(seed, "distillation")
    old_batches, new_batches = _endless(old, draws), _endless(new, draws)
    before, after = pair.before, pair.after

    def student() -> Blend:
        now = weights | {name: (torch.addcmul(value, sum(sh[name]), delta[name]) if SH else value).to(weights[name]) for name, value in trained.items()}
        return Blend(_only(now, start.body), _only(now, start.head), start.old_head)

    with _evaluating(before), _evaluating(after):
        for _ in trange(n_steps, unit=" steps", delay=2, leave=False, disable=None):
            old_inputs, new_inputs = next(old_batches), next(new_batches)
            old_target, new_target = _trace(before, old_inputs, {}), _trace(after, new_inputs, {})
            optimizer.zero_grad()
            with torch.enable_grad():
                on_old = _trace(pair.old_reader, old_inputs, pair.old_weights(student()))
                _distance(on_old, old_target, pair.places, DENSE).backward()
                blend = student()
                on_new = _trace(after, new_inputs, blend.body | blend.head)
                (NEW * _distance(on_new, new_target, None, DENSE_NEW)).backward()
            if MUON:
                for k, p in trained.items():
                    if p.grad is not None and p.ndim > 1 and "emb" not in k and k not in start.head:
                        m = momenta[k] = momenta.get(k, 0) * 0.9 + p.grad
                        x = (p.grad + 0.9 * m).flatten(1).bfloat16()
                        tall = x.shape[0] > x.shape[1]
                        x = x.T if tall else x
                        x = x / (x.norm() + 1e-12)
                        for _ in range(MUON):
                            g = x @ x.T
                            x = 3.4445 * x + (-4.775 * g + 2.0315 * g @ g) @ x
                        x = (x.T if tall else x).float()
                        x = x / (x.square().mean().sqrt() + 1e-12)
                        p.sub_(x.reshape(p.shape), alpha=0.3 * RATE * changes[k] * _pace(schedule.last_epoch, n_steps))
                        p.grad = None
            optimizer.step()
            schedule.step()
        trained = {name: value.detach() for name, value in trained.items()}
        return student()


def _changes(pair: Pair) -> dict[str, float]:
    """Return the root mean square of each parameter's change, for those that changed."""
    earlier, later = (blend.body | blend.head for blend in (pair.earlier, pair.later))
    return {
        name: float((later[name].float() - earlier[name].float()).square().mean().sqrt())
        for name, _ in pair.after.net.named_parameters()
        if differ(earlier[name], later[name])
    }


def _pace(step: int, n_steps: int) -> float:
    """Return the share of the full rate, which rises in a straight line and then falls to 0."""
    return min((step + 1) / (WARM_UP * n_steps), (n_steps - step) / ((1 - WARM_UP) * n_steps))


def _endless(examples: Examples, draws: torch.Generator) -> Iterator[AnyInputs]:
    while True:
        order = torch.randperm(len(examples.fit), generator=draws)
        for inputs in examples.batches(examples.fit[order], BATCH):
            yield varied(inputs, draws) if torch.rand(1, generator=draws) < VARY else inputs


def _only(weights: Weights, names: Weights) -> Weights:
    return {name: weights[name] for name in names}


def _evaluating(reader: Reader) -> Any:
    return undisturbed(reader.net, reader.subject.device)


@contextmanager
def _fast(device: torch.device) -> Iterator[None]:
    """Compute in bfloat16 where that is fast. The weights and all scores stay as precise as before."""
    with ExitStack() as stack:
        if has_bfloat16(device) and HALF:
            # A cache would keep the weights of the first step.
            stack.enter_context(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
            if device.type == "cpu":  # where the fused attention has a slow bfloat16 gradient
                from torch.nn.attention import SDPBackend, sdpa_kernel

                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def _trace(reader: Reader, inputs: AnyInputs, weights: Weights) -> Trace:
    subject = reader.subject
    inner: dict[str, Any] = {}
    of_heads: list[Any] = []
    names = {module: name for name, module in subject.layers(("auto",)).items()}

    def note_block(module: nn.Module, _inputs: Any, output: Any) -> None:
        inner[names[module]] = output[0] if isinstance(output, tuple | list) else output

    def note_head(_module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        inner[""] = next(iter((*args, *kwargs.values())))
        of_heads.append(output)

    with _fast(subject.device), ExitStack() as hooks:
        for block in names:
            hooks.enter_context(block.register_forward_hook(note_block))
        for head in subject.heads:
            hooks.enter_context(head.register_forward_hook(note_head, with_kwargs=True))
        output = subject.output(inputs, weights)
    scores = logits_in(output, of_heads, len(inputs))
    logits = log_of_shares(scores + 1e-30).clamp(min=-1e4)  # log 0 and −inf have no gradient
    return Trace(logits, {k: v.float() for k, v in inner.items() if isinstance(v, Tensor)})


def _distance(student: Trace, teacher: Trace, places: Tensor | None, dense: float) -> Tensor:
    device = student.logits.device
    shares = (teacher.logits.to(device) / T).softmax(1)
    if places is not None:
        shares = torch.zeros_like(student.logits).index_copy_(1, places.to(device), shares)
    errors = {
        name: mse_loss(own, teacher.inner[name].to(device)) / (teacher.inner[name].var() + 1e-12)
        for name, own in student.inner.items()
    }
    features = errors.pop("")
    return (
        KL * T * T * cross_entropy(student.logits / T, shares)
        + FEAT * features
        + dense * sum(errors.values()) / max(len(errors), 1)
    )
