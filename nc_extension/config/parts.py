"""The settings that each part of the package needs. A part is given these, and never the whole.

Every field here is a field of `Settings`, which documents and checks it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from nc_extension.errors import InputError

MAX_SAMPLES_PER_TASK = 5 * 10**8
"""Steps times the batch size. A task's batches are planned at once, at about 40 bytes a sample."""


@dataclass(frozen=True)
class SettingsPart:
    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Pick this part's fields from a run's settings, given by name."""
        return cls(**{item.name: values[item.name] for item in fields(cls)})


@dataclass(frozen=True)
class DatasetSettings(SettingsPart):
    dataset: str
    data_root: str | None
    data_path: str | None
    image_size: int | None


@dataclass(frozen=True)
class TaskSettings(SettingsPart):
    scenario: str
    n_tasks: int
    first_task_classes: int | None
    n_classes: int | None
    class_order: str | None
    holdout: float
    seed: int


@dataclass(frozen=True)
class NetworkSettings(SettingsPart):
    backbone: str
    weights: str
    bottleneck_dim: int | None
    image_size: int | None
    resize_to: int | None
    interpolation: str
    normalize: bool
    batch_size: int
    grad_checkpointing: str
    seed: int


@dataclass(frozen=True)
class KernelSettings(SettingsPart):
    threads: int | None
    fast_kernels: str


@dataclass(frozen=True)
class BufferSettings(SettingsPart):
    buffer_size: int | None
    buffer_percent: float | None
    seed: int

    @property
    def replays(self) -> bool:
        return bool(self.buffer_size or self.buffer_percent)


@dataclass(frozen=True)
class ScheduleSettings(SettingsPart):
    n_epochs: int | None
    n_iters: int | None
    batch_size: int

    def steps_per_task(self, first_task_size: int) -> int:
        steps = self.n_iters or (self.n_epochs or 1) * math.ceil(first_task_size / self.batch_size)
        if steps * self.batch_size > MAX_SAMPLES_PER_TASK:
            raise InputError(
                f"{steps:,} steps of {self.batch_size:,} samples are over the limit of "
                f"{MAX_SAMPLES_PER_TASK:,} per task; lower --n_iters, --n_epochs or --batch_size"
            )
        return steps


@dataclass(frozen=True)
class TrainingSettings(BufferSettings, ScheduleSettings, KernelSettings):
    """What every one of our methods is given, beside its own settings."""

    scenario: str
    n_tasks: int
    classifier: str | None
    augment: bool
    ablate: str
    head_init: str
    lr: float
    optimizer: str
    optim_wd: float
    precision: str
    compile: bool
    freeze_after: int | None = None


@dataclass(frozen=True)
class MeasuringSettings(SettingsPart):
    scenario: str
    seed: int
    measure: bool
    nc_every: int
    nc_samples: int | None
    track_population: bool
    probe: str
    probe_classes: str
    corrected_head: bool
    readouts: str | None
    layers: str | None

    @property
    def further_readouts(self) -> tuple[str, ...]:
        return (*listed_names(self.readouts), *(["corrected"] if self.corrected_head else []))

    @property
    def layer_names(self) -> tuple[str, ...]:
        return listed_names(self.layers)


@dataclass(frozen=True)
class ProgressSettings(MeasuringSettings):
    """What the terminal needs to estimate a run's length and to remark on its results."""

    preset: str | None
    batch_size: int


def listed_names(text: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for name in (text or "").split(",") if name.strip())
