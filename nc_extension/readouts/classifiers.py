"""A closed-form classifier as a readout: it learns one task at a time, beside any model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension import seeds
from nc_extension.classifiers.base import Classifier
from nc_extension.classifiers.table import CLASSIFIERS
from nc_extension.measure.moments import CHUNK
from nc_extension.measure.values import Undefined
from nc_extension.readouts.base import Context, Inputs
from nc_extension.readouts.corrected import NOT_KEPT_UP, OTHER_WIDTH


@dataclass(frozen=True)
class ClassifierPredictions:
    """Turns a classifier's scores into predicted labels, one chunk of samples at a time."""

    classifier: Classifier
    multi_head: bool

    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        labels = []
        for start in range(0, len(features), CHUNK):
            rows = slice(start, start + CHUNK)
            own_tasks = tasks[rows] if self.multi_head and tasks is not None else None
            labels.append(self.classifier(features[rows], own_tasks).argmax(1))
        return torch.cat(labels)


def fit(name: str, context: Context, inputs: Inputs) -> ClassifierPredictions | Undefined:
    """Update the classifier of this name, from the task's training set and the buffer."""
    observed, task, state = inputs.samples(), context.task, context.state
    classifier, previous = CLASSIFIERS[name](), None
    if task > 0:
        if name not in state or state[name]["tasks"].max() != task - 1:
            return NOT_KEPT_UP
        classifier.load_state_dict(state[name])
        if classifier.n_features != observed.features.shape[1]:
            return OTHER_WIDTH
        previous = inputs.features_under(context.previous)
    if isinstance(previous, Undefined):
        return previous

    classifier.update(
        observed.features,
        observed.labels,
        previous,
        tasks=observed.tasks,
        generator=seeds.torch_generator(context.seed, name, task),
        device=context.device,
    )
    state[name], state["previous"] = classifier.state_dict(), inputs.weights()
    return ClassifierPredictions(classifier, multi_head=context.scenario == "til")
