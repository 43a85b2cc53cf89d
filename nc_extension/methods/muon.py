"""The Muon optimiser (Jordan et al., 2024), whose step is the same size along every direction.

torch's Muon does not take convolution weights. Both it and timm's also compute in bfloat16, which
is very slow on a processor that has no instructions for it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nc_extension.measure.device import full_precision

MOMENTUM = 0.95
ADAMW_SHARE = 0.1
"""The learning rate of the weights that AdamW trains, as a share of their group's."""
POLYNOMIAL = (3.4445, -4.775, 2.0315)
"""Each iteration turns a singular value s into a·s + b·s³ + c·s⁵. These are the authors' values."""
ITERATIONS = 4
"""The authors take one more iteration, but each adds 3% to a step of the small CNN."""


class Muon(torch.optim.Optimizer):
    """An optimiser that steps each matrix along its momentum, with singular values close to 1.

    AdamW trains the vectors, and every weight of a group whose `hidden` is False, such as a head.
    The weight decay is decoupled from the gradient, as AdamW's is.

    The authors multiply a tall matrix's step by √(rows / columns). That factor is left out, since
    it changed the held-out accuracy by −1.0 ± 1.6 points in eight pairs of runs on the digits
    (benchmarks/keep_recipes.csv).
    """

    def __init__(
        self,
        parameters: Iterable[Any],
        lr: float,
        weight_decay: float = 0.0,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "fused": fused, "hidden": True}
        super().__init__(parameters, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            others = []
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if group["hidden"] and 1 < len(weight) < weight.numel():
                    self._step_matrix(weight, group)
                else:
                    others.append(weight)
            self._step_by_adamw(others, group)

    def _step_matrix(self, weight: Any, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        looking_ahead = weight.grad.lerp(state["momentum"], MOMENTUM)
        direction = orthogonalised(looking_ahead.flatten(1)).view(weight.shape)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])

    def _step_by_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["mean"], state["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
                state["step"] = torch.zeros((), device=weight.device if group["fused"] else "cpu")
        adamw(
            weights,
            [weight.grad for weight in weights],
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=ADAMW_SHARE * group["lr"],
            weight_decay=group["weight_decay"],
            fused=group["fused"],
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


@full_precision()
def orthogonalised(matrix: Tensor) -> Tensor:
    """Keep a matrix's singular vectors, and bring its singular values to between 0.68 and 1.21.

    A singular value under 0.6% of the matrix's Frobenius norm grows less, and 0 stays 0. Each
    iteration multiplies the matrix by a polynomial in its Gram matrix. The Gram matrix is the
    smaller of the two, so these factors are multiplied together first and applied once.

    >>> orthogonalised(torch.tensor([[8.0, 0.0, 0.0], [0.0, -0.5, 0.0]])).round()
    tensor([[ 1.,  0.,  0.],
            [ 0., -1.,  0.]])
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    gram, product = matrix @ matrix.T, None
    for left in reversed(range(ITERATIONS)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ matrix
