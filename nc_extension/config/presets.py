"""Named settings: the paper's Tables 1 and 2, and others that suit a laptop."""

import os
import re
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from nc_extension.config.data_kind import FOR_IMAGES, holds_features
from nc_extension.config.models import OUR_MODELS, method_class, method_fields, published, trains
from nc_extension.config.options import with_floats
from nc_extension.config.settings import Settings, settings_with
from nc_extension.errors import InputError

_CUB = {
    "dataset": "cub200",
    "backbone": "timm:resnet50.a1_in1k",
    "n_epochs": 80,
    "batch_size": 32,
    "lr": 0.03,
}
_FROZEN_VIT = {
    "model": "frozen",
    "dataset": "cifar100",
    "class_order": "numpy:1993",
    "backbone": "timm:vit_base_patch16_224.augreg_in21k",
    "interpolation": "bicubic",
    "normalize": False,
    "augment": False,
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
    "cifar100-simplecil": _FROZEN_VIT | {"n_tasks": 20, "resize_to": 256, "classifier": "ncm"},
    "cifar100-ranpac": _FROZEN_VIT | {"n_tasks": 10, "classifier": "ranpac"},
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
    "cifar100-long": {
        "dataset": "cifar100",
        "n_tasks": 20,
        "backbone": "small-cnn",
        "n_iters": 600,
    },
    "cifar100-cold": {
        "model": "er_keep",
        "dataset": "cifar100",
        "buffer_percent": 0.0,
        "backbone": "scattering",
        "n_epochs": 16,
        "batch_size": 128,
        "optimizer": "muon",
        "lr_schedule": "linear",
        "optim_wd": 0.01,
        "label_smoothing": 0.1,
        "color_jitter": 0.2,
        "rotation_share": 0.5,
        "recovery_weight": 10.0,
        "recovery_rate": 0.1,
        "recovery_whitening": 2.0,
        "classifier": "quadratic",
        "mirror": True,
        "nc_every": 0,
    },
    "cifar100-adapt": {
        "model": "er_keep",
        "dataset": "cifar100",
        "buffer_percent": 0.0,
        "backbone": "timm:resnet18.a1_in1k",
        "image_size": 64,
        "augment": False,
        "n_epochs": 1,
        "batch_size": 128,
        "optimizer": "muon",
        "lr": 0.008,
        "head_rate": 10.0,
        "lr_schedule": "linear",
        "label_smoothing": 0.1,
        "freeze_batch_norm": True,
        "recovery_weight": 1.0,
        "recovery_rate": 0.0,
        "recovery_whitening": 1.0,
        "nc_every": 0,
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
    # Its network is the largest whose training loss reaches 0 in 90 minutes of one core.
    "cifar100-bottleneck-cpu": {
        "dataset": "cifar100",
        "n_tasks": 4,
        "backbone": "small-resnet",
        "bottleneck_dim": 10,
        "augment": False,
        "n_epochs": 56,
    },
    "cifar100-finetune": {
        "dataset": "cifar100",
        "n_classes": 20,
        "n_tasks": 4,
        "backbone": "timm:resnet18.a1_in1k",
        "image_size": 64,
        "augment": False,
        "n_iters": 300,
        "batch_size": 32,
        "lr": 0.03,
    },
}
"""What each preset changes from the defaults of `Settings`."""

LAPTOP_PRESETS = (
    "digits",
    "digits-collapse",
    "fashion-mnist",
    "cifar100-cpu",
    "cifar100-long",
    "cifar100-collapse",
    "custom",
)
DATASETS = tuple(dict.fromkeys(preset["dataset"] for preset in PRESETS.values()))

MUON_RATE, PRETRAINED_MUON_RATE = 0.03, 0.003
"""Muon's step has a fixed size. A pretrained backbone scored best with a tenth of the usual one, in
benchmarks/keep_recipes.csv."""
MAMMOTHS_PRETRAINED = ("vit", "resnet18_7x7_pt", "resnet50_pt")
"""Those of Mammoth's backbones that load their own pretrained weights."""

_MAMMOTH_DATASETS = {"seq-mnist": "fashion-mnist", "seq-tinyimg": "tiny-imagenet"}
_ALTERNATIVES = (("n_epochs", "n_iters"), ("buffer_size", "buffer_percent"))


def resolve(**given: Any) -> Settings:
    """Return the settings of a run, as the command line would build them.

    A keyword overrides the preset, and the preset overrides the defaults.

    Args:
        **given: Any of the flags in docs/flags.md without its hyphens, including the method's own.

    Example:
        >>> settings = resolve(preset="digits", buffer_size=50)
        >>> settings.backbone, settings.buffer_size, settings.buffer_percent
        ('mlp', 50, None)
    """
    given = (given.pop("method_settings", None) or {}) | given
    for name in ("data_root", "data_path", "weights", "run_dir"):  # no shell expands --flag=~/x
        if given.get(name) is not None:
            given[name] = os.path.expanduser(given[name])  # noqa: PTH111  # Path rewrites more
    if "dataset" in given:
        given["dataset"] = given["dataset"].replace("_", "-").removeprefix("nc-")
    elif given.get("data_path"):
        given["dataset"] = "custom"
    datasets_own = _preset_of(given.get("dataset", "cifar100"))
    given["preset"] = given.get("preset") or datasets_own
    if given["preset"] not in PRESETS:
        raise InputError(f"--preset {given['preset']} is unknown; choose from {', '.join(PRESETS)}")

    given["model"] = model_named(given)
    if "classifier" in given and _is_its_own(given["model"], given["classifier"]):
        given["classifier"] = _own_defaults(given["model"]).get("classifier")

    values = _defaults(given["model"], PRESETS[given["preset"]], given.get("data_path"))
    for pair in _ALTERNATIVES:
        if any(given.get(name) is not None for name in pair):
            values |= dict.fromkeys(pair)
    values |= given
    if values.get("class_order") is not None:
        values["class_order"] = _class_list(values["class_order"])
    if values.get("backbone", "").startswith("timm:"):
        values.setdefault("weights", "pretrained")
    if values.get("weights", "scratch") == "scratch" and "freeze_batch_norm" not in given:
        values.pop("freeze_batch_norm", None)  # a new network has no statistics to keep
    preset = _followed_by(given["model"], PRESETS[given["preset"]])
    has_muons_rate = preset.get("optimizer") == "muon" and "lr" in preset
    values |= chosen_values(values, {*given, "lr"} if has_muons_rate else given)
    shared = {item.name for item in fields(Settings)}
    own = {name: values.pop(name) for name in values.keys() - shared}
    return Settings(**with_floats(Settings, values), method_settings=own)


def model_named(given: dict[str, Any]) -> str:
    """Return the method that these flags ask for: that of --model, or else the preset's."""
    presets_model = PRESETS.get(given.get("preset", ""), {}).get("model", Settings.model)
    return given.get("model", presets_model).replace("-", "_")


def chosen_values(values: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """Return the settings that the method and the optimiser choose in view of these values.

    `given` names those that the user gave, and any rate that the preset has for Muon.
    """
    model = values["model"]
    chosen = method_class(model).choose(values, given) if model in OUR_MODELS else {}
    if (values | chosen).get("optimizer") == "muon" and "lr" not in given:
        from_file = values.get("weights") not in (None, "scratch")
        is_pretrained = from_file or values.get("backbone") in MAMMOTHS_PRETRAINED
        chosen["lr"] = PRETRAINED_MUON_RATE if is_pretrained else MUON_RATE
    return chosen


def _own_defaults(model: str) -> dict[str, Any]:
    return method_class(model).DEFAULTS if model in OUR_MODELS else {}


def _defaults(model: str, preset: dict[str, Any], data_path: str | None) -> dict[str, Any]:
    """Return the values that hold where no flag is given."""
    values = {"buffer_percent": 5.0} | _own_defaults(model) | published(model).settings
    values |= _followed_by(model, preset)
    if data_path and holds_features(Path(data_path)):
        values = {name: value for name, value in values.items() if name not in FOR_IMAGES}
        values |= {"backbone": "none", "augment": False}
    return values


def _followed_by(model: str, preset: dict[str, Any]) -> dict[str, Any]:
    """Return a preset's values, without those that only the preset's own method can follow."""
    presets_model = preset.get("model", model)
    if model == presets_model:
        return preset
    left_out = {"classifier", *method_fields(presets_model)}
    if model not in OUR_MODELS or not trains(model):
        left_out |= {*settings_with(ours=True)}
        left_out |= {"optimizer", "lr"} if preset.get("optimizer") == "muon" else set()
    return {name: value for name, value in preset.items() if name not in left_out}


def _is_its_own(model: str, classifier: str | None) -> bool:
    """Tell whether this is the method's own classifier, so that naming it changes nothing."""
    if classifier is None:
        return True
    return model in OUR_MODELS and classifier == method_class(model).CLASSIFIER


def _class_list(order: Any) -> str:
    """Join names or ids with commas. They come as a sequence, or as text in a paper's style."""
    if isinstance(order, str):
        text = order.strip().removeprefix("[").removesuffix("]")
        order = re.split(r"[,;\t\r\n]" if re.search(r"[,;\t\n]", text) else " ", text)
    items = [item for item in (str(item).strip(" \t'\"\ufeff") for item in order) if item]
    if all(re.fullmatch(r"[\d\s]+", item) for item in items):  # as NumPy prints, over lines
        items = " ".join(items).split()
    if [item.lower() for item in items] == ["natural"]:
        return "natural"
    if by_numpy := re.fullmatch(r"numpy *: *([^,]*)", " ".join(items), re.IGNORECASE):
        return _numpy_order(by_numpy[1])
    if len(items) < 2:
        raise InputError(
            f"--class_order {''.join(items)!r} is not a list of classes; give one such as 3,0,2,1 "
            "(in --grid, 'class_order=3 0 2 1'), numpy:1993 or natural"
        )
    return ",".join(items)


def _numpy_order(seed: str) -> str:
    if not re.fullmatch("[0-9]{1,10}", seed) or int(seed) >= 2**32:
        raise InputError(
            f"--class_order numpy:{seed} has no seed that NumPy takes; give a whole number below "
            "2**32, as in numpy:1993"
        )
    return f"numpy:{int(seed)}"


def _preset_of(dataset: str) -> str:
    if dataset in DATASETS:
        return dataset
    if dataset.startswith("seq-"):
        return _MAMMOTH_DATASETS.get(dataset, "cifar100")
    raise InputError(f"--dataset {dataset} is unknown; choose from {', '.join(DATASETS)}")
