"""Chooses the recipe of `er_keep`, and the defaults that follow from a recipe or from Muon.

benchmarks/keep_recipes.csv has the held-out accuracies behind these choices.
"""

from typing import Any

MUON_RATE, PRETRAINED_MUON_RATE = 0.03, 0.003
"""Muon's step has a fixed size. A pretrained backbone scored best with a tenth of it."""
RECIPE_2: dict[str, Any] = {"optimizer": "muon", "lr": MUON_RATE}
"""The defaults that recipe 2 gives to shared settings, for training from scratch."""
RECIPE_2_OWN = {"recovery_weight": 6.0}
"""The defaults that it gives to the method's own settings."""
MAMMOTHS_PRETRAINED = ("vit", "resnet18_7x7_pt", "resnet50_pt")
"""Those of Mammoth's backbones that load their own pretrained weights."""


def muon_rate(weights: str | None, backbone: str | None) -> float:
    """Return Muon's default learning rate for this backbone and its initial weights."""
    is_pretrained = weights not in (None, "scratch") or backbone in MAMMOTHS_PRETRAINED
    return PRETRAINED_MUON_RATE if is_pretrained else MUON_RATE


def with_recipe(values: dict[str, Any], *, rate_is_given: bool) -> dict[str, Any]:
    """Fill in the recipe of `er_keep`, and the optimiser and rate where they are left open.

    `values` holds the settings that the user or the preset has chosen.
    """
    values, own = dict(values), dict(values["method_settings"])
    if values["model"] == "er_keep":
        own["recipe"] = own.get("recipe") or _more_accurate_recipe(values, rate_is_given)
    if own.get("recipe") == 2:
        own = RECIPE_2_OWN | own
        values.setdefault("optimizer", RECIPE_2["optimizer"])
    if values.get("optimizer") == "muon" and not rate_is_given:
        values["lr"] = muon_rate(values.get("weights"), values.get("backbone"))
    return values | {"method_settings": own}


def _more_accurate_recipe(values: dict[str, Any], rate_is_given: bool) -> int:
    """Recipe 2 owes its lead to Muon, and loses it in an MLP with a bottleneck.

    A rate that is given without an optimiser is meant for SGD, and could be far too high for Muon.
    """
    optimizer = values.get("optimizer", "sgd" if rate_is_given else "muon")
    is_hindered = values.get("bottleneck_dim") and values.get("backbone") in ("mlp", "none")
    return 2 if optimizer == "muon" and not is_hindered else 1
