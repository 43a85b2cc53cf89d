"""What a diagnosis adds to the three parts, since a small loss can hide that little was learned."""

from itertools import pairwise

from nc_extension.report.runs.groups import Group, paired
from nc_extension.report.runs.intervals import Estimate, number

LEARNS_LITTLE = 5
"""A head learns little if it is this many points behind its probe on tasks that just ended."""
NOTICEABLE = 2
"""The least change in points that counts for the features, for one layer or for a dip."""


def remarks(group: Group) -> list[str]:
    sentences = (_learning(group), _initial_features(group), _layer(group), _stability(group))
    return [sentence for sentence in sentences if sentence]


def with_doubt(sentence: str, finding: Estimate) -> str:
    """End a sentence, and add if the finding's interval holds 0."""
    is_doubtful = finding.n > 1 and not finding.is_settled
    return f"{sentence}, though the seeds can't settle that." if is_doubtful else f"{sentence}."


def _learning(group: Group) -> str:
    """Compare the head with the probe on each task just after it was learned."""
    if not group.has("shallow_forgetting"):
        return ""
    shortfall = paired(lambda trial: trial.learned("probe") - trial.learned("head"), group)
    if not shortfall.mean >= LEARNS_LITTLE:
        return ""
    head = paired(lambda trial: trial.learned("head"), group)
    return with_doubt(
        f"It learns little, and so has less to forget: just after a task it scores "
        f"{number(head.mean)}% on that task, {shortfall} points below its probe",
        shortfall,
    )


def _initial_features(group: Group) -> str:
    gain = -group.gain("initial_probe_accuracy", over="probe_accuracy")
    if group.is_frozen or not gain.mean < NOTICEABLE:
        return ""
    initial = number(group.final("initial_probe_accuracy").mean)
    evidence = f"the probe scores {initial}% on the network before its first step, and training"
    if gain.mean <= -NOTICEABLE:
        text = f"Its features are worse than at the start: {evidence} costs {-gain} points"
        return with_doubt(text, gain)
    text = f"Its features are hardly better than at the start: {evidence} adds {gain} points"
    could_be_better = gain.high >= 2 * NOTICEABLE
    return f"{text}, though the seeds can't rule out a gain." if could_be_better else f"{text}."


def _layer(group: Group) -> str:
    """Name the layer at which the probe's forgetting rises the most."""
    if not group.layers:
        return ""
    places = {f"deep_forgetting@{layer}": f"the layer {layer}" for layer in group.layers}
    places["deep_forgetting"] = "the head's input"
    rises = {later: group.gain(later, over=earlier) for earlier, later in pairwise(places)}
    known = {metric: rise for metric, rise in rises.items() if rise.n}
    if not known:
        return ""
    steepest = max(known, key=lambda metric: known[metric].mean)
    if known[steepest].mean < NOTICEABLE:
        first = next(iter(places))
        return (
            f"No layer adds much to the probe's loss, which is {group.final(first)} points at "
            f"{places[first]}."
        )
    text = f"The probe's loss rises most at {places[steepest]}, by {known[steepest]} points"
    return with_doubt(text, known[steepest])


def _stability(group: Group) -> str:
    gap, features = group.final("stability_gap"), group.final("stability_gap_features")
    if not gap.mean >= NOTICEABLE:
        return ""
    text = f"Its stability gap is {gap} points: the past tasks end that far above their lowest"
    return with_doubt(f"{text}, and for its features it is {features}" if features.n else text, gap)
