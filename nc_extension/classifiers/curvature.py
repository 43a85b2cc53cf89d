"""Approximate inverse Hessians of logistic regression, which precondition `logistic.solve`.

For probabilities p and (n, d + 1) inputs x, the Hessian is

    E[(diag p − ppᵀ) ⊗ xxᵀ] + penalty · I.

An approximation changes how soon the minimum is reached, and never where it is.
"""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from nc_extension.classifiers.standardised import Rows, rows_at_once, rows_of, some_rows

Inverse = Callable[[Tensor], Tensor]
"""A function that turns a (K, d + 1) gradient into a step."""
ROWS = 8192
"""About this many rows are enough to estimate the covariance of the features."""
ROWS_PER_CLASS = 16
"""With many classes, this many rows of each estimate which classes compete."""
SEARCHED_ROWS, DRAWS, DRAWS_PER_FEATURE = 2**16, 768, 6
"""The whole Hessian draws this many rows for each pair of classes, from at most the first."""
OWN = 0.15
"""A feature is scaled in full if the others leave this share of its variance unexplained."""


def shared(point: Tensor, inputs: Rows, penalty: float) -> Inverse:
    """Approximate the inverse Hessian with one covariance that all classes share.

    With B = E[diag p − ppᵀ], and A a weighted E[xxᵀ], the approximation is

        (B ⊗ A + penalty · I)⁻¹.
    """
    x = rows_of(inputs, torch.arange(0, len(inputs), max(1, len(inputs) // ROWS)))
    p = _probabilities(x, point).T.double()
    doubt = (1 - p.square().sum(1)).clamp(min=1e-12)  # each row's share of the curvature
    weighted = x * (doubt / doubt.sum()).sqrt().to(x.dtype)[:, None]
    a, feature_axes = torch.linalg.eigh((weighted.T @ weighted).double())
    b, class_axes = torch.linalg.eigh((p.sum(0).diag() - p.T @ p) / len(x))
    curvature = b.clamp(min=0)[:, None] * a.clamp(min=0) + penalty
    return lambda g: class_axes @ (class_axes.T @ g @ feature_axes / curvature) @ feature_axes.T


def by_class(point: Tensor, inputs: Rows, penalty: float) -> Inverse:
    """Approximate the inverse Hessian as `shared` does, but centre and scale for each class.

    A class's curvature comes from the rows that it is unsure about, with weights p(1 − p). Those
    lie far from the overall mean, and after a ReLU many features are almost always 0 in them.
    """
    x = rows_of(inputs, some_rows(len(inputs), max(ROWS, ROWS_PER_CLASS * len(point))))
    p = _probabilities(x, point)
    per_class, means, scatter = _doubted(point, inputs)
    between, within = _rivalry(p, per_class), _pooled_covariance(x[:, :-1], p)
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
        of_weight, of_bias = (gradient - gradient.mean(0)).to(x.dtype).tensor_split([-1], dim=1)
        turned = class_axes.T @ (scale * (of_weight - of_bias * means)) @ feature_axes
        weight = scale * (class_axes @ (turned / curvature) @ feature_axes.T)
        bias = class_axes @ (class_axes.T @ of_bias / (b + penalty))
        step = torch.cat([weight, bias - (weight * means).sum(1, keepdim=True)], dim=1).double()
        return step - step.mean(0)

    return inverse


def whole(point: Tensor, inputs: Rows, penalty: float) -> Inverse:
    """Invert an estimate of the whole Hessian, for few classes and features.

    Each pair of classes j, k adds (e_j − e_k)(e_j − e_k)ᵀ ⊗ E[p_j p_k xxᵀ] to it. Few rows count
    in that mean, so it is estimated from rows that are drawn in proportion to their share.
    """
    x = rows_of(inputs, some_rows(len(inputs), SEARCHED_ROWS))
    (n_classes, width), p, lengths = point.shape, _probabilities(x, point), x.norm(dim=1)
    n_draws = max(DRAWS, DRAWS_PER_FEATURE * width)
    quantiles = (torch.arange(n_draws, device=x.device) + 0.5) / n_draws
    hessian = point.new_zeros(n_classes, width, n_classes, width)
    for j, k in combinations(range(n_classes), 2):
        shares = (p[j] * p[k] * lengths.square()).cumsum(0)
        rows = torch.searchsorted(shares, shares[-1] * quantiles)
        directions = x.index_select(0, rows).double() / lengths[rows, None]
        block = directions.T @ directions * (shares[-1].double() / (n_draws * len(x)))
        hessian[j, :, k] = hessian[k, :, j] = -block
        hessian[j, :, j] += block
        hessian[k, :, k] += block
    hessian = hessian.view(point.numel(), point.numel())
    hessian.diagonal().add_(penalty)
    root = torch.linalg.cholesky(hessian)

    def inverse(gradient: Tensor) -> Tensor:
        halfway = solve_triangular(root, (gradient - gradient.mean(0)).view(-1, 1), upper=False)
        step = solve_triangular(root.T, halfway, upper=True).view_as(gradient)
        return step - step.mean(0)

    return inverse


def _doubted(point: Tensor, inputs: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Return each class's (K, 1) E[p(1 − p)], (K, d) weighted means μ and E[p(1 − p)(x − μ)²]."""
    parameters = point.to(inputs.dtype)
    first, second = torch.zeros_like(parameters), torch.zeros_like(parameters)
    for x in inputs.split(rows_at_once(inputs, len(point))):
        doubt = _doubt(_probabilities(x, parameters))
        first.addmm_(doubt, x, alpha=1 / len(inputs))
        second.addmm_(doubt, x.square(), alpha=1 / len(inputs))
    means = first / first[:, -1:]
    return first[:, -1:], means[:, :-1], (second - first * means).clamp(min=0)[:, :-1]


def _rivalry(p: Tensor, per_class: Tensor) -> Tensor:
    """Estimate B from some rows' (K, m) probabilities. Its diagonal is near `per_class`."""
    pairs = (p @ p.T).fill_diagonal_(0)
    correction = (per_class / pairs.sum(1, keepdim=True)).sqrt()
    pairs *= correction * correction.T
    return pairs.sum(1).diag() - pairs  # B's rows sum to 0, which spares a cancellation


def _pooled_covariance(features: Tensor, p: Tensor) -> Tensor:
    """Return the (d, d) covariance about the classes' weighted means."""
    doubt = _doubt(p)
    doubt /= doubt.sum()
    rows = features * doubt.sum(0).sqrt()[:, None]
    centres = doubt @ features / doubt.sum(1, keepdim=True).sqrt()
    return rows.T @ rows - centres.T @ centres


def _unexplained(covariance: Tensor, ridge: Tensor) -> Tensor:
    """Return the (d,) variance of each feature that a ridge regression on the others misses."""
    precision = torch.linalg.inv(covariance.double() + ridge.expand(len(covariance)).diag())
    missed = (1 / precision.diagonal() - ridge).to(covariance.dtype)
    return missed.minimum(covariance.diagonal()).clamp(min=0)


def _doubt(p: Tensor) -> Tensor:
    return (1 - p).mul_(p).clamp_(min=1e-12)


def _probabilities(x: Tensor, point: Tensor) -> Tensor:
    """Return the (K, m) probabilities. No product of two of them is denormal."""
    return (point.to(x.dtype) @ x.T).log_softmax(0).clamp_(min=-30).exp_()
