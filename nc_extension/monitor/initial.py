"""The final probe's job, done on the features that a network has before its first step."""

from nc_extension.config import Settings
from nc_extension.errors import one_line
from nc_extension.measure.values import Undefined
from nc_extension.monitor.measurer import Measurer
from nc_extension.readouts.base import Context
from nc_extension.readouts.scoring import score
from nc_extension.readouts.table import PROBE


def initial_probe(measurer: Measurer, settings: Settings) -> list[float] | str:
    """Return the probe's accuracy on each task, or the reason why there is none."""
    try:
        snapshot = measurer.at_start()
    except Exception as error:  # a model need not work before its first task has set it up
        return f"the model could not be read before its first step ({one_line(error)[:160]})"
    if isinstance(snapshot, Undefined):
        return snapshot.reason
    context = Context(settings.scenario, snapshot.current_task, settings.probe)
    scored = score(PROBE, snapshot, context).metrics
    if settings.probe == "converged" and scored["probe_converged", None] == 0:
        return "the probe did not converge on the initial features"
    return [scored[PROBE.accuracy, task] for task in snapshot.seen_tasks]
