"""Measures a model that Transformers' `Trainer` trains, with one call of `train` per task."""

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
    """A `Trainer` callback that measures forgetting and writes a run folder.

    It is for models that classify whole sequences. Make one callback, and give it to the `Trainer`
    of every task, as `callbacks=[callback]`. Each call of `train` counts as one task.

    Batches are made by the `Trainer`'s collator. Any sample of an earlier task in a `Trainer`'s
    dataset counts as the buffer, which is unknown if that dataset is a stream. In a distributed
    job, the first process measures.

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
    """Return the names of the arguments of the model's `forward`, looking inside a PEFT wrapper."""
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
