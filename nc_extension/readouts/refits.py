"""The further probe fits that split deep forgetting into features and competition."""

from dataclasses import dataclass, replace

from nc_extension.measure.device import full_precision
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.readouts.base import Context
from nc_extension.readouts.probes import side_by_side
from nc_extension.readouts.scoring import Scored, score
from nc_extension.readouts.table import PROBE

NOT_ON_SEEN = Undefined("the three parts need the probe on seen classes (--probe_classes seen)")


@dataclass(frozen=True)
class Refits:
    """The results of the probes that are fitted again after the last task."""

    accuracy: dict[int, float]
    """The accuracy on each past task."""
    converged: list[bool]
    """Whether each probe that had to be fitted converged."""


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

    def refitted(task: int) -> Scored:
        # This is the same call that scored the task at its end, so features that have not
        # changed give that accuracy again, even where the fit does not converge.
        return score(PROBE, replace(snapshot, current_task=task), context)

    accuracy, converged = {}, []
    for task, scored in zip(past, side_by_side(context.probe, refitted, past), strict=True):
        accuracy[task] = scored.metrics[PROBE.accuracy, task]
        if not isinstance(value := scored.metrics["probe_converged", None], Undefined):
            converged.append(value == 1)
    return Refits(accuracy, converged)
