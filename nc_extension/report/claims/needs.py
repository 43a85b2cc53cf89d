"""Which groups can test a claim, and which others each is compared with."""

from collections.abc import Callable, Sequence
from typing import Any

from nc_extension.report.claims.rule import Needs
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study

Condition = Callable[[Group], bool]
Counterpart = Callable[[Study, Group], Group | None]


def where(*conditions: Condition, against: Sequence[Counterpart] = ()) -> Needs:
    def needs(study: Study, group: Group) -> list[Group | None]:
        if not all(condition(group) for condition in conditions):
            return []
        return [group, *(find(study, group) for find in against)]

    return needs


def plain(group: Group) -> bool:
    """Say whether the group is the paper's replay, without either of its ablations."""
    return ours(group) and not group["bottleneck_dim"] and group["head_init"] == "default"


def ours(group: Group) -> bool:
    return group.first.paper_role == "replay"


def other_method(group: Group) -> bool:
    return group.first.paper_role == "other method"


def no_replay(group: Group) -> bool:
    return group.buffer.percent == 0


def replay(group: Group) -> bool:
    return group.buffer.known and group.buffer.percent > 0


def small(group: Group) -> bool:
    """Say whether the buffer is small. Apart from 0% and 100%, the paper uses 1% to 10%."""
    return 0 < group.buffer.percent <= 10


def far_from_full(group: Group) -> bool:
    return group.buffer.percent < 50


def not_near_full(group: Group) -> bool:
    return far_from_full(group) or not group.buffer.known


def full(group: Group) -> bool:
    return group.buffer.percent == 100


def decays(group: Group) -> bool:
    return bool(group["optim_wd"])


def pretrained(group: Group) -> bool:
    return group["weights"] != "scratch"


def bottleneck(group: Group) -> bool:
    """Say whether the group has a bottleneck that is too narrow for a simplex of its classes."""
    width, classes = group["bottleneck_dim"], len(group.first.config["class_order"])
    in_space = classes // group["n_tasks"] if group.scenario == "DIL" else classes
    return bool(width) and width < in_space - 1


def norm_matched(group: Group) -> bool:
    return group["head_init"] == "norm_matched" and group.scenario != "DIL"


def scenario(*names: str) -> Condition:
    return lambda group: group.scenario in names


def twin(**changes: Any) -> Counterpart:
    return lambda study, group: study.twin(group, **changes)


def damaged_without_replay(study: Study, group: Group) -> Group | None:
    """Find the same setting without replay, if its features lose anything for a buffer to save."""
    other = study.twin(group, buffer=0)
    return other if other and other.final("forgetting_features").mean > 0 else None


def weakest_decay(study: Study, group: Group) -> Group | None:
    weakest = min(study.differing_in(group, "optim_wd"), key=lambda other: other["optim_wd"])
    return None if weakest is group else weakest
