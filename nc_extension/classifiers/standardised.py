"""The inputs of a logistic regression: features of mean 0 and mean squared norm 1, and a 1."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nc_extension.measure.chunks import CHUNK
from nc_extension.measure.device import send
from nc_extension.measure.linear import Linear
from nc_extension.measure.moments import class_moments

MOST_HELD = 2**27
"""Up to this many values are worked out once. More are worked out again in each pass."""
LOGITS_ON_A_GPU = 2**26


class Standardised:
    """The (n, d + 1) inputs that belong to (n, d) features. They are read like a tensor."""

    def __init__(self, features: Tensor, dtype: torch.dtype) -> None:
        self._features, self.dtype, self.device = features, dtype, features.device
        whole = class_moments(features, torch.zeros(len(features), dtype=torch.long), 1)
        self._origin = whole.means[0].to(torch.promote_types(features.dtype, dtype))
        self._scale = float(whole.variances[0]) ** 0.5 or 1.0
        self.shape = (len(features), features.shape[1] + 1)

    def __len__(self) -> int:
        return len(self._features)

    def index_select(self, _dim: int, rows: Tensor) -> Tensor:
        return self._of(self._features.index_select(0, rows))

    def split(self, size: int) -> Iterator[Tensor]:
        return map(self._of, self._features.split(size))

    def held_if_small(self) -> "Rows":
        return self._of(self._features) if self._features.numel() <= MOST_HELD else self

    def for_features(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Turn (K, d + 1) parameters into the weight and bias that take the features themselves."""
        parameters = parameters.cpu()
        weight = parameters[:, :-1] / self._scale
        return weight, parameters[:, -1] - weight @ self._origin.double()

    def parameters_of(self, linear: Linear) -> Tensor:
        """Do the reverse of `for_features`."""
        bias = linear.bias + linear.weight @ self._origin.double()
        return send(torch.column_stack([linear.weight * self._scale, bias]), self.device)

    def _of(self, features: Tensor) -> Tensor:
        inputs = features.new_ones((len(features), self.shape[1]), dtype=self.dtype)
        origin = send(self._origin, self.device)
        for source, target in zip(features.split(CHUNK), inputs.split(CHUNK), strict=True):
            target[:, :-1] = (source - origin).div_(self._scale)
        return inputs


Rows = Tensor | Standardised


def rows_at_once(inputs: Rows, n_classes: int) -> int:
    """On a CPU, the logits of this many rows stay in the cache between the products."""
    return CHUNK if inputs.device.type == "cpu" else max(LOGITS_ON_A_GPU // n_classes, CHUNK)


def some_rows(n_rows: int, most: int) -> Tensor:
    """Choose at most this many rows, always the same. A stride might follow the labels' pattern."""
    if n_rows <= most:
        return torch.arange(n_rows)
    order = torch.randperm(n_rows, generator=torch.Generator().manual_seed(0))
    return order[:most].sort().values


def rows_of(inputs: Rows, chosen: Tensor) -> Tensor:
    return inputs.index_select(0, send(chosen, inputs.device))
