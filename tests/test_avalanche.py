"""The plugin in real Avalanche strategies, on digits. test_toolboxes.py has Replay on CIFAR-100."""

import pytest
import torch
from helpers import summary
from pytest import approx
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from nc_extension import InputError, load_runs
from nc_extension.report.runs.study import Study

pytest.importorskip("avalanche", reason="needs the extra `avalanche`")
from avalanche import models, training
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import EvaluationPlugin

from nc_extension.integrations.avalanche import ForgettingPlugin

pytestmark = pytest.mark.usefixtures("no_pictures")


def digits(**options):
    def part(rows):
        x, y = (torch.tensor(values[rows]) for values in load_digits(n_class=6, return_X_y=True))
        dataset = TensorDataset(x.float() / 16, y)
        dataset.targets = y.tolist()
        return dataset

    return nc_benchmark(part(slice(600)), part(slice(600, None)), 3, seed=0, **options)


def learn(benchmark, kind, model, folder="run", calls=1, **options):
    strategy = getattr(training, kind)(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=16,
        train_epochs=3,
        eval_mb_size=64,
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
        **options,
    )
    strategy.plugins.append(ForgettingPlugin(benchmark, folder, nc_every=20))
    for experience in benchmark.train_stream:
        for _ in range(calls):
            strategy.train(experience)
    return [100 * value for value in strategy.eval(benchmark.test_stream).values()]


@pytest.mark.parametrize(
    ("kind", "options", "mean_gap"),
    [
        ("Naive", {}, "holds no sample"),
        ("Cumulative", {}, 0),
        ("AGEM", {"patterns_per_exp": 10}, "unknown"),
    ],
)
def test_what_a_strategy_replays_is_found_or_unknown(tmp_path, kind, options, mean_gap):
    torch.manual_seed(0)
    own = learn(digits(task_labels=False), kind, models.SimpleMLP(6, 64, 32), **options)
    results, run = summary(tmp_path / "run"), load_runs("run").iloc[0]
    assert results["accuracy"]["head"][-1] == approx(own) and run.model == kind
    assert run.mean_gap == 0 if mean_gap == 0 else mean_gap in results["undefined"]["mean_gap"]


@pytest.mark.parametrize("from_zero", [True, False])
def test_a_head_for_each_task(tmp_path, from_zero):
    torch.manual_seed(0)
    benchmark = digits(task_labels=True, class_ids_from_zero_in_each_exp=from_zero)
    own = learn(benchmark, "Naive", models.MTSimpleMLP(64, 32))
    assert summary(tmp_path / "run")["accuracy"]["head"][-1] == approx(own)
    assert load_runs("run").scenario[0] == "til"


def test_an_experience_may_be_trained_twice(tmp_path):
    torch.manual_seed(0)
    model = models.SimpleMLP(6, 64, 32)
    own = learn(digits(task_labels=False), "Replay", model, calls=2, mem_size=12)
    assert summary(tmp_path / "run")["accuracy"]["head"][-1] == approx(own)
    assert load_runs("run").status[0] == "complete"


def test_other_hyperparameters_are_another_method_and_another_seed_is_not(tmp_path):
    for seed, strength in enumerate([1, 1, 5]):
        torch.manual_seed(seed)
        model = models.SimpleMLP(6, 64, 32)
        learn(
            digits(task_labels=False), "LwF", model, f"runs/{seed}", alpha=strength, temperature=2
        )
    assert sorted(len(group.trials) for group in Study.load(tmp_path / "runs").groups) == [1, 2]


def test_training_outlives_an_error_in_measuring(tmp_path, monkeypatch):
    monkeypatch.setattr("nc_extension.monitor.recorder.Recorder._log", lambda *_: 1 / 0)
    assert len(learn(digits(task_labels=False), "Naive", models.SimpleMLP(6, 64, 32))) == 3
    assert summary(tmp_path / "run")["error"] == "division by zero"


def test_experiences_out_of_order_are_refused():
    benchmark, model = digits(task_labels=False), models.SimpleMLP(6, 64, 32)
    strategy = training.Naive(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    strategy.plugins.append(ForgettingPlugin(benchmark, "run"))
    with pytest.raises(InputError, match="task 1 is being trained, but task 0 comes next"):
        strategy.train(benchmark.train_stream[1])
