"""Multinomial logistic regression, solved to convergence by preconditioned L-BFGS.

The objective is scikit-learn's, divided by C·n, and does not penalise the bias:

    mean cross-entropy + penalty · ‖W‖² / 2.

curvature.py has the preconditioners.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from nc_extension.classifiers import curvature
from nc_extension.measure.device import send
from nc_extension.measure.linear import Linear
from nc_extension.measure.moments import class_moments

MAX_ITERATIONS = 2000
HISTORY = 20
CHUNK = 2048
"""The number of rows per chunk. A chunk's logits stay in the CPU's cache between the products."""


@dataclass(frozen=True)
class Preconditioning:
    """How the solver approximates the inverse Hessian, and when it stops."""

    guess: Callable[[Tensor, Tensor, float], curvature.Inverse]
    refresh_at: tuple[int, ...]
    """The iterations at which `guess` is called again. The curvature changes fastest early on."""
    tolerance: float
    """In float32, the solver stops once a step's expected relative gain is no more than this."""


PLAIN = Preconditioning(curvature.shared, (0, 2, 5, 10, 20, 40, 80, 160, 320), 1e-6)
LARGE = Preconditioning(curvature.by_class, (0, 2, 6, 16, 50, 100, 200, 400), 3e-6)


@dataclass(frozen=True)
class Solution:
    parameters: Tensor  # (K, d + 1) float64; the last column is the bias
    objective: float
    iterations: int
    converged: bool


class _Move(NamedTuple):
    """An earlier step and the change of the gradient over it, as vectors, with their product."""

    step: Tensor
    change: Tensor
    product: Tensor


@dataclass(frozen=True)
class Probe(Linear):
    """A fitted logistic regression, in float64 on the CPU."""

    converged: bool


def fit(
    features: Tensor,
    labels: Tensor,
    penalty: float,
    dtype: torch.dtype,
    max_iter: int = MAX_ITERATIONS,
    method: Preconditioning = PLAIN,
) -> Probe:
    """Fit to (n, d) features that are centred and scaled to a mean squared norm of 1.

    The fit runs on the features' device, in `dtype`. Its result takes the unscaled features.
    """
    n, d = features.shape
    ids, classes = labels.unique(return_inverse=True)
    whole = class_moments(features, torch.zeros_like(classes), 1)
    origin, scale = whole.means[0], float(whole.variances[0]) ** 0.5 or 1.0
    inputs = torch.ones(n, d + 1, dtype=dtype, device=features.device)
    for source, target in zip(features.split(CHUNK), inputs.split(CHUNK), strict=True):
        target[:, :d] = (source - send(origin, source.device)) / scale
    solution = solve(inputs, send(classes, inputs.device), len(ids), penalty, max_iter, method)
    parameters = solution.parameters.cpu()
    weight = parameters[:, :d] / scale
    return Probe(weight, parameters[:, d] - weight @ origin, ids, solution.converged)


def solve(
    inputs: Tensor,
    classes: Tensor,
    n_classes: int,
    penalty: float,
    max_iter: int = MAX_ITERATIONS,
    method: Preconditioning = PLAIN,
) -> Solution:
    """Fit a logistic regression to (n, d + 1) inputs whose last column is 1.

    It runs on the inputs' device and in their precision. It has converged when the expected
    relative gain of the next step is close to the smallest that this precision can resolve.
    """
    tolerance = method.tolerance if inputs.dtype == torch.float32 else 1e-13
    point = inputs.new_zeros((n_classes, inputs.shape[1]), dtype=torch.float64)
    value, gradient = _objective(point, inputs, classes, penalty)
    history: deque[_Move] = deque(maxlen=HISTORY)
    for iteration in range(max_iter):
        if iteration in method.refresh_at:
            precondition = method.guess(point, inputs, penalty)
        direction = -_apply_inverse_hessian(gradient, history, precondition)
        slope = float((gradient * direction).sum())
        if -slope <= tolerance * value:
            return Solution(point, value, iteration, True)
        for halvings in range(30):
            step = direction / 2**halvings
            new_value, new_gradient = _objective(point + step, inputs, classes, penalty)
            if new_value <= value + 1e-4 * slope / 2**halvings:
                break
        else:  # no step helped, since a small loss is no more precise than its logits
            return Solution(point, value, iteration, -slope <= torch.finfo(inputs.dtype).eps)
        change = new_gradient - gradient
        if float((step * change).sum()) > 0:
            along, change = step.flatten(), change.flatten()
            history.append(_Move(along, change, along.dot(change)))
        point, value, gradient = point + step, new_value, new_gradient
    return Solution(point, value, max_iter, False)


def _objective(
    point: Tensor, inputs: Tensor, classes: Tensor, penalty: float
) -> tuple[float, Tensor]:
    parameters = point.to(inputs.dtype)
    loss, gradient = point.new_zeros(()), torch.zeros_like(point)
    chunk = CHUNK if inputs.device.type == "cpu" else len(inputs)
    for x, y in zip(inputs.split(chunk), classes[:, None].split(chunk), strict=True):
        log_p = _logits(x, parameters).log_softmax(1)
        own = log_p.gather(1, y)
        loss -= own.sum(dtype=torch.float64)
        # The clamp keeps denormal probabilities, which are very slow, out of the product.
        error = log_p.clamp_(min=-50).exp_().scatter_(1, y, own.expm1())
        gradient += _gradient(x, error)
    weight = point[:, :-1]
    gradient /= len(inputs)
    gradient[:, :-1] += penalty * weight
    return float(loss / len(inputs) + penalty * weight.square().sum() / 2), gradient


# On a CPU, float32 products run as 1 × 1 convolutions. Those go to oneDNN, which is up to 1.7 times
# as fast as MKL on AMD processors.


def _logits(x: Tensor, parameters: Tensor) -> Tensor:
    """Return x @ parametersᵀ."""
    if not x.is_cpu or x.dtype != torch.float32:
        return x @ parameters.T
    return torch.conv2d(_as_image(x), parameters[:, :, None, None])[0, :, :, 0].T


def _gradient(x: Tensor, error: Tensor) -> Tensor:
    """Return errorᵀ @ x."""
    if not x.is_cpu or x.dtype != torch.float32:
        return error.T @ x
    shape = (error.shape[1], x.shape[1], 1, 1)
    return conv2d_weight(_as_image(x), shape, _as_image(error))[:, :, 0, 0]


def _as_image(rows: Tensor) -> Tensor:
    """View (n, d) rows as one channels-last image of n × 1 pixels, without a copy."""
    return rows[None, :, None, :].permute(0, 3, 1, 2)


def _apply_inverse_hessian(
    gradient: Tensor, history: deque[_Move], precondition: curvature.Inverse
) -> Tensor:
    """Run the two-loop recursion of L-BFGS, with `precondition` as its first guess."""

    def guessed(vector: Tensor) -> Tensor:
        return precondition(vector.view_as(gradient)).flatten()

    result, amounts = gradient.flatten().clone(), []
    for step, change, product in reversed(history):
        amounts.append(step.dot(result) / product)
        result -= amounts[-1] * change
    result = guessed(result)
    if history:
        _, change, product = history[-1]
        result *= product / change.dot(guessed(change))
    for (step, change, product), amount in zip(history, reversed(amounts), strict=True):
        result += (amount - change.dot(result) / product) * step
    return result.view_as(gradient)
