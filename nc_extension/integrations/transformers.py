"""Measures a model that Transformers' `Trainer` trains."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from inspect import signature
from operator import length_hint
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from nc_extension.errors import InputError
from nc_extension.hosts.own_model import unwrapped
from nc_extension.inputs.task_finder import TaskFinder
from nc_extension.integrations.stages import StagedRun
from nc_extension.integrations.trainer_state import (
    ScriptSeed,
    evaluation_weights,
    hyperparameters_of,
)
from nc_extension.monitor.console import say
from nc_extension.monitor.team import is_distributed
from nc_extension.store.stored import read_config


class ForgettingCallback(StagedRun, TrainerCallback):
    """A `Trainer` callback that measures forgetting and writes a run folder.

    It is for models that classify whole sequences. A language model is for `compare`. Make one
    callback, after `set_seed` and before the first `Trainer`, and give it to the `Trainer` of
    every task, as `callbacks=[callback]`.

    A call of `train` belongs to the latest task that has samples in its dataset, so a task may take
    several calls. The samples of earlier tasks count as the buffer, which is unknown if the dataset
    is a stream. The `Trainer`'s hyperparameters become the run's tags, and batches are made by its
    collator. In a distributed job, all ranks share the measuring, and rank 0 writes.

    Where tasks share labels and the inputs are augmented, the data may not show their task, and
    each call then counts as one. For a decoder such as GPT-2, the features are those of the token
    whose scores the model returns. A schedule-free optimiser is measured at its evaluation weights.
    The run's seed is that of `set_seed`, or the `Trainer`'s if you chose one. If you chose two
    different ones, it is 100,000 × the first + the second.

    Args:
        train: One training dataset per task, in the form that a `Trainer` takes.
        test: One test dataset per task, in the same form.
        run_dir: The run folder to write.
        **options: Keywords of `nc_extension.attach`, such as `name` or `corrected_head=True`.

    Attributes:
        results: The accuracy matrices and the forgetting so far, as in `summary.json`.
    """

    def __init__(
        self, train: Sequence[Any], test: Sequence[Any], run_dir: str | Path, **options: Any
    ) -> None:
        super().__init__(run_dir, options)
        self._train, self._test, self._seed = train, test, ScriptSeed()
        self._buffer: DataLoader | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._seed.precedes_trainer = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if (state.is_world_process_zero or is_distributed()) and self._takes_stages:
            with self.failing_alone(before_training=not self._datasets):
                self._begin(args, given["model"], given["optimizer"], given["train_dataloader"])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.monitor and not self.is_over:
            is_due = self.monitor._recorder.measures_next_step
            weights = evaluation_weights(given["optimizer"]) if is_due else nullcontext()
            with self.failing_alone(), weights:
                self.step(given["model"], self._buffer)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.monitor and not self.is_over:
            with self.failing_alone(), evaluation_weights(given["optimizer"]):
                self._end_stage(given["model"], self._buffer)

    def _begin(self, args: Any, model: nn.Module, optimizer: Any, loader: Any) -> None:
        collate, dataset = loader.collate_fn, loader.dataset
        if args.remove_unused_columns:
            collate = _WithoutUnusedColumns(collate, _columns_of(model))

        def loader_of(dataset: Any) -> DataLoader:
            return DataLoader(dataset, args.per_device_eval_batch_size, collate_fn=collate)

        if self.monitor is None:
            train, test = ([*map(loader_of, split)] for split in (self._train, self._test))
            self.open(model, train, test, name="transformers", **self._seed_and_rate(args))
            self._finder = TaskFinder(self._train, collate, self.options.get("batch"))
        if (task := self._task_of(dataset)) is None:
            say(f"{self.run_dir} is complete, so this further training is not measured.")
            self.close()
            return
        # A stream may never end, so what it replays can't be known.
        replayed = None if isinstance(dataset, IterableDataset) else dataset
        replayed = self._begin_stage(task, replayed, hyperparameters_of(args, model, optimizer))
        self._buffer = None if replayed is None else loader_of(replayed)

    def _seed_and_rate(self, args: Any) -> dict[str, Any]:
        """Return those of the run's first `Trainer`, which may have been in an earlier script."""
        found = {"seed": self._seed.together_with(args.seed), "lr": args.learning_rate}
        if self.options.get("start_task") and (self.path / "config.json").exists():
            found = {name: read_config(self.path)["settings"][name] for name in found}
        return {name: value for name, value in found.items() if value is not None}

    def _task_of(self, dataset: Any) -> int | None:
        """Return the task that a `Trainer` with this data trains, or None if it is past the run.

        If the data don't show it, each call counts as a task, and one call too many fails the run.
        """
        assert self.monitor is not None
        found, following = self._finder.latest_task_in(dataset), self.monitor.task
        if found is None and self.is_over:
            self._take_back()
            raise InputError(
                "train was called more often than there are tasks, and its data don't show which "
                "task each call was for; give the callback the very datasets that the Trainers get"
            )
        if found is None:
            return following
        if found >= following - 1 or not self._datasets:
            return found
        starts_again = self.is_over and length_hint(dataset) == length_hint(self._train[found])
        return None if starts_again else following - 1  # this stage only replays


def _columns_of(model: nn.Module) -> set[str]:
    """Return the names of the arguments of the model's `forward`, looking inside a PEFT wrapper."""
    model, _ = unwrapped(model)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    return {*signature(inner.forward).parameters, "label", "label_ids"}


@dataclass(frozen=True)
class _WithoutUnusedColumns:
    """A collator that first drops unused columns, such as the raw text.

    A `Trainer` does this too, but only for the dataset that it was given.
    """

    collate: Callable[[list[Any]], Any]
    columns: set[str]

    def __call__(self, items: list[Any]) -> Any:
        if isinstance(items[0], Mapping):
            items = [{key: item[key] for key in item if key in self.columns} for item in items]
        return self.collate(items)
