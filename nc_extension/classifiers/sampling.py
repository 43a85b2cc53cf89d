"""Synthetic features, which take the place of the training data that is gone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.measure.moments import shrink
from nc_extension.measure.samples import Samples

SHRINKAGE = 0.01
HALF_TRUST = 300
"""The number of a class's real samples that count as much as its corrected statistics."""
MIN_DRAWS, TOTAL_DRAWS = 300, 15_000
"""A head is fitted to about 2 · TOTAL_DRAWS features, but to at least 2 · MIN_DRAWS per cell."""


@dataclass(frozen=True)
class Mixture:
    """Each cell's Gaussian, mixed with its real samples.

    Draws from the Gaussian restore the spread that a collapsed buffer lacks, and the real samples
    keep the class's own shape. A cell's n real samples are trusted by n / (n + half_trust), and
    are moved the rest of the way to the Gaussian's mean, which undoes a buffer's inflated mean.
    The share of real samples is the same in every cell, since a head would otherwise learn to tell
    real features from drawn ones.
    """

    statistics: ClassStatistics
    observed: Samples
    half_trust: int = HALF_TRUST
    equal_shares: bool = False
    """Whether real samples make up half of the mixture. If not, their share is the lowest trust."""

    def sample(self, generator: torch.Generator) -> Tensor:
        """Return (K, n, d) synthetic features, the same number for each cell."""
        statistics, by_cell = self.statistics, self.statistics.rows_by_cell(self.observed)
        n_real, n_drawn = self._counts(by_cell)
        root = covariance_root(statistics.covariance)
        features = root.new_empty(len(statistics), n_real + n_drawn, len(root))
        for cell, (mean, rows) in enumerate(zip(statistics.means.float(), by_cell, strict=True)):
            spread = torch.cat([statistics.axes[cell].float(), root])
            noise = torch.randn(n_drawn, len(spread), generator=generator, dtype=spread.dtype)
            parts = [mean + noise @ spread]
            if n_real:
                order = torch.randperm(len(rows), generator=generator)
                real = self._moved(rows, mean)[order[torch.arange(n_real) % len(rows)]]
                parts = [real, *parts]
            features[cell] = torch.cat(parts)
        return features

    def means(self) -> Tensor:
        """Return the (K, d) expected means of the features that `sample` draws."""
        means, by_cell = self.statistics.means, self.statistics.rows_by_cell(self.observed)
        n_real, n_drawn = self._counts(by_cell)
        if not n_real:
            return means
        real = [self._moved(rows, mean).mean(0) for rows, mean in zip(by_cell, means, strict=True)]
        return means.lerp(torch.stack(real), n_real / (n_real + n_drawn))

    def real_share(self) -> float:
        """Return the share of each cell's synthetic features that are real samples."""
        n_real, n_drawn = self._counts(self.statistics.rows_by_cell(self.observed))
        return n_real / (n_real + n_drawn)

    def _counts(self, by_cell: list[Tensor]) -> tuple[int, int]:
        """Count the real samples and the draws that each cell gets."""
        half, fewest = max(MIN_DRAWS, TOTAL_DRAWS // len(by_cell)), min(map(len, by_cell))
        if self.equal_shares:
            return (half if fewest else 0), half
        n_real = 2 * half * fewest // (fewest + self.half_trust)
        return n_real, 2 * half - n_real

    def _moved(self, rows: Tensor, mean: Tensor) -> Tensor:
        real = self.observed.features[rows].float()
        return real + (mean - real.mean(0)) * self.half_trust / (len(real) + self.half_trust)


def covariance_root(covariance: Tensor) -> Tensor:
    """Return the (d, d) square root of the shrunk covariance, for drawing from its Gaussian."""
    values, axes = torch.linalg.eigh(shrink(covariance, SHRINKAGE))
    return (axes * values.clamp(min=0).sqrt() @ axes.T).float()
