"""The three parts of forgetting: features, competition and head.

P(f, k, j) is the test accuracy on task j of a probe that is fitted on tasks 0 to k, with the
features from the end of task f. With L the last task, a past task j has these parts:

    features     P(j, j, j) − P(L, j, j)    the same classes compete, and only the features differ
    competition  P(L, j, j) − P(L, L, j)    the same features, and later classes or domains join
    head         shallow minus deep         the head fell further behind the probe

The first two add up to deep forgetting, and all three to shallow forgetting.
"""

import math
from collections.abc import Collection, Mapping

from nc_extension.measure.matrices import UNTRAINED, Matrix, forgetting
from nc_extension.measure.values import Metrics, Undefined, mean_of_defined

PARTS = {
    "features": "forgetting_features",
    "competition": "forgetting_competition",
    "head": "forgetting_head",
}
"""The name of each part's metric."""

OTHER_TASKS = Undefined("the head and the probe could not be scored on the same past tasks")


def forgetting_parts(
    head: Matrix, probe: Matrix, refitted: Mapping[int, float], untrained: Collection[int] = ()
) -> Metrics:
    """Split the forgetting of each past task, and average each part over those tasks.

    `head` and `probe` are accuracy matrices, and `refitted` holds P(L, j, j) for each past task j.

    >>> parts = forgetting_parts([[90.0], [10.0, 95.0]], [[92.0], [70.0, 80.0]], {0: 87.0})
    >>> [parts[name, None] for name in PARTS.values()]
    [5.0, 17.0, 58.0]
    """
    shallow, deep = forgetting("drop", head, untrained), forgetting("drop", probe, untrained)
    by_task: dict[int, dict[str, float]] = {}
    for task in range(len(probe) - 1):
        needed = (UNTRAINED,) if task in untrained else (refitted[task], deep["drop", task])
        if undefined := [value for value in needed if math.isnan(value)]:
            by_task[task] = dict.fromkeys(PARTS, undefined[0])
            continue
        total = shallow["drop", task]
        by_task[task] = {
            "features": probe[task][task] - refitted[task],
            "competition": refitted[task] - probe[-1][task],
            "head": total if math.isnan(total) else total - deep["drop", task],
        }

    metrics: Metrics = {}
    for part, name in PARTS.items():
        values = {task: parts[part] for task, parts in by_task.items()}
        metrics[name, None] = mean_of_defined(values.values(), "there is no past task")
        metrics |= {(name, task): value for task, value in values.items()}
    # Means over different tasks would not add up to shallow forgetting.
    if _defined(shallow) != _defined(deep) and not math.isnan(metrics[PARTS["head"], None]):
        metrics[PARTS["head"], None] = OTHER_TASKS
    return metrics


def _defined(drops: Metrics) -> set[int | None]:
    return {task for (_, task), value in drops.items() if not math.isnan(value)}
