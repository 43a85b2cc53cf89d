"""The metrics as plain functions of arrays or tensors. docs/metrics.md says how to read them.

`features` is (n, d), and `labels` holds n numbers, strings or one-hot rows. Its K classes are
taken in the sorted order of their labels, where "9" comes before "10". Rows with the label −100
are left out.
μ is a class's mean, μ̃ is that less the unweighted mean of all K, Σ is
its covariance, and S is the span of the μ̃. A value that is undefined is a NaN with a `.reason`.
For tasks, buffers and test data, `nc_extension.analyze` gives every metric at once.
"""

from typing import Any

import torch
from torch import Tensor

from nc_extension.errors import InputError
from nc_extension.inputs.from_arrays import as_matrix
from nc_extension.inputs.ignored import labelled
from nc_extension.inputs.labels import as_array, column, distinct_labels, find
from nc_extension.measure import collapse, gaps, separability
from nc_extension.measure.geometry import Classes, Geometry
from nc_extension.measure.moments import centre, pairs_within
from nc_extension.measure.precision import PRECISIONS, coarsest, shown_by_values
from nc_extension.measure.samples import Samples

Array = Any
"""A tensor on any device, a NumPy array, or nested lists."""


def nc1_within(features: Array, labels: Array) -> float:
    """Mean over classes of E‖x − μ‖², from (n, d) features and (n,) labels.

    >>> nc1_within([[0], [2], [4], [6]], ["cat", "cat", "dog", "dog"])
    1.0
    """
    return collapse.nc1_within(_classes(features, labels).moments)


def nc1_ratio(features: Array, labels: Array) -> float:
    """nc1_within / mean ‖μ̃‖², from (n, d) features and (n,) labels.

    >>> nc1_ratio([[0], [2], [4], [6]], [0, 0, 1, 1])
    0.25
    """
    classes = _classes(features, labels)
    return collapse.nc1_ratio(classes.moments, classes.centred)


def nc1_papyan(features: Array, labels: Array) -> float:
    """Tr(Σw Σb⁺) / K, from (n, d) features and (n,) labels. Variance outside S doesn't count.

    >>> round(nc1_papyan([[0, 9], [2, -9], [4, 9], [6, -9]], [0, 0, 1, 1]), 6)
    0.125
    """
    geometry = _geometry(features, labels)
    classes = geometry.classes
    value = collapse.nc1_papyan(classes.features, classes.of_row, classes.moments, geometry.span)
    return float(value) if isinstance(value, Tensor) else value


def nc2_cos_mean(features: Array, labels: Array) -> float:
    """Mean of cos(μ̃, μ̃′) over pairs of classes, from (n, d) features and (n,) labels.

    >>> round(nc2_cos_mean(torch.eye(3), [0, 1, 2]), 6)  # a simplex has −1/(K − 1)
    -0.5
    """
    classes = _classes(features, labels)
    return collapse.nc2_cosines(classes.centred, pairs_within(classes.tasks))[0]


def nc2_cos_std(features: Array, labels: Array) -> float:
    """Standard deviation of cos(μ̃, μ̃′) over pairs, from (n, d) features and (n,) labels.

    >>> round(nc2_cos_std([[1, 0], [0, 1], [-1, 0], [0, -1]], [0, 1, 2, 3]), 4)
    0.4714
    """
    classes = _classes(features, labels)
    return collapse.nc2_cosines(classes.centred, pairs_within(classes.tasks))[1]


def nc2_norm_cv(features: Array, labels: Array) -> float:
    """std ‖μ̃‖ / mean ‖μ̃‖, from (n, d) features and (n,) labels.

    >>> nc2_norm_cv([[-3], [-1], [1], [3]], [0, 1, 2, 3])
    0.5
    """
    return collapse.nc2_norm_cv(_classes(features, labels).centred)


def nc3_distance(features: Array, labels: Array, head_weight: Array) -> float:
    """‖W/‖W‖ − Ũ/‖Ũ‖‖ in the Frobenius norm, for a (K, d) head W and the (K, d) matrix Ũ of μ̃.

    >>> round(nc3_distance([[0], [4]], [0, 1], head_weight=[[7], [-7]]), 6)  # opposed
    2.0
    """
    return collapse.nc3_distance(*_head_and_means(features, labels, head_weight))


def nc3_cos(features: Array, labels: Array, head_weight: Array) -> float:
    """Mean over classes of cos(w, μ̃), for the rows w of a (K, d) head.

    >>> nc3_cos([[0], [4]], [0, 1], head_weight=[[-1], [5]])
    1.0
    """
    return collapse.nc3_cos(*_head_and_means(features, labels, head_weight))


def means_rank(features: Array, labels: Array) -> int:
    """The dimension of S, at most K − 1, from (n, d) features and (n,) labels.

    >>> means_rank(torch.eye(3) + 100, [0, 1, 2])
    2
    """
    return _geometry(features, labels).span.rank


def snr(features: Array, labels: Array) -> float:
    """Mean of ‖μ₁ − μ₂‖² / Tr(Σ₁ + Σ₂) over pairs, from (n, d) features and (n,) labels.

    >>> snr([[0], [2], [4], [6]], [0, 0, 1, 1])
    8.0
    """
    classes = _classes(features, labels)
    return separability.snr(classes.moments, pairs_within(classes.tasks))


def variance_ratio(features: Array, labels: Array) -> float:
    """Mean Tr Σ / Tr Cov(μ), from (n, d) features and (n,) labels.

    >>> variance_ratio([[0], [2], [4], [6]], [0, 0, 1, 1])
    0.25
    """
    classes = _classes(features, labels)
    return separability.variance_ratio(classes.moments, classes.centred)


def projection_norm(features: Array, labels: Array, means: Array) -> float:
    """Mean ‖P_S μ̃‖ of other classes' (m, d) uncentred `means`. The features give S and the centre.

    >>> round(projection_norm([[-1, 0], [1, 0]], [0, 1], means=[[3, 4]]), 6)
    3.0
    """
    observed = _geometry(features, labels)
    centred = centre(_like(means, "means", observed.classes.features), observed.origin)
    return separability.projection_norm(centred, observed.span)


def inactive_ratio(features: Array, labels: Array, means: Array) -> float:
    """Mean ‖P_S⊥ μ̃‖ / ‖P_S μ̃‖ of other classes' (m, d) uncentred `means`.

    >>> round(inactive_ratio([[-1, 0], [1, 0]], [0, 1], means=[[2, 4]]), 6)
    2.0
    """
    observed = _geometry(features, labels)
    centred = centre(_like(means, "means", observed.classes.features), observed.origin)
    return separability.inactive_ratio(centred, observed.span)


def nc5_cos(features: Array, labels: Array, means: Array) -> float:
    """Mean |cos| between other classes' (m, d) `means` and the features' own μ, all uncentred.

    >>> round(nc5_cos([[-1, 0], [1, 0]], [0, 1], means=[[3, 4]]), 6)
    0.6
    """
    classes = _classes(features, labels)
    return collapse.nc5_cos(_like(means, "means", classes.features), classes.moments.means)


def mean_gap(population: Array, buffer: Array) -> float:
    """‖μ − μ̂‖, between the (n, d) features of one class and the (m, d) that are stored of it.

    >>> mean_gap([[0, 0], [6, 8]], [[6, 8]])
    5.0
    """
    first = _matrix(population, "population")
    return gaps.mean_gap(first, _like(buffer, "buffer", first, may_be_empty=True))


def cov_gap(population: Array, buffer: Array) -> float:
    """‖Σ − Σ̂‖ in the Frobenius norm, dividing by n − 1, for one class's (n, d) and (m, d).

    >>> round(cov_gap([[0], [2], [4]], [[0], [2]]), 6)
    2.0
    """
    first = _matrix(population, "population")
    return gaps.cov_gap(first, _like(buffer, "buffer", first, may_be_empty=True))


def cov_rank(features: Array) -> float:
    """The rank of Σ for one class's (n, d) features, above what rounding can add.

    >>> cov_rank([[1, 2], [2, 4], [3, 6]]), cov_rank([[1, 2]]).reason
    (1.0, 'a covariance needs two samples')
    """
    rows = _matrix(features, "features")
    return gaps.cov_rank(rows, _precision(features, rows))


def _matrix(values: Array, name: str, width: int | None = None) -> Tensor:
    return as_matrix(as_array(values, name), name, width)


def _geometry(features: Array, labels: Array) -> Geometry:
    rows = _matrix(features, "features")
    values = column(as_array(labels, "labels"), "labels", len(rows))
    if not (kept := labelled(values, "labels")).all():
        rows, values = rows[torch.from_numpy(kept)], values[kept]
    classes = torch.from_numpy(find(values, distinct_labels(values, "labels")))
    tasks = torch.zeros_like(classes)
    return Geometry(Samples(rows, classes, tasks, _precision(features, rows)), "cil")


def _precision(given: Array, rows: Tensor) -> torch.dtype:
    """Tell the precision from the type of what was given, or else from its values."""
    type_name = str(getattr(given, "dtype", "")).removeprefix("torch.")
    return coarsest(PRECISIONS.get(type_name, torch.float32), shown_by_values(rows))


def _classes(features: Array, labels: Array) -> Classes:
    return _geometry(features, labels).classes


def _like(values: Array, name: str, features: Tensor, *, may_be_empty: bool = False) -> Tensor:
    if may_be_empty and not len(values):
        return torch.empty(0, features.shape[1])
    return _matrix(values, name, features.shape[1]).double()


def _head_and_means(features: Array, labels: Array, head_weight: Array) -> tuple[Tensor, Tensor]:
    classes = _classes(features, labels)
    head = _like(head_weight, "head_weight", classes.features)
    if len(head) != len(classes):
        raise InputError(
            f"head_weight has {len(head)} rows; give one for each of {len(classes)} classes"
        )
    return head, classes.centred
