"""An affine map that takes one backbone's features back to another's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.reader import Reader
from nc_extension.readouts.base import Weights

PENALTIES = tuple(10.0 ** (power / 2) for power in range(-14, 7))
"""The pulls towards the identity that are tried, relative to the features' mean variance."""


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
        variances, axes = torch.linalg.eigh(x.T @ x / len(x))
        variances = variances.clamp(min=0)
        towards = axes.T @ (x.T @ (y - x)) / len(x)
        unit = float(variances.mean()) or 1.0

        held_out = choose[0].double() - mean
        rotated, missing = held_out @ axes, choose[1].double() - target_mean - held_out

        def correction(penalty: float) -> Tensor:
            return towards / (variances + penalty * unit)[:, None]

        def error(penalty: float) -> float:
            return float((rotated @ correction(penalty) - missing).square().sum())

        matrix = torch.eye(len(mean), dtype=x.dtype) + axes @ correction(min(PENALTIES, key=error))
        return cls(matrix, target_mean - mean @ matrix)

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
