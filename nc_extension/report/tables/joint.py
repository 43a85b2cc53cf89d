"""The joint upper bounds of a table: what is reached when all tasks are learned at once."""

from collections.abc import Iterator
from typing import NamedTuple

from nc_extension.report.runs.facts import BENCHMARK, BUFFER, differing, phrase, split, without
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study

_OF_THE_SPLIT = ("n_tasks", "first_task_classes")


class Bound(NamedTuple):
    name: str
    group: Group
    metric: str
    """The metric whose final value in the group is the bound."""


def joint_bounds(study: Study, groups: list[Group]) -> list[Bound]:
    """Find the bounds for the groups of one benchmark and scenario."""
    if groups[0]["n_tasks"] == 1:
        return []
    bounds = [*_probes_on_frozen_features(groups), *_runs_of_one_task(study, groups[0])]
    return [bound for bound in bounds if bound.group.has(bound.metric)]


def _probes_on_frozen_features(groups: list[Group]) -> Iterator[Bound]:
    """Yield the last probe of frozen runs, which is fitted on every task's training data."""
    frozen = [group for group in groups if group.is_frozen]
    features = {group: without(group.facts, ("classifier", *BUFFER)) for group in frozen}
    varied = differing(features.values())
    for alike in split(frozen, lambda group: frozenset(features[group].items())).values():
        group = max(alike, key=lambda group: len(group.trials))
        words = [phrase(key, group[key], group.first) for key in varied]
        yield Bound(", ".join(["joint linear probe", *words]), group, "probe_pooled_accuracy")


def _runs_of_one_task(study: Study, like: Group) -> Iterator[Bound]:
    """Yield the runs that learn all classes as one task. They are a bound only for CIL."""
    same = [key for key in (*BENCHMARK, "scenario") if key not in _OF_THE_SPLIT]
    for group in study.groups if like.scenario == "CIL" else ():
        if group["n_tasks"] == 1 and all(group[key] == like[key] for key in same):
            yield Bound(f"joint {study.method(group).name}", group, "head_pooled_accuracy")
