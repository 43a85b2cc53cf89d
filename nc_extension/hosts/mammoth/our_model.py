"""Any of our methods as a Mammoth model. Mammoth runs the loop, but we draw the batches."""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from models.utils.continual_model import ContinualModel
from torch import Tensor, nn

from nc_extension.errors import raise_on_signals
from nc_extension.hosts.mammoth.tasks import test_loader
from nc_extension.methods.trainer import Trainer

STEPS_AT_A_TIME = 100
"""Steps per call of `observe`. After each call, Mammoth waits for the GPU and polls its memory."""


class OurModel(ContinualModel):
    """A Mammoth model that hands every step and task to one of our trainers."""

    NAME = "er_nc"
    COMPATIBILITY: ClassVar = ["class-il", "domain-il", "task-il"]

    def __init__(
        self, net: nn.Module, loss: Any, args: Namespace, dataset: Any, run: Trainer
    ) -> None:
        super().__init__(net, loss, args, None, dataset=dataset)
        self.run = run
        args.start_from = run.task  # Mammoth then skips the finished tasks
        get_data_loaders = dataset.get_data_loaders

        def paced() -> tuple[_Pacer, Any]:
            train, test = get_data_loaders()
            if not run.method.TRAINS:  # Mammoth's own evaluation reads the cached features too
                task = len(dataset.test_loaders) - 1
                test = dataset.test_loaders[task] = test_loader(run.method, task)
            return _Pacer(train.dataset), test

        dataset.get_data_loaders = paced

    def begin_task(self, dataset: Any) -> None:
        raise_on_signals()  # Mammoth has installed its own handlers, which exit with 0
        if self.current_task == self.run.task:
            self.run.begin_task()
            self._task_iteration = self.run.progress.steps_done

    def meta_observe(self, *batch: Tensor, **_: Any) -> float:
        """Skip Mammoth's wrapper, which would trace all these steps to log their variables."""
        return self.observe(*batch)

    def observe(self, inputs: Tensor, labels: Tensor, not_aug_inputs: Tensor) -> float:
        for _ in range(min(STEPS_AT_A_TIME, self.run.steps_left)):
            self.run.take_step()
        self._task_iteration = done = self.run.progress.steps_done
        return float(self.run.progress.losses[done - 1].nan_to_num())  # the run reports a NaN

    def end_task(self, dataset: Any) -> None:
        if self.current_task == self.run.task:
            self.run.end_task()


class CheckpointedModel(ContinualModel):
    """Holds the network of one of our runs, for its checkpoints to be loaded into."""

    NAME, COMPATIBILITY = OurModel.NAME, OurModel.COMPATIBILITY


class _Pacer:
    """A replacement for the training loader, which yields empty batches without end."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        empty = torch.empty(0)
        return itertools.repeat((empty, empty, empty))
