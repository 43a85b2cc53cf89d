"""The debiased head, the initial probe, and what the report makes of them."""

import copy
import itertools

import loops
import numpy as np
import pytest
import torch
from helpers import run, same_tensors
from loops import LABELS, TASKS, TEST, TRAIN
from planted import planted
from pytest import approx
from sklearn.linear_model import LogisticRegression
from torch import nn

import nc_extension as nc
from nc_extension.readouts.debiasing import best_offsets
from nc_extension.report.findings.diagnosis import Diagnosis
from nc_extension.report.findings.sentences import rankings
from nc_extension.report.runs.study import Study

pytestmark = pytest.mark.usefixtures("no_pictures")


def last_values(files, folder="run"):
    rows = nc.load_metrics(nc.analyze_tasks(files, folder).path)
    return rows[rows.trained_task == len(files) - 1]


def overall(rows, metric):
    return rows[(rows.metric == metric) & rows.task.isna()].value.item()


@pytest.mark.parametrize("seed", range(5))
def test_for_two_tasks_no_offset_is_better_than_the_one_that_is_found(seed):
    rng = torch.Generator().manual_seed(seed)
    tasks = torch.randint(2, (60,), generator=rng)
    logits = (3 * torch.randn(60, 2, generator=rng) + 2 * torch.eye(2)[tasks]).round().double()
    logits[:, 1] += 5 * seed

    def hits(offsets):
        return int(((logits + offsets).argmax(1) == tasks).sum())

    best = max(hits(torch.tensor([0, shift + 0.5])) for shift in range(-60, 60))
    assert hits(best_offsets(logits, tasks, torch.ones(60))) >= best


def test_a_planted_bias_is_removed_by_offsets_that_give_the_logged_accuracy():
    fair, files = last_values(planted(spread=2), "fair"), planted(spread=2, bias=30)
    rows, last = last_values(files), files[-1]
    assert overall(rows, "head_accuracy") < 35
    assert overall(rows, "debiased_accuracy") == approx(overall(fair, "head_accuracy"), abs=3)
    offsets = rows[rows.metric == "debiasing_offset"].value.to_numpy()
    assert offsets == approx([10, 10, -20], abs=1)
    logits = last["test_features"] @ last["head_weight"].T + last["head_bias"] + offsets.repeat(3)
    hits = logits.argmax(1) == last["test_labels"]
    assert overall(rows, "debiased_accuracy") == approx(100 * hits.mean())


def test_the_offsets_never_see_the_test_data():
    files = planted(spread=2, bias=3)
    other = [*files[:-1], files[-1] | {"test_features": -files[-1]["test_features"]}]
    offsets = [
        last_values(own, name).query("metric == 'debiasing_offset'").value.tolist()
        for name, own in (("a", files), ("b", other))
    ]
    assert offsets[0] == offsets[1]


def test_offsets_are_undefined_where_they_have_no_meaning_or_no_logits():
    own = [file | {"test_predictions": file["test_labels"]} for file in planted(spread=1)]
    for name, files, reason in (("til", planted("til"), "only in CIL"), ("own", own, "logits")):
        assert reason in nc.analyze_tasks(files, name).summary["undefined"]["debiased_accuracy"]


def test_offsets_are_added_to_the_models_own_logits():
    class Biased(nn.Linear):
        def forward(self, features):
            return super().forward(features) + 50.0 * (torch.arange(6) >= 4)

    fair = loops.plain()
    biased = nn.Sequential(*fair[:-1], Biased(8, 6))
    biased[-1].load_state_dict(fair[-1].state_dict())
    before, after = loops.measured(fair), loops.measured(biased)
    assert after["head_accuracy", None] < 34
    assert after["debiased_accuracy", None] == approx(before["head_accuracy", None], abs=4)


def fresh(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 6))


def learn(model, monitor, *, lr=0.05, body_lr=0.05, replay=True):
    groups = [{"params": model[0].parameters(), "lr": body_lr}, {"params": model[-1].parameters()}]
    optimizer = torch.optim.Adam(groups, lr)
    for task in range(3):
        rows = task >= TASKS if replay else task == TASKS
        for _ in range(60):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(TRAIN[0][rows]), LABELS[rows]).backward()
            optimizer.step()
        values = monitor.end_task(rows & (task > TASKS))
    return values


def test_the_initial_probe_is_scikit_learns_on_the_untrained_features():
    model = fresh()
    with torch.no_grad():
        train, test = (model[:-1](split[0]).double().numpy() for split in (TRAIN, TEST))
    centre = train.mean(0)
    scale = np.sqrt(((train - centre) ** 2).sum(1).mean())
    probe = LogisticRegression(C=100, tol=1e-10, max_iter=10_000)
    probe.fit((train - centre) / scale, LABELS)
    with nc.attach(model, None, TRAIN, TEST, "run") as monitor:
        values = learn(model, monitor)
    expected = 100 * probe.score((test - centre) / scale, LABELS)
    assert values["initial_probe_accuracy", None] == approx(expected)
    assert abs(values["probe_accuracy", None] - expected) > 3


def test_a_run_that_is_measured_from_its_checkpoints_has_no_initial_probe():
    states = [copy.deepcopy(loops.fitted(fresh(seed)).state_dict()) for seed in range(3)]
    for opened_at, weights in enumerate((fresh(9).state_dict(), *states[::2])):
        model = fresh()
        model.load_state_dict(weights)
        with nc.attach(model, None, TRAIN, TEST, f"run{opened_at}") as monitor:
            for state in states:
                model.load_state_dict(state)
                values = monitor.end_task()
        assert "not seen to be trained" in values["initial_probe_accuracy", None].reason


class CentredOnFirstBatch(nn.Linear):
    is_set = False

    def forward(self, inputs):
        if not self.is_set:
            self.bias.data, self.is_set = -(inputs @ self.weight.T).mean(0).detach(), True
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(lambda: nn.LazyLinear(3), "lazy"), (lambda: CentredOnFirstBatch(5, 3), "first batch")],
)
def test_a_model_that_sets_itself_up_trains_as_it_would_unmeasured(layer, reason):
    trained = []
    for measure in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(layer(), nn.Tanh(), nn.Linear(3, 6))
        with nc.attach(model, "2", TRAIN, TEST, f"run-{measure}", measure=measure) as monitor:
            trained.append((learn(model, monitor), model.state_dict()))
    assert reason in trained[0][0]["initial_probe_accuracy", None].reason
    assert same_tensors(trained[0][1], trained[1][1])


def test_a_head_that_comes_later_is_not_confused_with_another_layer(capsys):
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Identity())
    with nc.attach(model, None, TRAIN, TEST, "found") as monitor:
        model[3] = nn.Sequential(nn.Tanh(), nn.Linear(6, 6))
        assert "not the later one" in learn(model, monitor)["initial_probe_accuracy", None].reason

    model = nn.Sequential(*fresh()[:-1], None)
    with nc.attach(model, "2", TRAIN, TEST, "headless") as monitor:
        model[2] = nn.Linear(3, 6)
        values = learn(model, monitor)
    assert "could not be read before" in values["initial_probe_accuracy", None].reason
    assert not capsys.readouterr().err


def test_features_that_are_never_trained_have_their_final_probe_as_the_initial_one(tmp_path):
    for name, given in (("a", {"freeze_after": 0}), ("b", {"model": "frozen", "n_iters": None})):
        final = nc.load_runs(run(tmp_path / name, n_tasks=2, **given))
        assert final.initial_probe_accuracy.item() == final.probe_accuracy.item() > 80


LITTLE, NO_BETTER = "It learns little", "hardly better than at the start"


@pytest.mark.parametrize(
    ("rates", "told"),
    [
        ({}, set()),
        ({"body_lr": 0}, {NO_BETTER}),
        ({"lr": 1e-4, "body_lr": 1e-5}, {LITTLE, NO_BETTER}),
    ],
    ids=["a sound method", "untrained features", "hardly any training"],
)
def test_planted_methods_are_told_what_they_did_not_learn(tmp_path, rates, told):
    for seed in (1, 2):
        model = fresh(seed)
        with nc.attach(model, None, TRAIN, TEST, f"runs/{seed}", seed=seed) as monitor:
            learn(model, monitor, **rates)
    sentence = Diagnosis.of(Study.load(tmp_path).groups[0]).sentence
    assert {words for words in (LITTLE, NO_BETTER) if words in sentence} == told


def test_a_method_that_forgets_less_by_learning_less_is_told_so(tmp_path):
    learned, forgot = {}, {}
    for (name, lr), seed in itertools.product({"eager": 0.05, "timid": 0.003}.items(), (1, 2)):
        model = fresh(seed)
        with nc.attach(model, None, TRAIN, TEST, f"{name}{seed}", name=name, seed=seed) as monitor:
            learn(model, monitor, lr=lr, body_lr=lr, replay=False)
        (first,), (_, second), _ = monitor.results["accuracy"]["head"]
        learned.setdefault(name, []).append((first + second) / 2)
        forgot.setdefault(name, []).append(monitor.results["shallow_forgetting"])
    less, unlearned = (np.subtract(x["eager"], x["timid"]).mean() for x in (forgot, learned))
    (sentence,) = rankings(Study.load(tmp_path), [])
    assert f"timid forgets {less:.1f} ± " in sentence
    assert f"but it had learned the past tasks {unlearned:.1f} ± " in sentence
