"""The further probe fits that split deep forgetting into features and competition."""

from dataclasses import replace

from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.values import Metrics, Undefined
from nc_extension.readouts.base import Context
from nc_extension.readouts.scoring import score
from nc_extension.readouts.table import PROBE, REFITS_CONVERGED

NOT_ON_SEEN = Undefined("the three parts need the probe on seen classes: --probe_classes seen")


def refit_probes(
    snapshot: Snapshot, context: Context, measured: Metrics
) -> tuple[dict[int, float], Metrics]:
    """Score each past task j with a probe that is fitted on tasks 0 to j, with today's features.

    `measured` holds the ordinary probe's values on this snapshot. Returns the accuracy on each
    past task, and the metric that says whether all of the fits converged.
    """
    past, converged = snapshot.past_tasks, (REFITS_CONVERGED, None)
    if snapshot.scenario == "til":  # each task has a probe of its own, which is fitted already
        accuracy = {task: measured[PROBE.accuracy, task] for task in past}
        return accuracy, {converged: measured["probe_converged", None]}
    if snapshot.probe_classes != "seen":
        return dict.fromkeys(past, NOT_ON_SEEN), {converged: NOT_ON_SEEN}

    accuracy, flags = {}, []
    for task in past:
        # This is the very call that scored the task at its end, so features that have not
        # changed give that accuracy again, even where the fit does not converge.
        values = score(PROBE, replace(snapshot, current_task=task), context).metrics
        accuracy[task] = values[PROBE.accuracy, task]
        if not isinstance(flag := values["probe_converged", None], Undefined):
            flags.append(flag)
    return accuracy, {converged: min(flags, default=Undefined("no past task has a probe"))}
