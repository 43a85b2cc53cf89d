"""Transformers' `Trainer`, with one call of `train` for each task.

callback = ForgettingCallback(train_sets, test_sets, "runs/mine")
for task_set in train_sets:
    Trainer(model, args, train_dataset=task_set, callbacks=[callback]).train()
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from nc_extension.integrations.toolbox_run import ToolboxRun


class ForgettingCallback(ToolboxRun, TrainerCallback):
    """Measures a sequence classifier. Give the same callback to the `Trainer` of every task.

    `train` and `test` hold a dataset for each task, as a `Trainer` takes them. Any sample of an
    earlier task that a `Trainer` is given counts as the buffer. `options` are keywords of
    `nc_extension.attach`.
    """

    def __init__(
        self, train: Sequence[Any], test: Sequence[Any], run_dir: str | Path, **options: Any
    ) -> None:
        super().__init__(run_dir, options)
        self._train, self._test = train, test

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not state.is_world_process_zero or self.is_over:
            return
        model, loader = given["model"], given["train_dataloader"]
        collate = loader.collate_fn
        if args.remove_unused_columns:
            collate = _WithoutUnusedColumns(collate, _columns_of(model))

        def loader_of(dataset: Any) -> DataLoader:
            return DataLoader(dataset, args.per_device_eval_batch_size, collate_fn=collate)

        # A stream may never end, so what it replays can't be known.
        is_stream = isinstance(loader.dataset, IterableDataset)
        self._buffer = None if is_stream else loader_of(loader.dataset)
        if self.monitor is None:
            found = {"seed": args.seed, "lr": args.learning_rate, "name": "transformers"}
            self.open(model, [*map(loader_of, self._train)], [*map(loader_of, self._test)], **found)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.is_world_process_zero:
            self.step(given["model"], self._buffer)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.is_world_process_zero:
            self.end_task(given["model"], self._buffer)


def _columns_of(model: nn.Module) -> set[str]:
    """Name what the model's forward takes. PEFT's wrapper passes its keywords on."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    return {*signature(inner.forward).parameters, "label", "label_ids"}


@dataclass(frozen=True)
class _WithoutUnusedColumns:
    """A `Trainer` removes columns such as the raw text, but only from the dataset that it has."""

    collate: Callable[[list[Any]], Any]
    columns: set[str]

    def __call__(self, items: list[Any]) -> Any:
        if isinstance(items[0], Mapping):
            items = [{key: item[key] for key in item if key in self.columns} for item in items]
        return self.collate(items)
