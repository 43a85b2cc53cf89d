"""One network's features at one moment: all that the metrics are computed from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from nc_extension.measure.chunks import CHUNK, in_chunks
from nc_extension.measure.device import send, take
from nc_extension.measure.geometry import Geometry
from nc_extension.measure.linear import Linear, allowed_labels, restricted_argmax, spare_outputs
from nc_extension.measure.samples import Cells, Samples
from nc_extension.measure.values import Undefined

MILD_MASK = -50
"""A logit at or below this value counts as masked, if it is the same for every sample."""
OfFeatures = Callable[[Tensor], Tensor]
"""A function from some rows' features to their logits, for when all logits are too many to hold."""


@dataclass(frozen=True)
class Snapshot:
    """One network's features, head and predictions at one moment.

    A field that is None was not given, and the metrics that need it are left out. A field that is
    `Undefined` can't be known, and the metrics that need it are undefined for the same reason.
    """

    train: Samples
    """The population. It may include future tasks."""
    test: Samples | None
    observed: Tensor | Undefined
    """The mask of the rows of `train` that the model trains on."""
    scenario: str = "cil"
    current_task: int = 0
    head_weight: Tensor | Undefined | None = None  # (labels, d)
    head_bias: Tensor | None = None
    test_predictions: Tensor | Undefined | None = None
    """The model's own predictions. Without them, the head's are used."""
    probe: str = "converged"
    probe_classes: str = "seen"
    sequential: bool = True
    """False for features with no task ids: metrics of past classes then cover every class."""
    train_logits: Tensor | OfFeatures | Undefined | None = None  # (n, labels)
    """The model's own logits, for when `head_weight` and `head_bias` don't give them."""
    test_logits: Tensor | Undefined | None = None
    """The same for the test samples."""
    layers: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """For each further layer, its features of the rows of `train` and of `test`."""
    unpaired: dict[int, Undefined] = field(default_factory=dict)
    """For each task whose test rows can't be paired with those from its end, the reason why."""
    head_accuracy: dict[int, float] | None = None
    """Each task's accuracy by the user's own evaluation. It replaces that of the predictions."""
    owned: Tensor | None = None
    """The labels that belong to any task, including later ones. The head's other outputs are
    spare. None means that it has no spare outputs."""

    @property
    def cells(self) -> Cells:
        return self.train.cells

    @cached_property
    def is_blurry(self) -> bool:
        """Whether this is CIL with classes that recur in several tasks."""
        return self.scenario == "cil" and self.cells.share_labels

    @property  # if it were cached, the snapshot would hold itself, and outlive its task
    def by_class(self) -> "Snapshot":
        """The snapshot with one task per class, so that the statistics apply where classes recur.

        A seen class has its samples so far, and belongs to the last task that had any.
        """
        return self._with_one_task_per_class if self.is_blurry else self

    @cached_property
    def _with_one_task_per_class(self) -> "Snapshot":
        train, logits = self.train, self.train_logits
        has_come = train.tasks <= self.current_task
        rows = has_come | ~torch.isin(train.labels, train.labels[has_come])
        return replace(
            self,
            train=train[rows].with_one_task_per_class(),
            observed=self.observed[rows] if isinstance(self.observed, Tensor) else self.observed,
            train_logits=take(logits, rows) if isinstance(logits, Tensor) else logits,
        )

    @cached_property
    def seen_tasks(self) -> list[int]:
        return [task for task in self.cells.tasks.unique().tolist() if task <= self.current_task]

    @cached_property
    def past_tasks(self) -> list[int]:
        return [t for t in self.seen_tasks if t < self.current_task or not self.sequential]

    @cached_property
    def heads(self) -> list[list[int]]:
        """The seen tasks, grouped by the head that predicts their classes."""
        return [[t] for t in self.seen_tasks] if self.scenario == "til" else [self.seen_tasks]

    @cached_property
    def predictions(self) -> Tensor | Undefined | None:
        if self.test_predictions is not None:
            return self.test_predictions
        if self.test is None or not isinstance(self.head_weight, Tensor):
            return None
        head = self._head(torch.arange(len(self.head_weight)))
        allowed = allowed_labels(self.scenario, self.cells.task_labels(), self.current_task)
        spare = spare_outputs(self.scenario, self.owned, len(self.head_weight))

        def best(features: Tensor, tasks: Tensor | None) -> Tensor:
            return restricted_argmax(head.scores(features), allowed[tasks], spare)

        return in_chunks(best, self.test.features, self.test.tasks).cpu()

    @cached_property
    def spare(self) -> Tensor:
        """The outputs in `scores` that compete although they belong to no task.

        Those that the model masks, with one low value for every sample, are left out.
        """
        if self.train_logits is None:
            assert isinstance(self.head_weight, Tensor)
            return spare_outputs(self.scenario, self.owned, len(self.head_weight))
        spare = spare_outputs(self.scenario, self.owned, self._own_logits(torch.arange(1)).shape[1])
        if not len(spare):
            return spare
        chunks = self.logits_of(torch.ones(len(self.train), dtype=torch.bool), spare)
        extremes = torch.cat([torch.stack(logits.aminmax(dim=0)) for logits in chunks])
        lowest, highest = extremes.cpu().aminmax(dim=0)
        return spare[(highest > MILD_MASK) | (highest != lowest)]

    @property
    def scores(self) -> Tensor | OfFeatures | Undefined | None:
        """The source of `logits_of`: the model's own logits, or else the head's weight."""
        return self.head_weight if self.train_logits is None else self.train_logits

    def logits_of(self, rows: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """Yield these labels' logits for the rows of `train` that a mask selects, in chunks."""
        features, chunks = self.train.features, rows.nonzero().flatten().split(CHUNK)
        if self.train_logits is None:
            head = self._head(labels)
            return (head.scores(take(features, own)) for own in chunks)
        return (each[:, send(labels, each.device)] for each in map(self._own_logits, chunks))

    def _own_logits(self, rows: Tensor) -> Tensor:
        if isinstance(self.train_logits, Tensor):
            return take(self.train_logits, rows)
        assert callable(self.train_logits), "ask `lacking` first"
        return self.train_logits(take(self.train.features, rows))

    def _head(self, labels: Tensor) -> Linear:
        assert isinstance(self.head_weight, Tensor)
        weight = self.head_weight[labels].double()
        bias = weight.new_zeros(len(labels)) if self.head_bias is None else self.head_bias[labels]
        return Linear(weight, bias, labels)

    @property
    def observed_rows(self) -> Tensor:
        assert isinstance(self.observed, Tensor), "ask `lacking` first"
        return self.observed

    @cached_property
    def observed_samples(self) -> Samples:
        return self.train[self.observed_rows]

    @cached_property
    def observed_geometry(self) -> Geometry:
        return Geometry(self.observed_samples, self.scenario)

    @cached_property
    def observed_cells(self) -> Tensor:
        """The index of each observed cell among the population's cells."""
        return self.population_geometry.cells.of_row[self.observed_rows].unique()

    @cached_property
    def population_geometry(self) -> Geometry:
        """The population's classes, centred on the observed global mean where that is known."""
        origin = self.observed_geometry.origin if isinstance(self.observed, Tensor) else None
        return Geometry(self.train, self.scenario, origin)

    def gives(self, fields: tuple[str, ...]) -> bool:
        """Return whether all of these fields were given, even if only as `Undefined`."""
        return all(getattr(self, name) is not None for name in fields)

    def lacking(self, fields: tuple[str, ...]) -> Undefined | None:
        """Return the first of these fields that is `Undefined`, or None if all are known."""
        values = (getattr(self, name) for name in fields)
        return next((value for value in values if isinstance(value, Undefined)), None)
