"""Where in the network, and how far, the features of past tasks have changed."""

import math
from dataclasses import replace

from nc_extension.measure.device import Pending, fetch, full_precision, send, take
from nc_extension.measure.similarity import ALL_THE_SAME, cka
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.table import measure
from nc_extension.measure.values import Metrics, Undefined, mean_of_defined
from nc_extension.readouts.base import Context
from nc_extension.readouts.scoring import score
from nc_extension.readouts.table import PROBE

STATE = "test_features"
"""The key of the state that holds each task's test features from the end of that task. Within it,
they are under `<task>` or `<task>@<layer>`. It also holds which of them the head got right."""


@full_precision()
def measure_depth(snapshot: Snapshot, context: Context) -> Metrics:
    """Measure `cka`, and for each further layer its probe, `nc1_ratio` and `cka`.

    A layer's metrics are named `<metric>@<layer>`.
    """
    if snapshot.test is None:
        return {}
    metrics = _drift(snapshot, context, "")
    for layer, (train, test) in snapshot.layers.items():
        inner = replace(
            snapshot,
            train=replace(snapshot.train, features=train),
            test=replace(snapshot.test, features=test),
        )
        values = score(PROBE, inner, replace(context, state={})).metrics
        values |= measure(inner, names=("nc1_ratio",))
        del values[PROBE.pooled_accuracy, None]
        values |= _drift(inner, context, f"@{layer}")
        metrics |= {(f"{name}@{layer}", task): value for (name, task), value in values.items()}
    return metrics


def _drift(snapshot: Snapshot, context: Context, suffix: str) -> Metrics:
    test, kept = snapshot.test, context.state.setdefault(STATE, {})
    assert test is not None
    each: dict[int, Pending] = {}
    for task in range(snapshot.current_task):
        now, then = take(test.features, test.tasks == task), kept.get(f"{task}{suffix}")
        if task in snapshot.unpaired:
            each[task] = snapshot.unpaired[task]
        elif then is None or len(then) != len(now):
            each[task] = Undefined("the test features from the end of that task are not at hand")
        else:
            each[task] = cka(now, send(then, now.device))
    metrics: Metrics = {}
    for task, value in fetch(each).items():
        is_flat = math.isnan(value) and not isinstance(value, Undefined)
        metrics["cka", task] = Undefined(ALL_THE_SAME) if is_flat else value
    current = take(test.features, test.tasks == snapshot.current_task)
    kept[f"{snapshot.current_task}{suffix}"] = current.cpu()
    overall: Metrics = {("cka", None): mean_of_defined(metrics.values(), "there is no past task")}
    return overall | metrics
