"""Every metric, overall and for each task, against the naive formulas in reference.py."""

import csv
import json
import re
from itertools import pairwise

import numpy as np
import pytest
import reference
import torch
from helpers import BETWEEN_STEPS
from safetensors.numpy import load_file

import nc_extension as nc
from nc_extension import metrics
from nc_extension.config import resolve
from nc_extension.hosts import builtin

SCENARIOS = ["cil", "til", "dil"]


def gaussians(scenario, seed=0, classes=(3, 3, 3), d=12, sizes=(20, 21), stored=(4, 5), **keys):
    """Return a features file of overlapping classes with different covariances, in shuffled rows.

    `classes` holds each task's number of classes. A class's number of samples is drawn from the
    range `sizes`, and its number of stored samples from the range `stored`.
    """
    rng = np.random.default_rng(seed)
    tasks = np.repeat(np.arange(len(classes)), classes)
    labels = np.arange(len(tasks)) % (classes[0] if scenario == "dil" else len(tasks))
    means = 1 + rng.normal(size=(len(tasks), d)) * 2 / d**0.5
    mixing = (rng.normal(size=(d, d)) + rng.normal(size=(len(tasks), d, d)) / 2) / d**0.5
    arrays = {"scenario": scenario} | keys
    for split, bounds in (("test", (20, 40)), ("train", sizes)):
        cells = rng.permutation(np.repeat(np.arange(len(tasks)), rng.integers(*bounds, len(tasks))))
        noise = np.einsum("ni,nij->nj", rng.normal(size=(len(cells), d)), mixing[cells])
        arrays[f"{split}_features"] = means[cells] + noise
        arrays[f"{split}_labels"], arrays[f"{split}_tasks"] = labels[cells], tasks[cells]
    current = keys.get("current_task", tasks[-1])
    arrays["observed"] = tasks[cells] == current
    for cell in np.flatnonzero(tasks < current):
        arrays["observed"][np.flatnonzero(cells == cell)[: rng.integers(*stored)]] = True
    rows = labels.max() + 1
    arrays["head_weight"] = means[:rows] - 1 + rng.normal(size=(rows, d)) / d**0.5
    arrays["head_bias"] = rng.normal(size=rows)
    return arrays


def assert_same(found, expected, tolerance=1e-7):
    tested_elsewhere = re.compile(f"learning|debias|{BETWEEN_STEPS}")
    found = {
        key: v for key, v in found.items() if key in expected or not tested_elsewhere.match(key[0])
    }
    assert found.keys() == expected.keys()
    wrong = {
        key: (found[key], value)
        for key, value in expected.items()
        if found[key] != pytest.approx(value, rel=tolerance, abs=tolerance, nan_ok=True)
    }
    assert not wrong, "\n".join(f"{key}: {a} is not {b}" for key, (a, b) in wrong.items())


def logged(folder):
    """Read metrics.csv, by step and then by (name, task)."""
    steps = {}
    for row in csv.DictReader((folder / "metrics.csv").read_text().splitlines()):
        key = row["metric"], int(row["task"]) if row["task"] else None
        steps.setdefault(int(row["step"]), {})[key] = float(row["value"])
    return steps


CASES = {
    "plain": {},
    "unequal classes": {"sizes": (6, 50), "stored": (2, 7)},
    "fewer dimensions than classes": {"classes": (4, 4, 4), "d": 2},
    "more dimensions than samples": {"d": 40, "sizes": (8, 14)},
    "no buffer": {"stored": (0, 1)},
    "one stored sample": {"stored": (1, 2)},
    "some classes not stored": {"stored": (0, 3)},
    "everything stored": {"stored": (99, 100)},
    "classes of one sample": {"sizes": (1, 4), "stored": (1, 3)},
    "two classes per task": {"classes": (2, 2, 2)},
    "the first task": {"current_task": 0},
    "future tasks": {"classes": (3, 3, 3, 3, 3), "current_task": 2},
    "a probe on all classes": {"current_task": 1, "probe_classes": "all"},
    "the paper's probe": {"probe": "paper"},
    "the authors' probe": {"probe": "authors"},
}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("case", CASES)
def test_analyze(scenario, case):
    arrays = gaussians(scenario, **CASES[case])
    assert_same(nc.analyze(**arrays), reference.analyze(arrays))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("seed", range(1, 5))
def test_analyze_on_random_cases(scenario, seed):
    rng = np.random.default_rng(seed)
    classes = rng.integers(2, 5, size=rng.integers(2, 5))
    arrays = gaussians(
        scenario,
        seed,
        classes=np.full_like(classes, classes[0]) if scenario == "dil" else classes,
        d=rng.integers(2, 20),
        sizes=(5, 30),
        stored=(rng.integers(2), rng.integers(3, 9)),
        current_task=rng.integers(1, len(classes)),
    )
    assert_same(nc.analyze(**arrays), reference.analyze(arrays))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_run_logs_the_reference_values_of_its_own_features(scenario, tmp_path):
    settings = {"preset": "digits", "n_tasks": 3, "n_classes": 6, "buffer_size": 18}
    settings |= {"n_iters": 15, "bottleneck_dim": 8, "nc_every": 0, "device": "cpu", "threads": 1}
    settings |= {"corrected_head": True, "save_features": "all", "scenario": scenario}
    settings |= {"readouts": "probe_all,probe_authors,knn"}
    folder = builtin.train(resolve(**settings, run_dir="run")).path
    files = [*(f"features-task{task}.npz" for task in range(2)), "features.npz"]
    matrices = {name: [] for name in ("head", "probe", "corrected", "knn")}
    matrices |= {"probe_all": [], "probe_authors": []}
    pooled = {readout: [] for readout in matrices}
    cases = [reference.Case(dict(np.load(folder / file))) for file in files]
    for task, file in enumerate(files):
        arrays, found = dict(np.load(folder / file)), logged(folder)[15 * (task + 1)]
        del arrays["test_predictions"]  # so that the run's own predictions are checked too
        expected = reference.analyze(arrays)
        corrected = [found["corrected_accuracy", j] for j in range(task + 1)]
        if task == 2:
            head, tasks = nc.load_corrected_head(folder), torch.tensor(arrays["test_tasks"])
            labels = head.predict(torch.tensor(arrays["test_features"]), tasks).numpy()
            right = labels == arrays["test_labels"]
            corrected = [100 * right[arrays["test_tasks"] == j].mean() for j in range(3)]
        expected |= {("corrected_accuracy", j): value for j, value in enumerate(corrected)}
        expected["corrected_accuracy", None] = np.mean(corrected)
        probes = (reference.probe_all_accuracy, reference.probe_authors_accuracy)
        for classifier in (reference.knn_accuracy, *probes):
            each = {
                (classifier.__name__, j): reference.accuracy(cases[task], j, classifier)
                for j in range(task + 1)
            }
            expected |= each | {(classifier.__name__, None): np.mean([*each.values()])}
        expected |= {("cka", j): value for j, value in reference.cka(cases[: task + 1]).items()}
        for readout in matrices:
            depth = {"head": "shallow", "probe": "deep"}.get(readout, readout)
            matrices[readout].append([expected[f"{readout}_accuracy", j] for j in range(task + 1)])
            for j, drop in reference.forgetting(matrices[readout]).items():
                expected[f"{depth}_forgetting", j] = drop
            for j, drop in reference.peak_forgetting(matrices[readout]).items():
                expected[f"{readout}_peak_forgetting", j] = drop
            incremental = reference.incremental_accuracy(matrices[readout])
            expected[f"{readout}_incremental_accuracy", None] = incremental
            by_sample = [matrices[readout][-1][j] for j in arrays["test_tasks"]]
            pooled[readout].append(np.mean(by_sample))
            expected[f"{readout}_pooled_accuracy", None] = pooled[readout][-1]
            expected[f"{readout}_pooled_incremental_accuracy", None] = np.mean(pooled[readout])
        if task == 2:
            expected |= reference.forgetting_parts(cases)
        del found["train_loss", None], found["probe_all_converged", None]
        expected["probe_authors_converged", None] = 1
        assert_same(found, expected)
    summary = json.loads((folder / "summary.json").read_text())
    for readout, matrix in matrices.items():
        assert np.concatenate(summary["accuracy"][readout]) == pytest.approx(np.concatenate(matrix))
    for name in ("shallow_forgetting", "deep_forgetting", "corrected_forgetting"):
        assert summary[name] == pytest.approx(expected[name, None])
    saved = load_file(folder / "checkpoint.safetensors")
    means, covariance, shapes = reference.corrected_statistics(cases)
    axes, slack = saved["corrected.axes"], 1e-4 * shapes.max()
    np.testing.assert_allclose(saved["corrected.means"], means, atol=1e-5)
    np.testing.assert_allclose(saved["corrected.covariance"], covariance, atol=slack)
    np.testing.assert_allclose(axes.mT @ axes, shapes, atol=slack)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_values_during_training(scenario, tmp_path):
    """The features are set by hand, so those of every step are known."""
    arrays, torch_rng = gaussians(scenario), torch.Generator().manual_seed(0)
    train, test = (
        [torch.tensor(arrays[f"{split}_{key}"]) for key in ("features", "labels", "tasks")]
        for split in ("train", "test")
    )
    train[0], test[0] = train[0].float(), test[0].float()
    model = torch.nn.Sequential(
        torch.nn.Linear(12, 7, bias=False), torch.nn.Linear(7, len(arrays["head_weight"]))
    )
    settings = {"scenario": scenario, "nc_every": 2, "track_population": True}
    expected = {}
    with nc.attach(model, "1", tuple(train), tuple(test), "run", **settings) as monitor:
        for task in range(3):
            buffer = np.flatnonzero(arrays["observed"] & (arrays["train_tasks"] < task))
            for step in range(4 * task + 1, 4 * task + 5):
                for parameter in model.parameters():
                    torch.nn.init.normal_(parameter, generator=torch_rng)
                monitor.step(buffer)
                if step % 4 == 2:
                    now = arrays | {
                        "train_features": model[0](train[0]).detach().numpy(),
                        "test_features": model[0](test[0]).detach().numpy(),
                        "head_weight": model[1].weight.detach().numpy(),
                        "head_bias": model[1].bias.detach().numpy(),
                        "observed": arrays["observed"] | (arrays["train_tasks"] == task),
                        "current_task": task,
                    }
                    expected[step] = reference.during_training(now) | reference.of_any_task(now)
            monitor.end_task(buffer)
    found = logged(tmp_path / "run")
    assert list(found) == [2, 4, 6, 8, 10, 12]
    for step, values in expected.items():
        assert_same(found[step], values, tolerance=1e-4)  # float32 features, in other batches


def test_train_loss_is_the_mean_since_it_was_last_logged(monkeypatch):
    losses, backward = [], torch.Tensor.backward

    def note(loss, *args, **kwargs):
        losses.append(loss.item())
        backward(loss, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "backward", note)
    settings = {"preset": "digits", "n_tasks": 2, "n_iters": 120, "batch_size": 4, "lr": 0.01}
    folder = builtin.train(resolve(**settings, measure=False, device="cpu", threads=1)).path
    found = {step: values["train_loss", None] for step, values in logged(folder).items()}
    spans = pairwise([0, 100, 120, 200, 240])
    assert found == pytest.approx({end: np.mean(losses[start:end]) for start, end in spans})


def test_the_metrics_as_functions():
    arrays = gaussians("cil", classes=(4, 3), sizes=(6, 30), current_task=0)
    case = reference.Case(arrays)
    own, others = case.cells([0]), case.cells([1])
    x, y = case.x[case.t == 0], case.y[case.t == 0]
    given = {
        "nc1_within nc1_ratio nc1_papyan nc2_cos_mean nc2_cos_std nc2_norm_cv": (own, []),
        "means_rank snr variance_ratio": (own, []),
        "nc3_distance nc3_cos": (own, [case.weight[:4]]),
        "projection_norm inactive_ratio nc5_cos": (others, [np.array([c.mean for c in others])]),
    }
    for names, (classes, more) in given.items():
        for name in names.split():
            expected = getattr(reference, name)(case, classes)
            assert getattr(metrics, name)(x, y, *more) == pytest.approx(expected), name
    case = reference.Case(gaussians("cil"))
    cell = case.cells([0])[0]
    population, buffer = cell.samples, case.stored(cell).samples
    assert metrics.mean_gap(population, buffer) == pytest.approx(reference.mean_gap(case, [cell]))
    assert metrics.cov_gap(population, buffer) == pytest.approx(reference.cov_gap(case, [cell]))
    assert metrics.cov_rank(buffer) == reference.cov_rank_observed(case, [cell]) == 3
