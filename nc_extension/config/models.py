"""Our own methods, and the published settings of Mammoth's."""

from dataclasses import Field, asdict, dataclass, field, fields
from importlib import import_module
from typing import Any

from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.config.options import check_values, with_floats
from nc_extension.errors import InputError

OUR_MODELS = ("er_nc", "er_keep", "frozen")
"""Our own methods, each in methods/<name>.py. Adding a name here registers it on both hosts."""


def method_class(model: str) -> Any:
    """Import one of our methods. That loads torch, so it waits until the method is needed."""
    module = import_module(f"nc_extension.methods.{model}")
    for value in vars(module).values():
        if isinstance(value, type) and vars(value).get("NAME") == model:
            return value
    raise InputError(f"{module.__file__} has no Method whose NAME is {model!r}; set its NAME")


def trains(model: str) -> bool:
    """Tell whether a model's features change. Other people's models are taken to train."""
    return model not in OUR_MODELS or method_class(model).TRAINS


def check_classifier(model: str, name: str) -> None:
    if name not in CLASSIFIERS:
        choices = ", ".join(CLASSIFIERS)
        raise InputError(f"--classifier {name} is unknown; choose from {choices}")
    if model not in OUR_MODELS:
        raise InputError(
            f"--classifier is for {', '.join(OUR_MODELS)}, not {model}; --readouts {name} scores "
            "that classifier beside the model's own"
        )


def check_trained_by_us(model: str, flag: str) -> None:
    """Refuse a flag that only our own training steps follow."""
    owners = [name for name in OUR_MODELS if trains(name)]
    if model not in owners:
        raise InputError(f"{flag} is for {' and '.join(owners)}, not {model}; leave it out")


def method_fields(model: str) -> dict[str, Field[Any]]:
    """Return the declarations of a method's own settings. Other people's models have none."""
    if model not in OUR_MODELS:
        return {}
    declared = {item.name: item for item in fields(method_class(model).Options)}
    for name, item in declared.items():
        if "help" not in item.metadata or isinstance(item.type, str):
            raise InputError(
                f"{model}'s {name} can't become a flag; declare it with option(), in a file "
                "without `from __future__ import annotations`"
            )
    return declared


def method_options(model: str, given: dict[str, Any] | None) -> Any:
    """Return a method's own settings: those that are given, over its defaults."""
    method_fields(model)  # refuses a declaration that is wrong
    kind = method_class(model).Options
    options = kind(**with_floats(kind, given or {}))
    check_values(options)
    return options


def changed_options(model: str, given: dict[str, Any]) -> dict[str, Any]:
    """Check a method's own settings, and return those that are not at their defaults."""
    declared = method_fields(model)
    for name in sorted(given.keys() - declared.keys()):
        refuse_anothers_setting(name, model)
        raise InputError(f"{name} is not a setting; see nc-extension train --help")
    values = asdict(method_options(model, given))
    return {name: value for name, value in values.items() if value != declared[name].default}


def refuse_anothers_setting(name: str, model: str) -> None:
    owners = [other for other in OUR_MODELS if name in method_fields(other)]
    if owners and model not in owners:
        raise InputError(f"--{name} is for {' and '.join(owners)}, not {model}; leave it out")


def check_ablation(model: str, part: str) -> None:
    """Refuse an --ablate that names no part of this method."""
    parts = {name: method_class(name).PARTS for name in OUR_MODELS}
    if not parts.get(model):
        owners = " and ".join(name for name in parts if parts[name])
        raise InputError(f"--ablate is for {owners}, not {model}; leave it out")
    if part not in parts[model]:
        choices = ", ".join(["nothing", *parts[model]])
        raise InputError(f"--ablate {part} is unknown; choose from {choices}")


@dataclass(frozen=True)
class Published:
    """The settings with which the paper ran one of Mammoth's models."""

    settings: dict[str, float] = field(default_factory=dict)
    """The published values of our settings. A preset with a value of its own keeps that."""
    flags: dict[str, str] = field(default_factory=dict)
    """The published values of Mammoth's own flags."""


PUBLISHED = {
    "er": Published(),
    "der": Published({"lr": 0.03, "optim_wd": 0.0}, {"alpha": "0.3"}),
    "fdr": Published({"lr": 0.03, "optim_wd": 0.0}, {"alpha": "0.3"}),
    "icarl": Published({"optim_wd": 5e-5}),
}
"""The replay methods of the paper's Table 2."""


PAPER_ROLES = {"er_nc": "replay", **dict.fromkeys(("der", "fdr", "icarl"), "other method")}
"""The paper's own replay, and the other methods of its Figure 11."""


def published(model: str) -> Published:
    return PUBLISHED.get(model, Published())
