"""The samples of the old or the new task, and their three splits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nc_extension.errors import InputError
from nc_extension.inputs.batches import LABELS_AT_A_TIME, TaskSource, joined_labels
from nc_extension.inputs.ignored import IGNORE
from nc_extension.inputs.items import LABEL_KEYS, UsualItems
from nc_extension.inputs.labels import as_array, column
from nc_extension.inputs.marks import marks_of
from nc_extension.inputs.model_inputs import AnyInputs, BatchFunction, as_given, digest
from nc_extension.inputs.tasks import as_inputs, is_list_of_items, label_indices, source_of
from nc_extension.seeds import fixed_random_streams, stream

SPLITS = ("fit", "choose", "score")
DEALING = (0, 1, 2, 0, 1, 2, 0, 1, 2, 0)
"""The splits to which ten samples in a row are dealt, so that they get 40%, 30% and 30%."""
FEWEST = 30
"""With fewer samples than this, a split would have under nine, and its score would say nothing."""


@dataclass(frozen=True)
class Examples:
    """One task's samples. They stay in their source, and are read each time they are needed."""

    name: str
    source: TaskSource
    labels: Tensor | None
    """A label for each row of the source, or None if the data has no labels."""
    fit: Tensor
    """The rows to which steps and repairs are fitted, in random order."""
    choose: Tensor
    """The rows on which one of several steps or repairs is chosen."""
    score: Tensor
    """The rows that are only scored."""
    names: list[str] | None = None
    """Each row's file or text, if the data was read from files."""
    sorted_classes: list[str] | None = None
    """The classes' names, if the model has none and they were matched in alphabetical order."""

    @classmethod
    def of(
        cls, given: Any, name: str, model: nn.Module, batch: BatchFunction | None, seed: int
    ) -> "Examples":
        """Read a user's arrays, dataset or loader once, to check it and to find its labels."""
        dataset = _as_dataset(given, name)
        if isinstance(dataset, _Rows):
            batch = None
            dataset.precision = next(model.parameters(), torch.empty(0)).dtype
        divide = _LabelsOptional(batch, UsualItems.for_model(model, with_task=False))
        source = source_of(dataset, name, divide)
        each_labels, marks = [], []
        with fixed_random_streams():
            for inputs, own in source.read(range(len(source)), LABELS_AT_A_TIME):
                each_labels.append(own)
                marks.append(marks_of(inputs))
        _refuse_random(source)
        labels = _checked_labels(joined_labels(each_labels, name), name)
        return cls.split(source, labels, np.concatenate(marks), seed)

    @classmethod
    def split(
        cls, source: TaskSource, labels: Tensor | None, marks: np.ndarray, seed: int
    ) -> "Examples":
        """Deal each class's samples to the splits. Samples with the same hash stay together."""
        classes = np.zeros(len(source), np.int64) if labels is None else labels.numpy()
        rows = np.flatnonzero(classes != IGNORE)
        if (n_different := len(np.unique(marks[rows]))) < FEWEST:
            raise InputError(
                f"{source.name} has {n_different} different samples, which is too few to split "
                f"into parts for fitting, choosing and scoring; give at least {FEWEST}, and "
                "several hundred if you can"
            )
        parts = dealt(classes[rows], marks[rows], seed)
        fit, choose, score = (torch.from_numpy(rows[part]) for part in parts)
        return cls(source.name, source, labels, fit, choose, score)

    @property
    def rows(self) -> Tensor:
        """All the rows that are used, in the order of the source."""
        return torch.cat([self.fit, self.choose, self.score]).sort().values

    def batches(self, rows: Tensor, size: int) -> Iterator[AnyInputs]:
        """Yield these rows' inputs. A source's small pieces are joined, if they are tensors."""
        waiting: list[Tensor] = []
        for inputs, _ in self.source.read(rows.tolist(), size):
            is_tensor = isinstance(inputs, Tensor)
            fits = is_tensor and waiting and waiting[0].shape[1:] == inputs.shape[1:]
            if waiting and (not fits or sum(map(len, waiting)) >= size):
                yield torch.cat(waiting)
                waiting = []
            if is_tensor:
                waiting.append(inputs)
            else:
                yield inputs
        if waiting:
            yield torch.cat(waiting)


def dealt(classes: np.ndarray, marks: np.ndarray, seed: int) -> list[np.ndarray]:
    """Return the rows of each split, in random order. Each class is dealt evenly."""
    _, first, copy_of = np.unique(marks, return_index=True, return_inverse=True)
    draws = stream(seed, "compare")
    _, class_of = np.unique(classes[first], return_inverse=True)
    class_places = draws.permutation(class_of.max() + 1)[class_of]
    places = draws.permutation(len(first))
    split_of = np.empty(len(first), np.int64)
    split_of[np.lexsort((places, class_places))] = np.resize(DEALING, len(first))
    shuffled = np.argsort(places[copy_of], kind="stable")
    return [shuffled[split_of[copy_of][shuffled] == part] for part in range(len(SPLITS))]


class _Rows(Dataset):
    """Arrays of inputs and labels, as a dataset."""

    precision = torch.float32
    """The model's format. Real numbers are given to it in that, since NumPy's are in float64."""

    def __init__(self, inputs: Any, labels: Any, name: str) -> None:
        inputs = as_inputs(inputs, f"{name}'s inputs")
        self.inputs, key = as_given(inputs), f"{name}'s labels"
        if labels is None:
            self.labels = np.full(len(inputs), IGNORE)
        else:
            self.labels = column(as_array(labels, key), key, len(inputs))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        if isinstance(self.inputs, Mapping):
            return {key: array[row] for key, array in self.inputs.items()}, self.labels[row]
        inputs = self.inputs[row]
        is_real = isinstance(inputs, Tensor) and inputs.is_floating_point()
        return inputs.to(self.precision) if is_real else inputs, self.labels[row]


def _as_dataset(given: Any, name: str) -> Any:
    if isinstance(given, Dataset | DataLoader | IterableDataset):
        return given
    if isinstance(given, Tensor | np.ndarray):
        return _Rows(given, None, name)
    if isinstance(given, Mapping):
        labels = next((given[key] for key in LABEL_KEYS if key in given), None)
        return _Rows({key: given[key] for key in given if key not in LABEL_KEYS}, labels, name)
    if isinstance(given, tuple | list) and len(given) == 2 and not is_list_of_items(given):
        return _Rows(given[0], given[1], name)
    if isinstance(given, str | bytes) or not hasattr(given, "__getitem__"):
        raise InputError(
            f"{name} is a {type(given).__name__}; give (inputs, labels), a Dataset or a "
            "DataLoader. The command `nc-extension compare` reads files and folders"
        )
    if isinstance(given, tuple):
        raise InputError(f"{name} has {len(given)} parts; give (inputs, labels)")
    return given


@dataclass(frozen=True)
class _LabelsOptional:
    """Splits a batch into inputs and labels, and gives the label −100 to a batch without any."""

    own: BatchFunction | None
    usual: UsualItems

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        inputs, labels = self.own(batch) if self.own else self._by_custom(batch)
        return inputs, np.full(_length(inputs), IGNORE) if labels is None else labels

    def _by_custom(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping) and not any(key in batch for key in LABEL_KEYS):
            return dict(batch), None
        if isinstance(batch, Tensor):
            return batch, None
        if isinstance(batch, tuple | list) and len(batch) == 1:
            return batch[0], None
        return self.usual(batch)


def _length(inputs: Any) -> int:
    if isinstance(inputs, Mapping):
        return _length(next(iter(inputs.values())))
    is_several = isinstance(inputs, tuple | list) and not isinstance(inputs[0], str)
    return _length(inputs[0]) if is_several else len(inputs)


def _checked_labels(values: np.ndarray, name: str) -> Tensor | None:
    key = f"{name}'s labels"
    values = column(values, key, len(values))
    if values.dtype.kind == "i" and (values == IGNORE).all():
        return None
    return label_indices(values, key)


def _refuse_random(source: TaskSource) -> None:
    """Both models must see the same inputs, or chance would pass for forgetting."""
    rows = range(min(len(source), FEWEST))
    with fixed_random_streams():
        first, again = ([digest(x) for x, _ in source.read(rows, FEWEST)] for _ in range(2))
    if first != again:
        raise InputError(
            f"{source.name} gives different inputs each time that it is read, so the two models "
            "can't be compared sample by sample; give it without random augmentation"
        )
