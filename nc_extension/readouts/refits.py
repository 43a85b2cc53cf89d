"""The further probe fits that split deep forgetting into features and competition."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nc_extension.measure.chunks import in_chunks
from nc_extension.measure.device import full_precision, take
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.readouts import depth
from nc_extension.readouts.base import Context
from nc_extension.readouts.probes import side_by_side
from nc_extension.readouts.scoring import score
from nc_extension.readouts.table import PROBE

FITTED = "fitted_probes"
"""The key of the state that holds what each task's probe was fitted to, and what it scored."""
ROUNDING = 1e-5
NOT_ON_SEEN = Undefined("the three parts need the probe on seen classes (--probe_classes seen)")


@dataclass(frozen=True)
class Refits:
    """The results of the probes that are fitted again after the last task."""

    accuracy: dict[int, float]
    """The accuracy on each past task."""
    converged: list[bool]
    """Whether each probe that had to be fitted converged."""


def remember_fit(snapshot: Snapshot, context: Context, measured: Metrics) -> None:
    """Note the probe of a task's end, so that it is not fitted again to the same features."""
    task = snapshot.current_task
    outcome = torch.tensor(_outcome(measured, task), dtype=torch.float64)
    if snapshot.scenario != "til" and outcome.isfinite().all():
        fitted = context.state.setdefault(FITTED, {})
        fitted[f"{task}.checksum"], fitted[f"{task}.outcome"] = _checksums(snapshot)[task], outcome


@full_precision()
def refit_probes(snapshot: Snapshot, context: Context, measured: Metrics) -> Refits:
    """Score each past task j with a probe that is fitted on tasks 0 to j, on the final features.

    `measured` holds the ordinary probe's accuracies on this snapshot.
    """
    past = snapshot.past_tasks
    if snapshot.scenario == "til":  # each task has a probe of its own, which is fitted already
        return Refits({task: measured[PROBE.accuracy, task] for task in past}, [])
    if snapshot.probe_classes != "seen":
        return Refits(dict.fromkeys(past, NOT_ON_SEEN), [])

    checksums, fitted = _checksums(snapshot), context.state.get(FITTED, {})
    of_refits = replace(context, state=dict(context.state))

    def refitted(task: int) -> list[float]:
        then = fitted.get(f"{task}.checksum")
        if then is not None and then == checksums[task] and _tests_alike(snapshot, context, task):
            return fitted[f"{task}.outcome"].tolist()
        scored = score(PROBE, replace(snapshot, current_task=task), of_refits)
        return _outcome(scored.metrics, task)

    # From the last task backwards, each fit starts from the one before it, which is close.
    outcomes = side_by_side(context.probe, refitted, past[::-1])[::-1]
    accuracy = {task: value for task, (value, _) in zip(past, outcomes, strict=True)}
    return Refits(accuracy, [each == 1 for _, each in outcomes if not isinstance(each, Undefined)])


def _outcome(metrics: Metrics, task: int) -> list[float]:
    return [metrics[PROBE.accuracy, task], metrics["probe_converged", None]]


def _checksums(snapshot: Snapshot) -> Tensor:
    """Return, for each task, a checksum of the bits and labels of the training rows up to it."""
    train = snapshot.train
    of_rows = in_chunks(lambda x, _: x.contiguous().view(torch.int32).sum(1), train.features)
    sums = torch.zeros(int(train.tasks.max()) + 1, dtype=torch.long)
    return sums.index_add_(0, train.tasks, of_rows.cpu() * (2 * train.labels + 1)).cumsum(0)


def _tests_alike(snapshot: Snapshot, context: Context, task: int) -> bool:
    """Tell whether a task's test features are those of its end. Other batches round otherwise."""
    assert snapshot.test is not None
    then = context.state.get(depth.STATE, {}).get(str(task))
    now = take(snapshot.test.features, snapshot.test.tasks == task).cpu()
    if then is None or then.shape != now.shape:
        return False
    return bool((now - then).norm() <= ROUNDING * (then - then.mean(0)).norm())
