"""Lloyd's k-means, which skips the points whose cluster can't have changed (Hamerly, 2010)."""

import torch
from torch import Tensor

from nc_extension.measure.chunks import CHUNK
from nc_extension.measure.moments import group_means

ROUNDS = 100
DOUBT = 1e-4
"""A margin below this share of the centres' size may be rounding, so its point is looked at."""


def k_means(points: Tensor, centres: Tensor) -> Tensor:
    """Return each point's cluster. scikit-learn's k-means would move a centre with no points.

    A point's margin is at most how much nearer its own centre is than any other.

    >>> k_means(torch.tensor([[0.0], [2.0], [3.0], [9.0]]), torch.tensor([[0.0], [1.0]]).double())
    tensor([0, 0, 0, 1])
    """
    everything = torch.arange(len(points), device=points.device)
    clusters, margins = _nearest(points, everything, torch.zeros_like(everything), centres)
    counts = clusters.bincount(minlength=len(centres))[:, None]
    sums = group_means(points, clusters, len(centres)) * counts
    for _ in range(ROUNDS - 1):
        before, centres = centres, torch.where(counts > 0, sums / counts, centres)
        shifts = (centres - before).norm(dim=1)
        margins -= shifts[clusters] + shifts.max()
        unsure = (margins <= DOUBT * centres.norm(dim=1).max()).nonzero().flatten()
        found, margins[unsure] = _nearest(points, unsure, clusters[unsure], centres)
        has_moved = found != clusters[unsure]
        if not has_moved.any():
            break
        for rows, new in zip(*(x[has_moved].split(CHUNK) for x in (unsure, found)), strict=True):
            moved, old, ones = points[rows].double(), clusters[rows], torch.ones_like(rows)[:, None]
            sums.index_add_(0, new, moved).index_add_(0, old, moved, alpha=-1)
            counts.index_add_(0, new, ones).index_add_(0, old, ones, alpha=-1)
            clusters[rows] = new
    return clusters


def _nearest(
    points: Tensor, rows: Tensor, likely: Tensor, centres: Tensor
) -> tuple[Tensor, Tensor]:
    """Return these rows' nearest centres and margins. The `likely` ones are tried first."""
    centres = centres.to(points.dtype)
    clusters, margins, sizes = likely.clone(), [], centres.square().sum(1, keepdim=True)
    for own, guesses in zip(rows.split(CHUNK), clusters.split(CHUNK), strict=True):
        x = points.index_select(0, own)
        squares = torch.addmm(sizes, centres, x.T, alpha=-2)  # without the point's own size
        to_guess = squares.gather(0, guesses[None])[0]
        to_rival = squares.scatter_(0, guesses[None], torch.inf).amin(0)
        wrong = (to_rival < to_guess).nonzero().flatten()
        guesses[wrong] = squares.T.index_select(0, wrong).argmin(1)
        size = torch.linalg.vector_norm(x, dim=1).square()
        near, far = ((each + size).clamp(min=0).sqrt() for each in (to_guess, to_rival))
        margins.append(far - near)
    return clusters, torch.cat(margins)
