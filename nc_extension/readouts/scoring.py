"""Scoring the readouts at the end of a task, for runs and for `analyze`."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from nc_extension.measure.device import full_precision
from nc_extension.measure.linear import with_overall
from nc_extension.measure.matrices import pooled_accuracy
from nc_extension.measure.samples import Samples, among
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.table import METRICS, measure
from nc_extension.measure.values import Metrics, Undefined, ratio
from nc_extension.readouts.base import Context, FittedClassifier, Inputs, Readout, Source
from nc_extension.readouts.probes import side_by_side


@dataclass(frozen=True)
class Scored:
    """The metrics of some readouts, with their predictions."""

    metrics: Metrics
    predictions: dict[str, Tensor] = field(default_factory=dict)
    """Each readout's label for each test sample, if it has an accuracy matrix and is defined."""


def measure_all(
    snapshot: Snapshot, readouts: list[Readout], context: Context, inputs: Inputs | None = None
) -> Scored:
    """Compute every statistic of the snapshot, and score the readouts if it has test data."""
    statistics = measure(snapshot)
    if snapshot.test is None:
        return Scored(statistics)
    each = [score(readout, snapshot, context, inputs) for readout in readouts]
    metrics: Metrics = {}
    # The head and the probe lead, in metrics.csv and in analyze's table.
    for values in (*(s.metrics for s in each[:2]), statistics, *(s.metrics for s in each[2:])):
        metrics |= values
    predictions = {name: labels for s in each for name, labels in s.predictions.items()}
    return Scored(metrics, predictions)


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
    """Fit a classifier for each head, and measure its accuracy on each seen task's test data."""
    if readout.fit is None and snapshot.predictions is None:
        return Scored({})
    test = snapshot.test
    assert test is not None
    accuracy: dict[int, float] = {}
    predicted = torch.full_like(test.labels, -1)
    sizes = test.tasks.bincount(minlength=snapshot.current_task + 1).tolist()
    classifiers: list[FittedClassifier] = []
    classifier: FittedClassifier | Undefined | None = None
    heads = [snapshot.seen_tasks] if "inputs" in readout.sees else snapshot.heads
    fit = partial(_fitted, readout, snapshot, context, inputs)
    each = side_by_side(context.probe, fit, heads) if readout.iterative else map(fit, heads)
    for tasks, classifier in zip(heads, each, strict=True):
        if isinstance(classifier, Undefined):
            accuracy |= dict.fromkeys(tasks, classifier)
            continue
        rows = among(test.tasks, tasks)
        predicted[rows] = _predictions(classifier, snapshot, rows)
        accuracy |= _by_task(test, predicted, tasks)
        if classifier is not None:
            classifiers.append(classifier)
    if readout.fit is None and snapshot.head_accuracy is not None:
        accuracy = snapshot.head_accuracy
    metrics, predictions = with_overall(readout.accuracy, accuracy), {}
    if readout.forgetting:
        pooled = pooled_accuracy([*accuracy.values()], [sizes[task] for task in accuracy])
        metrics[readout.pooled_accuracy, None] = pooled
        if not isinstance(pooled, Undefined) and not isinstance(classifier, Undefined):
            predictions[readout.name] = predicted
    if readout.iterative:
        converged = float(all(getattr(classifier, "converged", True) for classifier in classifiers))
        unfitted = metrics[readout.accuracy, None]
        metrics[f"{readout.name}_converged", None] = converged if classifiers else unfitted
    return Scored(metrics, predictions)


def accuracy_of(name: str, snapshot: Snapshot, predicted: Tensor) -> Metrics:
    """Return the accuracy of these labels for the test samples, overall and for each seen task."""
    assert snapshot.test is not None
    so_far = [*range(snapshot.current_task + 1)]  # between steps, `train` may lack some of them
    return with_overall(name, _by_task(snapshot.test, predicted, so_far))


def _by_task(test: Samples, predicted: Tensor, tasks: list[int]) -> dict[int, float]:
    n_tasks = max(tasks) + 1
    sizes = test.tasks.bincount(minlength=n_tasks).tolist()
    hits = test.tasks[predicted == test.labels].bincount(minlength=n_tasks).tolist()
    return {t: ratio(100.0 * hits[t], sizes[t], "the task has no test data") for t in tasks}


def _fitted(
    readout: Readout, snapshot: Snapshot, context: Context, inputs: Inputs | None, tasks: list[int]
) -> FittedClassifier | Undefined | None:
    """Fit the readout for the head that serves these tasks. None stands for the model's own."""
    if readout.fit is None:
        return snapshot.predictions if isinstance(snapshot.predictions, Undefined) else None
    data = [_handed(source, snapshot, tasks, inputs) for source in readout.sees]
    reasons = [part for part in data if isinstance(part, Undefined)]
    return reasons[0] if reasons else readout.fit(context, *data)


def _handed(
    source: Source, snapshot: Snapshot, tasks: list[int], inputs: Inputs | None
) -> Samples | Inputs | Undefined:
    train = snapshot.train
    if source == "inputs" and inputs is not None:
        return inputs
    if source in ("observed", "inputs") and isinstance(snapshot.observed, Undefined):
        return snapshot.observed
    if source == "inputs":
        return Undefined("it needs the network and the observed inputs")
    everything = source == "everything" or (source, snapshot.probe_classes) == ("probed", "all")
    if everything and snapshot.scenario != "til":
        return train
    if source != "observed":
        return train.whole_tasks(tasks)
    observed, cells = snapshot.observed_samples.whole_tasks(tasks), snapshot.cells
    if len(observed.labels.unique()) < len(cells.labels[among(cells.tasks, tasks)].unique()):
        return Undefined("a class has no observed sample")
    return observed


def _predictions(classifier: FittedClassifier | None, snapshot: Snapshot, rows: Tensor) -> Tensor:
    """Label the test samples that the mask `rows` marks. With None, use the model's labels."""
    if classifier is None:
        assert isinstance(snapshot.predictions, Tensor)
        return snapshot.predictions[rows]
    assert snapshot.test is not None
    own = snapshot.test[rows]
    return classifier.predict(own.features, own.tasks).cpu()
