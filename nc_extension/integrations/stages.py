"""A run whose tasks may each be trained in several stages, such as a warm-up and the rest."""

from collections import Counter
from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import ConcatDataset

from nc_extension.errors import InputError
from nc_extension.inputs.buffers import GivenBuffer
from nc_extension.integrations.toolbox_run import ToolboxRun, plain_values
from nc_extension.store.checkpoint import Checkpoint
from nc_extension.store.stored import read_config

_ONLY_FOR_SPEED = ("foreach", "fused", "capturable")


class StagedRun(ToolboxRun):
    """A run in which a stage is one call of the toolbox's `train`.

    Nothing says whether a stage is its task's last. So the task is measured after every stage, and
    that measurement is taken back if another stage of the same task begins.
    """

    def __init__(self, run_dir: str | Path, options: Mapping[str, Any]) -> None:
        super().__init__(run_dir, options)
        self._before_end: Checkpoint | None = None
        """The run as it was before its latest task was measured."""
        self._datasets: list[Any] = []

    @property
    def _takes_stages(self) -> bool:
        return not self.is_over or self._before_end is not None

    def _begin_stage(self, task: int, replayed: Any, hyperparameters: dict[str, Any]) -> Any:
        """Note a stage, and return all that its task has replayed so far, as one dataset.

        `replayed` is a dataset that holds this stage's earlier samples, or None if it is unknown.
        """
        assert self.monitor is not None
        if self._before_end is not None and task == self.monitor.task - 1:
            self._take_back()
        elif self._before_end is not None and task == self.monitor.task:
            self._datasets, self._before_end = [], None
        elif task != self.monitor.task:
            raise InputError(
                f"task {task} is being trained, but task {self.monitor.task} comes next; train the "
                "tasks in their order, or give start_task to continue a run"
            )
        if self.monitor._writes:
            self._record(task, hyperparameters)
        self._datasets.append(replayed)
        if any(dataset is None for dataset in self._datasets):
            return None
        return ConcatDataset({id(dataset): dataset for dataset in self._datasets}.values())

    def _end_stage(self, model: nn.Module, buffer: GivenBuffer) -> None:
        if self.monitor is None or self.is_over:
            return
        with self.failing_alone():
            recorder = self.monitor._recorder
            bookmark = recorder.bookmark() if self.monitor._writes else Checkpoint({}, {})
            self.end_task(model, buffer)
            self._before_end = None if self.has_failed else bookmark

    def close(self, error: BaseException | None = None) -> None:
        """Close the run folder. No later training is measured."""
        self._before_end = None
        super().close(error)

    def _take_back(self) -> None:
        assert self.monitor is not None and self._before_end is not None
        if self.monitor._writes:
            self.monitor._recorder.go_back_to(self._before_end)
        if self.is_over:
            self._cleanup.push(self.monitor)
        self.is_over = False
        self.monitor.__enter__()
        self._before_end = None

    def _record(self, task: int, hyperparameters: dict[str, Any]) -> None:
        """Add a stage to config.json, and make the tags describe all of the stages."""
        stages = read_config(self.path).get("stages", [])
        if not self._datasets:  # an unfinished attempt may have got further
            stages = [stage for stage in stages if stage["task"] < task]
        stages.append({"task": task, "hyperparameters": hyperparameters})
        self.set_further_tags(_tags_of(stages), stages=stages)


def _tags_of(stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Give each hyperparameter its value, or a list of every stage's value if those differ."""
    each = [stage["hyperparameters"] for stage in stages]
    tags = {}
    for name in dict.fromkeys(name for own in each for name in own):
        values = [own.get(name) for own in each]
        tags[name] = values[0] if values.count(values[0]) == len(values) else values
    counts = list(Counter(stage["task"] for stage in stages).values())
    return tags | ({"stages": counts} if max(counts) > 1 else {})


def optimizer_values(optimizer: Any) -> dict[str, Any]:
    """Return an optimiser's name, its learning rate, and those of its settings that were chosen."""
    if not isinstance(optimizer, Optimizer):  # a method that takes no steps has none
        return {}
    usual = signature(type(optimizer)).parameters
    groups = [
        group | {"lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups
    ]
    values: dict[str, Any] = {}
    for name in sorted(optimizer.defaults.keys() & usual.keys()):
        each = [*{repr(group.get(name)): group.get(name) for group in groups}.values()]
        if name == "lr" or each != [usual[name].default]:
            values[name] = each[0] if len(each) == 1 else each
    return {"optimizer": type(optimizer).__name__} | plain_values(values, _ONLY_FOR_SPEED)
