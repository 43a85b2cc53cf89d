"""The four closed-form classifiers, against plain NumPy and scikit-learn."""

from functools import partial

import numpy as np
import pytest
import reference
import torch
from pytest import approx
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid

import nc_extension as nc
from nc_extension import InputError
from nc_extension.classifiers import ridge_regression
from nc_extension.classifiers.drift import Drift

KINDS = {
    "ncm": nc.NearestMeanClassifier,
    "ridge": nc.RidgeClassifier,
    "ranpac": partial(nc.RandomProjectionClassifier, n_random=90),
    "gaussian": nc.GaussianClassifier,
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def problem(seed=0, d=8, n=25, shared_labels=False, spread=1.0):
    """Three tasks of three overlapping classes of unequal sizes, and some test features."""
    rng = np.random.default_rng(seed)
    means, mixing = 1 + spread * rng.normal(size=(9, d)), rng.normal(size=(9, d, d)) / d**0.5

    def draw(classes):
        noise = np.einsum("ni,nij->nj", rng.normal(size=(len(classes), d)), mixing[classes])
        return means[classes] + noise

    tasks = []
    for task in range(3):
        classes = rng.permutation(np.repeat(3 * task + np.arange(3), rng.integers(n, 2 * n, 3)))
        tasks.append((draw(classes), classes % 3 if shared_labels else classes))
    return tasks, draw(np.arange(9).repeat(20))


def learn(classifier, tasks, dtype=torch.float64):
    for task, (features, labels) in enumerate(tasks):
        ids = torch.full((len(labels),), task)
        classifier.update(torch.tensor(features, dtype=dtype), torch.tensor(labels), tasks=ids)
    return classifier


def last_order(tasks):
    generator = torch.Generator().manual_seed(len(tasks) - 1)
    return torch.randperm(len(tasks[-1][1]), generator=generator).numpy()


@pytest.mark.parametrize("shared_labels", [False, True])
@pytest.mark.parametrize(("seed", "d", "n"), [(0, 8, 25), (1, 3, 60), (2, 70, 6), (3, 30, 10)])
@pytest.mark.parametrize("name", KINDS)
def test_the_scores_are_the_references(name, seed, d, n, shared_labels):
    tasks, x = problem(seed, d, n, shared_labels)
    classifier = learn(KINDS[name](d).double(), tasks)
    more = [last_order(tasks)] if name in ("ridge", "ranpac") else []
    more += [classifier.projection.T.numpy()] if name == "ranpac" else []
    expected = getattr(reference, f"{name}_scores")(tasks, x, *more)
    assert classifier(torch.tensor(x)).numpy() == approx(expected, abs=1e-6)

    in_float32 = learn(KINDS[name](d), tasks, torch.float32)(torch.tensor(x).float())
    assert in_float32.dtype == torch.float32
    assert (in_float32.argmax(1).numpy() == expected.argmax(1)).mean() >= 0.99


def test_against_scikit_learn():
    tasks, x = problem()
    features, labels = (np.concatenate(parts) for parts in zip(*tasks, strict=True))
    cosines = cosine_similarity(x, NearestCentroid().fit(features, labels).centroids_)
    assert learn(nc.NearestMeanClassifier(), tasks)(torch.tensor(x)).numpy() == approx(
        cosines, abs=1e-6
    )
    ridge = learn(nc.RidgeClassifier(), tasks)
    theirs = Ridge(float(ridge.penalty), fit_intercept=False).fit(features, np.eye(9)[labels])
    assert ridge(torch.tensor(x)).numpy() == approx(theirs.predict(x))


@pytest.mark.parametrize("d", [20, 200])  # fewer features than rows, and more
def test_the_penalty_is_the_one_of_seventeen_solves(d):
    chosen = []
    for scale in (0.01, 1, 100):
        (features, labels), *_ = problem(d=d, n=15, spread=0.2)[0]
        task = [(scale * features, labels)]
        chosen.append(float(learn(nc.RidgeClassifier(), task).penalty))
        assert chosen[-1] == approx(reference.ridge_penalty(*task[0], last_order(task)))
    assert chosen == approx([1e-4 * chosen[1], chosen[1], 1e4 * chosen[1]])


def test_the_gram_matrix_over_several_blocks(monkeypatch):
    monkeypatch.setattr(ridge_regression, "BLOCK", 4)
    rows = torch.randn(7, 11, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(ridge_regression.gram_matrix(rows), rows.T @ rows, atol=1e-6)


def test_a_penalty_that_rounding_has_made_too_small_is_raised():
    gram, sums = torch.tensor([[-0.5]]), torch.tensor([[2.0]])
    assert ridge_regression.ridge_weights(gram, sums, 0.01) == (approx(4), approx(1))


def test_the_projection_is_standard_normal_fixed_and_may_be_given():
    tasks, x = problem()
    assert nc.RandomProjectionClassifier()._n_random == 10_000
    first = learn(nc.RandomProjectionClassifier(8, 500), tasks[:1]).projection
    drawn = learn(nc.RandomProjectionClassifier(8, 500), tasks)
    assert torch.equal(first, drawn.projection)
    assert (float(first.mean()), float(first.std())) == approx((0, 1), abs=0.05)
    given = learn(nc.RandomProjectionClassifier(projection=first.T), tasks)
    assert torch.equal(given(torch.tensor(x)), drawn(torch.tensor(x)))
    with pytest.raises(InputError, match=r"give \(9, n_random\)"):
        nc.RandomProjectionClassifier(9, projection=first.T)


ROTATION = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q.double()
DRIFTS = {
    "scaled rotation": lambda x: 3 * x @ ROTATION,
    "shift": lambda x: x + torch.linspace(-6, 6, 8),
    "stretch": lambda x: x * torch.logspace(-0.3, 0.3, 8),
    "shear": lambda x: x + 0.7 * x.roll(1, 1) * torch.arange(8).remainder(2),
    "permutation and shift": lambda x: x.roll(1, 1) + torch.linspace(-3, 3, 8),
}


def learn_with_drift(classifier, tasks, drift):
    """Let the features drift once more before each task but the first, and tell the classifier."""
    for task, arrays in enumerate(tasks):
        (features, labels), previous = map(torch.tensor, arrays), None
        for _ in range(task):
            previous, features = features, drift(features)
        classifier.update(features, labels, previous)
    return classifier


@pytest.mark.parametrize("drift", DRIFTS.values(), ids=DRIFTS)
@pytest.mark.parametrize("name", KINDS)
def test_drift_is_followed_over_three_tasks(name, drift):
    """The predictions are those of a classifier that saw every task under one network."""
    tasks, x = problem(spread=2, n=100)
    x, last = torch.tensor(x), [(drift(drift(torch.tensor(own))).numpy(), y) for own, y in tasks]
    if name == "ranpac":  # it maps the features back to the first network's
        expected = learn(KINDS[name](), tasks)(x).argmax(1)
    else:
        expected = learn(KINDS[name](), last)(drift(drift(x))).argmax(1)
    found = learn_with_drift(KINDS[name](), tasks, drift)(drift(drift(x))).argmax(1)
    least = 0.85 if name == "gaussian" else 0.98  # on unit vectors, the drift is not affine
    assert (found == expected).double().mean() > least


@pytest.mark.parametrize("drift", DRIFTS.values(), ids=DRIFTS)
@pytest.mark.parametrize(("name", "held"), [("ncm", "means"), ("ridge", "gram"), ("ridge", "sums")])
def test_the_sums_follow_an_affine_drift(name, held, drift):
    tasks, _ = problem(n=100)
    last = [(drift(drift(torch.tensor(own))).numpy(), y) for own, y in tasks]
    found = getattr(learn_with_drift(KINDS[name](), tasks, drift), held)
    expected = getattr(learn(KINDS[name](), last), held)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_half_of_what_the_drift_map_misses_widens_a_covariance():
    old, noise = torch.randn(2, 5000, 2, generator=torch.Generator().manual_seed(0)).double()
    drift = Drift.fit(old, old + 2 * noise, torch.zeros(5000, dtype=torch.bool))
    widened = drift.apply_to_covariance(torch.eye(2).double())
    assert widened.numpy() == approx((1 + 4 / 2) * np.eye(2), abs=0.2)


def test_the_gaussians_turn_with_the_features():
    tasks, _ = problem(n=100)
    last = [(own @ (ROTATION @ ROTATION).numpy(), y) for own, y in tasks]
    found = learn_with_drift(nc.GaussianClassifier(), tasks, DRIFTS["scaled rotation"])
    expected = learn(nc.GaussianClassifier(), last)
    for held in ("means", "covariances", "whitening"):
        error = getattr(found, held) - getattr(expected, held)
        assert error.norm() < 0.05 * getattr(expected, held).norm(), held


@pytest.mark.parametrize("name", [*KINDS, "corrected"])
def test_a_small_buffer_weighs_little_in_the_drift_map(name, monkeypatch):
    """The task's samples move by 1, and as many stored ones by 5."""
    monkeypatch.setattr("nc_extension.classifiers.sampling.TOTAL_DRAWS", 0)
    fit, maps = Drift.fit, []
    monkeypatch.setattr(Drift, "fit", lambda *given: maps.append(given[2]) or fit(*given))
    points = torch.randn(30, 2, generator=torch.Generator().manual_seed(0)).double()
    classifier, labels = KINDS.get(name, nc.CorrectedClassifier)(), torch.arange(60) // 30
    classifier.update(points, labels[:30])
    previous = points.repeat(2, 1)
    features = previous + torch.tensor([5, 1])[labels, None]
    classifier.update(features, labels, previous)
    assert [is_stored.tolist() for is_stored in maps] == [(labels == 0).tolist()]
    weight = 1.5 * 30 / (30 + 300)
    shift = fit(previous, features, labels == 0).offset
    assert shift.tolist() == approx([(1 + 5 * weight) / (1 + weight)] * 2)


@pytest.mark.parametrize("kind", [nc.NearestMeanClassifier, nc.RidgeClassifier])
def test_a_shift_moves_the_sums_exactly(kind):
    tasks, _ = problem()
    features, labels = map(torch.tensor, tasks[1])
    corrected = learn(kind().double(), tasks[:1])
    corrected.update(features + 5, labels, features)
    shifted = learn(kind().double(), [(own + 5, y) for own, y in tasks[:2]])
    for name, value in shifted.state_dict().items():
        assert torch.allclose(corrected.state_dict()[name], value, atol=1e-6), name


@each_kind
def test_stored_samples_and_unchanged_features_change_nothing(kind):
    tasks, x = problem()
    plain, replayed = learn(kind(), tasks[:2]), learn(kind(), tasks[:1])
    features, labels = (
        torch.tensor(np.concatenate([old[:9], new])) for old, new in zip(*tasks[:2], strict=True)
    )
    replayed.update(features, labels, features.clone())
    assert torch.equal(plain(torch.tensor(x)), replayed(torch.tensor(x)))


@each_kind
@pytest.mark.parametrize("n_features", [None, 8])
def test_a_saved_state_loads_into_a_new_one_and_continues(kind, n_features):
    tasks, x = problem()
    original, loaded = learn(kind(8), tasks[:2]), kind(n_features)
    torch.save(original.state_dict(), "state.pt")
    loaded.load_state_dict(torch.load("state.pt"))
    held = {name: value.clone() for name, value in original.state_dict().items()}
    snapshot = original.state_dict()
    for classifier in (original, loaded):
        assert torch.equal(classifier(torch.tensor(x)), learn(kind(8), tasks[:2])(torch.tensor(x)))
        features, labels = map(torch.tensor, tasks[2])
        classifier.update(features + 1, labels, features)
    assert torch.equal(original(torch.tensor(x)), loaded(torch.tensor(x)))
    assert all(torch.equal(snapshot[name], held[name]) for name in held)
    with pytest.raises(InputError, match="has 8 features and this one 5"):
        kind(5).load_state_dict(held)


@each_kind
def test_labels_with_gaps_and_one_tasks_classes(kind):
    classifier, corners = kind(4), 3 * torch.eye(4)
    classifier.update(corners[:2].repeat(10, 1), torch.tensor([7, 2]).repeat(10))
    classifier.update(corners[2:].repeat(10, 1), torch.tensor([0, 5]).repeat(10))
    assert classifier(corners).shape == (4, 8)
    assert classifier(corners).argmax(1).tolist() == [7, 2, 0, 5]
    assert set(classifier(corners, torch.ones(4, dtype=int)).argmax(1).tolist()) == {0, 5}


@each_kind
def test_lone_samples_and_dead_features_give_finite_scores(kind):
    classifier, rows = kind(), torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 0]])
    for label in range(3):
        classifier.update(rows[label : label + 1], torch.tensor([label]))
    assert classifier(rows).isfinite().all()
    assert classifier(rows[:2]).argmax(1).tolist() == [0, 1]


@each_kind
def test_it_leaves_the_global_stream_alone_and_passes_gradients(kind):
    tasks, x = problem()
    state, classifier = torch.get_rng_state(), kind()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        learn(classifier, tasks, torch.float32)
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    assert torch.equal(state, torch.get_rng_state()) and not list(classifier.parameters())
    assert torch.equal(classifier(x), learn(kind(), tasks, torch.float32)(x))
    classifier(x).sum().backward()
    assert x.grad.abs().sum() > 0


@each_kind
def test_bad_input_is_refused_and_loses_nothing(kind):
    with pytest.raises(InputError, match="call update first"):
        kind(2)(torch.ones(1, 2))
    classifier = kind(2)
    classifier.update(torch.eye(2), torch.arange(2))
    before = classifier(torch.eye(2))
    for arguments, cause in [
        ((torch.eye(3), torch.arange(2, 5)), r"give \(n, 2\)"),
        ((torch.eye(2) / 0, torch.arange(2, 4)), "NaN or infinite"),
        ((torch.eye(2), torch.arange(2)), "all learned before"),
        ((torch.eye(2), torch.arange(2, 4), torch.ones(1, 2)), "previous has 1 rows"),
    ]:
        with pytest.raises(InputError, match=cause):
            classifier.update(*arguments)
    assert torch.equal(classifier(torch.eye(2)), before)


def test_far_fewer_samples_than_random_features_in_float32():
    """G is then singular, and a λ below its rounding would give noise."""
    tasks, x = problem(n=4, spread=3)
    exact = learn(nc.RandomProjectionClassifier(n_random=800).double(), tasks)(torch.tensor(x))
    rounded = learn(nc.RandomProjectionClassifier(n_random=800), tasks)(torch.tensor(x))
    assert (rounded.argmax(1) == exact.argmax(1)).double().mean() > 0.98
