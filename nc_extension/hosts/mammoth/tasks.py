"""Our task stream as a Mammoth dataset, `nc-<name>`."""

import math
from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any

import numpy as np
import torch
from datasets.transforms.denormalization import DeNormalize
from datasets.utils.continual_dataset import ContinualDataset, MammothDatasetWrapper
from torch import Tensor
from torch.nn import functional as F
from utils.kornia_utils import KorniaAugNoGrad

from nc_extension import seeds
from nc_extension.errors import InputError
from nc_extension.hosts.setup import Setup
from nc_extension.inputs.stream import Split
from nc_extension.methods.base import Method

ToInputs = Callable[[Tensor], Tensor]
"""A function from (n, H, W, C) pixels in 0..255 to the network's input."""
FEATURES_AT_A_TIME = 1024


def dataset_class(setup: Setup) -> type:
    """Return a Mammoth dataset class that serves the tasks of this setup."""
    settings, stream = setup.settings, setup.stream
    sizes = [len(range(stream.n_outputs)[stream.outputs_of(t)]) for t in range(stream.n_tasks)]
    rng, recipe = seeds.stream(settings.seed, "views"), setup.preprocess.recipe
    plain = BatchTransform(_to_inputs(setup, None))
    augmented = BatchTransform(_to_inputs(setup, rng if settings.augment else None))

    class Tasks(ContinualDataset):
        NAME = f"nc-{settings.dataset}"
        # TIL is declared as class-il, since task-il crashes Mammoth's logger.
        SETTING = "domain-il" if settings.scenario == "dil" else "class-il"
        N_TASKS, N_CLASSES = stream.n_tasks, stream.n_outputs
        N_CLASSES_PER_TASK = sizes[0] if len(set(sizes)) == 1 else sizes
        SIZE, MEAN, STD = recipe.input_shape[1:], recipe.mean, recipe.std
        TRANSFORM, TEST_TRANSFORM = augmented, plain
        views = rng
        _model: Any = None

        def serve(self, model: Any) -> None:
            """Set the model's transforms. Mammoth would convert those from `get_transform`."""
            model.transform = model.original_transform = augmented
            model.normalization_transform = plain
            self._model = model

        def get_data_loaders(self) -> tuple[Any, Any]:
            self.c_task += 1
            task, size = self.c_task, self.args.batch_size
            # Our own methods draw their own batches, so they are spared this copy of the task.
            data = TaskData(stream.train, -1 if settings.is_ours else task, augmented)
            self.train_loader = Loader(data, size, seeds.stream(settings.seed, "loader", task))
            if self._model and "true_labels" in signature(self._model.observe).parameters:
                self.train_loader.dataset.add_extra_return_field("true_labels", data.targets)
            test = Loader(TaskData(stream.test, task, plain), max(size, settings.batch_size), None)
            self.test_loaders.append(test)
            return self.train_loader, test

        def get_transform(self) -> None:
            """Return nothing, since `serve` gives the model its transform."""

        def get_normalization_transform(self) -> "BatchTransform":
            return plain

        def get_denormalization_transform(self) -> DeNormalize:
            return DeNormalize(recipe.mean, recipe.std)

        def get_loss(self) -> Callable[..., Tensor]:
            return F.cross_entropy

        def get_class_names(self) -> list[str]:
            return stream.class_names

    return Tasks


def test_loader(method: Method, task: int) -> "Loader":
    """Return a loader of a task's test data, in the form that the method's network takes."""
    plain = BatchTransform(lambda rows: method.preprocess(rows.to(method.device)))
    return Loader(TaskData(method.stream.test, task, plain), FEATURES_AT_A_TIME, None)


def _to_inputs(setup: Setup, rng: np.random.Generator | None) -> ToInputs:
    def to_inputs(images: Tensor) -> Tensor:
        views = None
        if rng is not None:
            recipe = setup.preprocess.recipe
            views = recipe.draw_views(rng, (len(images),), images.shape[1:3]).to(setup.device)
        return setup.preprocess(images.to(setup.device), views)

    return to_inputs


class BatchTransform(KorniaAugNoGrad):
    """A transform for buffer samples, which are (n, C, H, W) in 0..1.

    Mammoth passes whole batches only to transforms of this base class.
    """

    def __init__(self, to_inputs: ToInputs) -> None:
        super().__init__()
        self.to_inputs = to_inputs

    def __call__(self, examples: Tensor) -> Tensor:
        if examples.ndim == 3:
            return self(examples[None])[0]
        return self.to_inputs((examples * 255).round().permute(0, 2, 3, 1))


class TaskData:
    """One task's samples. iCaRL rewrites `data` and `targets` to add its exemplars."""

    not_aug_transform = None
    """Its presence tells iCaRL that `data` holds (n, H, W, C) bytes."""

    def __init__(self, split: Split, task: int, transform: BatchTransform) -> None:
        samples = split.of_task(task)
        self.data: Any = split.images(samples).cpu().numpy()
        self.targets: Any = split.labels[samples]
        self.transform: Any = transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        """Return (inputs, labels, unaugmented images), for one index or an array of them."""
        if np.ndim(index) == 0:
            return tuple(part[0] for part in self[np.array([index])])
        images = torch.as_tensor(self.data[index])
        labels = torch.as_tensor(self.targets[index])
        if not isinstance(self.transform, BatchTransform):
            raise InputError(
                "the model gives the dataset a transform of its own, which measuring can't follow; "
                "run it without the extension"
            )
        return (
            self.transform.to_inputs(images),
            labels,
            images.permute(0, 3, 1, 2).contiguous() / 255,
        )


class Loader:
    """A loader that makes each batch with one indexing operation. With `rng`, it shuffles."""

    def __init__(self, data: TaskData, batch_size: int, rng: np.random.Generator | None) -> None:
        self.dataset = MammothDatasetWrapper(data, train=rng is not None)
        self.batch_size, self._rng = batch_size, rng

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        n = len(self.dataset)
        order = np.arange(n) if self._rng is None else self._rng.permutation(n)
        for start in range(0, n, self.batch_size):
            yield self.dataset[order[start : start + self.batch_size]]
