"""The Neural Collapse metrics NC1 to NC3, and NC5.

`centred` is always the (K, d) matrix Ũ of the centred class means μ̃.
"""

import math

from torch import Tensor

from nc_extension.measure.device import Pending, send, take
from nc_extension.measure.moments import Moments, residuals
from nc_extension.measure.subspace import Subspace
from nc_extension.measure.values import Undefined, mean, ratio

NO_VARIANCE = "no class has two samples"
NO_PAIRS = "there is no pair of classes to compare"
NO_SPREAD = "the class means coincide"
NO_DIRECTION = "a mean or a head row is zero, so it has no direction"


def nc1_within(moments: Moments) -> float:
    """Return the mean of E‖x − μ‖² over the classes that have at least two samples."""
    return mean(moments.variances[moments.counts > 1], NO_VARIANCE)


def nc1_ratio(moments: Moments, centred: Tensor) -> float:
    """Return the within-class variance divided by the mean of ‖μ̃‖²."""
    return ratio(nc1_within(moments), float(centred.square().sum(1).mean()), NO_SPREAD)


def nc1_papyan(features: Tensor, classes: Tensor, moments: Moments, span: Subspace) -> Pending:
    """Return Tr(Σw Σb⁺) / K, which counts only the variance within the active subspace.

    With Ũ = A diag(s) V, Σb = Vᵀ diag(s²/K) V. So this is the mean over classes of
    E‖diag(1/s) V (x − μ)‖², and no d × d matrix is needed.
    """
    if span.rank == 0:
        return Undefined(NO_SPREAD)
    if not (usable := moments.counts > 1).any():
        return Undefined(NO_VARIANCE)
    whiten = send(span.basis.T / span.singular_values, features.device)
    scatter = whiten.new_zeros(len(usable))
    for rows, owners in residuals(features, classes, moments.means):
        scatter.index_add_(0, owners, (rows @ whiten).square().sum(1))
    return take(scatter / send(moments.counts, features.device), usable).mean()


def nc2_cosines(centred: Tensor, pairs: Tensor) -> tuple[float, float]:
    """Return the mean and standard deviation of cos(μ̃, μ̃′) over a (K, K) mask of pairs.

    A simplex has −1/(K − 1) and 0.

    >>> import torch
    >>> simplex = torch.eye(3).double() - 1 / 3
    >>> [round(v, 6) for v in nc2_cosines(simplex, torch.ones(3, 3).bool().triu(1))]
    [-0.5, 0.0]
    """
    values = cosines(centred, centred)[pairs]
    if not len(values):
        return Undefined(NO_PAIRS), Undefined(NO_PAIRS)
    if values.isnan().any():
        return Undefined(NO_DIRECTION), Undefined(NO_DIRECTION)
    return float(values.mean()), float(values.std(correction=0))


def nc2_norm_cv(centred: Tensor) -> float:
    """Return the coefficient of variation of the norms, std ‖μ̃‖ / mean ‖μ̃‖."""
    if len(centred) < 2:
        return Undefined(NO_PAIRS)
    norms = centred.norm(dim=1)
    return ratio(float(norms.std(correction=0)), float(norms.mean()), NO_SPREAD)


def mean_norm(centred: Tensor) -> float:
    """Return the mean of ‖μ̃‖ over the classes."""
    return float(centred.norm(dim=1).mean())


def welch_floor(n_classes: int, dimension: int) -> float:
    """Return a lower bound on the spread of cosines of K unit vectors in d dimensions.

    The vectors must sum to zero. By Welch's bound, their mean squared cosine is at least

        (K − d) / (d (K − 1)).

    >>> round(welch_floor(4, 2), 4), welch_floor(4, 3)
    (0.4714, 0.0)
    """
    if dimension >= n_classes - 1:
        return 0.0
    square = (n_classes - dimension) / (dimension * (n_classes - 1))
    return math.sqrt(square - 1 / (n_classes - 1) ** 2)


def nc3_distance(head: Tensor, centred: Tensor) -> float:
    """Return ‖W/‖W‖ − Ũ/‖Ũ‖‖ in the Frobenius norm, for a head W with one row per mean."""
    return if_directed((head / head.norm() - centred / centred.norm()).norm())


def nc3_cos(head: Tensor, centred: Tensor) -> float:
    """Return the mean over the classes of cos(w, μ̃), where w is the class's head row."""
    return if_directed((_unit(head) * _unit(centred)).sum(1).mean())


def nc5_cos(means: Tensor, observed_means: Tensor) -> float:
    """Return the mean of |cos(μ, μ̂)| over all pairs of a mean and an observed mean, uncentred."""
    return if_directed(nc5_cosines(means, observed_means).mean())


def nc5_cosines(means: Tensor, observed_means: Tensor) -> Tensor:
    """Return that mean for each of `means` alone."""
    return cosines(means, observed_means).abs().mean(1)


def cosines(a: Tensor, b: Tensor) -> Tensor:
    """Return the (len(a), len(b)) cosines between the rows. A zero vector gives NaN."""
    return _unit(a) @ _unit(b).T


def _unit(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True)


def if_directed(value: Tensor) -> float:
    return Undefined(NO_DIRECTION) if value.isnan() else float(value)
