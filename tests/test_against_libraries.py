import numpy as np
import pytest
import torch
from helpers import blobs
from pytest import approx
from sklearn.covariance import ledoit_wolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid

from nc_extension import analyze, metrics
from nc_extension.classifiers import large_probe, logistic
from nc_extension.measure.moments import group_means
from nc_extension.readouts import probes
from nc_extension.readouts.lda import shared_covariance

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def overlapping(seed, **options):
    arrays = blobs(seed, d=4, n=60, stored=9, **options)
    return arrays, *(
        arrays[f"{s}_{part}"] for s in ("train", "test") for part in ("features", "labels")
    )


@pytest.mark.parametrize("seed", range(3))
def test_readouts_equal_scikit_learns(seed):
    arrays, x, y, x_test, y_test = overlapping(seed)
    stored = arrays["observed"]
    nearest = NearestCentroid().fit(x[stored], y[stored])
    models = {
        "probe_accuracy": LogisticRegression(C=100).fit(x, y),
        "lda_population": LinearDiscriminantAnalysis().fit(x, y),
        "lda_population_means": NearestCentroid().fit(x, y),
        "lda_buffer_means": nearest,
        "lda_pseudo_labels": NearestCentroid().fit(x, nearest.predict(x)),
    }
    found = analyze(**arrays, probe="paper")
    for name, model in models.items():
        assert found[name, None] == approx(100 * model.score(x_test, y_test)), name
    head = (x_test @ arrays["head_weight"].T).argmax(1)
    assert found["head_accuracy", None] == approx(100 * (head == y_test).mean())
    assert found["nc4_agreement", None] == approx((head == nearest.predict(x_test)).mean())


def test_the_authors_probe_has_their_penalty_and_continues_past_100_iterations():
    _, x, y, x_test, _ = overlapping(1, n_tasks=8)
    x, x_test = x * [1, 1, 2, 4], x_test * [1, 1, 2, 4]
    reference = LogisticRegression(C=10, max_iter=5000).fit(x, y)
    assert reference.n_iter_[0] > 100
    probe = probes.authors_probe(torch.tensor(x), torch.tensor(y))
    assert probe.converged
    assert probe.scores(torch.tensor(x_test)).numpy() == approx(reference.decision_function(x_test))


def test_til_has_a_probe_for_each_task_and_all_classes_lets_the_future_compete():
    arrays, x, y, x_test, y_test = overlapping(1, n_tasks=8)
    first = arrays["train_tasks"] == 0
    alone = 100 * LogisticRegression(C=100).fit(x[first], y[first]).score(
        x_test[first], y_test[first]
    )
    against_all = 100 * LogisticRegression(C=100).fit(x, y).score(x_test[first], y_test[first])
    early = arrays | {"current_task": 0, "observed": first}
    assert against_all < alone
    assert analyze(**arrays | {"scenario": "til"})["probe_accuracy", 0] == approx(alone)
    assert analyze(**early)["probe_accuracy", 0] == approx(alone)
    assert analyze(**early, probe_classes="all")["probe_accuracy", 0] == approx(against_all)


@pytest.mark.parametrize("n_classes", [2, 9])
@pytest.mark.parametrize(
    ("small", "tolerance"), [(2**20, 1e-4), (0, 5e-3)], ids=["float64", "float32"]
)
def test_converged_probe_finds_scikit_learns_minimum(n_classes, small, tolerance, monkeypatch):
    monkeypatch.setattr(probes, "SMALL_PROBLEM", small)
    _, x, y, _, _ = overlapping(1)
    x, y = x[y < n_classes], y[y < n_classes]
    scaled = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    reference = LogisticRegression(C=100, solver="newton-cg", tol=1e-12).fit(scaled, y)
    probe = probes.converged_probe(torch.tensor(x), torch.tensor(y))
    assert probe.converged
    assert probe.scores(torch.tensor(x)).softmax(1).numpy() == approx(
        reference.predict_proba(scaled), abs=tolerance
    )


def test_only_the_converged_probe_ignores_scale():
    arrays = overlapping(2)[0]
    shrunk = arrays | {key: arrays[key] / 1000 for key in ("train_features", "test_features")}
    accuracy = {
        p: [analyze(**a, probe=p)["probe_accuracy", None] for a in (arrays, shrunk)]
        for p in ("converged", "paper")
    }
    assert accuracy["converged"][0] == accuracy["converged"][1]
    assert accuracy["paper"][0] > accuracy["paper"][1] + 2


def test_a_solver_out_of_iterations_says_so():
    _, x, y, _, _ = overlapping(0)
    inputs = torch.nn.functional.pad(torch.tensor(x), (0, 1), value=1)
    assert not logistic.solve(inputs, torch.tensor(y), 9, 1e-4, max_iter=2).converged


def test_ledoit_wolf():
    arrays = blobs(n=5, d=30)
    x, y = torch.tensor(arrays["train_features"]), torch.tensor(arrays["train_labels"])
    means = group_means(x, y, 9)
    reference, amount = ledoit_wolf((x - means[y]).numpy() * (5 / 4) ** 0.5, assume_centered=True)
    assert 0 < amount < 1
    assert shared_covariance(x, y, means, ledoit_wolf=True).numpy() == approx(reference)


@pytest.mark.parametrize("d", [6, 80])
def test_moments_equal_the_textbook_formulas(d):
    arrays = blobs(d=d)
    x, y = arrays["train_features"][7:], arrays["train_labels"][7:]  # classes of unequal sizes
    centred = np.stack([x[y == c].mean(0) for c in range(9)])
    centred -= centred.mean(0)
    within = np.mean([np.cov(x[y == c].T, bias=True) for c in range(9)], axis=0)
    between = centred.T @ centred / 9
    assert metrics.nc1_papyan(x, y) == approx(np.trace(within @ np.linalg.pinv(between, 1e-10)) / 9)
    assert metrics.nc1_ratio(x, y) == approx(np.trace(within) / np.trace(between))
    assert metrics.cov_gap(x[:20], x[:5]) == approx(
        np.linalg.norm(np.cov(x[:20].T) - np.cov(x[:5].T))
    )


def test_the_large_probe_needs_half_the_steps_on_sparse_features():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(3000) % 15
    noise, means = (torch.randn(n, 64, generator=generator) for n in (3000, 15))
    features = (noise + 0.7 * means[labels] - torch.linspace(0, 3, 64)).relu()
    features = (features - features.mean(0)) / features.var(0).sum().sqrt()
    inputs = torch.nn.functional.pad(features, (0, 1), value=1.0)
    plain, ours = (
        logistic.solve(inputs, labels, 15, 1 / 300_000, method=method)
        for method in (logistic.PLAIN, large_probe.BY_CLASS)
    )
    assert ours.converged and ours.objective == pytest.approx(plain.objective, rel=3e-5)
    assert ours.iterations < plain.iterations / 2
