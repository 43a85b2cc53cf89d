"""A classifier as a readout: it learns one task at a time, beside any model."""

from dataclasses import dataclass

from torch import Tensor

from nc_extension import seeds
from nc_extension.classifiers.base import Classifier
from nc_extension.classifiers.driver import Lesson, teach
from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.measure.chunks import in_chunks
from nc_extension.measure.values import Undefined
from nc_extension.readouts.base import Context, Inputs, Weights

NOT_KEPT_UP = Undefined("the classifier could not be updated at the end of an earlier task")
OTHER_WIDTH = Undefined(
    "the number of features has changed, so the stored statistics no longer fit"
)


@dataclass(frozen=True)
class ClassifierPredictions:
    """Turns a classifier's scores into predicted labels, one chunk of samples at a time."""

    classifier: Classifier
    multi_head: bool

    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        def best(rows: Tensor, own_tasks: Tensor | None) -> Tensor:
            return self.classifier(rows, own_tasks).argmax(1)

        return in_chunks(best, features, tasks if self.multi_head else None)


def fit(name: str, context: Context, inputs: Inputs) -> ClassifierPredictions | Undefined:
    """Return the classifier of this name, once it has learned the task that has just ended.

    If the network itself predicts by that classifier, the readout scores the very same one.
    """
    is_the_networks = name in inputs.classifiers and name not in context.state
    classifier = inputs.classifiers[name] if is_the_networks else _updated(name, context, inputs)
    if isinstance(classifier, Undefined):
        return classifier
    return ClassifierPredictions(classifier, multi_head=context.scenario == "til")


def recalled(name: str, state: dict[str, Weights]) -> Classifier:
    """Return the classifier of this name as the readouts' state holds it, or else a new one."""
    classifier = CLASSIFIERS[name].make()
    if name in state:
        classifier.load_state_dict(state[name])
    return classifier


def _updated(name: str, context: Context, inputs: Inputs) -> Classifier | Undefined:
    observed, task = inputs.samples(), context.task
    classifier, previous = recalled(name, context.state), None
    if task > 0:
        if classifier.n_features not in (None, observed.features.shape[1]):
            return OTHER_WIDTH
        if task - 1 not in classifier.tasks:
            return NOT_KEPT_UP
        previous = inputs.features_under(context.previous)
    if isinstance(previous, Undefined):
        return previous

    lesson = Lesson(observed, previous, inputs.head, context.scenario)
    teach(classifier, lesson, seeds.torch_generator(context.seed, name, task), context.device)
    context.state[name], context.state["previous"] = classifier.state_dict(), inputs.weights()
    return classifier
