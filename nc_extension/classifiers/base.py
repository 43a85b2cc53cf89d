"""What all classifiers share: the checks on input, and tensors that grow with the classes."""

from abc import ABC, abstractmethod
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nc_extension.classifiers.task_samples import (
    checked_features,
    checked_ids,
    require_tensor,
    task_samples,
)
from nc_extension.errors import InputError
from nc_extension.measure.samples import Samples

UNSEEN = -1e4
"""The logit of a label that has not been learned, or that may not compete."""


class Classifier(nn.Module, ABC):
    """A classifier that learns from the features of one task at a time.

    It stores no samples and has no parameters to train.
    """

    WIDTH_FROM: ClassVar[str] = "means"
    """The name of the registered tensor that has one column per feature."""

    labels: Tensor  # (K,) the label of each (task, label) cell so far
    tasks: Tensor  # (K,)

    def __init__(self, n_features: int | None) -> None:
        super().__init__()
        if n_features is not None:
            check_count(n_features, "n_features", least=1)
        for name in ("labels", "tasks"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))
        self.n_labels = 0
        """The largest label so far, plus 1."""

    @abstractmethod
    def update(
        self,
        features: Tensor,
        labels: Tensor,
        previous: Tensor | None = None,
        *,
        tasks: Tensor | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        """Learn a task that has just ended, from the (n, d) features of its training samples."""

    @property
    def n_features(self) -> int | None:
        """The number of features, or `None` while it is not yet known."""
        return getattr(self, self.WIDTH_FROM).shape[1] or None

    def linear_rows(self) -> tuple[Tensor, Tensor] | None:
        """Return the linear head that predicts as this classifier does, if there is one.

        Returns:
            The (L,) labels and their (L, d + 1) rows of weights, with the bias in the last column.
            A classifier that is not linear returns `None`.
        """
        return None

    def extra_repr(self) -> str:
        return f"n_features={self.n_features}, classes={len(self.labels.unique())}"

    def _checked_update(
        self, features: Tensor, labels: Tensor, previous: Tensor | None, tasks: Tensor | None
    ) -> tuple[Samples, Tensor | None]:
        """Return the samples with their tasks, and their previous features, on the CPU."""
        rows = checked_features(features, "features", self.n_features)
        known = list(zip(self.tasks.tolist(), self.labels.tolist(), strict=True))
        observed = task_samples(rows, labels, tasks, known)
        if previous is not None:
            previous = checked_features(previous, "previous", rows.shape[1])
            if len(previous) != len(rows):
                raise InputError(
                    f"previous has {len(previous)} rows and features has {len(rows)}; give the "
                    "features of the same samples, in the same order"
                )
        return observed, previous

    def _checked_forward(
        self, features: Tensor, tasks: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the features in float32 or wider, and the tasks on the features' device."""
        require_tensor(features, "features")
        if not self.n_labels:
            raise InputError("the classifier has learned no class yet; call update first")
        if features.ndim != 2 or features.shape[1] != self.n_features:
            shape = tuple(features.shape)
            raise InputError(f"features has shape {shape}; give (n, {self.n_features})")
        if tasks is not None:
            tasks, last = checked_ids(tasks, "tasks", len(features)), int(self.tasks[-1])
            if (tasks > last).any():
                raise InputError(f"tasks must be from 0 to {last}, the last task learned so far")
            tasks = tasks.to(features.device)
        return features.to(torch.promote_types(features.dtype, torch.float32)), tasks

    def _store(self, **tensors: Tensor) -> None:
        """Replace registered tensors by ones of any shape, keeping their device and precision."""
        for name, value in tensors.items():
            setattr(self, name, value.to(getattr(self, name), copy=True))
        self._count_labels()

    def _count_labels(self) -> None:
        self.n_labels = max(self.labels.tolist(), default=-1) + 1

    @torch.inference_mode(False)
    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        """Take the saved shapes and precision first, so that any number of classes loads."""
        saved = state_dict.get(prefix + self.WIDTH_FROM)
        if saved is not None and self.n_features not in (None, saved.shape[1]):
            raise InputError(
                f"the saved classifier has {saved.shape[1]} features and this one "
                f"{self.n_features}; load it into {type(self).__name__}({saved.shape[1] or ''})"
            )
        for name, own in self.named_buffers():
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=own.device))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        self._count_labels()


def check_count(value: int, name: str, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


def fitting_device(device: torch.device | str) -> torch.device:
    """Return the device if it is a CUDA one, and otherwise the CPU: Apple's mps has no float64."""
    device = torch.device(device)
    return device if device.type == "cuda" else torch.device("cpu")
