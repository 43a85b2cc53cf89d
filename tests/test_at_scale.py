"""What large jobs do differently gives the values that small ones give, in bounded memory."""

import copy
import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, metrics, run, summary
from loops import STORED, TEST, TRAIN, net
from pytest import approx
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

import nc_extension as nc
from nc_extension.classifiers import large_probe, logistic, rough_fit, standardised
from nc_extension.config import resolve
from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.hosts.builtin import train
from nc_extension.measure import chunks
from nc_extension.measure.subspace import centred_rank, tolerance
from nc_extension.monitor import monitor, passes
from nc_extension.readouts import probes
from nc_extension.readouts.clustering import k_means
from nc_extension.readouts.pictures import pictures_of

pytestmark = pytest.mark.usefixtures("no_pictures")


class NewTensors(TorchDispatchMode):
    """Notes the shape of every tensor that gets memory of its own."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_alias = any(each.alias_info for each in operation._schema.returns)
        if isinstance(result, torch.Tensor) and not is_alias:
            self.shapes.add(tuple(result.shape))
        return result


def sparse_features(n, d, n_classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(n) % n_classes
    noise, means = (torch.randn(size, d, generator=generator) for size in (n, n_classes))
    return (noise + 0.6 * means[labels] - torch.linspace(0, 2, d)).relu() + 5, labels


@contextmanager
def solutions(monkeypatch):
    found, solve = [], logistic.solve
    with monkeypatch.context() as patched:
        patched.setattr(
            logistic, "solve", lambda *a, **k: found.append(solve(*a, **k)) or found[-1]
        )
        yield found


@pytest.mark.parametrize("held", [2**27, 0], ids=["held", "in each pass"])
@pytest.mark.parametrize("shape", [(17_000, 12, 4), (2000, 16, 20)])
def test_a_large_probe_finds_scikit_learns_minimum(shape, held, monkeypatch):
    monkeypatch.setattr(standardised, "MOST_HELD", held)
    x, y = sparse_features(*shape)
    scaled = ((x - x.mean(0)) / x.var(0, correction=0).sum().sqrt()).double()
    reference = LogisticRegression(C=100, solver="newton-cholesky", tol=1e-10).fit(scaled, y)
    probe = large_probe.fit(x, y, 1 / (100 * len(y)))
    assert probe.converged
    differences = probe.scores(x).softmax(1).numpy() - reference.predict_proba(scaled)
    assert np.abs(differences).mean() < 3e-4


def test_the_rough_fit_closes_most_of_the_gap_and_draws_from_no_global_stream():
    x, y = sparse_features(30_000, 48, 20)
    inputs, penalty = (
        standardised.Standardised(x, torch.float32).held_if_small(),
        1 / (100 * len(y)),
    )
    start, stream = large_probe._discriminant(inputs, y, penalty), torch.get_rng_state()
    rough = rough_fit.improved(start, inputs, y, penalty)
    assert torch.equal(torch.get_rng_state(), stream)
    least = logistic.solve(inputs, y, 20, penalty, method=large_probe.BY_CLASS).objective
    before, after = (logistic.objective_at(p, inputs, y, penalty) - least for p in (start, rough))
    assert 0 < after < before / 3


def test_one_far_outlier_does_not_stop_the_large_probe_early():
    x, y = sparse_features(20_000, 24, 10)
    x[0] *= 3e4
    found, exact = large_probe.fit(x, y, 5e-7), logistic.fit(x, y, 5e-7, torch.float64)
    assert (found.predict(x) == exact.predict(x)).double().mean() > 0.99


def test_an_earlier_probe_is_used_only_if_it_is_close(monkeypatch):
    x, y = sparse_features(3000, 32, 20)
    earlier = large_probe.fit(x, y, 1e-5)
    useless = logistic.Probe(50 * earlier.weight.flip(0), earlier.bias, earlier.labels, True)
    with solutions(monkeypatch) as found:
        for start in (None, earlier, useless):
            large_probe.fit(x[y > 0], y[y > 0], 1e-5, start)
    cold, warm, misled = found
    assert warm.iterations < cold.iterations == misled.iterations
    assert warm.objective == approx(cold.objective, rel=2e-5)


def test_a_resumed_run_starts_its_probe_where_an_unbroken_one_does(monkeypatch):
    monkeypatch.setattr(probes, "SMALL_PROBLEM", 0)
    model = net()

    def measure(folder, tasks):
        options = {"buffer_size": 0, "start_task": tasks[0]}
        with (
            solutions(monkeypatch) as found,
            nc.attach(model, "2", TRAIN, TEST, folder, **options) as own,
        ):
            for _ in tasks:
                own.end_task()
        return found[-1].parameters

    measure("broken", (0, 1))
    starts, fit = [], large_probe.fit
    monkeypatch.setattr(large_probe, "fit", lambda *given: starts.append(given[3]) or fit(*given))
    resumed = measure("broken", (2,))
    assert starts[0].labels.tolist() == [0, 1, 2, 3]
    assert torch.equal(resumed, measure("whole", (0, 1, 2)))


@pytest.mark.parametrize(("changes", "n_fits"), [({"model": "frozen"}, 5), ({"n_iters": 2}, 10)])
def test_no_probe_is_fitted_twice_to_the_same_features(changes, n_fits, monkeypatch, tmp_path):
    monkeypatch.setattr(probes, "SMALL_PROBLEM", 0)
    fits, fit = [], large_probe.fit
    monkeypatch.setattr(large_probe, "fit", lambda *given: fits.append(1) or fit(*given))
    monkeypatch.setattr("nc_extension.monitor.task_end.pictures_of", lambda _: {})
    found = summary(run(tmp_path / "run", **changes))
    assert len(fits) == n_fits and found["refits_converged"] == [True] * 4
    assert n_fits > 5 or found["forgetting_features"] == 0


class Cosine(nn.Linear):
    def forward(self, x):
        return 4 * normalize(x) @ normalize(self.weight).T


class Tempered(nn.Module):
    def forward(self, logits):
        return logits / 3


@pytest.mark.parametrize("kind", ["linear", "spare", "cosine", "tempered"])
def test_logits_that_are_not_held_give_the_same_run(kind, monkeypatch, tmp_path):
    heads = {"spare": nn.Linear(8, 7), "cosine": Cosine(8, 6, bias=False)}
    model = net(head=heads.get(kind))
    model.append(Tempered() if kind == "tempered" else nn.Identity())

    def measure(folder):
        with nc.attach(model, "2", TRAIN, TEST, folder, save_features="final") as own:
            for task in range(3):
                own.end_task([row for row in STORED if TRAIN[2][row] < task])
        return metrics(tmp_path / folder), dict(np.load(f"{folder}/features.npz"))

    expected, expected_file = measure("held")
    monkeypatch.setattr(monitor, "MOST_LOGITS", 0)
    monkeypatch.setattr(monitor, "CHECKED_ROWS", 20)
    monkeypatch.setattr("nc_extension.measure.snapshot.CHUNK", 16)
    found, file = measure("in chunks")
    assert file.get("train_logits", 0) == approx(expected_file.get("train_logits", 0), abs=1e-5)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5, atol=1e-7)


def test_a_frozen_run_holds_no_array_of_samples_by_classes(monkeypatch, tmp_path):
    arrays = blobs(n_tasks=1, per_task=14, n=400, d=9)
    arrays = {
        k: v[:: 1 if k.startswith("train") else 9]
        for k, v in arrays.items()
        if k.endswith(("features", "labels"))
    }
    np.savez("features.npz", **arrays)
    options = {"model": "frozen", "data_path": "features.npz", "n_tasks": 2, "preset": "custom"}
    monkeypatch.setattr(probes, "SMALL_PROBLEM", 0)
    monkeypatch.setattr(probes.large_probe, "NEWTON_CLASSES", 0)
    monkeypatch.setattr(large_probe.curvature, "ROWS", 1000)

    def arrays_of_logits(folder):
        with NewTensors() as made:
            train(resolve(**options, run_dir=folder))
        return {shape for shape in made.shapes if sorted(shape) == [14, 5600]}

    assert arrays_of_logits("held")
    monkeypatch.setattr(monitor, "MOST_LOGITS", 0)
    monkeypatch.setattr(passes, "BATCHES_IN_A_ROUND", 1)
    assert not arrays_of_logits("in chunks")
    pd.testing.assert_frame_equal(*(metrics(tmp_path / name) for name in ("held", "in chunks")))


def test_a_tasks_features_are_freed_as_it_ends(monkeypatch):
    snapshots, read = [], monitor.Monitor.at_task_end

    def noting(*arguments):
        snapshot = read(*arguments)
        snapshots.append(weakref.ref(snapshot.train.features))
        return snapshot

    monkeypatch.setattr(monitor.Monitor, "at_task_end", noting)
    monkeypatch.setattr("nc_extension.monitor.task_end.pictures_of", pictures_of)
    with nc.attach(net(), "2", TRAIN, TEST, "run", buffer_size=0, corrected_head=True) as own:
        gc.disable()
        try:
            for _ in range(3):
                own.end_task()
                assert snapshots[-1]() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_scores_in_chunks(name, monkeypatch):
    x, y = sparse_features(70, 6, 5)
    classifier = (
        nc.RandomProjectionClassifier(6, 40) if name == "ranpac" else CLASSIFIERS[name].make()
    )
    classifier.update(x[y < 3], y[y < 3])
    classifier.update(x[y > 2], y[y > 2])
    x.requires_grad_()
    expected = classifier(x, y // 3)
    monkeypatch.setattr(chunks, "CHUNK", 16)
    with NewTensors() as made:
        found = classifier(x, y // 3)
    assert {shape for shape in made.shapes if len(shape) > 1 and 70 in shape} == {(70, 5)}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(each[:, 0].sum(), x)[0] for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_k_means_ends_where_scikit_learns_does(seed):
    points = sparse_features(3000, 7 + 4 * seed, 8, seed)[0].double() - 5
    centres = points[:8] + 0.01
    reference = KMeans(8, init=centres.numpy(), tol=0, max_iter=99).fit(points.numpy())
    assert k_means(points, centres).tolist() == reference.labels_.tolist()


@pytest.mark.parametrize("seed", range(30))
def test_the_rank_is_that_of_the_singular_values(seed):
    rng = np.random.default_rng(seed)
    n, d, rank = rng.integers(1, 40, 3)
    spectrum = 10.0 ** rng.uniform(-9, 0, rank)
    points = rng.normal(size=(n, rank)) * spectrum @ rng.normal(size=(rank, d)) + seed % 3
    points = torch.tensor(points * 10.0 ** rng.integers(-8, 8)).float()
    centred = points.double() - points.double().mean(0)
    assert centred_rank(points) == np.linalg.matrix_rank(centred.numpy(), tolerance(points))


def test_measuring_a_transformers_model_copies_none_of_its_weights():
    tiny = pytest.importorskip("test_transformers")
    model = tiny.model_of()
    embeddings = tuple(model.resize_token_embeddings(997).weight.shape)
    splits = (
        [
            torch.utils.data.DataLoader(
                [{k: item[k] for k in ("input_ids", "label")} for item in task],
                8,
                collate_fn=tiny.collate,
            )
            for task in split
        ]
        for split in (tiny.TRAIN, tiny.TEST)
    )
    with (
        NewTensors() as made,
        nc.attach(model, None, *splits, "run", buffer_size=0, corrected_head=True) as own,
    ):
        own.end_task(), own.end_task()
    with NewTensors() as control:
        copy.deepcopy(model.get_input_embeddings().weight)
    assert embeddings in control.shapes - made.shapes
