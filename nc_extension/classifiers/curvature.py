"""Approximate inverse Hessians of logistic regression, which precondition `logistic.solve`.

For probabilities p and (n, d + 1) inputs x, the Hessian is

    E[(diag p − ppᵀ) ⊗ xxᵀ] + penalty · I.

An approximation changes how soon the minimum is reached, and never where it is.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nc_extension.measure.moments import CHUNK

Inverse = Callable[[Tensor], Tensor]
"""A function that turns a (K, d + 1) gradient into a step."""
ROWS = 8192
"""About this many rows are enough to estimate the covariance of the features."""
OWN = 0.15
"""A feature is scaled in full if the others leave this share of its variance unexplained."""


def shared(point: Tensor, inputs: Tensor, penalty: float) -> Inverse:
    """Approximate the inverse Hessian with one covariance that all classes share.

    With B = E[diag p − ppᵀ], and A a weighted E[xxᵀ], the approximation is

        (B ⊗ A + penalty · I)⁻¹.
    """
    x = inputs[:: max(1, len(inputs) // ROWS)]
    p = _probabilities(x, point).double()
    doubt = (1 - p.square().sum(1)).clamp(min=1e-12)  # each row's share of the curvature
    weighted = x * (doubt / doubt.sum()).sqrt().to(x.dtype)[:, None]
    a, feature_axes = torch.linalg.eigh((weighted.T @ weighted).double())
    b, class_axes = torch.linalg.eigh((p.sum(0).diag() - p.T @ p) / len(x))
    curvature = b.clamp(min=0)[:, None] * a.clamp(min=0) + penalty
    return lambda g: class_axes @ (class_axes.T @ g @ feature_axes / curvature) @ feature_axes.T


def by_class(point: Tensor, inputs: Tensor, penalty: float) -> Inverse:
    """Approximate the inverse Hessian as `shared` does, but centre and scale for each class.

    A class's curvature comes from the rows that it is unsure about, with weights p(1 − p). Those
    lie far from the overall mean, and after a ReLU many features are almost always 0 in them.
    """
    between, means, scatter = _doubted(point, inputs)
    within = _pooled_covariance(point, inputs)
    per_class = between.diagonal()[:, None]
    own = _unexplained(within, penalty / per_class.mean().clamp(min=penalty))
    # Features that predict each other must move together, so only the others are scaled.
    power = (own / (OWN * within.diagonal().clamp(min=1e-30))).clamp(max=1) / 2
    within.diagonal().add_(own)  # weakens the correlations, in which the classes differ
    scale = ((per_class * within.diagonal().clamp(min=0) + penalty) / (scatter + penalty)) ** power
    a, feature_axes = torch.linalg.eigh(within)
    # Adding one vector to every class changes nothing. That direction gets an ordinary
    # curvature, so that rounding along it isn't blown up, and is taken out of the step.
    b, class_axes = torch.linalg.eigh(between + per_class.mean() / len(between))
    b = b.clamp(min=0)[:, None]
    curvature = b * a.clamp(min=0) + penalty

    def inverse(gradient: Tensor) -> Tensor:
        of_weight, of_bias = (gradient - gradient.mean(0)).tensor_split([-1], dim=1)
        turned = class_axes.T @ (scale * (of_weight - of_bias * means)) @ feature_axes
        weight = scale * (class_axes @ (turned / curvature) @ feature_axes.T)
        bias = class_axes @ (class_axes.T @ of_bias / (b + penalty))
        step = torch.cat([weight, bias - (weight * means).sum(1, keepdim=True)], dim=1)
        return step - step.mean(0)

    return inverse


def _doubted(point: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return B, and each class's (K, d) weighted means μ and E[p(1 − p)(x − μ)²]."""
    rivalry = point.new_zeros(len(point), len(point))
    first, second = torch.zeros_like(point), torch.zeros_like(point)
    for x in inputs.split(CHUNK):
        p = _probabilities(x, point)
        doubt = p * (1 - p)
        rivalry += p.T @ p
        first += doubt.T @ x
        second += doubt.T @ x.square()
    rivalry.fill_diagonal_(0)  # B's rows sum to 0, which gives its diagonal without cancellation
    means = first / first[:, -1:].clamp(min=1e-30)
    scatter = (second - first * means).clamp(min=0) / len(inputs)
    return (rivalry.sum(1).diag() - rivalry) / len(inputs), means[:, :-1], scatter[:, :-1]


def _pooled_covariance(point: Tensor, inputs: Tensor) -> Tensor:
    """Return the (d, d) covariance about the classes' weighted means."""
    x = inputs[:: max(1, len(inputs) // ROWS)]
    p = _probabilities(x, point)
    doubt = (p * (1 - p)).clamp(min=1e-12)
    doubt /= doubt.sum()
    rows = x[:, :-1] * doubt.sum(1, keepdim=True).sqrt()
    centres = doubt.T @ x[:, :-1] / doubt.sum(0).sqrt()[:, None]
    return (rows.T @ rows).double() - (centres.T @ centres).double()


def _unexplained(covariance: Tensor, ridge: Tensor) -> Tensor:
    """Return the (d,) variance of each feature that a ridge regression on the others misses."""
    values, axes = torch.linalg.eigh(covariance)
    return (1 / (axes.square() @ (1 / (values.clamp(min=0) + ridge))) - ridge).clamp(min=0)


def _probabilities(x: Tensor, point: Tensor) -> Tensor:
    return (x @ point.to(x.dtype).T).log_softmax(1).clamp(min=-30).exp()
