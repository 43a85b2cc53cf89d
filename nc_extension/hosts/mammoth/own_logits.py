"""Keeps masked logits out of the mean of a regression loss, such as DER's, in TIL."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

REGRESSIONS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
MEANS = (torch.mean, Tensor.mean)


class OwnLogitMeans(TorchFunctionMode):
    """Within this block, a mean of errors in logits counts only each sample's own task's.

    A masked logit equals its masked target, so its error is zero. Counting those zeros would divide
    the loss by the number of tasks. Errors in logits are known by just that pattern: they have a
    gradient and a column for each output, and each row is zero outside one task.
    """

    def __init__(self, task_of_output: Tensor) -> None:
        super().__init__()
        self._task_of_output = task_of_output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func in REGRESSIONS and options.get("reduction") == "mean":
            errors = func(*args, **options | {"reduction": "none"})
            if (weights := self._weights(errors)) is not None:
                return (errors * weights).mean()
        elif func in MEANS and args:
            errors, *rest = args
            over_rows_only = options.get("dim", rest[0] if rest else None) in (0, -2)
            if not over_rows_only and (weights := self._weights(errors)) is not None:
                return func(errors * weights, *rest, **options)
        return func(*args, **options)

    def _weights(self, errors: Tensor) -> Tensor | None:
        """Return each row's factor that undoes the zeros, or None if these are other values."""
        if errors.ndim != 2 or not errors.requires_grad or not errors.numel():
            return None
        width = errors.shape[1]
        if width > len(self._task_of_output):
            return None
        tasks = self._task_of_output[:width].to(errors.device)
        is_own = tasks == tasks[errors.detach().abs().argmax(1), None]
        if errors.detach()[~is_own].any():
            return None
        return width / is_own.sum(1, keepdim=True)
