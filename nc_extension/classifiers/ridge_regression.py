"""Ridge regression from running sums, and choosing its penalty λ on held-out rows."""

import torch
from torch import Tensor

PENALTIES = tuple(10.0**power for power in range(-8, 9))
BLOCK = 1024


def gram_matrix(rows: Tensor) -> Tensor:
    """Return rowsᵀ rows. It is symmetric, so only the blocks of one triangle are computed."""
    width = rows.shape[1]
    gram = rows.new_empty(width, width)
    for start in range(0, width, BLOCK):
        stop = start + BLOCK
        block = rows[:, start:stop].T @ rows[:, :stop]
        gram[start:stop, :stop] = block
        gram[:start, start:stop] = block[:, :start].T
    return gram


def rounding_error(gram: Tensor) -> float:
    """Return the rounding error of G's eigenvalues. A smaller λ would give noise.

    Independent errors of size e in a width × width matrix move its eigenvalues by 2 e √width.
    """
    entry_error = 2 * torch.finfo(gram.dtype).eps * float(gram.diagonal().double().mean())
    return 2 * entry_error * len(gram) ** 0.5


def usable_penalties(gram: Tensor) -> list[float]:
    rounding = rounding_error(gram)
    return [penalty for penalty in PENALTIES if penalty >= rounding] or [rounding]


def held_out_errors(inputs: Tensor, targets: Tensor, n_fit: int, penalties: list[float]) -> Tensor:
    """For each λ, fit the first `n_fit` rows and return the squared error on the others.

    With F the fitted rows and Y their targets, the weights are

        (FᵀF + λI)⁻¹ FᵀY = Fᵀ (FFᵀ + λI)⁻¹ Y.

    The smaller of FᵀF and FFᵀ is decomposed once. Each λ then only shifts its eigenvalues.
    """
    fitted, held_out = inputs[:n_fit], inputs[n_fit:]
    if n_fit < inputs.shape[1]:
        square, left, right = gram_matrix(fitted.T), held_out @ fitted.T, targets[:n_fit]
    else:
        square, left, right = gram_matrix(fitted), held_out, fitted.T @ targets[:n_fit]
    eigenvalues, eigenvectors = torch.linalg.eigh(square)
    left, right = (left @ eigenvectors).double(), (eigenvectors.T @ right).double()
    eigenvalues = eigenvalues.double().clamp(min=0)

    errors = []
    for penalty in penalties:
        predictions = left @ (right / (eigenvalues + penalty)[:, None])
        errors.append((predictions - targets[n_fit:]).square().sum())
    return torch.stack(errors)


def ridge_weights(gram: Tensor, sums: Tensor, penalty: float) -> tuple[Tensor, float]:
    """Solve (G + λI) W = C for (width, L) sums C, and return W with the λ that was used.

    If rounding has left G + λI with a negative eigenvalue, the next larger λ is taken.
    """
    while True:
        shifted = gram.clone()
        shifted.diagonal().add_(penalty)
        root, failure = torch.linalg.cholesky_ex(shifted)
        del shifted
        if not failure:
            return torch.cholesky_solve(sums, root), penalty
        penalty *= 10
