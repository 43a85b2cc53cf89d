import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import ortho_group

from nc_extension import analyze, metrics
from nc_extension.measure import gaps
from nc_extension.measure.collapse import welch_floor
from nc_extension.measure.moments import class_moments
from nc_extension.measure.separability import mixture_weight
from nc_extension.measure.subspace import active_subspace
from nc_extension.readouts.probes import converged_probe, paper_probe

CROSS = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])


def overall(**arrays):
    return {name: value for (name, task), value in analyze(**arrays).items() if task is None}


def test_two_classes_on_a_line():
    features = np.pad(np.array([[0], [2], [4], [6]], np.float32), ((0, 0), (0, 511)))
    found = overall(train_features=features, train_labels=[0, 0, 1, 1])
    assert (found["nc1_within"], found["nc1_ratio"], found["snr"]) == (1, 0.25, 8)
    assert found["variance_ratio"] == metrics.variance_ratio(features, [0, 0, 1, 1]) == 0.25


@pytest.mark.parametrize("k", [2, 3, 10])
def test_simplex_under_any_rotation_offset_and_class_sizes(k):
    rng = np.random.default_rng(k)
    centred = 3 * (np.eye(k) - 1 / k) @ ortho_group.rvs(32, random_state=k)[:k]
    labels = np.repeat(np.arange(k), rng.integers(1, 200, k))
    features = (centred + 10 * rng.normal(size=32))[labels]
    assert metrics.nc2_cos_mean(features, labels) == approx(-1 / (k - 1))
    assert metrics.nc2_cos_std(features, labels) == approx(0, abs=1e-9)
    assert metrics.nc2_norm_cv(features, labels) == approx(0, abs=1e-9)
    assert metrics.nc3_distance(features, labels, 7 * centred) == approx(0, abs=1e-9)
    assert metrics.nc3_distance(features, labels, -centred) == approx(2)
    assert metrics.nc3_cos(features, labels, 7 * centred) == approx(1)
    assert metrics.means_rank(features.astype(np.float32), labels) == k - 1


def test_identity_means_with_identity_covariance():
    spread = np.sqrt(3) * np.concatenate([np.eye(3), -np.eye(3)])
    features, labels = (
        np.concatenate([mean + spread for mean in np.eye(3)]),
        np.repeat([0, 1, 2], 6),
    )
    assert metrics.nc1_papyan(features, labels) == approx(2)
    means = torch.eye(3).double()
    span = active_subspace(means - 1 / 3, means, max_rank=2)
    assert span.project(torch.ones(1, 3).double()).norm() == approx(0, abs=1e-12)


def test_projection_of_a_mean_with_known_parts():
    observed, other = [[1.0, 0, 5], [-1, 0, 5]], [[3.0, 4, 5]]  # S is the first axis
    assert metrics.projection_norm(observed, [0, 1], other) == approx(3)
    assert metrics.inactive_ratio(observed, [0, 1], other) == approx(4 / 3)
    assert metrics.nc5_cos(np.eye(3)[:2], [0, 1], [[-1, 0, 1]]) == approx(0.5**0.5 / 2)


def test_rank_ignores_float32_rounding_and_keeps_small_real_directions():
    assert metrics.means_rank(np.eye(3, dtype=np.float32) + 100, [0, 1, 2]) == 2
    line = 1000 + np.arange(10)[:, None] / 10 * np.array([1, 2, 3])
    assert metrics.cov_rank(line.astype(np.float32)) == 1
    assert metrics.cov_rank((1 + CROSS * [1, 1e-4]).astype(np.float32)) == 2
    wide = np.random.default_rng(0).normal(size=(500, 512)) * np.logspace(0, -3, 512)
    assert metrics.cov_rank(wide.astype(np.float32)) == 499


def test_variance_survives_a_large_offset():
    points = torch.tensor([[9999.0], [10000], [10001]])
    assert class_moments(points, torch.zeros(3).long(), 1).variances.item() == approx(2 / 3)
    assert gaps.cov_gap(points, torch.zeros(2, 1)) == approx(1)  # its variance, by n − 1


@pytest.mark.parametrize("padding", [0, 100], ids=["d×d", "n×n"])
def test_covariance_gap(padding):
    cross = np.pad(CROSS, ((0, 0), (0, padding)))
    assert metrics.cov_gap(cross, cross[:2]) == approx(math.sqrt(20) / 3)
    assert metrics.cov_gap(cross + 0.1, cross + 0.1) == 0
    assert metrics.mean_gap(cross, cross[:1]) == 1


def test_four_means_in_a_plane():
    found = overall(train_features=CROSS, train_labels=[0, 1, 2, 3])
    assert found["means_rank"] == 2
    assert found["nc2_cos_mean"] == approx(-1 / 3)
    assert found["nc2_cos_std"] == approx(0.4714, abs=1e-4) == welch_floor(4, 2)
    assert "fills" in found["inactive_ratio"].reason


@pytest.mark.parametrize(("fit", "tolerance"), [(converged_probe, 1e-5), (paper_probe, 1e-2)])
def test_logistic_coefficient(fit, tolerance):
    probe = fit(torch.tensor([[-1.0], [1.0]]), torch.tensor([0, 1]))
    assert float(probe.weight[1] - probe.weight[0]) == approx(3.91399, abs=tolerance)


def test_a_lone_sample_has_no_covariance_and_does_not_take_over_lda():
    rng = np.random.default_rng(0)
    means, labels = 8 * np.eye(3, 6), np.repeat([0, 1, 2], [40, 40, 1])
    train, test = (means[labels] + rng.normal(size=(81, 6)) for _ in range(2))
    found = overall(
        train_features=train, train_labels=labels, test_features=test, test_labels=labels
    )
    assert found["lda_population"] == found["lda_buffer"] == 100
    assert "two samples" in metrics.cov_rank(train[80:]).reason
    assert found["nc1_within"] == approx(metrics.nc1_within(train[:80], labels[:80]))


def test_mixture_weight_recovers_the_share_in_the_active_subspace():
    stored = torch.eye(4, 8).double()
    true = 0.3 * stored + 0.7 * stored.roll(4, 1) + 5
    assert mixture_weight(true, stored, torch.ones(4, 4).bool().triu(1)) == approx(0.3)


def test_dil_weighs_cells_equally():
    """Label 0 has one sample at 0 and three at 4, so its mean is 2 and not 3."""
    arrays = {
        "train_features": np.array([0.0, 10, 4, 4, 4, 10])[:, None],
        "train_labels": [0, 1, 0, 0, 0, 1],
        "train_tasks": [0, 0, 1, 1, 1, 1],
    }
    found = analyze(**arrays, observed=np.ones(6), scenario="dil")
    assert found["mean_norm_observed", None] == 4
    assert found["nc1_within", None] == (4 + 0) / 2
    assert (found["mean_norm_observed", 0], found["nc1_within", 1]) == (5, 0)


def test_til_centres_each_task_on_its_own():
    features = [[11.0, 0, 0], [9, 0, 0], [0, 2, 50], [0, -2, 50]]
    found = overall(
        train_features=features,
        train_labels=[0, 1, 2, 3],
        train_tasks=[0, 0, 1, 1],
        observed=np.ones(4),
        scenario="til",
    )
    assert (found["nc2_cos_mean"], found["nc2_cross_cos_mean"]) == (-1, 0)
    assert (found["means_rank"], found["means_rank_global"]) == (2, 3)
    assert found["mean_norm_observed"] == 1.5


def test_past_current_and_future_projections():
    """Only task 1 is observed, so S is the first axis and the origin is 0."""
    features = [[3.0, 9], [-1, 9], [5, 0], [-5, 0], [0, 7], [0, 8]]
    tasks = np.repeat([0, 1, 2], 2)
    found = overall(
        train_features=features,
        train_labels=range(6),
        train_tasks=tasks,
        observed=tasks == 1,
        current_task=1,
    )
    assert [found[f"projection_norm_{when}"] for when in ("past", "current", "future")] == approx(
        [2, 5, 0]
    )
