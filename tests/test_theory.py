"""The theorems against free features, trained by gradient descent with weight decay."""

import numpy as np
import pytest
import torch
from pytest import approx

from nc_extension import metrics
from nc_extension.measure import theory

LR, DECAY, K, D, N = 0.1, 0.02, 4, 16, 400
V = theory.decay_factor(LR, DECAY)
LABELS = np.repeat([0, 1], N)


def balanced(*shape, seed):
    """Return noise whose mean in each of the two classes is exactly 0."""
    values = torch.randn(2, N, *shape, generator=torch.Generator().manual_seed(seed)).double()
    return (values - values.mean(1, keepdim=True)).flatten(0, 1)


@pytest.fixture(scope="module")
def history():
    """Return (t, β, collapsed means, features of two OOD classes), from the terminal phase on.

    The head is a simplex in the first K axes. All features are free and all are trained, but the
    OOD ones start in S⊥, and as Theorem 5 assumes they also have fixed coefficients on the means.
    """
    head = torch.eye(K, D).double()
    head[:, :K] -= 1 / K
    means = (3 * head).requires_grad_()
    outside = balanced(D, seed=0) / (2 * (D - K)) ** 0.5
    outside[:, :K] = 0
    outside[:, K] += torch.tensor(LABELS - 0.5)
    outside.requires_grad_()
    coefficients = balanced(K, seed=1) / (2 * K) ** 0.5
    optimizer = torch.optim.SGD([means, outside], lr=LR, weight_decay=DECAY)
    states = []
    for t in range(2001):
        if t % 250 == 0:
            now = means.detach().clone()
            states.append(
                (t, float(now.square().sum(1).mean()), now, outside.detach() + coefficients @ now)
            )
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(means @ head.T, torch.arange(K), reduction="sum")
        (loss + (outside @ head.T).square().sum()).backward()
        optimizer.step()
    return states


def assert_same_shape(measured, predicted, within):
    ratios = np.array(measured) / np.array(predicted)
    assert ratios.max() / ratios.min() < within


def test_theorem_1(history):
    first = history[0][3][:N].mean(0).numpy()
    for t, _, _, features in history:
        assert features[:N].mean(0).numpy() == approx(theory.ood_mean(first, t, V), abs=1e-9)
    measured = [metrics.nc1_within(features, LABELS) for *_, features in history]
    assert_same_shape(measured, [theory.ood_variance(beta, t, V) for t, beta, *_ in history], 1.02)


def test_theorem_2(history):
    measured = [metrics.snr(features, LABELS) for *_, features in history]
    assert measured[-1] < measured[0] / 1000
    assert_same_shape(
        measured, [theory.snr_without_replay(beta, t, V) for t, beta, *_ in history], 1.02
    )


def test_theorem_3(history):
    measured, predicted = [], []
    for pi in (0.1, 0.3, 0.6, 0.9):
        for t, beta, means, features in history:
            measured.append(metrics.snr(pi * means[LABELS] + (1 - pi) * features, LABELS))
            predicted.append(theory.snr_with_replay(beta, t, V, pi))
        assert predicted[-1] == approx((pi / (1 - pi)) ** 2, rel=0.01)
    assert max(measured) > 1000 * min(measured)
    assert_same_shape(measured, predicted, 3)


def test_theorem_3_meets_its_limits():
    assert theory.snr_with_replay(5, 100, V, pi=0) == approx(theory.snr_without_replay(5, 100, V))
    assert theory.snr_with_replay(5, 100, V, pi=1, delta=0.5) == approx(10)
