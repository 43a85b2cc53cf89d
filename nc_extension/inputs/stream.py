"""Training and test samples as a sequence of tasks, whoever supplied them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nc_extension.measure.device import take


@dataclass(frozen=True)
class Split:
    """The training or test samples of all tasks.

    They are indices into `store`, so that a memory-mapped dataset is never copied.
    """

    store: Tensor  # (N, H, W, C)
    rows: Tensor  # (n,) into the store
    labels: Tensor  # (n,) the head's output: the class, or in DIL its position in the task
    tasks: Tensor  # (n,)

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, samples: Tensor) -> Tensor:
        return take(self.store, self.rows[samples])

    def batches(self, samples: Tensor, size: int) -> Iterator[Tensor]:
        return map(self.images, samples.split(size))

    def of_task(self, task: int) -> Tensor:
        return (self.tasks == task).nonzero().flatten()


@dataclass(frozen=True)
class Stream:
    """A training split and a test split, both divided into the same sequence of tasks."""

    train: Split
    test: Split
    class_order: list[int]
    """The dataset's own ids of the classes, in the order they are learned."""
    class_names: list[str]
    """The names of the classes, in the same order."""
    digest: str | None = None
    """A hash of the whole dataset's pixels and labels, if it was read from files."""

    @property
    def n_tasks(self) -> int:
        return int(self.train.tasks.max()) + 1

    @property
    def n_outputs(self) -> int:
        return int(self.train.labels.max()) + 1

    def outputs_of(self, task: int) -> slice:
        """Return the range of the head's outputs that this task's labels cover."""
        labels = self.train.labels[self.train.tasks == task]
        return slice(int(labels.min()), int(labels.max()) + 1)

    def on(self, device: torch.device) -> "Stream":
        """Return the stream with its images on `device`.

        They stay where they are if they would take over half of a CUDA device's free memory.
        """
        n_bytes = self.train.store.nbytes + self.test.store.nbytes
        if device.type == "cuda" and n_bytes > torch.cuda.mem_get_info(device)[0] / 2:
            return self
        train, test = (replace(s, store=s.store.to(device)) for s in (self.train, self.test))
        return replace(self, train=train, test=test)
