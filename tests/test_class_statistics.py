"""The mathematics under the corrected classifier: statistics, drift, sampling and fitting."""

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score

from nc_extension.classifiers import fitting, sampling
from nc_extension.classifiers.drift import Drift
from nc_extension.classifiers.sampling import Mixture
from nc_extension.classifiers.statistics import ClassStatistics
from nc_extension.measure.samples import Samples


def two_shaped_classes(n=2000, d=24):
    torch.manual_seed(0)
    labels, mixing = torch.arange(n) % 2, torch.randn(2, d, d) * 0.8 ** torch.arange(d)[:, None]
    features = (torch.randn(n, 1, d) @ mixing[labels])[:, 0] + 3 * labels[:, None]
    return Samples(features, labels, 0 * labels)


def no_buffer(n):
    return torch.zeros(n, dtype=torch.bool)


def test_drift_is_weighted_ridge_towards_the_identity():
    rng = np.random.default_rng(0)
    old, new, in_buffer = rng.normal(size=(60, 5)), rng.normal(size=(60, 5)), np.arange(60) < 10
    weights = np.where(in_buffer, 1.5 / (10 + 300), 1 / 50)
    weights /= weights.sum()
    alpha = 1e-3 * np.cov(old.T, aweights=weights, bias=True).diagonal().mean()
    reference = Ridge(alpha).fit(old, new - old, sample_weight=weights)
    drift = Drift.fit(*map(torch.tensor, (old, new, in_buffer)))
    assert drift.matrix.numpy() == approx(reference.coef_.T + np.eye(5))
    assert drift.offset.numpy() == approx(reference.intercept_)


def test_what_the_drift_leaves_unexplained_is_one_minus_r_squared():
    torch.manual_seed(0)
    old = torch.randn(200, 3).double()
    new = old.square() + 2 * old + 5
    drift = Drift.fit(old, new, no_buffer(200))
    r2 = r2_score(new, drift.apply(old), multioutput="variance_weighted")
    assert 0.2 < drift.unexplained(new) == approx(1 - r2)


def test_statistics_follow_an_affine_drift():
    torch.manual_seed(0)
    labels, matrix = torch.arange(400) % 2, torch.eye(4) + 0.3 * torch.randn(4, 4)
    past, current = torch.randn(400, 4) + 3 * labels[:, None], torch.randn(300, 4)
    drift = Drift.fit(current, current @ matrix + 7, no_buffer(300))
    corrected = ClassStatistics.of(Samples(past, labels, 0 * labels)).corrected_for(drift)
    truth = ClassStatistics.of(Samples(past @ matrix + 7, labels, 0 * labels))
    torch.testing.assert_close(vars(corrected), vars(truth), atol=0.01, rtol=0)


def test_shapes_are_principal_axes_and_the_rest_is_shared():
    samples = two_shaped_classes()
    statistics, rests = ClassStatistics.of(samples, 16), []
    for label, axes in enumerate(statistics.axes.numpy()):
        own = samples.features[samples.labels == label].double().numpy()
        pca = PCA(16, svd_solver="full").fit(own)
        top = pca.components_.T * pca.explained_variance_ @ pca.components_ * 999 / 1000
        assert axes.T @ axes == approx(top, abs=1e-9)
        rests.append(np.cov(own.T, bias=True) - top)
    assert statistics.covariance.numpy() == approx(np.mean(rests, 0), abs=1e-9)


def test_synthetic_features_have_each_class_shape_after_an_affine_drift(monkeypatch):
    monkeypatch.setattr(sampling, "TOTAL_DRAWS", 20_000)
    past, matrix = two_shaped_classes(), torch.eye(24) + 0.2 * torch.randn(24, 24)
    current = torch.randn(500, 24)
    drift = Drift.fit(current, current @ matrix + 7, no_buffer(500))
    statistics = ClassStatistics.of(past, 16).corrected_for(drift)
    drawn = Mixture(statistics, past[past.labels < 0]).sample(torch.Generator())
    for label in (0, 1):
        truth = past.features[past.labels == label] @ matrix + 7
        assert (drawn[label].mean(0) - truth.mean(0)).abs().max() < 0.1
        assert (drawn[label].T.cov() - truth.T.cov()).norm() < 0.05 * truth.T.cov().norm()


@pytest.mark.parametrize(("equal_shares", "share"), [(False, 1 / 4), (True, 1 / 2)])
def test_real_samples_are_moved_towards_the_remembered_mean(equal_shares, share):
    """The Gaussians are points at 0 and 100, so a draw can be told from a real sample."""
    labels = torch.arange(2)
    statistics = ClassStatistics.of(Samples(100.0 * labels[:, None], labels, 0 * labels))
    stored = torch.tensor([7.0, 9.0] * 50 + [108.0] * 300)[:, None]
    labels = (torch.arange(400) >= 100).long()
    mixture = Mixture(statistics, Samples(stored, labels, 0 * labels), equal_shares=equal_shares)
    first, second = mixture.sample(torch.Generator())[:, :, 0]
    # Both means are 8 too high. 100 samples are trusted by a quarter, and 300 by a half.
    assert (first.unique().tolist(), second.unique().tolist()) == ([0, 1, 3], [100, 104])
    assert (first != 0).double().mean() == (second != 100).double().mean() == share
    assert mixture.means().flatten().tolist() == approx([2 * share, 100 + 4 * share])


@pytest.mark.parametrize("equal_shares", [False, True])
def test_no_class_gets_real_samples_unless_all_do(equal_shares):
    labels = torch.arange(2)
    statistics = ClassStatistics.of(Samples(100.0 * labels[:, None], labels, 0 * labels))
    one_class = Samples(torch.tensor([[7.0], [9.0]]), 0 * labels, 0 * labels)
    drawn = Mixture(statistics, one_class, equal_shares=equal_shares).sample(torch.Generator())
    assert drawn.unique().tolist() == [0, 100]


def test_the_sampled_head_is_scikit_learns_logistic_regression():
    torch.manual_seed(0)
    synthetic = 5 * (torch.randn(3, 200, 4) + torch.randn(3, 1, 4)) + 20
    x, y = synthetic.flatten(0, 1).double().numpy(), np.repeat(range(3), 200)
    scale_squared = x.var(0).sum()
    reference = LogisticRegression(C=1 / (1e-5 * 600 * scale_squared), tol=1e-8, max_iter=5000)
    expected = reference.fit(x, y).predict_proba(x)
    weight, bias = fitting.logistic_rows(synthetic.clone())
    assert (torch.tensor(x) @ weight.T + bias).softmax(1).numpy() == approx(expected, abs=5e-3)


def test_the_closed_form_head_is_scikit_learns_discriminant_analysis(monkeypatch):
    monkeypatch.setattr(fitting, "SHRINKAGE", 0)
    torch.manual_seed(0)
    labels = torch.arange(300) % 5
    x = torch.randn(300, 6) @ (torch.eye(6) + 0.2 * torch.randn(6, 6)) + torch.randn(5, 6)[labels]
    samples = Samples(x.double() + 50, labels, 0 * labels)
    weight, bias = fitting.discriminant_rows(Mixture(ClassStatistics.of(samples, 2), samples))
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(samples.features, labels)
    found = (samples.features @ weight.T + bias).softmax(1)
    assert found.numpy() == approx(reference.predict_proba(samples.features), abs=1e-3)
