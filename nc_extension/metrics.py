"""The metrics as plain functions. docs/metrics.md explains how to read them.

Every argument may be a tensor on any device, a NumPy array or nested lists. `features` has one
row of d values for each of n samples. `labels` holds n whole numbers, strings or one-hot rows.
The K classes are taken in the sorted order of their labels, where "9" comes before "10". Rows
with the label −100 are left out.

The formulas use these symbols:

- μ is a class's mean. Σ is its covariance, which divides by the number of samples.
- μ̃ is the centred mean: μ minus the unweighted mean of all K class means.
- S is the active subspace, which is the span of the μ̃.

A value that can't be computed is an `Undefined`, which is a NaN with a `.reason`. Bad input raises
`InputError`. For tasks, buffers and test data, `nc_extension.analyze` gives every metric at once.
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
    """Return the within-class variance (NC1), averaged over the classes.

    A class's variance is the mean squared distance of its features x from their mean:

        E‖x − μ‖².

    It falls to 0 under collapse, and depends on the features' scale. Classes with one sample are
    left out, so it is undefined if no class has two.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> nc1_within([[0], [2], [4], [6]], ["cat", "cat", "dog", "dog"])
        1.0
    """
    return collapse.nc1_within(_classes(features, labels).moments)


def nc1_ratio(features: Array, labels: Array) -> float:
    """Return the within-class variance relative to the between-class variance (NC1).

    Unlike `nc1_within`, it does not depend on the features' scale:

        nc1_within / mean ‖μ̃‖².

    It is undefined if no class has two samples, or if the class means coincide.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> nc1_ratio([[0], [2], [4], [6]], [0, 0, 1, 1])
        0.25
    """
    classes = _classes(features, labels)
    return collapse.nc1_ratio(classes.moments, classes.centred)


def nc1_papyan(features: Array, labels: Array) -> float:
    """Return Papyan et al.'s NC1, which counts only the variance within the active subspace.

    With Σw the mean of the classes' covariances, and Σb⁺ the pseudo-inverse of the covariance of
    their means, it is

        Tr(Σw Σb⁺) / K.

    It is undefined if no class has two samples, or if the class means coincide.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> round(nc1_papyan([[0, 9], [2, -9], [4, 9], [6, -9]], [0, 0, 1, 1]), 6)
        0.125
    """
    geometry = _geometry(features, labels)
    classes = geometry.classes
    value = collapse.nc1_papyan(classes.features, classes.of_row, classes.moments, geometry.span)
    return float(value) if isinstance(value, Tensor) else value


def nc2_cos_mean(features: Array, labels: Array) -> float:
    """Return the mean cosine between the centred means of two classes (NC2).

    A simplex has −1/(K − 1). Random centred means come close to that too, so also read
    `nc2_cos_std`. It is undefined if there is only one class, or if a centred mean is 0.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> round(nc2_cos_mean(torch.eye(3), [0, 1, 2]), 6)  # a simplex has −1/(K − 1)
        -0.5
    """
    classes = _classes(features, labels)
    return collapse.nc2_cosines(classes.centred, pairs_within(classes.tasks))[0]


def nc2_cos_std(features: Array, labels: Array) -> float:
    """Return the standard deviation of the cosines between the centred class means (NC2).

    A simplex has 0, which can't be reached if d < K − 1. It is undefined if there is only one
    class, or if a centred mean is 0.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> round(nc2_cos_std([[1, 0], [0, 1], [-1, 0], [0, -1]], [0, 1, 2, 3]), 4)
        0.4714
    """
    classes = _classes(features, labels)
    return collapse.nc2_cosines(classes.centred, pairs_within(classes.tasks))[1]


def nc2_norm_cv(features: Array, labels: Array) -> float:
    """Return how much the norms of the centred class means differ (NC2).

    This is their coefficient of variation, which is 0 for equal norms:

        std ‖μ̃‖ / mean ‖μ̃‖.

    It is undefined if there is only one class, or if the class means coincide.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> nc2_norm_cv([[-3], [-1], [1], [3]], [0, 1, 2, 3])
        0.5
    """
    return collapse.nc2_norm_cv(_classes(features, labels).centred)


def nc3_distance(features: Array, labels: Array, head_weight: Array) -> float:
    """Return the distance between the head's weights and the centred class means (NC3).

    With W the head's weight, and Ũ the matrix whose rows are the μ̃, it is, in the Frobenius norm,

        ‖W/‖W‖ − Ũ/‖Ũ‖‖.

    It is 0 when the head mirrors the means, and at most 2. It is undefined if W or Ũ is 0.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.
        head_weight: The (K, d) weight of a linear head, with one row per class in the sorted order
            of the labels.

    Example:
        >>> round(nc3_distance([[0], [4]], [0, 1], head_weight=[[7], [-7]]), 6)  # opposed
        2.0
    """
    return collapse.nc3_distance(*_head_and_means(features, labels, head_weight))


def nc3_cos(features: Array, labels: Array, head_weight: Array) -> float:
    """Return the mean cosine between a class's row of the head and its centred mean (NC3).

    It is 1 when the head mirrors the means. It is undefined if a row or a centred mean is 0.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.
        head_weight: The (K, d) weight of a linear head, with one row per class in the sorted order
            of the labels.

    Example:
        >>> nc3_cos([[0], [4]], [0, 1], head_weight=[[-1], [5]])
        1.0
    """
    return collapse.nc3_cos(*_head_and_means(features, labels, head_weight))


def means_rank(features: Array, labels: Array) -> int:
    """Return the rank of the centred class means, which is the active subspace's dimension.

    It is at most K − 1. Directions that are only rounding noise are not counted.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> means_rank(torch.eye(3) + 100, [0, 1, 2])
        2
    """
    return _geometry(features, labels).span.rank


def snr(features: Array, labels: Array) -> float:
    """Return the signal-to-noise ratio of a pair of classes, averaged over all pairs.

    A pair's ratio is the squared distance between its means, relative to its variance:

        ‖μ₁ − μ₂‖² / Tr(Σ₁ + Σ₂).

    Higher values mean that the classes are easier to separate. Classes with one sample are left
    out. It is undefined if no pair remains, or if a pair has no variance at all.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> snr([[0], [2], [4], [6]], [0, 0, 1, 1])
        8.0
    """
    classes = _classes(features, labels)
    return separability.snr(classes.moments, pairs_within(classes.tasks))


def variance_ratio(features: Array, labels: Array) -> float:
    """Return the mean within-class variance, divided by the variance of the class means.

    Lower values mean that the classes are easier to separate:

        mean Tr Σ / Tr Cov(μ).

    On the same features it equals `nc1_ratio`, but a run measures the two on different data. It
    is undefined if no class has two samples, or if the class means coincide.

    Args:
        features: The (n, d) features.
        labels: The (n,) labels.

    Example:
        >>> variance_ratio([[0], [2], [4], [6]], [0, 0, 1, 1])
        0.25
    """
    classes = _classes(features, labels)
    return separability.variance_ratio(classes.moments, classes.centred)


def projection_norm(features: Array, labels: Array, means: Array) -> float:
    """Return how far other classes' means reach into the active subspace of these features.

    Each of `means` is centred on the mean of the features' class means, which gives its μ̃. With
    P_S the projection onto the features' active subspace, the result is

        mean ‖P_S μ̃‖.

    A value near 0 means that the other classes are out of distribution. It is undefined if the
    features' class means coincide.

    Args:
        features: The (n, d) features of the classes that are being trained.
        labels: Their (n,) labels.
        means: The (m, d) uncentred means of other classes, such as those of an earlier task.

    Example:
        >>> round(projection_norm([[-1, 0], [1, 0]], [0, 1], means=[[3, 4]]), 6)
        3.0
    """
    observed = _geometry(features, labels)
    centred = centre(_like(means, "means", observed.classes.features), observed.origin)
    return separability.projection_norm(centred, observed.span)


def inactive_ratio(features: Array, labels: Array, means: Array) -> float:
    """Return how much of other classes' means lies outside the active subspace of these features.

    Each of `means` is centred as in `projection_norm`, and split into its parts outside and inside
    the active subspace. The result is the mean ratio of their norms:

        mean of ‖P_S⊥ μ̃‖ / ‖P_S μ̃‖.

    A high value means that the means lie where weight decay erases them. It is undefined if S is
    empty or fills the feature space, or if a mean has no part in S.

    Args:
        features: The (n, d) features of the classes that are being trained.
        labels: Their (n,) labels.
        means: The (m, d) uncentred means of other classes, such as those of an earlier task.

    Example:
        >>> round(inactive_ratio([[-1, 0], [1, 0]], [0, 1], means=[[2, 4]]), 6)
        2.0
    """
    observed = _geometry(features, labels)
    centred = centre(_like(means, "means", observed.classes.features), observed.origin)
    return separability.inactive_ratio(centred, observed.span)


def nc5_cos(features: Array, labels: Array, means: Array) -> float:
    """Return the mean absolute cosine between other classes' means and these classes' (NC5).

    No mean is centred. A value near 0 means that the other classes are out of distribution, but
    ReLU features keep it high. It is undefined if a mean is 0.

    Args:
        features: The (n, d) features of the classes that are being trained.
        labels: Their (n,) labels.
        means: The (m, d) uncentred means of other classes, such as those of an earlier task.

    Example:
        >>> round(nc5_cos([[-1, 0], [1, 0]], [0, 1], means=[[3, 4]]), 6)
        0.6
    """
    classes = _classes(features, labels)
    return collapse.nc5_cos(_like(means, "means", classes.features), classes.moments.means)


def mean_gap(population: Array, buffer: Array) -> float:
    """Return the distance between a class's true mean and the mean of its stored samples.

    With μ̂ the mean of the stored samples, it is

        ‖μ − μ̂‖.

    It is undefined if the buffer is empty.

    Args:
        population: The (n, d) features of all of one class's samples.
        buffer: The (m, d) features of its stored samples.

    Example:
        >>> mean_gap([[0, 0], [6, 8]], [[6, 8]])
        5.0
    """
    first = _matrix(population, "population")
    return gaps.mean_gap(first, _like(buffer, "buffer", first, may_be_empty=True))


def cov_gap(population: Array, buffer: Array) -> float:
    """Return the distance between a class's true covariance and that of its stored samples.

    With Σ̂ the covariance of the stored samples, it is, in the Frobenius norm,

        ‖Σ − Σ̂‖.

    Here each covariance divides by its number of samples minus 1. It is undefined if either
    argument has fewer than two samples.

    Args:
        population: The (n, d) features of all of one class's samples.
        buffer: The (m, d) features of its stored samples.

    Example:
        >>> round(cov_gap([[0], [2], [4]], [[0], [2]]), 6)
        2.0
    """
    first = _matrix(population, "population")
    return gaps.cov_gap(first, _like(buffer, "buffer", first, may_be_empty=True))


def cov_rank(features: Array) -> float:
    """Return the rank of one class's covariance.

    Directions that are only rounding noise are not counted (see "Rank and precision" in
    docs/metrics.md). It is undefined if there is only one sample.

    Args:
        features: The (n, d) features of one class.

    Example:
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
    """Find the features' precision from the type of what was given, or else from its values."""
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
