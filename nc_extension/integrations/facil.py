"""Measures runs of FACIL, and of the toolboxes that are built on it."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.utils.data import DataLoader

from nc_extension.integrations.toolbox_run import (
    ToolboxRun,
    closing_all,
    constructor_values,
    folder_for,
    plain_values,
)
from nc_extension.seeds import random_streams_kept

_NOT_TAGS = (
    *("approach", "datasets", "network", "seed", "num_tasks", "num_exemplars", "stop_at_task"),
    *("gpu", "results_path", "exp_name", "log", "save_models", "num_workers", "pin_memory"),
)


@contextmanager
def measuring(folder: str | Path = "runs", **options: Any) -> Iterator[list[ToolboxRun]]:
    """Measure every run of FACIL that starts within a `with` block.

    In a script beside FACIL's `main_incremental.py`, call `main_incremental.main()` within
    `with facil.measuring("runs"):`, and run the script with FACIL's flags.

    The head's accuracy is FACIL's task-agnostic one, or with `scenario="til"` its task-aware one.
    Only task ends are measured, and the trials of the grid search are skipped.

    Args:
        folder: The parent folder. Each run gets a run folder in it, named after the approach,
            the dataset and the seed.
        **options: Keywords of `nc_extension.attach`, such as `name` or `corrected_head=True`.

    Returns:
        A context manager. It gives a list to which each run is added. A run's `run_dir` is its
        folder, and its `results` are as in `summary.json`.
    """
    script = import_module("main_incremental")
    base = import_module("approach.incremental_learning").Inc_Learning_Appr
    log_args, get_loaders, construct = (
        script.MultiLogger.log_args,
        script.get_loaders,
        base.__init__,
    )
    found: dict[str, Any] = {}

    def note_arguments(logger: Any, arguments: Namespace) -> Any:
        found["arguments"] = arguments
        return log_args(logger, arguments)

    def note_loaders(*arguments: Any, **keywords: Any) -> Any:
        found["loaders"] = get_loaders(*arguments, **keywords)
        return found["loaders"]

    def note_approach(approach: Any, *arguments: Any, **keywords: Any) -> None:
        construct(approach, *arguments, **keywords)
        if "loaders" not in found:  # the grid search makes further approaches after the first
            return
        (train, validation, test, _), given = found.pop("loaders"), found["arguments"]
        n_tasks, about = given.stop_at_task or len(train), _about(given)
        scored = validation if given.use_valid_only else test
        run_dir = folder_for(folder, about | {"n_tasks": n_tasks}, options)
        runs.append(
            ApproachRun(approach, train[:n_tasks], scored[:n_tasks], run_dir, options, about)
        )

    with (
        closing_all() as runs,
        patch.object(script.MultiLogger, "log_args", note_arguments),
        patch.object(script, "get_loaders", note_loaders),
        patch.object(base, "__init__", note_approach),
    ):
        yield runs


def attach(
    approach: Any,
    train: Sequence[DataLoader],
    test: Sequence[DataLoader],
    run_dir: str | Path,
    **options: Any,
) -> ToolboxRun:
    """Measure one FACIL approach in a loop of your own.

    Call this before the first `approach.train`. Each task is measured when `train` returns, and
    the run folder is closed after the last task.

    Args:
        approach: The FACIL approach, an `Inc_Learning_Appr`.
        train: FACIL's training loaders, one per task. They are read with the test transform.
        test: FACIL's test loaders, one per task.
        run_dir: The run folder to write.
        **options: Keywords of `nc_extension.attach`, such as `name` or `corrected_head=True`.

    Returns:
        The run. Its `results` are the accuracy matrices and the forgetting so far.
    """
    name = type(approach).__module__.rpartition(".")[2]
    return ApproachRun(approach, train, test, run_dir, options, {"name": name})


def _about(given: Namespace) -> dict[str, Any]:
    about = {"name": given.approach, "dataset": "+".join(given.datasets), "seed": given.seed}
    return about | {"backbone": given.network, "tags": plain_values(vars(given), _NOT_TAGS)}


class ApproachRun(ToolboxRun):
    """A FACIL run. A task is measured when `train` returns, so after `post_train_process`."""

    def __init__(
        self,
        approach: Any,
        train: Sequence[DataLoader],
        test: Sequence[DataLoader],
        run_dir: str | Path,
        options: Mapping[str, Any],
        about: dict[str, Any],
    ) -> None:
        super().__init__(run_dir, options)
        self._approach, self._train, self._test, self._about = approach, train, test, about
        self.wrap(approach, "train", self._train_task)

    def _train_task(self, train: Callable[..., Any], task: int, *loaders: Any, **more: Any) -> Any:
        with self.failing_alone(before_training=self.monitor is None):
            if self.monitor is None:
                self._open()
            buffer = self._buffer(task)  # read it before the training changes it
        result = train(task, *loaders, **more)
        if not self.is_over:
            with self.failing_alone():
                self.end_task(self._approach.model, buffer, self._accuracy(task))
        return result

    def _accuracy(self, task: int) -> list[float]:
        approach = self._approach
        with random_streams_kept(next(approach.model.parameters()).device):
            scores = [approach.eval(seen, self._test[seen]) for seen in range(task + 1)]
        is_task_aware = str(self.options.get("scenario")).lower() == "til"
        return [100 * (aware if is_task_aware else agnostic) for _, aware, agnostic in scores]

    def _open(self) -> None:
        train = [
            DataLoader(self._plain(loader.dataset, task), num_workers=loader.num_workers)
            for task, loader in enumerate(self._train)
        ]
        found = {"head": "heads"} | self._about
        if not self._keeps_everything:
            found["buffer_size"] = self._buffer_size()
        self.open(self._approach.model, train, self._test, **found)
        if "tags" not in self._about:  # in a loop of the user's own, FACIL's flags are unknown
            self.set_further_tags(constructor_values(self._approach))

    def _plain(self, dataset: Any, task: int) -> Any:
        """Return a view of a dataset that has the test data's transform, and so no augmentation."""
        view = copy(dataset)
        view.transform = self._test[task].dataset.transform  # type: ignore[attr-defined]
        return view

    @property
    def _keeps_everything(self) -> bool:
        """Whether the approach trains on all earlier data, as `joint` does."""
        return hasattr(self._approach, "trn_datasets")

    def _buffer(self, task: int) -> Any:
        if self._keeps_everything:
            return range(sum(len(loader.dataset) for loader in self._train[:task]))  # type: ignore[arg-type, misc]
        exemplars = self._approach.exemplars_dataset
        return self._plain(exemplars, 0) if exemplars else ()

    def _buffer_size(self) -> int:
        if (exemplars := self._approach.exemplars_dataset) is None:
            return 0
        labels = {label for loader in self._train for label in loader.dataset.labels}  # type: ignore[attr-defined]
        return exemplars.max_num_exemplars or exemplars.max_num_exemplars_per_class * len(labels)
