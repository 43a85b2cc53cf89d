"""A task's end for the random-projection classifier, against solving once for every λ."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional as F

from benchmarks import Clock, Row, peak_memory
from nc_extension.classifiers.ridge import RandomProjectionClassifier
from nc_extension.classifiers.ridge_regression import PENALTIES

N_CLASSES, PER_CLASS, N_FEATURES, N_RANDOM = 10, 500, 768, 10_000


@dataclass(frozen=True)
class Fitted:
    seconds: float
    memory: float
    penalty: float
    predictions: list[int]


def compare(clock: Clock) -> Iterator[Row]:
    """Measure each solver in its own process, so that their peak memories are separate."""
    found = []
    for is_ours in (False, True):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found.append(pool.apply(_measure, (is_ours, clock)))
    plain, ours = found
    same = (torch.tensor(plain.predictions) == torch.tensor(ours.predictions)).double().mean()
    yield (
        "RanPAC's task end: a solve for every λ / ours",
        f"{plain.seconds / ours.seconds:.1f}×",
        f"{plain.seconds:.0f} s / {ours.seconds:.0f} s; {plain.memory:.2f} GB / "
        f"{ours.memory:.2f} GB; λ {plain.penalty:g} / {ours.penalty:g}; {same:.1%} agree",
    )


def _measure(is_ours: bool, clock: Clock) -> Fitted:
    threadpool_limits(clock.threads)
    torch.manual_seed(0)
    means, projection = 0.15 * torch.randn(N_CLASSES, N_FEATURES), torch.randn(N_FEATURES, N_RANDOM)
    labels = torch.arange(N_CLASSES).repeat(PER_CLASS)
    train, test = (means[labels] + torch.randn(2, len(labels), N_FEATURES)).to(clock.device)
    fit = _ours if is_ours else _solve_for_every_penalty
    seconds: list[float] = []
    with clock.timing(seconds):
        weight, penalty = fit(train, labels, projection)
    scores = (test.cpu() @ projection).relu() @ weight.cpu()
    return Fitted(seconds[0], peak_memory(clock.device), penalty, scores.argmax(1).tolist())


def _ours(features: Tensor, labels: Tensor, projection: Tensor) -> tuple[Tensor, float]:
    classifier = RandomProjectionClassifier(projection=projection)
    classifier.update(features, labels, generator=torch.Generator().manual_seed(0))
    return classifier.weight.T, float(classifier.penalty)


def _solve_for_every_penalty(
    features: Tensor, labels: Tensor, projection: Tensor
) -> tuple[Tensor, float]:
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    inputs = (features[order] @ projection.to(features)).relu()
    targets, n_fit = F.one_hot(labels[order]).to(inputs), int(0.8 * len(labels))
    identity = torch.eye(N_RANDOM, device=inputs.device)
    gram, sums = inputs[:n_fit].T @ inputs[:n_fit], inputs[:n_fit].T @ targets[:n_fit]

    def error(penalty: float) -> float:
        weight = torch.linalg.solve(gram + penalty * identity, sums)
        return float(F.mse_loss(inputs[n_fit:] @ weight, targets[n_fit:]))

    best = min(PENALTIES, key=error)
    return torch.linalg.solve(inputs.T @ inputs + best * identity, inputs.T @ targets), best
