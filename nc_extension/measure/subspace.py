"""Numerical rank and the active subspace, under one tolerance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.measure.precision import HALF

EPSILON = torch.finfo(torch.float32).eps


def tolerance(uncentred: Tensor, precision: torch.dtype = torch.float32) -> float:
    """Bound what rounding the data to `precision` adds to a singular value.

    For float32 this is eps · ‖data‖_F, the worst case. In half precision the worst case would
    hide real directions. Rounding errors are about independent, so their matrix's norm stays below
    eps / 2 · (the norm of the longest row + that of the longest column).
    It is the uncentred data that was rounded, so centring does not lower the tolerance.
    """
    data = uncentred.double()
    if precision not in HALF:
        return EPSILON * float(data.norm())
    longest_row, longest_column = data.norm(dim=1).max(), data.norm(dim=0).max()
    return torch.finfo(precision).eps / 2 * float(longest_row + longest_column)


def centred_rank(points: Tensor, precision: torch.dtype = torch.float32) -> int:
    """Return the rank of the points' covariance: how many singular values exceed the tolerance.

    Their squares come from the smaller Gram matrix. In float64 its rounding is far below the
    squared tolerance of float32 data.

    >>> centred_rank(torch.eye(3) + 100)
    2
    """
    points = points.double()
    (n, d), centred = points.shape, points - points.mean(0)
    if n > d:
        gram, most = centred.T @ centred, d
    else:  # centring has removed one direction, which is put back so that the rank can be full
        gram, most = centred @ centred.T, n - 1
        gram += gram.trace() / n
    gram.diagonal().sub_(tolerance(points, precision) ** 2)
    if torch.linalg.cholesky_ex(gram).info == 0:  # far quicker than the eigenvalues
        return most
    return max(int((torch.linalg.eigvalsh(gram) > 0).sum()) - (len(gram) - most), 0)


@dataclass(frozen=True)
class Subspace:
    basis: Tensor  # (rank, d), orthonormal rows
    singular_values: Tensor  # (rank,) of the means that span it

    @property
    def rank(self) -> int:
        return len(self.basis)

    @property
    def fills_space(self) -> bool:
        return self.rank == self.basis.shape[1]

    def norms_within(self, vectors: Tensor) -> Tensor:
        return (vectors @ self.basis.T).norm(dim=1)

    def project(self, vectors: Tensor) -> Tensor:
        return vectors @ self.basis.T @ self.basis


def active_subspace(
    centred: Tensor, uncentred: Tensor, max_rank: int, precision: torch.dtype = torch.float32
) -> Subspace:
    """Return the active subspace S, which is the span of the (K, d) centred means.

    Centring removes one direction per centre, and `max_rank` is the number that can remain. QR
    and a default pseudo-inverse would keep the removed direction, which is only rounding error.
    """
    # LAPACK is faster on the tall matrix.
    directions, values, _ = torch.linalg.svd(centred.T, full_matrices=False)
    rank = min(int((values > tolerance(uncentred, precision)).sum()), max_rank)
    return Subspace(directions.T[:rank], values[:rank])
