"""Facts about Mammoth's models that can't be detected from outside. Most models have none."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Quirks:
    """The special needs and behaviour of one model."""

    no_dil: str | None = None
    """The reason why the model can't run DIL."""
    decay_flag: str | None = None
    """The model ignores --optim_wd, and adds this flag's value times ‖θ‖² to its loss."""
    slot_per_class: bool = False
    """Its buffer needs at least one slot per class."""
    equal_tasks: bool = False
    """It needs the same number of classes in every task."""
    needs_colour: bool = False
    """Its own augmentation takes three channels."""
    fills_at_end: bool = False
    """Its buffer changes only at task ends, so a task's buffer is in the previous checkpoint."""
    replays_from: str | None = None
    """The default of --buffer_attr, for a model that also holds images that it never replays."""
    keeps_no_samples: bool = False
    """It stores no samples, which its checkpoints alone can't prove."""
    built_for_equal_tasks: bool = False
    """Only its constructor needs equal tasks, for an array that it never uses."""


_OFFLINE = Quirks(fills_at_end=True)
_EXEMPLARS = replace(_OFFLINE, slot_per_class=True)

QUIRKS = {
    **dict.fromkeys(("agem", "fdr", "gem"), _OFFLINE),
    **dict.fromkeys(("bic", "rpc"), replace(_OFFLINE, equal_tasks=True)),
    **dict.fromkeys(("hal", "xder_ce"), Quirks(equal_tasks=True)),
    **dict.fromkeys(
        ("icarl_casper", "icarl_cscct", "lucir"), replace(_EXEMPLARS, equal_tasks=True)
    ),
    **dict.fromkeys(("sgd", "lwf", "ewc_on", "si"), Quirks(keeps_no_samples=True)),
    "icarl_lider": _EXEMPLARS,
    "lwf_mc": Quirks(keeps_no_samples=True, equal_tasks=True),
    "xder": Quirks(needs_colour=True, equal_tasks=True),
    "icarl": replace(
        _EXEMPLARS,
        built_for_equal_tasks=True,
        no_dil="its exemplars and distillation assume new classes in each task",
        decay_flag="opt_wd",
        replays_from="buffer",
    ),
}


def quirks(model: str) -> Quirks:
    return QUIRKS.get(model, Quirks())
