"""The table of metrics. docs/metrics.md has their formulas, and a test checks that both agree."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, get_args

import torch

from nc_extension.measure import collapse, entropy, observed, population, separability
from nc_extension.measure.device import Pending, fetch, full_precision
from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.subspace import centred_rank
from nc_extension.measure.values import Metrics, Parts, Undefined, mean_of_defined

When = Literal["often", "tracked", "task end"]
"""When a metric is measured. All are measured at task ends. "often" ones are also measured every
--nc_every steps, and so are "tracked" ones under --track_population."""


@dataclass(frozen=True)
class Named:
    """A logged value's name, with its group and label."""

    name: str
    group: str
    """Its section in TensorBoard."""
    label: str
    """What figures call it."""


@dataclass(frozen=True)
class Metric(Named):
    """A row of the table: a metric's data and function, when it runs and what it needs."""

    data: Callable[[Snapshot], Parts[Any]]
    """Selects the part of a snapshot that each task's value is computed on. The key None holds the
    part for the overall value. Without it, that is the mean over the tasks that have a value."""
    function: Callable[[Any], Pending]
    when: When = "task end"
    needs: tuple[str, ...] = ("observed",)
    """The fields of the snapshot that the metric needs."""


CLASSES_RECUR = Undefined("classes recur in several tasks, so a task has no classes of its own")
HEAD = ("observed", "head_weight")

# fmt: off
METRICS = (
    Metric("nc1_within", "nc1", "NC1: within-class variance", observed.classes,
           lambda p: collapse.nc1_within(p.classes.moments), "often"),
    Metric("nc1_ratio", "nc1", "NC1: within / between", observed.classes,
           lambda p: collapse.nc1_ratio(p.classes.moments, p.classes.centred), "often"),
    Metric("nc1_papyan", "nc1", "NC1: within the active subspace", observed.classes,
           lambda p: collapse.nc1_papyan(
               p.classes.features, p.classes.of_row, p.classes.moments, p.span), "often"),
    Metric("nc2_cos_mean", "nc2", "NC2: mean cosine", observed.classes,
           lambda p: p.cosines[0], "often"),
    Metric("nc2_cos_std", "nc2", "NC2: spread of cosines", observed.classes,
           lambda p: p.cosines[1], "often"),
    Metric("nc2_norm_cv", "nc2", "NC2: spread of norms", observed.classes,
           lambda p: collapse.nc2_norm_cv(p.classes.centred), "often"),
    Metric("nc3_distance", "nc3_nc4", "NC3: head to means", observed.classes,
           observed.nc3_distance, "often", HEAD),
    Metric("nc3_cos", "nc3_nc4", "NC3: cosine of head and means", observed.classes,
           lambda p: collapse.nc3_cos(p.head_rows, p.classes.centred), "often", HEAD),
    Metric("means_rank", "subspace", "Rank of the centred means", observed.classes,
           lambda p: float(p.span.rank), "often"),
    Metric("mean_norm_observed", "subspace", "Norm of observed means", observed.classes,
           lambda p: collapse.mean_norm(p.classes.centred), "often"),
    Metric("means_rank_global", "subspace", "Rank, centred globally", observed.geometry,
           lambda g: float(centred_rank(g.classes.moments.means, g.precision)), "often"),
    Metric("nc2_cross_cos_mean", "nc2", "Mean cosine across heads", observed.across_heads,
           lambda cosines: cosines[0], "often"),
    Metric("nc2_cross_cos_std", "nc2", "Spread of cosines across heads", observed.across_heads,
           lambda cosines: cosines[1], "often"),
    Metric("nc4_agreement", "nc3_nc4", "NC4: agreement", observed.test_tasks,
           lambda p: observed.nc4_agreement(*p), "often", ("observed", "test", "predictions")),
    *(
        metric
        for suffix, words, data in (
            ("", "", population.every_task),
            *((f"_{n}", f", {n}", population.period(n)) for n in ("past", "current", "future")),
        )
        for metric in (
            Metric(f"projection_norm{suffix}", "subspace", f"Norm in the subspace{words}", data,
                   population.projection_norm, "tracked"),
            Metric(f"projection_norm_authors{suffix}", "subspace",
                   f"Norm in the subspace, centred by task{words}", data,
                   population.projection_norm_authors, "tracked"),
            Metric(f"nc5_cos{suffix}", "subspace", f"NC5: cosine with observed means{words}", data,
                   population.nc5_cos, "tracked"),
        )
    ),
    Metric("mean_norm_population", "subspace", "Norm of centred means", population.seen_means,
           collapse.mean_norm),
    Metric("snr", "separability", "SNR", population.past_tasks,
           lambda p: separability.snr(p.moments, p.pairs), needs=()),
    Metric("variance_ratio", "separability", "Within / between variance", population.past_tasks,
           lambda p: separability.variance_ratio(p.moments, p.about_own_mean), needs=()),
    Metric("inactive_ratio", "subspace", "Inactive / active norm", population.past_tasks,
           lambda p: separability.inactive_ratio(p.centred, p.span)),
    Metric("mixture_weight", "separability", "Mixture weight π", population.past_tasks,
           population.mixture_weight),
    Metric("mean_gap", "buffer_gap", "Mean gap", population.past_tasks,
           lambda p: p.mean("mean_gap")),
    Metric("cov_gap", "buffer_gap", "Covariance gap", population.past_tasks,
           lambda p: p.mean("cov_gap")),
    Metric("cov_rank_observed", "buffer_gap", "Covariance rank: buffer", population.past_tasks,
           lambda p: p.mean("cov_rank_observed")),
    Metric("cov_rank_population", "buffer_gap", "Covariance rank: population",
           population.past_tasks, lambda p: p.mean("cov_rank_population"), needs=()),
    *(
        Metric(f"entropy_{n}", "entropy", f"The head's entropy, {n}", population.period(n),
               entropy.mean_entropy, needs=("scores",))
        for n in ("past", "current", "future")
    ),
)
# fmt: on


@full_precision()
@torch.inference_mode()  # most of the tensors are tiny, so their bookkeeping counts
def measure(
    snapshot: Snapshot, when: tuple[When, ...] = get_args(When), names: tuple[str, ...] = ()
) -> Metrics:
    """Compute every metric that is due and that the snapshot has the data for.

    `names` limits this to those metrics. Neighbouring rows of the table that have the same `data`
    share one call of it.
    """
    chosen = (m for m in METRICS if m.when in when and (m.name in names or not names))
    due = (metric for metric in chosen if snapshot.gives(metric.needs))
    values: Metrics = {}
    for data, group in groupby(due, key=lambda metric: metric.data):
        lacking = {metric: snapshot.lacking(metric.needs) for metric in group}
        parts = _parts(data, snapshot) if None in lacking.values() else {None: None}
        pending: dict[tuple[str, int | None], Pending] = {}
        for task, part in parts.items():
            for metric, reason in lacking.items():
                reason = part if isinstance(part, Undefined) else reason
                pending[metric.name, task] = metric.function(part) if reason is None else reason
        values |= fetch(pending)
        if parts and None not in parts:
            for metric in lacking:
                each = (values[metric.name, task] for task in parts)
                values[metric.name, None] = mean_of_defined(each, "there is no task")
    return values


def _parts(data: Callable[[Snapshot], Parts[Any]], snapshot: Snapshot) -> Parts[Any]:
    """Select a metric's data. Where classes recur, only the test data is split by task."""
    if not snapshot.is_blurry or data is observed.test_tasks:
        return data(snapshot)
    parts = data(snapshot.by_class)
    tasks = snapshot.seen_tasks if parts.keys() - {None} else []
    overall = {None: parts[None]} if None in parts else {}
    return overall | dict.fromkeys(tasks, CLASSES_RECUR)
