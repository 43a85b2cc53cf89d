"""`CorrectedClassifier(recipe=2)`, against the linear one, SciPy's density and least squares."""

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import multivariate_normal

from nc_extension import CorrectedClassifier, InputError

D, N = 7, 60


@pytest.fixture(autouse=True)
def few_synthetic_features(monkeypatch):
    monkeypatch.setattr("nc_extension.classifiers.sampling.TOTAL_DRAWS", 0)
    monkeypatch.setattr("nc_extension.classifiers.fitting.ITERATIONS", 8)


def tasks(seed=0, n_tasks=3, noise=0.3, stored=0):
    """Yield each task's (features, labels, previous), with two classes of their own shapes."""
    rng = np.random.default_rng(seed)
    shapes, means = rng.normal(size=(2 * n_tasks, D, D)) / 2, 3 * rng.normal(size=(2 * n_tasks, D))
    for task in range(n_tasks):
        labels = np.repeat(np.arange(2 * task + 2), [stored] * (2 * task) + [N, N])
        previous = means[labels] + np.einsum(
            "ni,nij->nj", rng.normal(size=(len(labels), D)), shapes[labels]
        )
        features = previous + noise * rng.normal(size=previous.shape)
        yield torch.tensor(features), torch.tensor(labels), torch.tensor(previous) if task else None


def learned(stream, **options):
    classifier = CorrectedClassifier(**options).double()
    for task in stream:
        classifier.update(*task)
    return classifier


def missed_share(features, previous):
    inputs = np.column_stack([previous, np.ones(len(previous))])
    errors = np.linalg.lstsq(inputs, features.numpy())[1]
    return errors.sum() / len(features) / features.numpy().var(0).sum()


def log_densities(classifier, x):
    axes, shared = classifier.axes.numpy(), classifier.covariance.numpy()
    own = axes.transpose(0, 2, 1) @ axes + shared
    mean = own.mean(0)
    covariances = 0.7 * own + 0.3 * mean + 0.8 * mean.trace() / D * np.eye(D)
    pairs = zip(classifier.means.numpy(), covariances, strict=True)
    return np.column_stack([multivariate_normal(*pair).logpdf(x) for pair in pairs])


def centred(scores):
    return np.asarray(scores) - np.asarray(scores).mean(1, keepdims=True)


@pytest.mark.parametrize(("seed", "rank"), [(0, 0), (1, 3), (2, 16)])
def test_it_adds_half_the_log_density_and_a_bonus_for_what_the_maps_missed(seed, rank):
    stream = list(tasks(seed))
    linear, quadratic = (learned(stream, rank=rank, recipe=recipe) for recipe in (1, 2))
    second, third = (missed_share(features, previous) for features, _, previous in stream[1:])
    missed = np.repeat([second + third, third, 0], 2)
    assert quadratic.missed.numpy() == approx(missed, rel=0.01)

    x = torch.cat([features for features, _, _ in stream])
    expected = linear(x).numpy() + log_densities(linear, x) / 2 + 4 * quadratic.missed.numpy()
    assert centred(quadratic(x)) == approx(centred(expected), abs=1e-6)
    torch.testing.assert_close(quadratic.as_head().probabilities(x), quadratic(x).softmax(1))
    assert quadratic.linear_rows() is None


def test_stored_samples_reduce_the_bonus(monkeypatch):
    stream = list(tasks(noise=0.1, stored=20))
    with_bonus = learned(stream, recipe=2)
    monkeypatch.setattr("nc_extension.classifiers.corrected.BONUS", 0)
    bonus = with_bonus.bias - learned(stream, recipe=2).bias
    assert bonus.max() > 0
    assert bonus.numpy() == approx(4 * 300 / 320 * with_bonus.missed.numpy(), rel=0.01)


def test_it_tells_classes_apart_by_their_shapes_alone():
    labels = torch.arange(2).repeat_interleave(500)
    spreads = torch.tensor([[3, 0.3], [0.3, 3]])[labels]
    x = spreads * torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    linear, quadratic = (learned([(x, labels)], recipe=recipe) for recipe in (1, 2))
    assert (linear(x).argmax(1) == labels).double().mean() < 0.6
    assert (quadratic(x).argmax(1) == labels).double().mean() > 0.8


def test_one_sample_per_class_gives_the_nearest_mean():
    means = 100 + torch.eye(3)
    assert learned([(means, torch.arange(3))], recipe=2)(means).argmax(1).tolist() == [0, 1, 2]


def test_with_one_sample_per_class_no_other_task_is_predicted():
    means, labels = torch.randn(6, 32, generator=torch.Generator().manual_seed(1)), torch.arange(6)
    classifier = learned([(means[:3], labels[:3]), (means[3:], labels[3:])], recipe=2)
    other_tasks = 1 - labels // 3
    assert torch.equal(classifier(means, other_tasks).argmax(1) // 3, other_tasks)


def test_one_that_was_pickled_without_a_recipe_is_linear():
    classifier, x = learned(tasks()), next(tasks())[0]
    expected = classifier(x)
    del classifier.recipe
    assert torch.equal(classifier(x), expected)


def test_a_saved_one_continues_as_it_would_have_and_only_as_its_own_recipe():
    *earlier, last = tasks()
    whole, saved = learned([*earlier, last], recipe=2), learned(earlier, recipe=2).state_dict()
    resumed = CorrectedClassifier(recipe=2)
    resumed.load_state_dict(saved)
    resumed.update(*last)
    assert torch.equal(resumed(last[0]), whole(last[0]))
    with pytest.raises(InputError, match=r"load it into CorrectedClassifier\(recipe=2\)"):
        CorrectedClassifier().load_state_dict(saved)
    with pytest.raises(InputError, match="recipe must be 1 or 2, not '2'"):
        CorrectedClassifier(recipe="2")


def test_a_blend_mixes_the_whole_scores():
    classifier, x = learned(tasks(), recipe=2), next(tasks())[0]
    classifier.drift_error.fill_(0.25)  # halfway through the handover
    weight, bias, before = torch.eye(6, D).double(), torch.arange(6).double(), classifier(x)
    classifier.blend_with(weight, bias, knows_old_classes=True)
    torch.testing.assert_close(classifier(x), (before + x @ weight.T + bias) / 2)
