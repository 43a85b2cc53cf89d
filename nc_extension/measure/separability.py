"""How well the population's classes stay apart, and where their means lie."""

import torch
from torch import Tensor

from nc_extension.measure.collapse import NO_PAIRS, NO_SPREAD, NO_VARIANCE, nc1_within
from nc_extension.measure.moments import ROUNDING, Moments, squared_distances
from nc_extension.measure.subspace import Subspace
from nc_extension.measure.values import Undefined, mean, ratio

NO_SUBSPACE = "the observed means span no subspace"


def snr(moments: Moments, pairs: Tensor) -> float:
    """Return the signal-to-noise ratio, averaged over pairs of classes with two samples or more.

    A pair's ratio is the squared distance between its means, relative to its variance:

        ‖μ₁ − μ₂‖² / Tr(Σ₁ + Σ₂).

    >>> from nc_extension.measure.moments import class_moments, pairs_within
    >>> x, y = torch.tensor([[0.0], [2.0], [4.0], [6.0]]), torch.tensor([0, 0, 1, 1])
    >>> snr(class_moments(x, y, 2), pairs_within(torch.zeros(2)))
    8.0
    """
    if not pairs.any():
        return Undefined(NO_PAIRS)
    has_variance = moments.counts > 1
    pairs = pairs & has_variance & has_variance[:, None]
    noise = (moments.variances[:, None] + moments.variances)[pairs]
    if (noise == 0).any():
        return Undefined("a pair of classes has no variance at all")
    return mean(squared_distances(moments.means, moments.means)[pairs] / noise, NO_VARIANCE)


def variance_ratio(moments: Moments, about_own_mean: Tensor) -> float:
    """Return the mean of Tr Σ divided by Tr Cov(μ).

    `about_own_mean` holds the class means, centred among themselves.
    """
    return ratio(nc1_within(moments), float(about_own_mean.square().sum(1).mean()), NO_SPREAD)


def projection_norm(centred: Tensor, span: Subspace) -> float:
    """Return the mean of ‖P_S μ̃‖, the norm of a centred mean within the active subspace."""
    return mean_within(span.norms_within(centred), span)


def mean_within(norms: Tensor, span: Subspace) -> float:
    """Return the mean of some norms within the active subspace, unless that is empty."""
    return float(norms.mean()) if span.rank else Undefined(NO_SUBSPACE)


def inactive_ratio(centred: Tensor, span: Subspace) -> float:
    """Return the mean of ‖P_S⊥ μ̃‖ / ‖P_S μ̃‖, a mean's norm outside S over that inside."""
    if span.rank == 0:
        return Undefined(NO_SUBSPACE)
    if span.fills_space:
        return Undefined("the active subspace fills the feature space")
    inside = span.project(centred)
    active = inside.norm(dim=1)
    if (active <= ROUNDING * centred.norm(dim=1)).any():
        return Undefined("a mean has no component in the active subspace")
    return float(((centred - inside).norm(dim=1) / active).mean())


def mixture_weight(means: Tensor, buffer_means: Tensor, pairs: Tensor) -> float:
    """Return the mixture weight π, as the mean of ⟨Δμ, Δμ̂⟩ / ‖Δμ̂‖² over pairs of classes."""
    if not pairs.any():
        return Undefined(NO_PAIRS)
    # With Δe = Δμ − Δμ̂, 2⟨Δμ, Δμ̂⟩ = ‖Δμ‖² + ‖Δμ̂‖² − ‖Δe‖², which needs no (pairs, d) array.
    true, stored, error = (
        squared_distances(m, m)[pairs] for m in (means, buffer_means, means - buffer_means)
    )
    if (stored == 0).any():
        return Undefined(NO_SPREAD)
    return float(torch.mean((true + stored - error) / (2 * stored)))
