"""Multinomial logistic regression, solved to convergence by preconditioned L-BFGS.

The objective is scikit-learn's, divided by C·n, and does not penalise the bias:

    mean cross-entropy + penalty · ‖W‖² / 2.

curvature.py has the preconditioners, and large_probe.py finds starts for large problems.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from nc_extension.classifiers import curvature
from nc_extension.classifiers.standardised import Rows, Standardised, rows_at_once
from nc_extension.measure.device import send
from nc_extension.measure.linear import Linear

MAX_ITERATIONS = 2000
HISTORY = 20


@dataclass(frozen=True)
class Preconditioning:
    """How the solver approximates the inverse Hessian, and when it stops."""

    guess: Callable[[Tensor, Rows, float], curvature.Inverse]
    refresh_at: tuple[int, ...]
    """The iterations at which `guess` is called again. The curvature changes fastest early on."""
    tolerance: float
    """In float32, the solver stops once a step's expected relative gain is no more than this."""


PLAIN = Preconditioning(curvature.shared, (0, 2, 5, 10, 20, 40, 80, 160, 320), 1e-6)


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
) -> Probe:
    """Fit to (n, d) features that are centred and scaled to a mean squared norm of 1.

    The fit runs on the features' device, in `dtype`. Its result takes the unscaled features.
    """
    ids, classes = labels.unique(return_inverse=True)
    standardised = Standardised(features, dtype)
    inputs, classes = standardised.held_if_small(), send(classes, features.device)
    solution = solve(inputs, classes, len(ids), penalty, max_iter)
    return Probe(*standardised.for_features(solution.parameters), ids, solution.converged)


def solve(
    inputs: Rows,
    classes: Tensor,
    n_classes: int,
    penalty: float,
    max_iter: int = MAX_ITERATIONS,
    method: Preconditioning = PLAIN,
    start: Tensor | None = None,
) -> Solution:
    """Fit a logistic regression to (n, d + 1) inputs whose last column is 1, from `start` or 0.

    It runs on the inputs' device and in their precision. It has converged when the expected
    relative gain of the next step is close to the smallest that this precision can resolve.
    """
    tolerance = method.tolerance if inputs.dtype == torch.float32 else 1e-13
    point = classes.new_zeros((n_classes, inputs.shape[1]), dtype=torch.float64)
    if start is not None:
        point = start - start.mean(0)  # the rows of the minimum sum to 0
    value, gradient = _objective(point, inputs, classes, penalty)
    history: deque[_Move] = deque(maxlen=HISTORY)
    iterations = iter(range(max_iter))  # it has no length, since the solver stops far sooner
    for iteration in tqdm(iterations, "Probe", unit=" steps", delay=2, leave=False, disable=None):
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


def objective_at(point: Tensor, x: Tensor, y: Tensor, penalty: float) -> float:
    """Return the objective on a few rows, without the cost of its gradient."""
    loss = -_log_probabilities(point, x).gather(0, y[None]).mean()
    return float(loss + penalty * point[:, :-1].square().sum() / 2)


def loss_and_gradient(parameters: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy of a few rows, and its (K, d + 1) gradient."""
    log_p = _log_probabilities(parameters, x)
    own = log_p.gather(0, y[None])
    # The clamp keeps denormal probabilities, which are very slow, out of the product.
    errors = log_p.clamp_(min=-50).exp_().scatter_(0, y[None], own.expm1())
    return -own.sum(dtype=torch.float64), errors @ x


def _objective(
    point: Tensor, inputs: Rows, classes: Tensor, penalty: float
) -> tuple[float, Tensor]:
    loss, gradient = point.new_zeros(()), torch.zeros_like(point)
    parameters, size = point.to(inputs.dtype), rows_at_once(inputs, len(point))
    for x, y in zip(inputs.split(size), classes.split(size), strict=True):
        own_loss, own_gradient = loss_and_gradient(parameters, x, y)
        loss += own_loss
        gradient += own_gradient
    weight = point[:, :-1]
    gradient /= len(inputs)
    gradient[:, :-1] += penalty * weight
    return float(loss / len(inputs) + penalty * weight.square().sum() / 2), gradient


def _log_probabilities(parameters: Tensor, x: Tensor) -> Tensor:
    """Return them as (K, m). So the softmax is vectorised however few the classes are."""
    return (parameters.to(x.dtype) @ x.T).log_softmax(0)


def _apply_inverse_hessian(
    gradient: Tensor, history: deque[_Move], precondition: curvature.Inverse
) -> Tensor:
    """Run the two-loop recursion of L-BFGS, with `precondition` as its first guess."""

    def guessed(vector: Tensor) -> Tensor:
        return precondition(vector.view_as(gradient)).flatten()

    result, amounts = gradient.flatten().clone(), []
    for step, change, product in reversed(history):
        amounts.append(step.dot(result) / product)
        result.addcmul_(change, amounts[-1], value=-1)
    result = guessed(result)
    if history:
        _, change, product = history[-1]
        result *= product / change.dot(guessed(change))
    for (step, change, product), amount in zip(history, reversed(amounts), strict=True):
        result.addcmul_(step, amount - change.dot(result) / product)
    return result.view_as(gradient)
