"""`CorrectedClassifier(recipe=2)`, against the linear one, SciPy's density and least squares."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, same_tensors
from pytest import approx
from scipy.stats import multivariate_normal

from nc_extension import CorrectedClassifier, InputError
from nc_extension.classifiers.corrected import _more_accurate_recipe
from nc_extension.measure.samples import Samples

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
    monkeypatch.setattr("nc_extension.classifiers.quadratic.BONUS", 0)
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
    classifier, x = learned(tasks(), recipe=1), next(tasks())[0]
    expected = classifier(x)
    del classifier.recipe, classifier._given_recipe
    assert torch.equal(classifier(x), expected)


def test_a_saved_one_continues_as_it_would_have_and_only_as_its_own_recipe():
    *earlier, last = tasks()
    whole, saved = learned([*earlier, last], recipe=2), learned(earlier, recipe=2).state_dict()
    resumed = CorrectedClassifier(recipe=2)
    resumed.load_state_dict(saved)
    resumed.update(*last)
    assert torch.equal(resumed(last[0]), whole(last[0]))
    with pytest.raises(InputError, match=r"into CorrectedClassifier\(recipe=2\)"):
        CorrectedClassifier(recipe=1).load_state_dict(saved)
    with pytest.raises(InputError, match="recipe must be 1 or 2, not '2'"):
        CorrectedClassifier(recipe="2")


def test_a_blend_mixes_the_whole_scores():
    classifier, x = learned(tasks(), recipe=2), next(tasks())[0]
    classifier.drift_error.fill_(0.25)  # halfway through the handover
    weight, bias, before = torch.eye(6, D).double(), torch.arange(6).double(), classifier(x)
    classifier.blend_with(weight, bias, knows_old_classes=True)
    torch.testing.assert_close(classifier(x), (before + x @ weight.T + bias) / 2)


def test_many_cells_are_scored_in_parts(monkeypatch):
    classifier, x = learned(tasks(), recipe=2), next(tasks())[0]
    whole = classifier(x)
    monkeypatch.setattr("nc_extension.classifiers.quadratic.CELLS_AT_ONCE", 4)
    torch.testing.assert_close(classifier(x), whole)


def noise_tasks(d, per_class):
    """Return two tasks of two classes. The second has 30 samples a class, and drifts."""
    x = torch.randn(2 * per_class + 60, d, generator=torch.Generator().manual_seed(0))
    first = x[60:], torch.arange(2).repeat(per_class)
    return [first, (x[:60].tanh(), torch.arange(2, 4).repeat(30), x[:60])]


@pytest.mark.parametrize(
    ("d", "per_class", "rank", "recipe"),
    [(7, 50, 16, 1), (8, 50, 16, 2), (31, 5, 16, 2), (32, 9, 16, 1), (32, 10, 4, 2), (8, 50, 0, 1)],
)
def test_the_first_update_chooses_the_recipe_for_good(d, per_class, rank, recipe):
    stream = noise_tasks(d, per_class)
    chosen, given = learned(stream, rank=rank), learned(stream, rank=rank, recipe=recipe)
    assert chosen.recipe == recipe and same_tensors(chosen.state_dict(), given.state_dict())


@pytest.mark.parametrize(("recipe", "d"), [(1, 8), (2, 4)])
def test_a_loaded_state_keeps_its_recipe_where_the_default_would_be_the_other(recipe, d):
    stream = noise_tasks(d, 20)
    whole, saved = learned(stream, recipe=recipe), learned(stream[:1], recipe=recipe).state_dict()
    for loaded in (CorrectedClassifier(), learned(stream)):
        loaded.load_state_dict(saved)
        loaded.update(*stream[1])
        assert loaded.recipe == recipe and same_tensors(loaded.state_dict(), whole.state_dict())


def test_the_choice_stays_open_until_a_task_is_learned():
    classifier, (first, _) = learned(noise_tasks(8, 20)), noise_tasks(8, 20)
    classifier.load_state_dict(CorrectedClassifier(8).state_dict())
    with pytest.raises(InputError, match="has 4 features"):
        classifier.load_state_dict(learned(noise_tasks(4, 20), recipe=2).state_dict())
    assert classifier.recipe is None
    classifier.update(*first)
    assert classifier.recipe == 2


def test_the_default_is_near_the_better_recipe_in_the_benchmarks_table():
    table, losses = pd.read_csv(ROOT / "benchmarks/corrected_recipes.csv"), []
    for row in table.itertuples():
        ids = torch.zeros(row.per_class, dtype=torch.long)
        recipe = _more_accurate_recipe(Samples(torch.zeros(len(ids), row.width), ids, ids), 16)
        losses.append(max(row.recipe_1, row.recipe_2) - getattr(row, f"recipe_{recipe}"))
    assert max(losses) < 2.5 and np.mean(losses) < 0.3
