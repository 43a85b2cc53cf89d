"""Tells the user who repeats an old command which flags lead to the run that it made.

Where a default has changed, that command now describes another run. `locate` calls
`point_to_earlier_run` before it chooses a folder.
"""

from pathlib import Path
from typing import Any

from nc_extension.config import PRESETS, Settings
from nc_extension.config.flags import as_typed
from nc_extension.config.identity import differing_settings, identity, run_name, run_path
from nc_extension.config.presets import MUON_RATE, PRETRAINED_MUON_RATE
from nc_extension.errors import InputError, warn
from nc_extension.store.releases.configs import FOURTH
from nc_extension.store.stored import read_config


def point_to_earlier_run(settings: Settings, parent: Path) -> None:
    """Name the flags that continue a run which this command made under earlier defaults.

    If that run is in `run_dir`, the command is refused. Otherwise it gets a folder of its own.
    """
    if settings.run_dir:
        if _lacks_only_its_code(folder := run_path(settings), settings):
            raise InputError(
                f"{folder} holds a run that did not record its model's code, so it can't stand "
                "for this one; give another --run_dir"
            )
        if values := _values_that_continue(folder, settings):
            raise InputError(
                f"{folder} holds a run that was made under an earlier release's defaults; to "
                f"continue it, add {_spelled(values)}, or give another --run_dir"
            )
        return
    without_hash = run_name(settings).rpartition("-")[0]
    for folder in sorted(parent.glob(f"{without_hash}-*")):
        if values := _values_that_continue(folder, settings):
            warn(
                f"In {parent}, this command made a run under an earlier release's defaults. That "
                "run is left as it is, and today's defaults get a folder of their own. To "
                f"continue the earlier run instead, add {_spelled(values)}."
            )


def _lacks_only_its_code(folder: Path, settings: Settings) -> bool:
    """Say whether `folder` holds this command's run of a Mammoth model from before 0.3.0."""
    try:
        then, now = read_config(folder)["identity"], identity(settings)
    except InputError:  # no run, or a damaged one
        return False
    return "model_code" not in then and differing_settings(then, now) - {"probe"} == {"model_code"}


def _values_that_continue(folder: Path, settings: Settings) -> dict[str, Any]:
    """Return what the user must give to get the run in `folder`, if only defaults set it apart."""
    try:
        config = read_config(folder)
    except InputError:  # no run, or a damaged one
        return {}
    if config.get("release") in (None, FOURTH):  # which changed the defaults
        return {}
    then, now = config["identity"], identity(settings)
    preset = PRESETS.get(str(settings.preset), {})
    values: dict[str, Any] = {}
    if now.get("probe") == "converged" and "probe" not in then:
        values["probe"] = "paper"
    gains_muon = settings.optimizer == "muon" and "optimizer" not in then
    if now.get("recipe") == 2 and "recipe" not in then:
        values["recipe"] = 1
    elif now.get("recipe") == 2 and gains_muon and "lr" in preset:
        values["optimizer"] = "sgd"  # recipe 2 left SGD to a preset that has its own rate

    differing = differing_settings(then, now)
    if "recipe" in values:  # what recipe 2 fills in goes with it
        filled_in = {"recovery_weight": 6.0, "optimizer": "muon"}
        differing -= {k for k, v in filled_in.items() if k not in then and now.get(k) == v}
    has_muons_rate = settings.lr in (MUON_RATE, PRETRAINED_MUON_RATE)
    if "lr" in differing and settings.optimizer == "muon" and has_muons_rate:
        rate, presets = then.get("lr", Settings.lr), preset.get("lr", Settings.lr)
        if then.get("optimizer") == "muon" and rate in (presets, MUON_RATE):
            values["lr"] = rate
        elif rate == presets:  # it comes back with SGD
            differing.remove("lr")
    return values if differing == values.keys() else {}


def _spelled(values: dict[str, Any]) -> str:
    flags = " ".join(f"--{name} {as_typed(value)}" for name, value in values.items())
    keywords = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"{flags} (in Python, {keywords})"
