"""How alike two networks' features of the same samples are."""

from torch import Tensor

ALL_THE_SAME = "the features are all the same"


def cka(a: Tensor, b: Tensor) -> Tensor:
    """Return the linear CKA between (n, d) and (n, d′) features of the same samples.

    With A and B the centred features, it is

        ‖AᵀB‖² / (‖AᵀA‖ ‖BᵀB‖).

    The result is a scalar on their device. It is NaN if all rows of either are the same.

    >>> import torch
    >>> x = torch.tensor([[1.0, 0], [0, 2], [3, 1]])
    >>> round(float(cka(x, 5 * x.flip(1) + 1)), 6)
    1.0
    """
    a, b = (x.double() - x.double().mean(0) for x in (a, b))
    if len(a) < a.shape[1]:  # the same sums, from n × n products
        aa, bb = a @ a.T, b @ b.T
        shared = (aa * bb).sum()
    else:
        aa, bb, shared = a.T @ a, b.T @ b, (a.T @ b).square().sum()
    return shared / (aa.norm() * bb.norm())
