"""A run's accuracy matrices, and the forgetting that follows from them."""

import math
from dataclasses import dataclass, field
from typing import Any

from nc_extension.measure.linear import with_overall
from nc_extension.measure.matrices import (
    UNSCORED,
    Matrix,
    forgetting,
    incremental_accuracy,
    learning_accuracy,
    mean_over_task_ends,
)
from nc_extension.measure.parts import PARTS, forgetting_parts
from nc_extension.measure.values import Metrics, Undefined, reasons
from nc_extension.readouts.refits import Refits
from nc_extension.readouts.table import FORGETTING

NOT_SEEN = Undefined("the network was not seen before its first step")


@dataclass
class Results:
    """The results of a run so far, as summary.json holds them."""

    accuracy: dict[str, Matrix]
    """Each readout's accuracy matrix. Row i lists tasks 0 to i, after task i was learned."""
    probe_converged: list[bool] = field(default_factory=list)
    undefined: dict[str, str] = field(default_factory=dict)
    """The reasons for the last task's undefined values."""
    layers: dict[str, Matrix] = field(default_factory=dict)
    """The probe's matrix at each further layer."""
    untrained: list[int] = field(default_factory=list)
    """The tasks at whose end the network had not been trained yet."""
    pooled: dict[str, list[float]] = field(default_factory=dict)
    """Each readout's accuracy on all test samples together, at each task's end."""
    parts: dict[str, float] = field(default_factory=dict)
    """The three parts of forgetting by their metrics' names, once the last task has ended."""
    refits_converged: list[bool] = field(default_factory=list)
    """Whether each of the further probes behind those parts converged."""
    buffer_note: str = ""
    """How far the buffer fell short of its size in the latest task, if it did."""
    warnings: list[str] = field(default_factory=list)
    """The warnings that bear on the run's numbers."""
    initial_probe: list[float] | str = ""
    """The probe's accuracy on each task with the initial features, or the reason for none."""

    def add_task(self, metrics: Metrics) -> Metrics:
        """Add a row to each matrix, and return the metrics with those derived from the matrices."""
        metrics, tasks = dict(metrics), range(len(self.probe_converged) + 1)
        for name, matrix in self.accuracy.items():
            matrix.append([metrics.get((f"{name}_accuracy", j), math.nan) for j in tasks])
            metrics |= forgetting(FORGETTING[name], matrix, self.untrained)
        for name, matrix in self.accuracy.items():
            incremental = incremental_accuracy(matrix, self.untrained)
            metrics[f"{name}_incremental_accuracy", None] = incremental
            pooled = self.pooled.setdefault(name, [])
            pooled.append(metrics.get((f"{name}_pooled_accuracy", None), math.nan))
            average = mean_over_task_ends(pooled, self.untrained)
            metrics[f"{name}_pooled_incremental_accuracy", None] = average
            metrics |= forgetting(f"{name}_peak_forgetting", matrix, self.untrained, from_peak=True)
        learned = learning_accuracy(self.accuracy["head"], self.untrained)
        metrics["learning_accuracy", None] = learned
        for name in [name for name, task in metrics if task is None]:
            if (layer := name.removeprefix("probe_accuracy@")) != name:
                matrix = self.layers.setdefault(layer, [])
                matrix += [[math.nan] * (i + 1) for i in range(len(matrix), tasks[-1])]  # it is new
                matrix.append([metrics[name, j] for j in tasks])
                metrics |= forgetting(f"deep_forgetting@{layer}", matrix, self.untrained)
        self.probe_converged.append(metrics["probe_converged", None] != 0)
        self.undefined = reasons(metrics)
        return metrics

    def add_parts(self, metrics: Metrics, refits: Refits) -> Metrics:
        """Return the last task's metrics with the three parts and the initial probe added."""
        head, probe = self.accuracy["head"], self.accuracy["probe"]
        metrics = metrics | forgetting_parts(head, probe, refits.accuracy, self.untrained)
        metrics |= self._of_initial_probe()
        self.parts = {name: metrics[name, None] for name in PARTS.values()}
        self.refits_converged = refits.converged
        self.undefined = reasons(metrics)
        return metrics

    def _of_initial_probe(self) -> Metrics:
        name, known = "initial_probe_accuracy", self.initial_probe
        if isinstance(known, str):
            return {(name, None): Undefined(known) if known else NOT_SEEN}
        return with_overall(
            name, {j: UNSCORED if math.isnan(v) else v for j, v in enumerate(known)}
        )

    def forgetting(self, name: str) -> float | None:
        """Return a readout's overall forgetting, or None if no task has been measured."""
        matrix = self.accuracy[name]
        return forgetting(name, matrix, self.untrained)[name, None] if matrix else None

    def as_json(self) -> dict[str, Any]:
        """Return the results in the form that summary.json and checkpoints hold."""
        drops = {FORGETTING[name]: self.forgetting(name) for name in self.accuracy}
        content: dict[str, Any] = {"accuracy": self.accuracy} | drops | self.parts
        content |= {"probe_converged": self.probe_converged, "undefined": self.undefined}
        optional = ["pooled", "refits_converged", "layers", "untrained", "buffer_note", "warnings"]
        optional.append("initial_probe")
        return content | {key: value for key in optional if (value := getattr(self, key))}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Results":
        def matrices(key: str) -> dict[str, Matrix]:
            return {
                name: [[*map(_number, row)] for row in matrix]
                for name, matrix in content.get(key, {}).items()
            }

        initial = content.get("initial_probe", "")
        return cls(
            matrices("accuracy"),
            content["probe_converged"],
            content["undefined"],
            matrices("layers"),
            content.get("untrained", []),
            {name: [*map(_number, values)] for name, values in content.get("pooled", {}).items()},
            {name: _number(content[name]) for name in PARTS.values() if name in content},
            content.get("refits_converged", []),
            content.get("buffer_note", ""),
            content.get("warnings", []),
            initial if isinstance(initial, str) else [*map(_number, initial)],
        )


def _number(value: float | None) -> float:
    return math.nan if value is None else value
