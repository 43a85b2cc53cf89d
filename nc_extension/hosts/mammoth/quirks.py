"""What can't be seen from outside one of Mammoth's models. Most have no row."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Quirks:
    no_dil: str | None = None
    """Why it can't run DIL."""
    decay_flag: str | None = None
    """It ignores --optim_wd, and adds this flag's value times ‖θ‖² to its loss."""
    slot_per_class: bool = False
    equal_tasks: bool = False
    needs_colour: bool = False
    """Its own augmentation takes three channels."""
    fills_at_end: bool = False
    """Its buffer changes only as a task ends, so the checkpoint before a task has that task's."""
    replays_from: str | None = None
    """Its --buffer_attr, since it holds other images that it never trains on."""
    keeps_no_samples: bool = False
    """Its checkpoints can't show that."""
    built_for_equal_tasks: bool = False
    """Only its constructor needs one task size, for an array that it never uses."""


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
