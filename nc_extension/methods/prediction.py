"""Keeping the classifier that --classifier names up to date, for any method."""

from torch import Tensor, nn

from nc_extension import seeds
from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.classifiers.predictor import Predictor
from nc_extension.methods.base import Method


class Prediction:
    """Updates the classifier at the end of each task, and lets it predict.

    It sees only what the method may see, and changes nothing in how the features are trained.
    """

    def __init__(self, method: Method, predictor: Predictor) -> None:
        self._method, self._predictor, self._head = method, predictor, method.net.classifier
        self.state: dict[str, Tensor] = {}
        """What a checkpoint within a task must hold: the features as the task began."""

    def begin_task(self, task: int) -> None:
        """Put the trained head back, and record the features before they drift.

        Call it before the method's own `begin_task`, which expects the trained head.
        """
        self._predictor.hand_back(self._head)
        may_drift = task > 0 and self._method.trains_features(task)
        self.state = {"previous": self._features(task)} if may_drift else {}

    def end_task(self, task: int) -> CorrectedHead | None:
        """Update the classifier and let it predict. Return any corrected head, to be saved."""
        method, classifier = self._method, self._predictor.classifier
        settings, train, samples = method.settings, method.stream.train, method.observed(task)
        classifier.update(
            self._features(task),
            train.labels[samples],
            self.state.get("previous"),
            tasks=train.tasks[samples],
            generator=seeds.torch_generator(settings.seed, self._predictor.name, task),
            device=method.device,
        )
        head = None
        if isinstance(classifier, CorrectedClassifier):
            knows = settings.replays or settings.scenario != "cil"
            classifier.blend_with(self._head.weight, self._head.bias, knows_old_classes=knows)
            head = classifier.as_head(multi_head=settings.scenario == "til")
        self._predictor.take_over(self._head)
        return head

    def _features(self, task: int) -> Tensor:
        method, net = self._method, self._method.net
        return method.read_features(nn.Sequential(net.body, net.bottleneck), method.observed(task))
