"""The sentences that say which method is better, and why."""

import math

import numpy as np

from nc_extension.report.findings.remarks import NOTICEABLE, with_doubt
from nc_extension.report.runs.baseline import Pair
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group, paired, shared_seeds
from nc_extension.report.runs.intervals import Estimate, number
from nc_extension.report.runs.study import Study
from nc_extension.report.runs.trial import Trial

LEAST_SHARE = 0.2
"""Having learned less is mentioned if it explains this share of a difference in forgetting."""


def rankings(study: Study, pairs: list[Pair]) -> list[str]:
    """Say which method is best in each benchmark and scenario.

    The best method is compared with its baseline, or without one with the next best method.
    """
    sentences = []
    for title, groups in study.benchmarks.items():
        for scenario, members in split(groups, lambda group: group.scenario).items():
            scored = [group for group in members if group.has("head_accuracy")]
            chosen = _best_first(study.at_one_buffer(scored))
            if len(chosen) < 2:
                continue
            named = [pair for group in chosen for pair in pairs if pair.group is group]
            best, other = (named[0].group, named[0].baseline) if named else chosen[:2]
            pair = Pair(*_best_first([best, other]))
            where = f"{title}, {scenario}" if len(study.benchmarks) > 1 else scenario
            if pair.group.buffer == pair.baseline.buffer and pair.group.buffer.known:
                where += f", buffer {pair.group.buffer.label}"
            parts = [_lead(study, pair), _forgetting(study, pair), _corrected(study, pair)]
            parts.append(_elsewhere(study, pair, scored))
            sentences.append(f"{where}: " + " ".join(filter(None, parts)))
    return sentences


def _best_first(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -group.final("head_accuracy").mean)


def _names(study: Study, pair: Pair) -> list[str]:
    both = [pair.group, pair.baseline]
    names = [study.describe(group, both) for group in both]
    return [f"“{name}”" if ", " in name else name for name in names]


def _lead(study: Study, pair: Pair) -> str:
    better, worse = _names(study, pair)
    lead, features = (_difference(pair, f"{readout}_accuracy") for readout in ("head", "probe"))
    if lead.mean < 0:  # on the seeds that both have
        return _lead(study, Pair(pair.baseline, pair.group))
    size = f"{number(lead.mean)} points of final accuracy ({_evidence(lead)})"
    if lead.low > 0:
        text = f"{better} is better than {worse}, by {size}."
    elif lead.n > 1:
        text = f"{better} is ahead of {worse} by {size}, but chance could explain that."
    else:
        text = f"{better} is ahead of {worse} by {size}."
    if math.isnan(features.mean):
        return text
    head, between = Estimate(lead.mean - features.mean, math.nan, 0), Estimate.of([])
    if lead.n and features.n == lead.n:
        seeds = shared_seeds(pair.group, pair.baseline)
        of_features = np.array([a["probe_accuracy"] - b["probe_accuracy"] for a, b in seeds])
        of_head = (
            np.array([a["head_accuracy"] - b["head_accuracy"] for a, b in seeds]) - of_features
        )
        head, between = Estimate.of(of_head), Estimate.of(of_head - of_features)
    source = "features" if features.mean > head.mean else "head"
    origin = (
        f"The lead comes mostly from its {source}: the features account for {_signed(features)} "
        f"points (the difference between the two probes), and the head for {_signed(head)}"
    )
    return f"{text} {with_doubt(origin, between)}{_from_the_start(pair)}"


def _from_the_start(pair: Pair) -> str:
    """Say if the two networks' features already differed before they were trained."""
    initial = pair.difference("initial_probe_accuracy")
    if not abs(initial.mean) >= NOTICEABLE:
        return ""
    text = f" Before the first step, the two probes differed by {_signed(initial)} already"
    return with_doubt(text, initial)


def _forgetting(study: Study, pair: Pair) -> str:
    """Say how much of a difference in forgetting comes from having learned less.

    Forgetting is a past task's accuracy at its end minus its last, so the split is exact.
    """
    less = -pair.difference("shallow_forgetting")
    if less.mean < 0:
        pair, less = Pair(pair.baseline, pair.group), -less

    def learned_less(own: Trial, other: Trial) -> float:
        n_past = own.n_tasks - 1
        return other.learned("head", n_past) - own.learned("head", n_past)

    if not less.mean >= NOTICEABLE:
        return ""
    unlearned = paired(learned_less, pair.group, pair.baseline)
    if not unlearned.mean >= max(NOTICEABLE, LEAST_SHARE * less.mean):
        return ""
    name, other = _names(study, pair)
    text = (
        f"{name} forgets {less} points less than {other}, but it had learned the past tasks "
        f"{unlearned} points less well"
    )
    if unlearned.mean >= less.mean:
        text += ", which explains all of that"
    return with_doubt(text, unlearned)


def _difference(pair: Pair, metric: str, of_baseline: str | None = None) -> Estimate:
    """Return the difference paired by seed, or with no shared seed the difference of the means."""
    if (difference := pair.difference(metric, of_baseline)).n:
        return difference
    means = pair.group.final(metric).mean - pair.baseline.final(of_baseline or metric).mean
    return Estimate(means, math.nan, 0)


def _evidence(difference: Estimate) -> str:
    if difference.n < 2:
        return f"{'one seed' if difference.n else 'no shared seed'}, so no interval"
    low, high = number(difference.low), number(difference.high)
    return f"95% interval {low} to {high}, from {difference.n} paired seeds"


def _corrected(study: Study, pair: Pair) -> str:
    """Compare the pair again, with the corrected head wherever one was measured.

    This is fair, since the corrected head sees no more data than the method does.
    """
    metrics = [
        "corrected_accuracy" if group.has("corrected_accuracy") else "head_accuracy"
        for group in (pair.group, pair.baseline)
    ]
    if "corrected_accuracy" not in metrics:
        return ""
    names, lead = _names(study, pair), _difference(pair, *metrics)
    if lead.mean < 0:
        names, metrics = names[::-1], metrics[::-1]
        lead = -lead
    heads = ["corrected" if metric.startswith("corrected") else "own" for metric in metrics]
    return (
        f"With its {heads[0]} head, {names[0]} is {number(lead.mean)} points above {names[1]} "
        f"with its {heads[1]} head ({_evidence(lead)})."
    )


def _elsewhere(study: Study, pair: Pair, groups: list[Group]) -> str:
    lines = study.by_method(groups)
    mine, theirs = lines[study.method(pair.group)], lines[study.method(pair.baseline)]
    shared = [Pair(a, b) for a in mine for b in theirs if a.buffer == b.buffer and a is not b]
    if len(shared) < 2:
        return ""
    ahead = sum(_difference(each, "head_accuracy").mean > 0 for each in shared)
    name = study.method(pair.group).name
    return f"Of the {len(shared)} buffer sizes that both were run with, {name} is ahead at {ahead}."


def _signed(value: Estimate) -> str:
    mean = f"{value.mean:+z.1f}".replace("-", "−")
    return f"{mean} ± {number(value.margin)}" if value.n > 1 else mean
