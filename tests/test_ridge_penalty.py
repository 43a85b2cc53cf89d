"""The penalty of ridge regression, where a task is too small to choose it."""

from functools import partial

import numpy as np
import pytest
import reference
import torch
from helpers import run, summary, use_classifier
from pytest import approx

import nc_extension as nc

KINDS = {
    "ridge": nc.RidgeClassifier,
    "ranpac": partial(nc.RandomProjectionClassifier, n_random=200),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
D = 200


def draw(classes, n, seed=0, spread=1.0):
    """Return n samples of each class. All share a large mean, as features after a ReLU do."""
    means = 2 + spread * torch.randn(40, D, generator=torch.Generator().manual_seed(99))
    labels = torch.tensor(classes).repeat(n)
    generator = torch.Generator().manual_seed(100 * seed + classes[0])
    return means[labels] + 0.5 * torch.randn(len(labels), D, generator=generator), labels


def accuracy(classifier, features, labels):
    return 100 * float((classifier(features).argmax(1) == labels).double().mean())


@each_kind
@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_tasks_of_few_samples_a_class_keep_the_large_tasks_penalty(kind, n):
    classifier = kind()
    classifier.update(*draw(range(10), 100))
    first = float(classifier.penalty)
    for start in (10, 15):
        resumed = kind()
        resumed.load_state_dict(classifier.state_dict())
        classifier = resumed
        classifier.update(*draw(range(start, start + 5), n))
        assert float(classifier.penalty) == first
    assert accuracy(classifier, *draw(range(20), 10, seed=1)) > 60


@each_kind
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("first", [1, 5])
def test_one_sample_a_class_from_the_first_task_on(kind, scale, first):
    classifier = kind()
    for classes in (range(first), range(first, 10), range(10, 20)):
        features, labels = draw(classes, 1, spread=0.5)
        classifier.update(scale * features, labels)
    features, labels = draw(range(20), 10, seed=1, spread=0.5)
    assert accuracy(classifier, scale * features, labels) > 75


@each_kind
def test_a_large_task_chooses_again_after_a_tiny_one(kind):
    classifier, (features, labels) = kind(), draw(range(2, 12), 100)
    classifier.update(*draw(range(2), 1))
    classifier.update(features, labels)
    assert np.log10(float(classifier.penalty)) % 1 == approx(0)
    assert accuracy(classifier, *draw(range(2, 12), 10, seed=1)) == 100


@pytest.mark.parametrize(("name", "power"), [("ridge", 2), ("ranpac", 0)])
@pytest.mark.parametrize("scale", [0.1, 100])
def test_a_kept_penalty_follows_the_scale_of_what_is_summed(name, power, scale):
    """The projection of `ranpac` undoes a drift, so its sums keep their scale."""
    classifier, (features, labels) = KINDS[name](), draw(range(10), 20)
    classifier.update(features[:, :8], labels)
    first, (features, labels) = float(classifier.penalty), draw(range(10, 40), 2)
    classifier.update(scale * features[:, :8], labels, features[:, :8])
    assert float(classifier.penalty) == approx(scale**power * first, rel=0.05)


def test_small_tasks_that_add_up_to_as_many_samples_as_features():
    """Each task alone is fitted best with no penalty, which would fit the noise of them all."""
    classifier = nc.RidgeClassifier()
    for start in range(0, 20, 2):
        classifier.update(*draw(range(start, start + 2), 10, spread=0.3))
    assert accuracy(classifier, *draw(range(20), 10, seed=1, spread=0.3)) > 95


def test_a_small_task_whose_own_classes_cannot_be_told_apart():
    """Its samples share no direction, so it is fitted best by predicting 0 for everything."""
    classifier, (features, labels) = nc.RidgeClassifier(), draw(range(10), 100)
    classifier.update(features, labels)
    classifier.update(torch.eye(D)[:12] - 1 / D, torch.tensor([10, 11]).repeat(6))
    assert classifier.penalty < 1000


def test_the_readouts_and_the_classifier_of_a_run(tmp_path, monkeypatch):
    use_classifier(monkeypatch, "ranpac", KINDS["ranpac"])
    parts = [draw(range(4), 100), draw(range(4, 12), 1)]
    arrays = (*map(torch.cat, zip(*parts, strict=True)), *draw(range(12), 10, seed=1))
    names = ("train_features", "train_labels", "test_features", "test_labels")
    np.savez("f.npz", **dict(zip(names, arrays, strict=True)))
    options = {"preset": None, "n_tasks": 3, "class_order": "natural", "data_path": "f.npz"}
    folder = run(tmp_path / "run", model="frozen", classifier="ridge", readouts="ranpac", **options)
    pooled = summary(folder)["pooled"]
    assert min(pooled["head"][-1], pooled["ranpac"][-1]) > 60


@pytest.mark.parametrize("scale", [1e-7, 1])
def test_a_task_of_the_published_protocols_size_always_gets_ranpacs_penalty(scale):
    classifier, (features, labels) = nc.RidgeClassifier(), draw(range(2), 500)
    features = scale * features[:, :20].double()
    classifier.update(features, labels)
    order = torch.randperm(1000, generator=torch.Generator().manual_seed(0)).numpy()
    assert classifier.penalty == approx(
        reference.ridge_penalty(features.numpy(), labels.numpy(), order)
    )


@each_kind
def test_ranpacs_rule_may_be_chosen_and_a_state_need_not_name_a_rule(kind):
    chosen, loaded, unnamed = kind(always_search=True), kind(), kind()
    chosen.update(*draw(range(10), 20))
    loaded.load_state_dict(chosen.state_dict())
    unnamed.load_state_dict({k: v for k, v in chosen.state_dict().items() if k != "always_search"})
    first = float(chosen.penalty)
    for classifier in (chosen, loaded, unnamed):
        classifier.update(*draw(range(10, 15), 1))
    assert (chosen.penalty, loaded.penalty, unnamed.penalty) == (1e8, 1e8, first)
