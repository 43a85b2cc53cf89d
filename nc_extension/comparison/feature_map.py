"""An affine map that takes one backbone's features back to another's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.reader import Reader
from nc_extension.readouts.base import Weights

PENALTIES = tuple(10.0 ** (power / 2) for power in range(-14, 7))
"""The pulls towards the identity that are tried, relative to the features' mean variance."""


class FeatureSums:
    """All that the map needs to know of features X and targets Y, with the steps S = Y − X."""

    def __init__(self) -> None:
        self.n = 0
        self.features = self.steps = self.squares = self.products = torch.zeros(())

    def add(self, features: Tensor, targets: Tensor) -> None:
        x = features.cpu().double()
        steps = targets.cpu().double() - x
        self.n += len(x)
        self.features, self.steps = self.features + x.sum(0), self.steps + steps.sum(0)
        self.squares, self.products = self.squares + x.T @ x, self.products + x.T @ steps

    def around(self, mean: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return XᵀX and XᵀS, with `mean` taken from each row of X, and `step` from each of S."""
        centred = self.features - self.n * mean
        squares = self.squares - mean.outer(self.features) - centred.outer(mean)
        return squares, self.products - mean.outer(self.steps) - centred.outer(step)


@dataclass(frozen=True)
class FeatureMap:
    """target ≈ features @ matrix + offset"""

    matrix: Tensor  # (d, d)
    offset: Tensor  # (d,)

    @classmethod
    def between(cls, features: Tensor, targets: Tensor, examples: Examples) -> "FeatureMap":
        """Fit the map to features and targets that are indexed by the rows of `examples`."""
        fit, choose = examples.fit, examples.choose
        return cls.fit((features[fit], targets[fit]), (features[choose], targets[choose]))

    @classmethod
    def fit(cls, fit: tuple[Tensor, Tensor], choose: tuple[Tensor, Tensor]) -> "FeatureMap":
        """Fit ridge regression, shrunk towards the identity, to pairs of (features, targets).

        With X and Y the centred features and targets of `fit`, the matrix is

            I + (XᵀX / n + λI)⁻¹ Xᵀ(Y − X) / n,

        and λ is the penalty that gives the least squared error on `choose`.
        """
        features, targets = (part.double() for part in fit)
        mean, target_mean = features.mean(0), targets.mean(0)
        x, y = features - mean, targets - target_mean
        held_out = choose[0].double() - mean
        missing = choose[1].double() - target_mean - held_out
        matrix = _ridge(
            x.T @ x / len(x), x.T @ (y - x) / len(x), held_out.T @ held_out, held_out.T @ missing
        )
        return cls(matrix, target_mean - mean @ matrix)

    @classmethod
    def from_sums(cls, fit: FeatureSums, choose: FeatureSums, *, with_offset: bool) -> "FeatureMap":
        """Fit the same map to more rows than memory holds."""
        mean, step = (with_offset * own / fit.n for own in (fit.features, fit.steps))
        squares, products = fit.around(mean, step)
        matrix = _ridge(squares / fit.n, products / fit.n, *choose.around(mean, step))
        return cls(matrix, mean + step - mean @ matrix)

    def __call__(self, features: Tensor) -> Tensor:
        return (features.double() @ self.matrix + self.offset).float()

    def folded_into(self, reader: Reader) -> Weights:
        """Return the reader's head with this map in front of it, as one layer.

        Only a linear layer with a bias can hold the map. Any other head is returned as it is.
        """
        head, name = reader.weights()[1], reader.subject.head_name
        module = reader.net.get_submodule(name)
        if type(module) not in (nn.Linear, nn.Conv2d) or module.bias is None:
            return head
        weight, bias = head[f"{name}.weight"], head[f"{name}.bias"]
        rows = weight.flatten(1).double().cpu()
        return {
            f"{name}.weight": (rows @ self.matrix.T).to(weight).reshape(weight.shape),
            f"{name}.bias": (bias.double().cpu() + rows @ self.offset).to(bias),
        }


def _ridge(
    squares: Tensor, products: Tensor, held_squares: Tensor, held_products: Tensor
) -> Tensor:
    """Return the matrix, given the means XᵀX / n and XᵀS / n, and those sums of held-out rows."""
    variances, axes = torch.linalg.eigh(squares)
    variances = variances.clamp(min=0)
    towards = axes.T @ products
    unit = float(variances.mean()) or 1.0
    # Up to a constant, the held-out error is a quadratic form in the weights of the axes.
    quadratic = (axes.T @ held_squares @ axes) * (towards @ towards.T)
    linear = ((axes.T @ held_products) * towards).sum(1)

    def error(weights: Tensor) -> float:
        return float(weights @ quadratic @ weights - 2 * weights @ linear)

    best = min((1 / (variances + penalty * unit) for penalty in PENALTIES), key=error)
    return torch.eye(len(squares), dtype=squares.dtype) + axes @ (best[:, None] * towards)
