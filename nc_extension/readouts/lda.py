"""Linear discriminant analysis: the nearest mean under a shared covariance."""

import torch
from torch import Tensor

from nc_extension.measure.chunks import in_chunks
from nc_extension.measure.collapse import NO_SPREAD
from nc_extension.measure.device import send
from nc_extension.measure.gaps import NO_COVARIANCE
from nc_extension.measure.geometry import Geometry
from nc_extension.measure.linear import Linear, discriminant
from nc_extension.measure.moments import group_means, residuals, shrink
from nc_extension.measure.samples import Samples
from nc_extension.measure.subspace import EPSILON
from nc_extension.measure.values import Undefined
from nc_extension.readouts.base import Context
from nc_extension.readouts.clustering import k_means

WIDE = 1024
"""With more dimensions than both this and the number of samples, work within the samples' span."""


def nearest_mean(context: Context, samples: Samples) -> Linear | Undefined:
    """Return the classifier that picks the nearest class mean, by Euclidean distance."""
    classes = Geometry(samples, context.scenario).classes
    if not classes.centred.any():
        return Undefined(NO_SPREAD)
    return discriminant(classes.moments.means, classes.labels)


def with_covariance(
    context: Context, samples: Samples, *, ledoit_wolf: bool = False
) -> Linear | Undefined:
    """Return the classifier that picks the nearest class mean under the shared covariance."""
    classes = Geometry(samples, context.scenario).classes
    if not classes.centred.any():
        return Undefined(NO_SPREAD)
    features, means, basis = classes.features, classes.moments.means, None
    n, d = features.shape
    if d > max(n, WIDE):  # the span holds every mean and residual, so no prediction changes
        origin = means.mean(0)
        basis, coordinates = torch.linalg.qr((features.cpu() - origin).T)
        features, means = coordinates.T, (means - origin) @ basis
    covariance = shared_covariance(features, classes.of_row, means, ledoit_wolf=ledoit_wolf, d=d)
    if covariance is None:
        return Undefined(NO_COVARIANCE)
    precision = precision_of(covariance, classes.moments.means)
    if precision is None:
        return Undefined("the classes have no variance")
    classifier = discriminant(means, classes.labels, precision.cpu())
    if basis is None:
        return classifier
    weight = classifier.weight @ basis.T
    return Linear(weight, classifier.bias - weight @ origin, classifier.labels)


def with_pseudo_labels(
    context: Context, observed: Samples, population: Samples, *, clustered: bool = False
) -> Linear | Undefined:
    """Label the population by the nearest observed mean, and classify by those labels' means.

    With `clustered`, k-means within the active subspace continues from those labels.
    """
    geometry = Geometry(observed, context.scenario)
    buffer, features = geometry.classes, population.features
    if not buffer.centred.any():
        return Undefined(NO_SPREAD)
    means = send(buffer.moments.means, features.device)
    if clustered:
        origin, basis = (send(x, features.device) for x in (geometry.origin, geometry.span.basis.T))
        inside = in_chunks(lambda rows, _: ((rows - origin) @ basis).to(rows.dtype), features)
        guesses = k_means(inside, (means - origin) @ basis)
    else:
        guesses = _nearest(features, means)
    return discriminant(_means_again(features, guesses, means), buffer.labels)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return discriminant(centres, torch.arange(len(centres), device=centres.device)).predict(points)


def _means_again(points: Tensor, guesses: Tensor, means: Tensor) -> Tensor:
    """Recompute the means from the guessed classes. A class with no point keeps its mean."""
    claimed = guesses.new_zeros(len(means), dtype=torch.bool).index_fill_(0, guesses, True)
    return torch.where(claimed[:, None], group_means(points, guesses, len(means)), means)


def shared_covariance(
    features: Tensor, classes: Tensor, means: Tensor, *, ledoit_wolf: bool = False, d: int = 0
) -> Tensor | None:
    """Return the mean of the class covariances, or None if no class has two samples.

    The covariances divide by n − 1, so a class of one sample is left out. With `ledoit_wolf`, the
    result is shrunk towards a multiple of the identity by Ledoit and Wolf's (2004) formula.
    `d` is the whole space's dimension, if the features are coordinates in a part of it.
    """
    counts = torch.bincount(classes, minlength=len(means))
    usable = counts > 1
    if not usable.any():
        return None
    n, width = int(counts[usable].sum()), features.shape[1]
    # Scale the residuals so that their plain second moment is the mean over classes.
    scale = (usable.double() * n / (usable.sum() * (counts - 1).clamp(min=1))).sqrt()
    scale = send(scale, features.device)
    covariance, fourth_moment = scale.new_zeros(width, width), scale.new_zeros(())
    for rows, owners in residuals(features, classes, means):
        rows *= scale[owners, None]
        covariance.addmm_(rows.T, rows, alpha=1 / n)
        fourth_moment += rows.square_().sum(1).square().sum() / n
    if not ledoit_wolf:
        return covariance
    sampling_error = float(fourth_moment - covariance.square().sum()) / n
    d = d or width
    distance = float((covariance - shrink(covariance, 1.0, d)).square().sum())
    if d > width:
        distance += (d - width) * (float(covariance.trace()) / d) ** 2
    return shrink(covariance, min(max(sampling_error, 0) / distance, 1) if distance else 0, d)


def precision_of(covariance: Tensor, means: Tensor) -> Tensor | None:
    """Return Σ⁺ without the directions whose variance is rounding error, or None if all are."""
    values, vectors = torch.linalg.eigh(covariance)
    float32_noise = EPSILON**2 * (float(means.square().sum(1).mean()) + covariance.trace())
    float64_noise = torch.finfo(torch.float64).eps * len(values) * values[-1]
    real = (values > torch.maximum(float32_noise, float64_noise)).nonzero().flatten()
    if not len(real):
        return None
    return vectors[:, real] / values[real] @ vectors[:, real].T
