"""The model that is measured, and how to read it without disturbing its training."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nc_extension.classifiers.predictor import Predictor
from nc_extension.errors import InputError
from nc_extension.inputs.buffers import Stored
from nc_extension.measure.device import send
from nc_extension.measure.values import Undefined
from nc_extension.monitor.layers import find_module, main_blocks, pooled
from nc_extension.monitor.placement import home_of
from nc_extension.nets.undisturbed import (
    check_finite,
    check_logits,
    reading_batch_size,
    undisturbed,
)
from nc_extension.readouts.base import Weights

Batch = tuple[Tensor, Tensor]
"""Inputs as the dataset holds them, and the task to give the model for each."""
KEYWORD_BATCH = 64
"""The batch size for inputs that are not a single tensor."""


@dataclass(frozen=True)
class Reading:
    """The features, logits and inner layers' outputs of some samples."""

    features: Tensor  # (n, d)
    logits: Tensor  # (n, labels)
    layers: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: slice) -> "Reading":
        layers = {name: outputs[rows] for name, outputs in self.layers.items()}
        return Reading(self.features[rows], self.logits[rows], layers)


@dataclass
class Subject:
    """A model that is being measured.

    Its features are the input of the module `head_name` within `net`, in eval mode and float32.
    """

    net: nn.Module
    head_name: str
    preprocess: Callable[[Tensor], Tensor]
    stored: Callable[[], Stored] = lambda: Undefined("what the model has stored is unknown")
    own_classifier: Callable[[Tensor], Tensor] | None = None
    """The model's own classifier, from inputs to logits, if that bypasses its head."""
    call: Callable[[Tensor, Tensor], Any] | None = None
    """A function from inputs and tasks to the model's output, if that isn't `net(inputs)`."""
    task_labels: list[Tensor] | None = None
    """The labels that compete in each task. If they are set, each batch holds one task, and the
    model may return the logits of these labels alone."""
    backbone_name: str = ""
    """The part of `net` whose weights a run saves, and within which layers are named."""
    guard: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A context manager that restores any further state that a forward pass changes."""
    known_layers: dict[str, nn.Module] | None = None
    """The modules that give the requested layers' outputs, if `net` does not hold those layers."""
    predictor: Predictor | None = None
    """What takes the head's place at a task's end, in one of our own networks."""
    precision: torch.dtype = torch.float32
    """The coarsest format that the network is known to compute in."""
    head_call: int = -1
    """Which call of the head takes the features, counted from the end of a forward pass."""
    own_labels: list[Tensor] | None = None
    """The user's numbers for `task_labels`, if those start again in each task."""

    @property
    def backbone(self) -> nn.Module:
        return self.net.get_submodule(self.backbone_name)

    @property
    def heads(self) -> list[nn.Module]:
        """The head modules. They are looked up each time, since some methods replace their head."""
        head = find_module(self.net, self.head_name, "its head")
        return [*head.children()] if isinstance(head, nn.ModuleList | nn.ModuleDict) else [head]

    @property
    def device(self) -> torch.device:
        weights = (p for part in (self.backbone, self.net) for p in part.parameters())
        return next(weights, torch.empty(0)).device

    def layers(self, names: tuple[str, ...]) -> dict[str, nn.Module]:
        """Return the backbone's modules with these names, or its main blocks for `("auto",)`."""
        if names and self.known_layers is not None:
            return self.known_layers
        chosen = main_blocks(self.backbone, self.heads) if names == ("auto",) else names
        return {name: find_module(self.backbone, name, "a layer") for name in chosen}

    def read(
        self,
        batches: Iterable[Batch],
        weights: Weights | None = None,
        *,
        by_own_classifier: bool = False,
        layers: tuple[str, ...] = (),
        n_rows: int | None = None,
        with_logits: bool = True,
    ) -> Reading:
        """Pass the batches through the model, and return their features, logits and `layers`.

        The results are on the CPU, or on the network's device if `n_rows` is given and that many
        rows fit there. `weights` replaces the network's own weights for this call only. With
        `by_own_classifier`, the logits come from the model's own classifier, if it has one. Without
        `with_logits`, they are checked and then dropped, so they have no columns.
        """
        device, heads, modules = self.device, self.heads, self.layers(layers)
        forward: Callable[[Tensor, Tensor], Any] = _Call(self.net, self.call)
        if weights is not None:  # copy them to the network's device and memory layout
            own = {k: v for k, v in self.weights().items() if k in weights}
            given = {f"net.{k}": v.copy_(weights[k]) for k, v in own.items()}
            forward = partial(_call_with, _Call(self.net, self.call), given)
        calls: list[tuple[Any, Any]] = []
        home = torch.device("cpu")
        inner: dict[str, list[Any]] = {}  # a tensor for each batch, or None
        features: list[Tensor] = []
        logits: list[Tensor] = []

        def note_layer(name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
            outputs, batches_done = inner.setdefault(name, []), len(features)
            del outputs[batches_done:]  # a module that runs twice in a pass counts by its last run
            outputs.append(pooled(module, output, len(images)))

        def note_head(_module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            calls.append((next(iter((*args, *kwargs.values())), None), output))

        with self.guard(), undisturbed(self.net, device), ExitStack() as hooks:
            if self.predictor and not with_logits:
                hooks.enter_context(self.predictor.resting())
            for head in heads:
                hooks.enter_context(head.register_forward_hook(note_head, with_kwargs=True))
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_hook(partial(note_layer, name)))
            for images, tasks in batches:
                inputs = self.preprocess(send(images, device))
                calls.clear()
                output = forward(inputs, send(tasks, device))
                taken = self._features(calls, output, len(images))
                heads_own = [y for _, y in calls]
                if by_own_classifier and self.own_classifier:
                    output = self.own_classifier(inputs)
                scores = self._placed(logits_in(output, heads_own, len(images)), heads_own, tasks)
                scores = scores if with_logits else scores.amax(1, keepdim=True)
                newest = [kept for kept in inner.values() if kept[-1] is not None]
                if not features and n_rows is not None:
                    width = sum(x.shape[1] for x in (taken, scores, *(k[-1] for k in newest)))
                    home = home_of(4 * n_rows * width, device)
                for kept in newest:
                    kept[-1] = kept[-1].to(home)
                logits.append(scores.to(home, copy=True))
                features.append(taken.to(home, torch.float32, copy=True))  # not a view of tokens
        all_features, all_logits = torch.cat(features), joined(logits)
        check_finite(all_features)
        check_logits(all_logits)
        reading = Reading(
            all_features, log_of_shares(all_logits) if with_logits else all_logits[:, :0]
        )
        for name in (*inner, *(modules.keys() - inner.keys())):  # in the order that they ran
            parts = [part for part in inner.get(name, []) if part is not None]
            if len(parts) == len(features):
                reading.layers[name] = torch.cat(parts)
            elif layers != ("auto",):
                raise InputError(
                    f"the layer {name!r} gives no output for each sample; remove it from the layers"
                )
        return reading

    def output(self, inputs: Tensor, weights: Weights) -> Any:
        """Call the network once, with these tensors in place of its own. Gradients reach them."""
        device = self.device
        given = {f"net.{name}": value.to(device) for name, value in weights.items()}
        tasks = torch.zeros(len(inputs), dtype=torch.long, device=device)
        prepared = self.preprocess(send(inputs, device))
        return _call_with(_Call(self.net, self.call), given, prepared, tasks)

    def weights(self) -> Weights:
        """Return a copy of the network's present weights, which `read` can use later."""
        named = (*self.net.named_parameters(), *self.net.named_buffers())
        return {name: tensor.detach().clone() for name, tensor in named}

    def fitting(self, weights: Weights) -> Weights | None:
        """Return those of some earlier weights that `read` can use, or None if some are missing.

        Only a head may have gained parameters or grown.
        """
        now = dict((*self.net.named_parameters(), *self.net.named_buffers()))
        fitting = {k: v for k, v in weights.items() if k in now and now[k].shape == v.shape}
        of_heads = {id(weight) for head in self.heads for weight in head.parameters()}
        needed = (name for name, own in self.net.named_parameters() if id(own) not in of_heads)
        return fitting if fitting and all(name in fitting for name in needed) else None

    def batch_size(self, images: Tensor) -> int:
        """Return a batch size whose activations fit a CPU's cache, or that keeps a GPU busy."""
        if not isinstance(images, Tensor):  # tokens, whose number says little of the activations
            return KEYWORD_BATCH
        with undisturbed(self.net, self.device):
            one = self.preprocess(images[:1].to(self.device))
        if not isinstance(one, Tensor):
            return KEYWORD_BATCH
        return reading_batch_size(one.numel(), self.device)

    def _features(self, calls: list[tuple[Any, Any]], output: Any, n: int) -> Tensor:
        taken, scores = calls[max(self.head_call, -len(calls))] if calls else (None, None)
        if all(isinstance(part, Tensor) and part.ndim == 3 for part in (taken, scores)):
            taken = _at_deciding_token(taken, scores, output, n)
        if not isinstance(taken, Tensor) or taken.ndim < 2 or taken.numel() != n * taken.shape[1]:
            raise InputError(
                f"the network does not pass one vector per sample to {self.head_name!r}; "
                "name the module that takes the features"
            )
        return taken.flatten(1)

    def _placed(self, logits: Tensor, of_heads: list[Any], tasks: Tensor) -> Tensor:
        """Place one task's logits among those of all labels, with −inf for the others."""
        if self.task_labels is None:
            return logits
        task = int(tasks[0])
        labels, ends = self.task_labels[task], [int(own.max()) + 1 for own in self.task_labels]
        if self.own_labels is not None:
            logits = self._of_own_head(logits, of_heads, task, ends)
        width = logits.shape[1]
        if width == len(labels):
            placed = logits.new_full((len(logits), max(ends)), -torch.inf)
            return placed.index_copy_(1, send(labels, logits.device), logits)
        if width < ends[task]:
            raise InputError(
                f"the model gives {width} logits where {len(labels)} classes compete; "
                "return one logit for each of those classes, or one for every label"
            )
        return _widened(logits, max(width, *ends))

    def _of_own_head(
        self, logits: Tensor, of_heads: list[Any], task: int, ends: list[int]
    ) -> Tensor:
        """Pick a task's logits where its labels start again, and so index a head of its own."""
        assert self.own_labels is not None and self.task_labels is not None
        own = self.own_labels[task]
        widths = [output.shape[-1] for output in of_heads if isinstance(output, Tensor)]
        if sum(widths) == logits.shape[1] and task < len(widths) and widths[task] >= len(own):
            logits = logits.split(widths, dim=1)[task]  # the heads' outputs stood side by side
        is_one_of_several = len(self.heads) > 1 and logits.shape[1] in widths
        is_of_all_tasks = logits.shape[1] in ends[task:] and not is_one_of_several
        is_renumbered = not torch.equal(own, self.task_labels[task])
        if is_renumbered and not is_of_all_tasks and logits.shape[1] > own.max():
            return logits[:, send(own, logits.device)]
        return logits


class _Call(nn.Module):
    """Any way of calling a network, as a module that `functional_call` can take."""

    def __init__(self, net: nn.Module, call: Callable[[Tensor, Tensor], Any] | None) -> None:
        super().__init__()
        self.net, self._call = net, call or (lambda inputs, _tasks: net(inputs))

    def forward(self, inputs: Tensor, tasks: Tensor) -> Any:
        return self._call(inputs, tasks)


def _call_with(call: _Call, weights: Weights, inputs: Tensor, tasks: Tensor) -> Any:
    return torch.func.functional_call(call, weights, (inputs, tasks))


def _at_deciding_token(tokens: Any, scores: Any, output: Any, n: int) -> Tensor:
    """A decoder scores all (n, T, d) tokens and returns one token's scores. Take that token."""
    if tokens.shape[2] == 1 or tokens.shape[:2] != scores.shape[:2] or len(tokens) != n:
        return tokens
    logits = logits_in(output, [scores], n)
    if logits.shape[1] != scores.shape[2]:
        return tokens
    is_returned = (scores == logits[:, None]).all(2)
    if not is_returned.any(1).all():
        return tokens
    return tokens[torch.arange(n), is_returned.byte().argmax(1)]


def logits_in(output: Any, of_heads: list[Any], n: int) -> Tensor:
    """Extract the (n, classes) logits from a model's output.

    The output may be a tensor, a list with one for each head, or a tuple or mapping that has them.
    """
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else [*output.values()]
    parts = output if isinstance(output, tuple | list) else [output]
    parts = [p for p in parts if isinstance(p, Tensor) and p.ndim == 2 and len(p) == n]
    if len(parts) > 1 and (own := [p for p in parts if any(p is y for y in of_heads)]):
        parts = [torch.cat(own, 1)]
    elif len(parts) > 1 and of_heads:
        parts = [p for p in parts if p.shape == getattr(of_heads[-1], "shape", None)]
    if len(parts) != 1:
        raise InputError(
            "can't tell which of the model's outputs is the (n, classes) logits; give attach a "
            "logits(model, inputs, tasks) function"
        )
    return parts[0].float()


def _widened(logits: Tensor, width: int) -> Tensor:
    missing = width - logits.shape[1]
    return F.pad(logits, (0, missing), value=-torch.inf) if missing else logits


def joined(logits: list[Tensor]) -> Tensor:
    """Join the batches' logits, whose number may depend on the batch's task."""
    if len(logits) == 1:
        return logits[0]
    width = max(batch.shape[1] for batch in logits)
    return torch.cat([_widened(batch, width) for batch in logits])


def log_of_shares(scores: Tensor) -> Tensor:
    """Return logits. If the model ends in a softmax, take the log of its probabilities."""
    live = scores.nan_to_num(neginf=0)
    are_shares = (live >= 0).all() & ((live.sum(1) - 1).abs() < 1e-2).all()  # bf16's rounding
    if scores.is_cpu and not are_shares:  # elsewhere, asking would wait for the device
        return scores
    return torch.where(are_shares, live.log(), scores)
