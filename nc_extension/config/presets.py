"""Named settings: the paper's Tables 1 and 2, and others that suit a laptop."""

import os
import re
from dataclasses import fields
from typing import Any

from nc_extension.config.models import published
from nc_extension.config.options import with_floats
from nc_extension.config.settings import Settings
from nc_extension.errors import InputError

_CUB = {
    "dataset": "cub200",
    "backbone": "timm:resnet50.a1_in1k",
    "n_epochs": 80,
    "batch_size": 32,
    "lr": 0.03,
}
_SMALL = {"n_tasks": 5, "backbone": "mlp", "augment": False}

PRESETS: dict[str, dict[str, Any]] = {
    "cifar100": {"dataset": "cifar100", "n_epochs": 200},
    "cifar100-vit": {
        "dataset": "cifar100",
        "backbone": "timm:vit_base_patch16_224.orig_in21k_ft_in1k",
        "n_epochs": 40,
        "batch_size": 256,
        "optimizer": "adamw",
        "lr": 1e-4,
    },
    "cifar100-bottleneck": {
        "dataset": "cifar100",
        "n_epochs": 200,
        "n_tasks": 4,
        "bottleneck_dim": 10,
    },
    "tiny-imagenet": {"dataset": "tiny-imagenet", "n_epochs": 200},
    "cub200": _CUB,
    "cub200-scratch": _CUB | {"weights": "scratch"},
    "digits": _SMALL | {"dataset": "digits", "n_iters": 200},
    "digits-collapse": _SMALL
    | {"dataset": "digits", "n_classes": 9, "n_tasks": 3, "optim_wd": 1e-3, "n_iters": 2000},
    "fashion-mnist": _SMALL | {"dataset": "fashion-mnist", "n_iters": 1000},
    "cifar100-cpu": {
        "dataset": "cifar100",
        "n_classes": 50,
        "n_tasks": 5,
        "backbone": "small-cnn",
        "n_iters": 1500,
    },
    "cifar100-collapse": {
        "dataset": "cifar100",
        "n_classes": 20,
        "n_tasks": 4,
        "backbone": "small-cnn",
        "augment": False,
        "optim_wd": 1e-3,
        "n_iters": 2000,
    },
    "custom": _SMALL | {"dataset": "custom", "backbone": "small-cnn", "n_iters": 1000},
}
"""What each preset changes from the defaults of `Settings`."""

LAPTOP_PRESETS = (
    "digits",
    "digits-collapse",
    "fashion-mnist",
    "cifar100-cpu",
    "cifar100-collapse",
    "custom",
)
DATASETS = tuple(dict.fromkeys(preset["dataset"] for preset in PRESETS.values()))

_MAMMOTH_DATASETS = {"seq-mnist": "fashion-mnist", "seq-tinyimg": "tiny-imagenet"}
_ALTERNATIVES = (("n_epochs", "n_iters"), ("buffer_size", "buffer_percent"))


def resolve(**given: Any) -> Settings:
    """The settings of a run: what is given, over the preset, over the defaults.

    The keywords are the fields of `Settings` and the method's own, as docs/settings.md lists them.

    >>> settings = resolve(preset="digits", buffer_size=50)
    >>> settings.backbone, settings.buffer_size, settings.buffer_percent
    ('mlp', 50, None)
    """
    shared = {item.name for item in fields(Settings)}
    own = {name: given.pop(name) for name in given.keys() - shared}
    given["method_settings"] = (given.get("method_settings") or {}) | own
    if "dataset" in given:
        given["dataset"] = given["dataset"].replace("_", "-").removeprefix("nc-")
    elif given.get("data_path"):
        given["dataset"] = "custom"
    given["model"] = given.get("model", Settings.model).replace("-", "_")
    datasets_own = _preset_of(given.get("dataset", "cifar100"))
    given["preset"] = given.get("preset") or datasets_own
    if given["preset"] not in PRESETS:
        raise InputError(f"--preset {given['preset']} is unknown; choose from {', '.join(PRESETS)}")

    values: dict[str, Any] = {"buffer_percent": 5.0}
    values |= published(given["model"]).settings | PRESETS[given["preset"]]
    for pair in _ALTERNATIVES:
        if any(given.get(name) is not None for name in pair):
            values |= dict.fromkeys(pair)
    values |= given
    for name in ("data_root", "data_path", "weights", "run_dir"):  # no shell expands --flag=~/x
        if values.get(name) is not None:
            values[name] = os.path.expanduser(values[name])  # noqa: PTH111  # Path rewrites more
    if values.get("class_order") is not None:
        values["class_order"] = _class_list(values["class_order"])
    if values.get("backbone", "").startswith("timm:"):
        values.setdefault("weights", "pretrained")
    return Settings(**with_floats(Settings, values))


def _class_list(order: Any) -> str:
    """Names or ids joined by commas, from a sequence or from a list as papers print one."""
    if isinstance(order, str):
        text = order.strip().removeprefix("[").removesuffix("]")
        order = re.split(r"[,;\t\r\n]" if re.search(r"[,;\t\n]", text) else " ", text)
    items = [item for item in (str(item).strip(" \t'\"\ufeff") for item in order) if item]
    if all(re.fullmatch(r"[\d\s]+", item) for item in items):  # as NumPy prints, over lines
        items = " ".join(items).split()
    if [item.lower() for item in items] == ["natural"]:
        return "natural"
    if len(items) < 2:
        raise InputError(
            f"--class_order {''.join(items)!r} is no list of classes; give one such as 3,0,2,1 "
            "(in --grid, 'class_order=3 0 2 1'), or natural"
        )
    return ",".join(items)


def _preset_of(dataset: str) -> str:
    if dataset in DATASETS:
        return dataset
    if dataset.startswith("seq-"):
        return _MAMMOTH_DATASETS.get(dataset, "cifar100")
    raise InputError(f"--dataset {dataset} is unknown; choose from {', '.join(DATASETS)}")
