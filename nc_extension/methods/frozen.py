"""`frozen`: the backbone is never trained, and only a classifier learns from its features."""

from typing import Any, ClassVar

from nc_extension.config import Settings
from nc_extension.errors import InputError
from nc_extension.methods.base import Method


class NoTraining(Method):
    """A method that takes no steps. The trainer updates its classifier, as for any method."""

    NAME = "frozen"
    CLASSIFIER = "ncm"
    TRAINS = False
    DEFAULTS: ClassVar = {"classifier": CLASSIFIER, "buffer_percent": 0.0, "precision": "auto"}

    @classmethod
    def check(cls, settings: Settings, options: Any) -> None:
        if settings.bottleneck_dim:
            raise InputError(
                f"{cls.NAME} trains nothing, so a bottleneck would stay random; "
                "give --bottleneck_dim none"
            )
        if settings.backbone == "none" and settings.precision == "bf16":
            raise InputError(
                "--precision bf16 is for a backbone, and this run has none; leave the flag out"
            )

    def begin_task(self, task: int) -> None:
        """Do nothing, since there is no training to prepare."""

    def step(self, index: int) -> float:
        raise IndexError("a frozen backbone takes no steps")
