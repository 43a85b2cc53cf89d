"""Measures runs of PyCIL, and of LAMDA-PILOT, which has the same learners and data manager."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from inspect import getmodule
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nc_extension.integrations.toolbox_run import ToolboxRun, closing_all, folder_for, plain_values
from nc_extension.seeds import random_streams_kept

_BACKBONE_KEYS = ("convnet_type", "backbone_type")
_NOT_TAGS = (
    *("model_name", "dataset", "seed", *_BACKBONE_KEYS),
    *("device", "prefix", "config", "nb_classes", "nb_tasks"),
)


@contextmanager
def measuring(folder: str | Path = "runs", **options: Any) -> Iterator[list[ToolboxRun]]:
    """Measure every learner that PyCIL or PILOT creates within a `with` block.

    In a script beside the toolbox's `main.py`, call `main.main()` within
    `with pycil.measuring("runs"):`, and run the script with the toolbox's flags. For PILOT, import
    `pilot` in place of `pycil`.

    The head's accuracy is the toolbox's CNN accuracy, and not its NME accuracy. Only task ends are
    measured. The values in the toolbox's configuration become the run's tags.

    Args:
        folder: The parent folder. Each seed gets a run folder in it, named after the method, the
            dataset and the seed.
        **options: Keywords of `nc_extension.attach`, such as `name` or `corrected_head=True`.

    Returns:
        A context manager. It gives a list to which each run is added. A run's `run_dir` is its
        folder, and its `results` are as in `summary.json`.
    """
    factory = import_module("utils.factory")
    make = factory.get_model

    def get_model(name: str, arguments: dict[str, Any]) -> Any:
        about = _about(name, arguments)
        learner = make(name, arguments)
        runs.append(LearnerRun(learner, folder_for(folder, about, options), options, about))
        return learner

    with closing_all() as runs, patch.object(factory, "get_model", get_model):
        yield runs


def attach(learner: Any, run_dir: str | Path, **options: Any) -> ToolboxRun:
    """Measure one PyCIL or PILOT learner in a loop of your own.

    Call this before the first `incremental_train`. Each task is measured when your loop calls
    `after_task`, and the run folder is closed after the last task.

    Args:
        learner: The toolbox's learner, as `factory.get_model` returns it.
        run_dir: The run folder to write.
        **options: Keywords of `nc_extension.attach`, such as `name` or `corrected_head=True`.

    Returns:
        The run. Its `results` are the accuracy matrices and the forgetting so far.
    """
    arguments = getattr(learner, "args", {})
    name = arguments.get("model_name", type(learner).__name__)
    return LearnerRun(learner, run_dir, options, _about(name, arguments))


def _about(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    about = {"name": name, "dataset": arguments.get("dataset", "own")}
    for key in arguments.keys() & _BACKBONE_KEYS:
        about["backbone"] = arguments[key]
    if isinstance(arguments.get("seed"), int):  # a list, until the trainer has picked one
        about["seed"] = arguments["seed"]
    return about | {"tags": plain_values(arguments, _NOT_TAGS)}


class LearnerRun(ToolboxRun):
    """A PyCIL run. A task is measured before `after_task`, which may change the network."""

    OPENS_BEFORE_TRAINING = False

    def __init__(
        self, learner: Any, run_dir: str | Path, options: Mapping[str, Any], about: dict[str, Any]
    ) -> None:
        super().__init__(run_dir, options)
        self._learner, self._about = learner, about
        self._call: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        """What the learner's evaluation passes to its network beside the images."""
        self._evaluation: tuple[np.ndarray, np.ndarray] | None = None
        self.wrap(learner, "incremental_train", self._train)
        self.wrap(learner, "_eval_cnn", self._evaluate)
        self.wrap(learner, "after_task", self._after_task)

    def _train(self, train: Callable[..., Any], data_manager: Any) -> Any:
        self._data = data_manager
        with self.failing_alone():
            memory = self._learner._get_memory()  # read it before the training changes it
            self._buffer = data_manager.get_dataset([], "train", "test", memory) if memory else ()
        result = train(data_manager)
        self._evaluation = None  # one from within the training is out of date
        return result

    def _evaluate(self, evaluate: Callable[..., Any], loader: Any) -> Any:
        network = self._learner._network
        forward = network.forward

        def note_call(images: Tensor, *arguments: Any, **keywords: Any) -> Any:
            self._call = arguments, keywords
            return forward(images, *arguments, **keywords)

        with patch.object(network, "forward", note_call):
            result = evaluate(loader)
        if loader is self._learner.test_loader:
            self._evaluation = result
        return result

    def _after_task(self, after_task: Callable[..., Any]) -> Any:
        with self.failing_alone():
            self._measure()
        return after_task()

    def _measure(self) -> None:
        learner = self._learner
        if self._evaluation is None:
            with random_streams_kept(learner._device):
                learner._eval_cnn(learner.test_loader)
        if self.monitor is None:
            self._open()
        assert self._evaluation is not None
        ranked, labels = self._evaluation
        tasks = np.searchsorted(self._bounds(), labels, side="right") - 1
        accuracy = [100 * np.mean((ranked[:, 0] == labels)[tasks == t]) for t in np.unique(tasks)]
        self.end_task(learner._network, self._buffer, accuracy)

    def _bounds(self) -> np.ndarray:
        """Return each task's first class, and after them the number of classes."""
        return np.cumsum([0, *map(self._data.get_task_size, range(self._data.nb_tasks))])

    def _open(self) -> None:
        learner, bounds = self._learner, self._bounds()

        def loaders(source: str) -> list[DataLoader]:
            classes = map(np.arange, bounds, bounds[1:])
            each = (self._data.get_dataset(own, source, mode="test") for own in classes)
            return [DataLoader(own, num_workers=learner.test_loader.num_workers) for own in each]

        def logits(network: nn.Module, images: Tensor, _tasks: Tensor) -> Any:
            return network(images, *self._call[0], **self._call[1])

        found = {"n_classes": int(bounds[-1]), "buffer_size": self._buffer_size(int(bounds[-1]))}
        if len(bounds) > 2 and bounds[1] != bounds[2] - bounds[1]:
            found["first_task_classes"] = int(bounds[1])
        self.open(
            learner._network,
            loaders("train"),
            loaders("test"),
            batch=lambda batch: (batch[1], batch[2]),
            logits=logits,
            **found,
            **self._about,
        )
        # PyCIL keeps most of a method's hyperparameters as constants in that method's file.
        constants = vars(getmodule(type(learner)) or object)
        numbers = {k: v for k, v in constants.items() if k[0] != "_" and not isinstance(v, str)}
        self.set_further_tags(plain_values(numbers, leave_out=("num_workers",)))

    def _buffer_size(self, n_classes: int) -> int:
        """Return the buffer's size, or 0 if nothing is stored, whatever the configuration says."""
        learner = self._learner
        if learner._get_memory() is None:
            return 0
        return (
            learner._memory_per_class * n_classes if learner._fixed_memory else learner._memory_size
        )
