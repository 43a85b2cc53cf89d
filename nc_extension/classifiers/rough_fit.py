"""Brings a logistic regression near its minimum, by Adam on batches of whitened inputs.

Far from the minimum, a pass in batches gains about as much as seven iterations of L-BFGS.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nc_extension.classifiers import curvature, logistic
from nc_extension.classifiers.standardised import Rows, rows_of, some_rows
from nc_extension.measure.chunks import CHUNK

PASSES, MOST_STEPS = 3, 600
"""The fit ends at the first of these limits, so it sees only a part of a very large dataset."""
HIGHEST_RATE, RATE_OF_ONE_STEP = 0.035, 0.3
"""The learning rate starts at the second over √steps, or at the first if that is lower."""
MOMENTUM, SMOOTHING = 0.7, 0.95
"""Adam's two decay rates. The usual ones are too slow for so few steps."""
DAMPING = 0.02
"""Whitening adds this share of the mean variance in every direction."""


def improved(start: Tensor, inputs: Rows, classes: Tensor, penalty: float) -> Tensor:
    """Return (K, d + 1) parameters that are usually closer to the minimum than `start`."""
    whiten, batches = _whitening(inputs), [*_batches(len(inputs))][:MOST_STEPS]
    first_rate = min(HIGHEST_RATE, RATE_OF_ONE_STEP / len(batches) ** 0.5)
    point = start.to(inputs.dtype, copy=True)
    mean, square = torch.zeros_like(point), torch.zeros_like(point)
    for step, rows in enumerate(batches):
        x, y = rows_of(inputs, rows), rows_of(classes, rows)
        gradient = logistic.loss_and_gradient(point, x, y)[1].div_(len(rows))
        gradient[:, :-1] += penalty * point[:, :-1]
        whitened = gradient @ whiten
        mean.lerp_(whitened, 1 - MOMENTUM)
        square.lerp_(whitened.square_(), 1 - SMOOTHING)
        spread = (square / (1 - SMOOTHING ** (step + 1))).sqrt_().add_(1e-8)
        point.addmm_(mean / spread, whiten, alpha=-first_rate * (1 - step / len(batches)))
    return point.double()


def _whitening(inputs: Rows) -> Tensor:
    """Return the symmetric (d + 1, d + 1) matrix that gives the inputs about unit covariance."""
    x = rows_of(inputs, some_rows(len(inputs), curvature.ROWS // 2))
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    return axes * (variances.clamp(min=0) + DAMPING / len(axes)).rsqrt() @ axes.T


def _batches(n_rows: int) -> Iterator[Tensor]:
    """Yield the rows of each batch. They are the same in every fit, and use no global stream."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(PASSES):
        order = torch.randperm(n_rows, generator=generator)
        yield from order.tensor_split(max(n_rows // CHUNK, 1))
