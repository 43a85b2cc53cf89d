"""A vote of the nearest training features, by cosine."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from nc_extension.measure.device import send
from nc_extension.measure.samples import Samples
from nc_extension.readouts.base import Context

NEIGHBOURS = 20
SIMILARITIES = 2**24
"""The number of cosines that are held in memory at once."""


@dataclass(frozen=True)
class Neighbours:
    directions: Tensor  # (n, d) unit vectors
    labels: Tensor  # (n,)

    def predict(self, features: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Return the label that most of the neighbours have. A tie goes to the lowest label."""
        count, width = min(NEIGHBOURS, len(self.labels)), int(self.labels.max()) + 1
        labels, winners = send(self.labels, self.directions.device), []
        for chunk in features.split(max(1, SIMILARITIES // len(self.labels))):
            cosines = chunk.to(self.directions) @ self.directions.T
            voters = labels[cosines.topk(count).indices]
            votes = voters.new_zeros(len(chunk), width)
            winners.append(votes.scatter_add_(1, voters, torch.ones_like(voters)).argmax(1))
        return torch.cat(winners)


def fit(context: Context, population: Samples) -> Neighbours:
    return Neighbours(normalize(population.features, eps=1e-30), population.labels)
