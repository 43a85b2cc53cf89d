"""Initialises a task's head rows, and restricts each sample to its own task's rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from nc_extension import seeds


@torch.no_grad()
def start_head(head: nn.Linear, rows: slice, seed: int, *, norm_matched: bool) -> None:
    """Initialise the head's `rows` again, as `nn.Linear` would.

    This removes any change that they underwent during earlier tasks. With `norm_matched`, each is
    then scaled to the mean norm of the earlier rows.
    """
    generator = seeds.torch_generator(seed, "head", rows.start)
    bound = head.in_features**-0.5
    drawn = torch.empty(rows.stop - rows.start, head.in_features + 1)
    drawn = drawn.uniform_(-bound, bound, generator=generator).to(head.weight)
    weight, bias = drawn[:, :-1], drawn[:, -1]
    if norm_matched and rows.start > 0:
        weight *= head.weight[: rows.start].norm(dim=1).mean() / weight.norm(dim=1, keepdim=True)
    head.weight[rows] = weight
    if head.bias is not None:
        head.bias[rows] = bias


class TaskMask:
    """Makes a single head multi-head, for training code that knows nothing of tasks.

    While it is active, call `announce` with each batch of inputs and its tasks. Those rows are then
    recognised in any forward pass, however they were joined or reordered, and their logits for
    other tasks are set to `FILL`.
    """

    FILL = -1e4
    """The value of a masked logit. It is finite, since some methods subtract logits."""

    def __init__(self, task_of_output: Tensor) -> None:
        self.task_of_output = task_of_output
        self._known: list[tuple[Tensor, Tensor]] | None = None
        self._inputs: Tensor | None = None
        self._missed: list[Tensor] = []
        self._followed: WeakSet[nn.Module] = WeakSet()

    def follow(self, net: nn.Module, heads: list[nn.Module]) -> None:
        """Add the hooks that record the network's inputs and mask its heads' logits."""
        # Closures, not methods: a deep copy of the network then follows this same mask.
        if net not in self._followed:
            net.register_forward_pre_hook(lambda _net, inputs: self._note(*inputs[:1]))
        for head in heads:
            if head not in self._followed:
                head.register_forward_hook(lambda _head, _inputs, logits: self._on_logits(logits))
        self._followed.update([net, *heads])

    @contextmanager
    def active(self, default: int | None, *, without_gradients: bool = False) -> Iterator[None]:
        """Mask the logits of every forward pass within this block.

        Rows that weren't announced belong to the `default` task, or stay unmasked if that is None.
        With `without_gradients`, the default applies only to passes that compute no gradients.
        """
        self._known, self._missed = [], []
        self._default, self._without_gradients = default, without_gradients
        try:
            yield
        finally:
            self._known = self._inputs = None

    def announce(self, inputs: Tensor, tasks: Tensor) -> None:
        """Record the task of each input, if the mask is active."""
        if self._known is not None:
            device = self.task_of_output.device
            self._known.append((_fingerprints(inputs.to(device)), tasks.to(device).long()))

    def ran(self) -> bool:
        """Tell whether a head has given logits since the mask last became active."""
        return bool(self._missed)

    def missed(self) -> bool:
        """Tell whether a row was left unmasked because its task was unknown."""
        return any(rows.any() for rows in self._missed)

    def masked(self, logits: Tensor, tasks: Tensor) -> Tensor:
        """Return the logits with those of other tasks masked. A task of −1 keeps every logit."""
        if logits.shape[1] > len(self.task_of_output):
            return logits
        others = self.task_of_output[: logits.shape[1]] != tasks[:, None]
        return logits.masked_fill(others & (tasks[:, None] >= 0), self.FILL)

    def _note(self, inputs: Tensor | None = None) -> None:
        self._inputs = None if self._known is None else inputs

    def _on_logits(self, logits: Any) -> Any:
        if self._known is None or not isinstance(logits, Tensor):
            return logits
        no_default = self._default is None or (self._without_gradients and torch.is_grad_enabled())
        tasks = self.task_of_output.new_full(
            (len(logits),), -1 if no_default else self._default or 0
        )
        if self._known and self._inputs is not None and len(self._inputs) == len(logits):
            prints, own = (torch.cat(parts) for parts in zip(*self._known, strict=True))
            found, at = (_fingerprints(self._inputs)[:, None] == prints).max(1)
            tasks = torch.where(found, own[at], tasks)
        self._missed.append(tasks < 0)
        return self.masked(logits, tasks)


def _fingerprints(inputs: Tensor) -> Tensor:
    """Hash the bits of each row. Integer sums make a hash independent of the rest of the batch."""
    bits = inputs.detach().float().flatten(1).contiguous().view(torch.int32).long()
    places = torch.arange(1, bits.shape[1] + 1, device=bits.device)
    return (bits * (places**3 % 65_521 * places + 1)).sum(1)
