"""`frozen`: the backbone is never trained, and only a classifier learns from its features."""

from nc_extension.methods.base import Method


class NoTraining(Method):
    """A method that takes no steps. The trainer updates its classifier, as for any method."""

    NAME = "frozen"
    CLASSIFIER = "ncm"
    TRAINS = False

    def begin_task(self, task: int) -> None:
        """Do nothing, since there is no training to prepare."""

    def step(self, index: int) -> float:
        raise IndexError("a frozen backbone takes no steps")
