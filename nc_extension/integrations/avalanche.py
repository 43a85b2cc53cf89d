"""Measures any supervised Avalanche strategy, as a plugin."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from avalanche.training.storage_policy import ExemplarsBuffer
from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from nc_extension.integrations.stages import StagedRun, optimizer_values
from nc_extension.integrations.toolbox_run import constructor_values

_WATCHING = ("Clock", "PeriodicEval", "EvaluationPlugin")
_BUFFER_SIZES = ("mem_size", "memory_size")
"""These are left out of the tags, since a report takes the buffer's size as an axis."""


class ForgettingPlugin(StagedRun, SupervisedPlugin):
    """An Avalanche plugin that measures forgetting and writes a run folder.

    Add it with `strategy.plugins.append(ForgettingPlugin(benchmark, "runs/mine"))`, after any
    plugin that changes the model as an experience ends. Train the experiences in the benchmark's
    order, each once or several times in a row. The run is complete after the last one.

    The buffer is what the strategy and its plugins hold in an `ExemplarsBuffer`, or add to the
    experience's dataset. A memory of another kind, such as A-GEM's, counts as unknown.
    A multi-task model with several task labels is measured as TIL.

    Args:
        benchmark: The Avalanche benchmark. Its test stream needs one experience for each
            training experience.
        run_dir: The run folder to write.
        **options: Keywords of `nc_extension.attach`, such as `name` or `corrected_head=True`.
            For a domain-incremental benchmark, give `scenario="dil"`.

    Attributes:
        results: The accuracy matrices and the forgetting so far, as in `summary.json`.
    """

    def __init__(self, benchmark: Any, run_dir: str | Path, **options: Any) -> None:
        SupervisedPlugin.__init__(self)
        StagedRun.__init__(self, run_dir, options)
        self._benchmark = benchmark
        self._buffer: Any = None

    def before_training_exp(self, strategy: Any, *_: Any, **__: Any) -> None:
        if not self._takes_stages:
            return
        with self.failing_alone(before_training=not self._datasets):
            if self.monitor is None:
                self._open(strategy)
            task = strategy.experience.current_experience
            if self.is_over and task != len(self._benchmark.train_stream) - 1:
                self.close()
                return
            replayed = self._replayed(strategy)  # read it before the experience changes it
            self._buffer = self._begin_stage(task, replayed, self._hyperparameters(strategy))

    def after_update(self, strategy: Any, *_: Any, **__: Any) -> None:
        self.step(strategy.model, self._buffer)

    def after_training_exp(self, strategy: Any, *_: Any, **__: Any) -> None:
        self._end_stage(strategy.model, self._buffer)

    def _open(self, strategy: Any) -> None:
        streams = self._benchmark.train_stream, self._benchmark.test_stream
        train, test = ([own.dataset.eval() for own in stream] for stream in streams)
        found: dict[str, Any] = {"name": type(strategy).__name__, "batch": lambda b: b[:2]}
        if sizes := [memory.max_size for memory in self._exemplar_buffers(strategy)]:
            found["buffer_size"] = sum(sizes)
        if isinstance(strategy.model, MultiTaskModule):
            found |= self._for_several_heads(strategy.model)
        self.open(strategy.model, train, test, **found)

    def _hyperparameters(self, strategy: Any) -> dict[str, Any]:
        """Return the settings of the strategy, its optimiser and its plugins."""
        values = constructor_values(strategy) | optimizer_values(strategy.optimizer)
        for plugin in strategy.plugins:
            if plugin is not self and type(plugin).__name__ not in _WATCHING:
                own, name = constructor_values(plugin), type(plugin).__name__
                values |= {name: True} | {f"{name}.{key}": own[key] for key in own}
        on_its_axis = _BUFFER_SIZES if self._exemplar_buffers(strategy) else ()
        return {key: values[key] for key in values if not key.endswith(on_its_axis)}

    def _for_several_heads(self, model: nn.Module) -> dict[str, Any]:
        task_labels = [experience.task_label for experience in self._benchmark.train_stream]

        def logits(network: nn.Module, inputs: Tensor, tasks: Tensor) -> Tensor:
            return network(inputs, torch.full_like(tasks, task_labels[int(tasks[0])]))

        found: dict[str, Any] = {"logits": logits}
        if len(set(task_labels)) > 1:
            found["scenario"] = "til"
        for name, module in model.named_modules():
            if isinstance(module, MultiHeadClassifier):
                found["head"] = f"{name}.classifiers".lstrip(".")
        return found

    def _replayed(self, strategy: Any) -> Any:
        """Return the stored samples of earlier experiences, or None if their form is unknown."""
        for name, value in self._attributes(strategy):
            is_memory = "mem" in name or "buffer" in name
            if is_memory and isinstance(value, list | dict | Tensor) and len(value):
                return None
        datasets = [memory.buffer for memory in self._exemplar_buffers(strategy)]
        if len(strategy.adapted_dataset) != len(strategy.experience.dataset):
            datasets.append(strategy.adapted_dataset)  # as Cumulative adds the earlier ones to it
        plain = [dataset.eval() for dataset in datasets if len(dataset)]
        return ConcatDataset(plain) if plain else ()

    def _exemplar_buffers(self, strategy: Any) -> list[ExemplarsBuffer]:
        values = (value for _, value in self._attributes(strategy))
        return list({id(v): v for v in values if isinstance(v, ExemplarsBuffer)}.values())

    def _attributes(self, strategy: Any) -> Iterator[tuple[str, Any]]:
        for owner in (strategy, *strategy.plugins):
            if owner is not self:
                yield from vars(owner).items()
