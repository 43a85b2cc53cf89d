"""Scoring the readouts at the end of a task, for runs and for `analyze`."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nc_extension.measure.device import full_precision
from nc_extension.measure.linear import with_overall
from nc_extension.measure.matrices import pooled_accuracy
from nc_extension.measure.samples import Samples, among
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.table import METRICS, measure
from nc_extension.measure.values import Metrics, Undefined, ratio
from nc_extension.readouts.base import Context, Inputs, Readout, Rule, Source


@dataclass(frozen=True)
class Scored:
    metrics: Metrics
    rules: dict[str, Rule]
    """By readout. In TIL, the last head's."""
    predictions: dict[str, Tensor] = field(default_factory=dict)
    """Each readout's label for each test sample, if it has an accuracy matrix and is defined."""


def measure_all(
    snapshot: Snapshot, readouts: list[Readout], context: Context, inputs: Inputs | None = None
) -> Scored:
    statistics = measure(snapshot)
    if snapshot.test is None:
        return Scored(statistics, {})
    return joined(statistics, [score(readout, snapshot, context, inputs) for readout in readouts])


def joined(statistics: Metrics, each: list[Scored]) -> Scored:
    """Put the statistics together with the readouts, which come in the table's order."""
    metrics: Metrics = {}
    # The head and the probe lead, in metrics.csv and in analyze's table.
    for values in (*(s.metrics for s in each[:2]), statistics, *(s.metrics for s in each[2:])):
        metrics |= values
    rules = {name: rule for s in each for name, rule in s.rules.items()}
    predictions = {name: labels for s in each for name, labels in s.predictions.items()}
    return Scored(metrics, rules, predictions)


def head_only(
    readouts: list[Readout], accuracy: dict[int, float], test_sizes: list[int], reason: Undefined
) -> Metrics:
    """Return a task's metrics where the head's accuracy is known, and the features are not."""
    metrics: Metrics = {}
    for readout in readouts:
        own = {task: reason if readout.fit else value for task, value in accuracy.items()}
        metrics |= with_overall(readout.accuracy, own)
        if readout.forgetting:
            sizes = test_sizes[: len(own)]
            metrics[readout.pooled_accuracy, None] = pooled_accuracy([*own.values()], sizes)
        if readout.iterative:
            metrics[f"{readout.name}_converged", None] = reason
    return metrics | {(name, None): reason for name in (*(m.name for m in METRICS), "cka")}


@full_precision()
def score(
    readout: Readout, snapshot: Snapshot, context: Context, inputs: Inputs | None = None
) -> Scored:
    """Fit a rule for each head, and take its accuracy on each seen task's test data."""
    if readout.fit is None and snapshot.predictions is None:
        return Scored({}, {})
    test = snapshot.test
    assert test is not None
    accuracy: dict[int, float] = {}
    predicted = torch.full_like(test.labels, -1)
    sizes = test.tasks.bincount(minlength=snapshot.current_task + 1).tolist()
    rules: list[Rule] = []
    rule: Rule | Undefined | None = None
    for tasks in [snapshot.seen_tasks] if "inputs" in readout.sees else snapshot.heads:
        data = [_handed(source, snapshot, tasks, inputs) for source in readout.sees]
        rule = next((d for d in data if isinstance(d, Undefined)), None)
        if readout.fit is None and isinstance(snapshot.predictions, Undefined):
            rule = snapshot.predictions
        if rule is None and readout.fit:
            rule = readout.fit(context, *data)
        if isinstance(rule, Undefined):
            accuracy |= dict.fromkeys(tasks, rule)
            continue
        rows = among(test.tasks, tasks)
        predicted[rows] = _predictions(rule, snapshot, rows)
        hits = test.tasks[predicted == test.labels].bincount(minlength=len(sizes)).tolist()
        for task in tasks:
            accuracy[task] = ratio(100.0 * hits[task], sizes[task], "the task has no test data")
        if rule is not None:
            rules.append(rule)
    if readout.fit is None and snapshot.head_accuracy is not None:
        accuracy = snapshot.head_accuracy
    metrics, predictions = with_overall(readout.accuracy, accuracy), {}
    if readout.forgetting:
        pooled = pooled_accuracy([*accuracy.values()], [sizes[task] for task in accuracy])
        metrics[readout.pooled_accuracy, None] = pooled
        if not isinstance(pooled, Undefined) and not isinstance(rule, Undefined):
            predictions[readout.name] = predicted
    if readout.iterative:
        converged = float(all(getattr(rule, "converged", True) for rule in rules))
        unfitted = metrics[readout.accuracy, None]
        metrics[f"{readout.name}_converged", None] = converged if rules else unfitted
    return Scored(metrics, {readout.name: rules[-1]} if rules else {}, predictions)


def _handed(
    source: Source, snapshot: Snapshot, tasks: list[int], inputs: Inputs | None
) -> Samples | Inputs | Undefined:
    train = snapshot.train
    if source in ("observed", "inputs") and isinstance(snapshot.observed, Undefined):
        return snapshot.observed
    if source == "inputs":
        return inputs or Undefined("it needs the network and the observed inputs")
    everything = source == "everything" or (source, snapshot.probe_classes) == ("probed", "all")
    if everything and snapshot.scenario != "til":
        return train
    rows = among(train.tasks, tasks)
    if source != "observed":
        return train[rows]
    observed = train[rows & snapshot.observed_rows]
    if len(observed.labels.unique()) < len(train.labels[rows].unique()):
        return Undefined("a class has no observed sample")
    return observed


def _predictions(rule: Rule | None, snapshot: Snapshot, rows: Tensor) -> Tensor:
    """Label the test samples that the mask `rows` marks. With no rule, the model labels them."""
    if rule is None:
        assert isinstance(snapshot.predictions, Tensor)
        return snapshot.predictions[rows]
    assert snapshot.test is not None
    own = snapshot.test[rows]
    return rule.predict(own.features, own.tasks).cpu()
