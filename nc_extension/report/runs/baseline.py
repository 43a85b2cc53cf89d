"""Comparing each group, seed by seed, with a baseline that the user names."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from nc_extension.errors import InputError
from nc_extension.report.runs.facts import BUFFER, differing, short_name, sort_key, spelled
from nc_extension.report.runs.groups import Group, paired, shared_seeds
from nc_extension.report.runs.intervals import Estimate
from nc_extension.report.runs.load import LeftOut
from nc_extension.report.runs.study import Study


@dataclass(frozen=True)
class Pair:
    group: Group
    baseline: Group

    @property
    def n_seeds(self) -> int:
        return len(shared_seeds(self.group, self.baseline))

    def difference(self, metric: str, of_baseline: str | None = None) -> Estimate:
        return paired(lambda a, b: a[metric] - b[of_baseline or metric], self.group, self.baseline)


def against_baseline(study: Study, words: Sequence[str]) -> tuple[list[Pair], list[LeftOut]]:
    """Pair each group with its baseline, and list the runs that can't be paired.

    `words` name the baseline as KEY=VALUE, where KEY is a setting or tag. A bare word is a model.

    A group is paired with the baseline of its own benchmark, scenario and buffer, unless the words
    name a buffer. Of several, it takes the one that differs from it in the fewest settings.
    A baseline that ran at one size is also compared where one of the two has no buffer.
    """
    wanted = dict(_split(word) for word in words)
    named = [group for group in study.groups if _matches(group, wanted)]
    if not named:
        methods = "; ".join(method.name for method in study.by_method(study.groups))
        raise InputError(
            f"--baseline {shlex.join(words)} matches no run; give a model, or KEY=VALUE of a "
            f"setting or tag. The methods here are: {methods}"
        )
    any_buffer = bool(wanted.keys() & set(BUFFER))
    pairs, left_out, where = [], [], "the differences"
    for group in (group for group in study.groups if group not in named):
        found = _baseline_of(study, group, named, any_buffer)
        if isinstance(found, str):
            left_out += [LeftOut(run.name, found, where) for run in group.runs]
            continue
        shared = {trial for seed in shared_seeds(group, found) for trial in seed}
        for trial in (trial for trial in group.trials if trial not in shared):
            reason = "the baseline lacks its seed" if trial.seed is not None else "it has no seed"
            left_out += [LeftOut(run.name, reason, where) for run in trial.runs]
        if shared:
            pairs.append(Pair(group, found))
    return pairs, left_out


def _baseline_of(study: Study, group: Group, named: list[Group], any_buffer: bool) -> Group | str:
    """Return the group's baseline, or the reason why it has none."""
    rivals = [
        g for g in named if (study.title(g), g.scenario) == (study.title(group), group.scenario)
    ]
    if not rivals:
        return "no baseline has its data, scenario and buffer"
    has_several_buffers = len({rival.buffer for rival in rivals}) > 1
    if not any_buffer and (has_several_buffers or _all_replay(group, *rivals)):
        rivals = [rival for rival in rivals if rival.buffer == group.buffer]
    if not rivals:
        return "no baseline has its buffer size; to compare across sizes, name one in --baseline"
    distance = {rival: len(differing([rival.facts, group.facts])) for rival in rivals}
    nearest = [rival for rival in rivals if distance[rival] == min(distance.values())]
    if len(nearest) > 1:
        return "several baselines fit it; name more settings in --baseline"
    return nearest[0]


def _all_replay(*groups: Group) -> bool:
    return all(group.buffer.known and group.buffer.percent > 0 for group in groups)


def _split(word: str) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    return (_name(key), value.removesuffix("%")) if equals else ("model", word)


def _name(text: str) -> str:
    return short_name(text).replace("-", "_")


def _matches(group: Group, wanted: dict[str, str]) -> bool:
    known = {**group.first.settings, **group.facts}
    return all(
        any(_name(key) == name and _same(value, text) for key, value in known.items())
        for name, text in wanted.items()
    )


def _same(value: object, text: str) -> bool:
    """Match a value as people type it: 1e-3 for 0.001, er-nc for er_nc, and None for none."""
    spellings = {spelled(value), str(value)}
    return sort_key(spelled(value)) == sort_key(text) or _name(text).lower() in {
        _name(spelling).lower() for spelling in spellings
    }
