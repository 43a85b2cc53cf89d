"""The quantities that the claims are about, each from one seed's trials."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import groupby

import numpy as np

from nc_extension.report.runs.trial import Trial

OfOne = Callable[[Trial], float]
OfTwo = Callable[[Trial, Trial], float]


def final(metric: str) -> OfOne:
    return lambda trial: trial[metric]


def excess(metric: str, other: str) -> OfOne:
    return lambda trial: trial[metric] - trial[other]


def change(value: OfOne) -> OfTwo:
    return lambda trial, other: value(trial) - value(other)


def beyond_half(value: OfOne) -> OfTwo:
    return lambda trial, other: value(trial) - value(other) / 2


def percent_above(metric: str) -> OfTwo:
    return lambda trial, other: 100 * (_ratio(trial[metric], other[metric]) - 1)


gap = excess("shallow_forgetting", "deep_forgetting")


def within_tasks(metric: str) -> OfOne:
    """Measure the mean change from a task's first measurement to its last one before the end.

    The end itself is skipped, since it is measured on all the data, while the earlier values may
    come from a sample.
    """

    def effect(trial: Trial) -> float:
        values, ends = trial.by_step(metric), trial.task_ends
        steps = [step for step in sorted(values) if step not in ends and not np.isnan(values[step])]
        courses = [list(own) for _, own in groupby(steps, lambda step: bisect_left(ends, step))]
        changes = [values[own[-1]] - values[own[0]] for own in courses if len(own) > 1]
        return float(np.mean(changes)) if changes else np.nan

    return effect


def during_first_task(metric: str) -> OfOne:
    def effect(trial: Trial) -> float:
        curve = trial.curve(metric)
        return float(curve[curve.index < trial.task_ends[0]].mean())

    return effect


def classes_in_a_head(trial: Trial, replay: bool = True) -> np.ndarray:
    """Return K, the number of classes in one head, during each task. The shape is (n_tasks,)."""
    sizes = np.diff(trial.classes_seen, prepend=0)
    return sizes.cumsum() if replay and trial.first.settings["scenario"] == "cil" else sizes


def rank_bound(trial: Trial) -> np.ndarray:
    """Return the paper's bound on the rank of the means in each task, with shape (n_tasks,).

    It is nK − 1 in CIL, n(K − 1) in TIL and K − 1 in DIL.
    """
    bound = classes_in_a_head(trial) - 1
    return bound.cumsum() if trial.first.settings["scenario"] == "til" else bound


def rank_above_bound(trial: Trial) -> float:
    return trial["means_rank"] - rank_bound(trial)[-1]


def past_projection(trial: Trial, metric: str = "projection_norm") -> float:
    """Return the past means' norm in the active subspace, in percent of the current task's."""
    return _share_of_current(trial, metric, trial.at_ends(f"{metric}_past"))


def past_projection_authors(trial: Trial) -> float:
    """Return the same with the authors' centring, which in TIL is also ours."""
    is_til = trial.first.settings["scenario"] == "til"
    return past_projection(trial, "projection_norm" if is_til else "projection_norm_authors")


def past_above_future(trial: Trial, metric: str = "projection_norm") -> float:
    past, future = (trial.at_ends(f"{metric}_{when}") for when in ("past", "future"))
    return _share_of_current(trial, metric, past - future)


def _share_of_current(trial: Trial, metric: str, norms: np.ndarray) -> float:
    current = trial.at_ends(f"{metric}_current")
    defined = np.isfinite(norms) & (current > 0)
    return float(100 * (norms[defined] / current[defined]).mean()) if defined.any() else math.nan


def snr_drift(trial: Trial) -> float:
    """Return the change in the first task's SNR, from the second task's end to the last's."""
    snr = trial.at_ends("snr", 0)
    return snr[-1] - snr[1] if trial.n_tasks > 2 else math.nan


def norm_growth(trial: Trial) -> float:
    """Return the growth of the observed means' norm from the first task to the last, in percent."""
    norms = trial.at_ends("mean_norm_observed")
    return 100 * (_ratio(norms[-1], norms[0]) - 1) if trial.n_tasks > 1 else math.nan


def norm_below_others(dil: Trial, cil: Trial, til: Trial) -> float:
    norms = [trial["mean_norm_observed"] for trial in (dil, cil, til)]
    return float(norms[0] - np.min(norms[1:]))


def lost_pattern(trial: Trial) -> float:
    """Return the first task's spread of cosines minus the second's, after the second task."""
    arrays = trial.pictures(1)
    if "gram" in arrays:
        size = trial.classes_seen[0]
        past, current = arrays["gram"][:size, :size], arrays["gram"][size:, size:]
    elif "gram_task1" in arrays:
        past, current = arrays["gram_task0"], arrays["gram_task1"]
    else:
        return math.nan
    return _cosine_spread(past) - _cosine_spread(current)


def _cosine_spread(gram: np.ndarray) -> float:
    """Return the spread of the cosines between the means, centred among themselves."""
    centring = np.eye(len(gram)) - 1 / len(gram)
    gram = centring @ gram @ centring
    if len(gram) < 3 or gram.diagonal().min() <= 0:
        return math.nan
    cosines = gram / np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
    return float(cosines[np.triu_indices(len(gram), 1)].std())


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.nan
