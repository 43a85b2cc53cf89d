"""The interface of a readout, which is a way to predict labels from features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from nc_extension.classifiers.base import Classifier
from nc_extension.classifiers.driver import TrainedHead
from nc_extension.measure.samples import Samples
from nc_extension.measure.values import Undefined

Weights = dict[str, Tensor]
Source = Literal["population", "probed", "everything", "observed", "inputs"]
"""The data that a readout may ask for. In TIL, all but "inputs" hold one task at a time.

- "population": the training rows of the seen tasks.
- "probed": the same, or those of every task under --probe_classes all.
- "everything": the training rows of every task.
- "observed": the observed rows.
- "inputs": an `Inputs`.
"""


class FittedClassifier(Protocol):
    """What fitting a readout returns: anything that predicts labels from features."""

    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Inputs:
    """What a continual learner has: the observed inputs, and a network to pass them through."""

    samples: Callable[[], Samples]
    features_under: Callable[[Weights], Tensor | Undefined]
    """Gives the same samples' features under the network that `weights` recorded a task ago."""
    weights: Callable[[], Weights]
    """Records the present network: its weights, or the features that will be asked of it."""
    head: TrainedHead | None
    """The model's trained head, if it is linear."""
    classifiers: dict[str, Classifier]
    """The classifier that the network predicts by, if any, under its name."""


@dataclass(frozen=True)
class Context:
    """What a readout is told about the run, and the state that it keeps between tasks."""

    scenario: str
    task: int
    probe: str
    device: torch.device | None = None
    """The device that the features are on. Those of `Inputs` are always on the CPU."""
    seed: int = 0
    state: dict[str, Weights] = field(default_factory=dict)
    """What readouts keep from one task to the next. Checkpoints hold it."""
    previous: Weights = field(init=False)
    """The record of the network at the last task's end. A readout that will need this task's puts
    it into `state["previous"]`, so that checkpoints hold one copy for all readouts."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "previous", self.state.get("previous", {}))


@dataclass(frozen=True)
class Readout:
    """A row of the table of readouts: how one is fitted, and which data it may see."""

    name: str
    label: str
    fit: Callable[..., FittedClassifier | Undefined] | None
    """Takes the context and the data that `sees` names. It is None for the model's own head."""
    sees: tuple[Source, ...] = ()
    forgetting: str | None = None
    """The name of its forgetting metric. A readout that has one also gets an accuracy matrix."""
    optional: bool = False
    """Whether it runs only when it is asked for."""
    iterative: bool = False
    """Whether its fitted classifier has a `converged` attribute, which is then logged."""

    @property
    def accuracy(self) -> str:
        """The name of its accuracy metric."""
        return f"{self.name}_accuracy" if self.forgetting else self.name

    @property
    def pooled_accuracy(self) -> str:
        """The name of its accuracy on all test samples together, if it has an accuracy matrix."""
        return f"{self.name}_pooled_accuracy"
