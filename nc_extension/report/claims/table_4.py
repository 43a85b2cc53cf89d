"""The one table of numbers that the paper prints, for runs that have its settings."""

from dataclasses import asdict

from nc_extension.config import resolve
from nc_extension.report.runs.facts import BUFFER, phrase
from nc_extension.report.runs.groups import Group

PUBLISHED = {
    "CIL": ("52.27 ± 2.41", "26.15 ± 1.92"),
    "DIL": ("46.38 ± 1.88", "35.07 ± 0.51"),
    "TIL": ("18.45 ± 2.78", "14.89 ± 1.77"),
}
"""The paper's shallow and deep forgetting in each scenario. It doesn't say what its ± is."""

_PRESET = asdict(resolve(preset="cifar100-bottleneck", probe="paper"))
_STATED = ("model", "dataset", "n_tasks", "bottleneck_dim")
_RESNETS = ("resnet18", "small-resnet")


def matches(group: Group) -> bool:
    """Say whether a group has the settings that the table and its section state.

    They are CIFAR-100 in 4 tasks, a ResNet, a bottleneck of 10 and a 5% buffer.
    """
    whole = group["n_classes"] in (None, 100) and group.buffer.percent == 5
    as_stated = all(group[key] == _PRESET[key] for key in _STATED)
    return whole and as_stated and group["backbone"] in _RESNETS


def by_authors_probe(group: Group) -> str:
    """Give deep forgetting under the probe from which the paper's numbers came."""
    metric = "deep_forgetting" if group["probe"] == "authors" else "probe_authors_forgetting"
    return group.final(metric).text(2) if metric in group.metrics else "not measured"


def departures(group: Group) -> list[str]:
    """List, in words, the group's other settings that differ from the paper's."""
    return [
        phrase(key, value, group.first)
        for key, value in group.facts.items()
        if key not in ("scenario", "n_classes", *BUFFER) and value != _PRESET.get(key)
        if (key, value) != ("probe", "authors")
    ]
