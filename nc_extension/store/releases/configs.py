"""An earlier release's config.json, and what a report must know about its run."""

from typing import Any

from nc_extension.config.identity import APPLY_TO_ANY_RUN

Config = dict[str, Any]
ADDED = ("release",)
"""The keys that only an upgraded config has. Its summary must keep them."""
FIRST, SECOND, THIRD, FOURTH = "61a177b", "8696445", "3cb4847", "d358f90"
"""The releases that wrote format 1, by their commits: 0.1.0 twice, 0.2.0 and 0.3.0."""
NARROW = 128
"""With fewer features, the corrected head did not check its drift map before 0.2.0."""


def upgraded(config: Config) -> Config:
    """Return a config of format 1 in today's form, with the `release` that wrote it."""
    if "release" in config:  # it was upgraded, and has been written since
        return config
    settings = config["settings"]
    if not _is_trained_here(config) and "tags" not in settings:
        # The first release stored the defaults of training beside what the user gave.
        known = {*config["identity"], *APPLY_TO_ANY_RUN}
        settings = {name: value for name, value in settings.items() if name in known}
    return _with_task_sizes(config) | {"settings": settings, "release": _release_of(config)}


def upgraded_summary(config: Config) -> Config:
    """Do the same for a run's summary, which keeps too little to tell later releases apart."""
    return _with_task_sizes(config) | {"release": FOURTH if "data_digest" in config else FIRST}


def _release_of(config: Config) -> str:
    """Tell the release by the keys that it was the first to write."""
    if "data_digest" not in config:
        return FIRST
    if "method_settings" not in config["settings"]:
        return SECOND
    return FOURTH if "model_code" in config["settings"] else THIRD


def _with_task_sizes(config: Config) -> Config:
    """Add the number of classes in each task. Our own hosts split them evenly."""
    if "classes_per_task" in config or "class_order" not in config or not _is_trained_here(config):
        return config
    n_tasks = config["settings"].get("n_tasks", 10)
    size, n_larger = divmod(len(config["class_order"]), n_tasks)
    return config | {"classes_per_task": [size + (task < n_larger) for task in range(n_tasks)]}


def _is_trained_here(config: Config) -> bool:
    return config.get("host") in ("builtin", "mammoth")


def differences(namesakes: list[Config]) -> list[dict[str, str]]:
    """Return for each of some runs on one dataset what keeps it from being averaged with others."""
    has_later = any(config.get("release") != FIRST for config in namesakes)
    has_digest = any(config.get("data_digest") for config in namesakes)
    has_todays_head = any("release" not in c and _has_corrected_readout(c) for c in namesakes)
    each = []
    for config in namesakes:
        facts, is_first = {}, config.get("release") == FIRST
        if is_first and has_digest and _read_a_folder(config):
            facts["images"] = "unknown"  # they may have been edited in place
        if is_first and has_later and gave_timm_a_file(config["settings"]):
            facts["weights_loaded"] = "unknown"
        if "release" in config and has_todays_head and _has_corrected_readout(config):
            facts["corrected_form"] = "earlier"
        each.append(facts)
    return each


def _read_a_folder(config: Config) -> bool:
    path = config["settings"].get("data_path")
    return _is_trained_here(config) and path is not None and not path.endswith(".npz")


def gave_timm_a_file(settings: dict[str, Any]) -> bool:
    """Say whether a timm backbone had a weights file, which the first release might not load."""
    from_file = settings.get("weights") not in (None, "scratch", "pretrained")
    return from_file and str(settings.get("backbone")).startswith("timm:")


def _has_corrected_readout(config: Config) -> bool:
    """In format 1 that readout had a simpler form than the classifier of its name."""
    settings = config["settings"]
    readouts = (settings.get("readouts") or "").split(",")
    return "corrected" in readouts or bool(settings.get("corrected_head"))


def caveat(config: Config) -> str | None:
    """Return what a reader of the run's results should know, with {} for the names of runs."""
    settings = config["settings"]
    has_head = settings.get("model") == "er_keep" or _has_corrected_readout(config)
    is_narrow = (settings.get("bottleneck_dim") or NARROW) < NARROW
    if has_head and is_narrow and config.get("release") in (FIRST, SECOND):
        return (
            "The corrected head of {} is from an earlier release, which misplaced old classes in "
            "narrow features. To get this release's, run again in a new folder."
        )
    return None
