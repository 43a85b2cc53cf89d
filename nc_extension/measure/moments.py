"""Per-class first and second moments, in float64 and in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.measure.chunks import CHUNK, cached_rows
from nc_extension.measure.device import send

ROUNDING = 1e-12
"""A difference this small, relative to its operands, is float64 rounding and counts as 0."""


@dataclass(frozen=True)
class Moments:
    """The size, mean and variance of each class. They are on the CPU, wherever the features are."""

    counts: Tensor  # (K,)
    means: Tensor  # (K, d); 0 for a class with no samples
    variances: Tensor  # (K,) mean squared distance to the class mean: Tr Σ, dividing by n

    def __getitem__(self, classes: Tensor) -> "Moments":
        return Moments(self.counts[classes], self.means[classes], self.variances[classes])


def class_moments(features: Tensor, classes: Tensor, n_classes: int) -> Moments:
    """Return each class's moments, in two passes: E[x²] − E[x]² would lose a small variance.

    >>> x = torch.tensor([[9999.0], [10001.0], [5.0]])
    >>> class_moments(x, torch.tensor([0, 0, 1]), 2).variances.tolist()
    [1.0, 0.0]
    """
    counts = torch.bincount(classes, minlength=n_classes)
    means = group_means(features, classes, n_classes)
    scatter = means.new_zeros(n_classes)
    for rows, owners in residuals(features, classes, means, cached_rows(features)):
        scatter.index_add_(0, owners, rows.square_().sum(1))
    means, variances = means.cpu(), scatter.cpu() / counts.clamp(min=1)
    variances[variances <= ROUNDING**2 * means.square().sum(1)] = 0
    return Moments(counts, means, variances)


def group_means(rows: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """Return the (n_groups, d) means of (n, d) rows. An empty group's mean is 0."""
    groups = send(groups, rows.device)
    counts = groups.new_zeros(n_groups).index_add_(0, groups, torch.ones_like(groups))
    sums = rows.new_zeros((n_groups, rows.shape[1]), dtype=torch.float64)
    size = cached_rows(rows)
    for chunk, owners in zip(rows.split(size), groups.split(size), strict=True):
        sums.index_add_(0, owners, chunk.double())
    return sums / counts.clamp(min=1)[:, None]


def residuals(
    features: Tensor, classes: Tensor, means: Tensor, size: int = CHUNK
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the features minus their class means, in chunks, each with its rows' classes."""
    classes, means = send(classes, features.device), send(means, features.device)
    for chunk, owners in zip(features.split(size), classes.split(size), strict=True):
        yield chunk.to(means.dtype, copy=True).sub_(means.index_select(0, owners)), owners


def centre(means: Tensor, origin: Tensor) -> Tensor:
    """Return μ̃ = μ − origin, which is exactly 0 where the two differ only by rounding."""
    centred = means - origin
    is_real = centred.norm(dim=1) > ROUNDING * means.norm(dim=1)
    return centred.where(is_real[:, None], 0)


def centre_within(means: Tensor, groups: Tensor) -> Tensor:
    """Centre each mean on the unweighted mean of its group."""
    ids, index = groups.unique(return_inverse=True)
    return centre(means, group_means(means, index, len(ids))[index])


def pairs_within(groups: Tensor) -> Tensor:
    """Return the (K, K) mask of the unordered pairs of distinct classes that share a group."""
    return (groups[:, None] == groups).triu(1)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the (len(a), len(b)) squared distances, computed from differences for accuracy."""
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square()


def shrink(covariance: Tensor, amount: float, d: int = 0) -> Tensor:
    """Shrink a covariance towards a multiple of the identity.

    `d` is the dimension of the whole space, which defaults to the covariance's own. The result is

        (1 − amount) Σ + amount · (Tr Σ / d) I.
    """
    shrunk, share = (1 - amount) * covariance, len(covariance) / (d or len(covariance))
    shrunk.diagonal().add_(amount * share * covariance.diagonal().mean())
    return shrunk
