"""The accuracies that are logged between the steps of a task."""

from torch import Tensor

from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.trajectory import HEAD, HEAD_PAST, LDA_PAST
from nc_extension.measure.values import Metrics, mean_of_all
from nc_extension.readouts.base import Context
from nc_extension.readouts.scoring import accuracy_of, score
from nc_extension.readouts.table import OWN_HEAD, TRACKED_LDA


def tracked_head(snapshot: Snapshot) -> Metrics:
    """Score the model's predictions on each task so far, and on the past tasks together."""
    assert isinstance(snapshot.predictions, Tensor)
    scored = accuracy_of(OWN_HEAD.accuracy, snapshot, snapshot.predictions)
    return as_tracked(scored, snapshot.current_task)


def as_tracked(scored: Metrics, current_task: int) -> Metrics:
    """Return the head's accuracies among these metrics, under the names of the curves."""
    own = {(HEAD, task): v for (name, task), v in scored.items() if name == OWN_HEAD.accuracy}
    return own | _on_past_tasks(HEAD_PAST, own, HEAD, current_task)


def tracked_lda(snapshot: Snapshot, context: Context) -> Metrics:
    """Fit an LDA to the snapshot's training samples, and score it on the past tasks."""
    if context.task == 0:
        return {}
    scored = score(TRACKED_LDA, snapshot, context).metrics
    return _on_past_tasks(LDA_PAST, scored, TRACKED_LDA.accuracy, context.task)


def _on_past_tasks(name: str, scored: Metrics, accuracy: str, current_task: int) -> Metrics:
    past = [scored[accuracy, task] for task in range(current_task) if (accuracy, task) in scored]
    return {(name, None): mean_of_all(past, "there is no past task")} if past else {}
