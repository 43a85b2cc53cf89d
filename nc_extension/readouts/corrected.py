"""The corrected head as a readout, which --corrected_head adds to any run."""

from nc_extension import seeds
from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.measure.values import Undefined
from nc_extension.readouts.base import Context, Inputs, Weights

REMEMBERED = ("means", "covariance", "labels", "tasks")
"""The classifier's tensors that checkpoints hold. They also hold its drift error if above 0."""
NOT_KEPT_UP = Undefined("the classifier could not be updated at the end of an earlier task")
OTHER_WIDTH = Undefined(
    "the number of features has changed, so the stored statistics no longer fit"
)


def fit(context: Context, inputs: Inputs) -> CorrectedHead | Undefined:
    """Update the classifier at the end of a task, from the task's training set and the buffer."""
    observed, task, state = inputs.samples(), context.task, context.state
    classifier, previous = CorrectedClassifier(rank=0, equal_shares=True, recipe=1).double(), None
    if task > 0:
        if "memory" in state and state["memory"]["means"].shape[1] != observed.features.shape[1]:
            return OTHER_WIDTH
        if "memory" not in state or state["memory"]["tasks"].max() != task - 1:
            return NOT_KEPT_UP
        previous = inputs.features_under(context.previous)
        _recall(classifier, state["memory"])
    if isinstance(previous, Undefined):
        return previous

    classifier.update(
        observed.features,
        observed.labels,
        previous,
        tasks=observed.tasks,
        generator=seeds.torch_generator(context.seed, "corrected", task),
        device=context.device,
    )
    if inputs.head is not None and len(inputs.head[0]) >= classifier.n_labels:
        replays = bool((observed.tasks < task).any())
        classifier.blend_with(*inputs.head, knows_old_classes=replays or context.scenario != "cil")

    learned = classifier.state_dict()
    names = (*REMEMBERED, "drift_error") if classifier.drift_error else REMEMBERED
    state["memory"] = {name: learned[name] for name in names}
    state["previous"] = inputs.weights()
    if "corrected" in context.classifiers:
        context.classifiers["corrected"].load_state_dict(learned)
    return classifier.as_head(multi_head=context.scenario == "til")


def _recall(classifier: CorrectedClassifier, memory: Weights) -> None:
    """Give a new classifier what a checkpoint holds. Its next update fits the rows again."""
    n_cells, d = memory["means"].shape
    no_axes = memory["means"].new_zeros(n_cells, 0, d)
    classifier.load_state_dict(memory | {"axes": no_axes}, strict=False)
