"""Maps the labels and task ids that a user gives to numbers that count from 0."""

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, some
from nc_extension.inputs import labels as rules
from nc_extension.measure.samples import Samples

Arrays = dict[str, np.ndarray]


class Numbering:
    """The number of each class and task, in a user's arrays, datasets or feature files."""

    def __init__(
        self,
        labels: np.ndarray,
        tasks: np.ndarray,
        scenario: str,
        ids: np.ndarray | None = None,
        *,
        may_recur: bool = False,
        keys: tuple[str, str] = ("train_labels", "train_tasks"),
    ) -> None:
        """Number the training rows' labels and tasks. `ids` may give the tasks another order.

        `may_recur` lets a class be in several tasks in CIL. Set it only if the user chose CIL
        explicitly, and not if CIL is merely the default. `keys` name the labels and the tasks in
        errors.
        """
        labels_key, tasks_key = keys
        self.labels = rules.distinct_labels(labels, labels_key)
        self.ids = rules.distinct_tasks(tasks, tasks_key) if ids is None else ids
        labels, tasks = rules.find(labels, self.labels), rules.find(tasks, self.ids)
        if scenario == "cil" and not may_recur:
            advice = "give --scenario dil or til, or --scenario cil for classes that recur"
            rules.keep_apart(self.labels[labels], tasks, advice)
        rules.check_class_count(labels, tasks, tasks_key)
        occurs = np.zeros((len(self.ids), len(self.labels)), dtype=bool)
        occurs[tasks, labels] = True
        self._shared = bool((occurs.sum(0) > 1).any())
        if scenario == "cil" and self._shared:
            rules.refuse_domains(self.labels[labels], tasks)
        self._is_til = scenario == "til"
        self.restarts = self._shared and self._is_til
        """Whether labels start again in each task. Their numbers then continue across the tasks."""
        self.recurs = self._shared and scenario == "cil"
        """Whether classes come back in later tasks, as in blurry CIL."""
        numbers = np.arange(len(self.labels))
        if self.restarts:
            numbers = occurs.cumsum().reshape(occurs.shape) - 1
        self.numbers = np.where(occurs, numbers, -1)
        """The class number of each (task, label) pair, as a matrix. It is −1 for absent pairs."""
        self.n_classes = int(self.numbers.max()) + 1

    @classmethod
    def of(cls, arrays: Arrays, n: int, scenario: str) -> "Numbering":
        """Build the numbering of a single file that has `n` training rows."""
        labels = rules.column(arrays["train_labels"], "train_labels", n)
        tasks = rules.column(arrays.get("train_tasks", np.zeros(n)), "train_tasks", n)
        return cls(labels, tasks, scenario, may_recur="scenario" in arrays)

    def classes_until(self, task: int) -> np.ndarray:
        """Return the numbers of the classes in tasks 0 to `task`, inclusive."""
        numbers = self.numbers[: task + 1]
        return np.unique(numbers[numbers >= 0])

    def numbers_of(self, labels: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        """Return each row's class number, or −1 if its task lacks its label.

        `labels` and `tasks` index `self.labels` and `self.ids`, and a label may be −1. Where
        classes recur, a task may be tested on any class that has come so far.
        """
        numbers = np.maximum.accumulate(self.numbers) if self.recurs else self.numbers
        return np.where(labels < 0, -1, numbers[tasks, labels])

    def encode(self, arrays: Arrays, split: str, n: int) -> tuple[Tensor, Tensor]:
        """Return the class number and the task number of each of a split's `n` rows."""
        key, tasks_key = f"{split}_labels", f"{split}_tasks"
        labels = rules.encode(rules.column(arrays[key], key, n), self.labels, key, "train_labels")
        if tasks_key in arrays and "train_tasks" not in arrays:
            raise InputError(
                f"train_tasks is missing, and {tasks_key} needs it; add the task of each training "
                "row"
            )
        if tasks_key in arrays:
            ids = rules.column(arrays[tasks_key], tasks_key, n)
            tasks = rules.encode(ids, self.ids, tasks_key, "train_tasks")
        elif self._shared:
            raise InputError(
                f"{tasks_key} is missing, and tasks share their labels; add the task of each row"
            )
        else:
            tasks = self.numbers.argmax(0)[labels]
        numbers = self.numbers_of(labels, tasks)
        if len(astray := labels[numbers < 0]):
            raise InputError(
                f"{tasks_key} puts label {some(self.labels[astray[:1]])} in another task than "
                "train_tasks does; give each label the same task in both splits"
            )
        return torch.from_numpy(numbers), torch.from_numpy(tasks)

    def predictions(self, arrays: Arrays, test: Samples) -> Tensor:
        """Return `test_predictions` as class numbers.

        A predicted label that no training row has counts as wrong, and becomes −1. Predictions that
        look like indices of the head's rows, and not like labels, are refused.
        """
        given = rules.column(arrays["test_predictions"], "test_predictions", len(test))
        labels = rules.find(given, self.labels)
        like_rows = (rules.find(given, np.arange(self.n_classes)) >= 0).all() and not self.restarts
        is_doubtful = (labels < 0).all() or (like_rows and (labels < 0).any())
        if is_doubtful and (rules.find(given, self._outputs(arrays)) < 0).any():
            raise InputError(
                f"test_predictions holds {some(np.unique(given[labels < 0]))}, and the labels are "
                f"{some(self.labels)}; give labels, and not rows of the head"
            )
        tasks = test.tasks.numpy()
        later = given[(tasks > 0) & (tasks <= self.current_task(arrays))]
        places = rules.find(later, np.arange((self.numbers >= 0).sum(1).max()))
        is_astray = (self.numbers[tasks, labels] < 0)[(tasks > 0) & (labels >= 0)].all()
        if self._is_til and not self.restarts and len(later) and (places >= 0).all() and is_astray:
            raise InputError(
                "test_predictions starts again in each task, and the labels don't; give labels, "
                "and not rows of each task's head"
            )
        numbers = self.numbers[tasks, labels] if self.restarts else labels
        return torch.from_numpy(np.where(labels < 0, -1, numbers))

    def _outputs(self, arrays: Arrays) -> np.ndarray:
        """Return the label of each of the head's outputs, including any that belong to no class."""
        if (named := arrays.get("head_labels")) is not None:
            return rules.by_value(rules.column(named, "head_labels", named.size))
        logits = arrays.get("train_logits", np.empty(0))
        width = max(len(arrays.get("head_weight", ())), *logits.shape[-1:])
        is_indexed = width > self.n_classes and self.labels.dtype.kind == "i"
        return np.arange(width) if is_indexed else self.labels

    def current_task(self, arrays: Arrays) -> int:
        """Return the number of the file's `current_task`, which by default is the last task."""
        if "current_task" not in arrays or "train_tasks" not in arrays:
            return len(self.ids) - 1
        given = rules.column(arrays["current_task"], "current_task", 1)
        return int(rules.encode(given, self.ids, "current_task", "train_tasks")[0])
