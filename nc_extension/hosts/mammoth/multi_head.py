"""Runs TIL with a Mammoth model that knows nothing of tasks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from nc_extension.errors import InputError
from nc_extension.hosts.mammoth.own_logits import OwnLogitMeans
from nc_extension.inputs.model_storage import Storage
from nc_extension.inputs.stream import Stream
from nc_extension.monitor.subject import Subject
from nc_extension.nets.heads import TaskMask


class MultiHead:
    """Masks a model's logits, so that each sample trains only its own task's outputs.

    A label determines its task, so the model's `loss` is restricted to that task's logits. That
    isn't enough for a model that computes its own loss or stores logits. There the head itself is
    masked, and each row of a batch is recognised as a new sample or as one drawn from a buffer.
    """

    def __init__(self, model: Any, stream: Stream, storage: Storage, device: torch.device) -> None:
        task_of_output = torch.zeros(stream.n_outputs, dtype=torch.long)
        task_of_output[stream.train.labels] = stream.train.tasks
        self._mask = TaskMask(task_of_output.to(device))
        self._name, self._storage, self._uses_loss = model.NAME, storage, False
        self._buffers: list[Any] = []
        self._loss = model.loss
        vars(model)["loss"] = self._masked_loss

    def begin(self, subject: Subject, task: int, *, head_is_last: bool) -> None:
        """Prepare a task, after the model's `begin_task`, which may add a head or a buffer."""
        self._weights = [p for head in subject.heads for p in head.parameters()]
        if head_is_last:  # otherwise its outputs are not the logits
            self._mask.follow(subject.backbone, subject.heads)
        self._buffers = self._storage.buffers()
        for buffer in self._buffers:
            if hasattr(buffer, "attributes") and "get_data" not in vars(buffer):
                buffer.get_data = self._announcing(buffer, buffer.get_data)
        stored = self._storage.stored(task) if task else torch.empty(0)
        self._default = task if isinstance(stored, Tensor) and not len(stored) else None

    @contextmanager
    def step(self, inputs: Tensor, labels: Tensor) -> Iterator[None]:
        """Mask the head during a step if needed, and refuse a model whose loss escapes the mask."""
        mask = self._mask
        if self._uses_loss and not any(hasattr(buffer, "logits") for buffer in self._buffers):
            yield
            return
        before = [] if self._uses_loss else [p.detach().clone() for p in self._weights]
        with mask.active(self._default), OwnLogitMeans(mask.task_of_output):
            mask.announce(inputs, mask.task_of_output[labels])
            yield
        if self._uses_loss:
            return
        if mask.missed():
            self._refuse("on rows whose task can't be known")
        if not mask.ran() and not all(map(torch.equal, before, self._weights)):
            self._refuse("on logits that its head doesn't return")

    @contextmanager
    def ending(self, task: int) -> Iterator[None]:
        """Mask the head while a task ends, since some models then store its samples' logits."""
        with self._mask.active(default=task, without_gradients=True):
            yield

    def _refuse(self, where: str) -> NoReturn:
        raise InputError(
            f"{self._name} can't run til: it computes its own loss {where}; use --scenario cil"
        )

    def _masked_loss(self, logits: Tensor, labels: Tensor, *more: Any, **options: Any) -> Tensor:
        if logits.ndim == 2 and labels.ndim == 1 and not labels.is_floating_point():
            self._uses_loss = True
            logits = self._mask.masked(logits, self._mask.task_of_output[labels])
        return self._loss(logits, labels, *more, **options)

    def _announcing(self, buffer: Any, get_data: Callable[..., Any]) -> Callable[..., Any]:
        def announcing(*arguments: Any, **options: Any) -> Any:
            drawn = get_data(*arguments, **options)
            names = [name for name in buffer.attributes if hasattr(buffer, name)]
            fields = dict(zip(names[::-1], drawn[::-1], strict=False))  # indices may come first
            to_task = self._mask.task_of_output
            if "labels" in fields:
                tasks = to_task[fields["labels"].to(to_task.device)]
            elif "task_labels" in fields:
                tasks = fields["task_labels"]
            elif "logits" in fields:  # they are masked, so the largest is in their own task
                tasks = to_task[fields["logits"].argmax(1).to(to_task.device)]
            else:
                return drawn
            self._mask.announce(fields["examples"], tasks)
            return drawn

        return announcing
