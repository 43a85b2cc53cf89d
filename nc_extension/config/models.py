"""Our own methods, and the published settings of Mammoth's."""

from dataclasses import dataclass, field

OUR_MODELS = ("er_nc", "er_keep")
"""The methods that the built-in loop trains. The first is the default."""
PREDICT_BY_CORRECTED_HEAD = ("er_keep",)
"""The methods whose own prediction is the corrected head's."""


@dataclass(frozen=True)
class Published:
    settings: dict[str, float] = field(default_factory=dict)
    """A preset with a value of its own keeps it."""
    flags: dict[str, str] = field(default_factory=dict)
    """Of Mammoth's own."""


PUBLISHED = {
    "er": Published(),
    "der": Published({"lr": 0.03, "optim_wd": 0.0}, {"alpha": "0.3"}),
    "fdr": Published({"lr": 0.03, "optim_wd": 0.0}, {"alpha": "0.3"}),
    "icarl": Published({"optim_wd": 5e-5}),
}
"""The replay methods of the paper's Table 2."""


def published(model: str) -> Published:
    return PUBLISHED.get(model, Published())
