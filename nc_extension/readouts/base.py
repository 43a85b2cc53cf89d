"""What a readout is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from nc_extension.measure.samples import Samples
from nc_extension.measure.values import Undefined

Weights = dict[str, Tensor]
Source = Literal["population", "probed", "everything", "observed", "inputs"]
"""The training rows of the seen tasks; the same, or every task's under --probe_classes all; every
task's; the observed ones; and `Inputs`. In TIL, all but the last hold one task at a time."""


class Rule(Protocol):
    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Inputs:
    """What a continual learner has: the observed inputs, and a network to pass them through."""

    samples: Callable[[], Samples]
    features_under: Callable[[Weights], Tensor | Undefined]
    """The same samples' features, under earlier weights."""
    weights: Callable[[], Weights]
    head: tuple[Tensor, Tensor | None] | None = None
    """The weight and bias of the model's own head, if it is linear."""


@dataclass(frozen=True)
class Context:
    scenario: str
    task: int
    probe: str
    device: torch.device | None = None
    """Where the features are. Those of `Inputs` are on the CPU all the same."""
    seed: int = 0
    state: dict[str, Weights] = field(default_factory=dict)
    """What readouts keep from one task to the next. Checkpoints hold it."""
    classifiers: dict[str, nn.Module] = field(default_factory=dict)
    """The user's live copies of the readouts' classifiers, for a readout to bring up to date."""
    previous: Weights = field(init=False)
    """The network's weights at the last task's end. A readout that will need this task's puts
    them into `state["previous"]`, so that checkpoints hold one copy for all readouts."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "previous", self.state.get("previous", {}))


@dataclass(frozen=True)
class Readout:
    name: str
    label: str
    fit: Callable[..., Rule | Undefined] | None
    """Given the context, then each of `sees`, and nothing else. None for the model's own rule."""
    sees: tuple[Source, ...] = ()
    forgetting: str | None = None
    """That metric's name, for a readout that has an accuracy matrix."""
    optional: bool = False
    """It runs only when asked for."""
    iterative: bool = False
    """Its rule says whether it has `converged`."""

    @property
    def accuracy(self) -> str:
        """That metric's name."""
        return f"{self.name}_accuracy" if self.forgetting else self.name

    @property
    def pooled_accuracy(self) -> str:
        """The name of its accuracy on all test samples together, if it has an accuracy matrix."""
        return f"{self.name}_pooled_accuracy"
