"""The options of a comparison, checked."""

from dataclasses import dataclass
from numbers import Integral, Real

from nc_extension.errors import InputError

DEFAULT_TOLERANCE = 1.0
SHORTEST_WINDOW = 4


@dataclass(frozen=True)
class CompareOptions:
    """`compare` describes them."""

    head: str | None
    seed: int
    tolerance: float | None
    repair: bool
    same_labels: bool | None
    window: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise InputError(f"the seed is {self.seed!r}; give a whole number from 0")
        is_points = isinstance(self.tolerance, Real) and 0 <= float(self.tolerance) <= 100
        if self.tolerance is not None and not is_points:
            raise InputError(f"the tolerance is {self.tolerance!r}; give points from 0 to 100")
        is_length = isinstance(self.window, Integral) and self.window >= SHORTEST_WINDOW
        if self.window is not None and not is_length:
            raise InputError(
                f"the window is {self.window!r}; give {SHORTEST_WINDOW} tokens or more"
            )

    @property
    def allowed_loss(self) -> float:
        """What a repair may give up: points of accuracy, or percent of a language model's loss."""
        return DEFAULT_TOLERANCE if self.tolerance is None else float(self.tolerance)


def refuse_unused(models: str, **options: object) -> None:
    """Refuse any of these options that was given, since it means nothing for such models."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name} has no meaning for {models}; leave it out")
