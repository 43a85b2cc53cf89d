"""What all classifiers share: the checks on input, and tensors that grow with the classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from nc_extension.classifiers.task_samples import (
    checked_features,
    checked_ids,
    largest_magnitude,
    require_tensor,
    task_samples,
)
from nc_extension.errors import InputError
from nc_extension.measure.chunks import in_chunks
from nc_extension.measure.device import full_precision
from nc_extension.measure.samples import Samples

UNSEEN = -1e4
"""The logit of a label that has not been learned, or that may not compete."""
OVERFLOW = "the class statistics overflow; bring the features and the previous ones nearer to 1"


class Classifier(nn.Module, ABC):
    """A classifier that learns from the features of one task at a time.

    It stores no samples and has no parameters to train. Casting it, or a model that holds it, never
    lowers the precision of its statistics. An update that fails changes nothing.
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

    @torch.inference_mode(False)  # what is stored here must be usable in a backward pass
    @torch.no_grad()
    @full_precision()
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
        """Learn a task that has just ended, from the features of its training samples.

        If you have a buffer, add its rows to those of the task. Without `tasks`, a row with an
        earlier task's label counts as a stored sample, so a class can't come back as new data.
        Stored samples help to measure the feature drift, and the corrected head is fitted to them
        too. They are not counted again in the class statistics.

        Bad input raises `InputError` and changes nothing. An update never draws from torch's
        global random stream.

        Args:
            features: The (n, d) features of the task's training samples, computed in eval mode and
                without augmentation. They may be on any device.
            labels: The (n,) integer labels, each 0 or more.
            previous: The (n, d) features of the same samples under the network as it was at the
                last update. They are used to correct the statistics for feature drift. Leave them
                out for the first task, and whenever the features have not changed.
            tasks: The (n,) task of each sample, counted from 0. It is needed only where tasks
                share their labels, as in DIL.
            generator: The source of any random choice, such as of synthetic features. The default
                is a new generator that is seeded with the task's number.
            device: The CUDA device to fit on. The default is the features' device. With any other
                kind of device, the fit runs on the CPU.
        """
        observed, previous = self._checked_update(features, labels, previous, tasks)
        if previous is not None and torch.equal(previous, observed.features):
            previous = None
        generator = generator or torch.Generator().manual_seed(int(observed.tasks.max()))
        with self._all_or_nothing(generator):
            self._update(observed, previous, generator, fitting_device(device or features.device))

    @abstractmethod
    def _update(
        self,
        observed: Samples,
        previous: Tensor | None,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        """Learn from samples that have been checked, and are on the CPU."""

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

    @contextmanager
    def _all_or_nothing(self, generator: torch.Generator) -> Iterator[None]:
        """Undo an update that fails. It must replace the tensors, and never write into them."""
        attributes, tensors, stream = dict(vars(self)), dict(self._buffers), generator.get_state()
        try:
            yield
            for value in self.buffers():
                if value.is_floating_point() and not math.isfinite(largest_magnitude(value)):
                    raise InputError(OVERFLOW)
        except BaseException as error:
            vars(self).update(attributes, _buffers=tensors)
            generator.set_state(stream)
            if isinstance(error, torch.linalg.LinAlgError):  # it is given infinite values
                raise InputError(OVERFLOW) from error
            raise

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

    @abstractmethod
    def _logits(self, features: Tensor, tasks: Tensor | None) -> Tensor:
        """Return what `forward` does, for a few rows that have been checked."""

    def _checked_logits(self, features: Tensor, tasks: Tensor | None) -> Tensor:
        """Check the input of `forward`, and score it a chunk at a time, in float32 or wider."""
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
        dtype = torch.promote_types(features.dtype, torch.float32)
        return in_chunks(lambda rows, own: self._logits(rows.to(dtype), own), features, tasks)

    def _check_saved_width(self, saved: Tensor) -> None:
        if self.n_features not in (None, saved.shape[1]):
            raise InputError(
                f"the saved classifier has {saved.shape[1]} features and this one "
                f"{self.n_features}; load it into {type(self).__name__}({saved.shape[1] or ''})"
            )

    def _register(self, dtype: torch.dtype | None = None, **shapes: tuple[int, ...]) -> None:
        """Register statistics that start as zeros, by default in float32 or wider."""
        dtype = dtype or torch.promote_types(torch.get_default_dtype(), torch.float32)
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=self.labels.device))

    def _store(self, **tensors: Tensor) -> None:
        """Replace registered tensors by ones of any shape, keeping their device and precision."""
        for name, value in tensors.items():
            setattr(self, name, value.to(getattr(self, name), copy=True))
        self._count_labels()

    def _count_labels(self) -> None:
        self.n_labels = max(self.labels.tolist(), default=-1) + 1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to`, `.half` and the like to another device or to float64, but no lower."""

        def without_rounding(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_widened = tensor.is_floating_point() and changed.dtype == torch.float64
            is_exact = is_widened or changed.dtype == tensor.dtype
            return changed if is_exact else tensor.to(changed.device)

        return super()._apply(without_rounding, recurse)

    @torch.inference_mode(False)
    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        """Take the saved shapes and precision (float32 at least), so that any state loads."""
        if prefix + self.WIDTH_FROM in state_dict:
            self._check_saved_width(state_dict[prefix + self.WIDTH_FROM])
        for name, own in self.named_buffers():
            if (value := state_dict.get(prefix + name)) is not None:
                is_float = own.is_floating_point()
                dtype = torch.promote_types(value.dtype, torch.float32) if is_float else own.dtype
                setattr(self, name, torch.empty_like(value, dtype=dtype, device=own.device))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        self._count_labels()


def check_count(value: int, name: str, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")


def fitting_device(device: torch.device | str) -> torch.device:
    """Return the device if it is a CUDA one, and otherwise the CPU: Apple's mps has no float64."""
    device = torch.device(device)
    return device if device.type == "cuda" else torch.device("cpu")
