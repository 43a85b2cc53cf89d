"""The three parts of forgetting, the pooled accuracies and task confusion, as runs record them."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
from helpers import config, metrics, quick, run, same_run, summary
from planted import planted
from pytest import approx
from torch import nn

import nc_extension as nc
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.measure.confusion import task_confusion
from nc_extension.measure.matrices import pooled_accuracy
from nc_extension.measure.parts import PARTS, forgetting_parts
from nc_extension.measure.values import Undefined
from nc_extension.readouts import probes

SCENARIOS = ["cil", "til", "dil"]
FEATURES, COMPETITION, HEAD = PARTS.values()
SHORT = {"n_classes": 6, "n_tasks": 3, "n_iters": 10, "nc_every": 0}


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    """Skip TensorBoard's pictures, which take most of the time."""
    monkeypatch.setattr("nc_extension.store.board.Board.pictures", lambda *_: None)
    monkeypatch.setattr("nc_extension.store.board.Board.diagnose", lambda *_: None)


def final(folder):
    """Return the values after the last task, by (name, task)."""
    rows = metrics(folder).query("step == step.max()")
    tasks = [None if math.isnan(task) else int(task) for task in rows.task]
    return dict(zip(zip(rows.metric, tasks, strict=True), rows.value, strict=True))


@pytest.mark.parametrize("probe", ["paper", "converged"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_parts_equal_the_reference_and_add_up(scenario, probe):
    classes = (3, 3, 3, 3) if scenario == "dil" else (5, 2, 3, 2)
    files = planted(scenario, classes, spread=2, noise=1, bias=1, scrambled=0.5)
    found = final(nc.analyze_tasks(files, "run", probe=probe).path)
    cases = [reference.Case(arrays | {"probe": probe}) for arrays in files]
    expected = reference.forgetting_parts(cases)
    assert {key: value for key, value in found.items() if key[0] in PARTS.values()} == approx(
        expected
    )
    assert expected[FEATURES, None] > 5
    assert (expected[COMPETITION, None] == 0) == (scenario == "til")
    for task in (None, 0, 1, 2):
        features, competition, head = (found[name, task] for name in PARTS.values())
        assert features + competition == approx(found["deep_forgetting", task])
        assert features + competition + head == approx(found["shallow_forgetting", task])


@pytest.mark.parametrize("probe", ["paper", "converged"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_frozen_network_has_a_feature_part_of_exactly_0(tmp_path, scenario, probe):
    options = SHORT | {"lr": 0, "bottleneck_dim": 4, "scenario": scenario, "probe": probe}
    found = final(run(tmp_path / "run", **options))
    assert [found[FEATURES, task] for task in (None, 0, 1)] == [0, 0, 0]
    assert found[COMPETITION, None] == found["deep_forgetting", None]
    assert (found[COMPETITION, None] > 1) == (scenario != "til")


def test_attach_gives_the_parts_once_the_last_task_has_ended():
    last = planted(spread=2)[-1]
    train, test = (
        (torch.tensor(x).float(), labels, tasks)
        for x, labels, tasks in (
            [last[f"{split}_{key}"] for key in ("features", "labels", "tasks")]
            for split in ("train", "test")
        )
    )
    with nc.attach(nn.Sequential(nn.Linear(9, 9)), "0", train, test, "run") as monitor:
        returned = [monitor.end_task() for _ in range(3)]
    assert [(FEATURES, None) in values for values in returned] == [False, False, True]
    row = nc.load_runs("run").iloc[0]
    for name in PARTS.values():
        assert monitor.results[name] == returned[-1][name, None] == approx(row[name])
    assert (row[FEATURES], row[COMPETITION] > 5) == (0, True)


@pytest.mark.parametrize("seed", range(20))
def test_parts_that_are_defined_add_up_whatever_is_missing(seed):
    rng = np.random.default_rng(seed)
    n_tasks = rng.integers(2, 6)

    def accuracies(count):
        return np.where(rng.random(count) < 0.1, np.nan, rng.uniform(0, 100, count)).tolist()

    head, probe = ([accuracies(i + 1) for i in range(n_tasks)] for _ in range(2))
    refitted = dict(enumerate(rng.uniform(0, 100, n_tasks - 1)))
    parts = forgetting_parts(head, probe, refitted)
    assert all(isinstance(value, Undefined) for value in parts.values() if math.isnan(value))
    drops = [[m[j][j] - m[-1][j] for j in range(n_tasks - 1)] for m in (head, probe)]
    shallow, deep = (reference.mean(d for d in each if not math.isnan(d)) for each in drops)
    assert parts[FEATURES, None] + parts[COMPETITION, None] == approx(deep, nan_ok=True)
    same_tasks = (np.isnan(drops[0]) == np.isnan(drops[1])).all()
    total = sum(parts[name, None] for name in PARTS.values())
    assert total == approx(shallow if same_tasks else np.nan, nan_ok=True)


@pytest.mark.parametrize(
    ("options", "undefined", "reason"),
    [
        ({"probe_classes": "all"}, [FEATURES, COMPETITION, HEAD], "probe on seen classes"),
        ({"n_tasks": 1}, [FEATURES, COMPETITION, HEAD], "no past task"),
        ({"n_classes": 3}, [HEAD], "the same past tasks"),  # the first task has one class
    ],
)
def test_an_undefined_part_has_its_reason(tmp_path, options, undefined, reason):
    settings = SHORT | options
    found = summary(run(tmp_path / "run", **settings))
    assert [name for name in PARTS.values() if found[name] is None] == undefined
    assert all(reason in found["undefined"][name] for name in undefined)


def test_files_without_a_head_still_split_deep_forgetting():
    files = [{k: v for k, v in f.items() if not k.startswith("head")} for f in planted(noise=4)]
    found = nc.analyze_tasks(files, "run").summary
    assert found[FEATURES] + found[COMPETITION] == approx(found["deep_forgetting"])
    assert (found[HEAD], found["pooled"]["head"]) == (None, [None] * 3)
    assert "confusion_head" not in np.load("run/pictures-task2.npz")


def test_the_closing_summary_prints_the_parts_and_last_and_avg(cli, tmp_path):
    words = [f"--{name}={value}" for name, value in SHORT.items()]
    output = cli("train", "--preset=digits", "--run_dir=run", *words).out
    cells = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    found = final(tmp_path / "run")
    for part, name in PARTS.items():
        assert float(cells[part][0]) == approx(found[name, None], abs=0.051)
    for row, name in (("Last", "pooled_accuracy"), ("Avg", "pooled_incremental_accuracy")):
        assert cells[row] == [f"{found[f'{r}_{name}', None]:.1f}" for r in ("head", "probe")]


def test_a_kill_just_after_the_last_checkpoint_keeps_the_parts(tmp_path, monkeypatch):
    whole = run(tmp_path / "whole", **SHORT)
    save = LocatedFolder.save_summary

    def die(folder, status, results, **more):
        if results.parts:
            raise KeyboardInterrupt
        save(folder, status, results, **more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocatedFolder, "save_summary", die)
        run(tmp_path / "broken", **SHORT)
    assert FEATURES not in summary(tmp_path / "broken")
    broken = run(tmp_path / "broken", **SHORT)
    assert same_run(whole, broken) and summary(broken) == summary(whole)


def test_a_summary_that_disagrees_on_a_part_is_damaged(tmp_path):
    folder = run(tmp_path / "run", **SHORT)
    (folder / "summary.json").write_text(json.dumps(summary(folder) | {FEATURES: 77}))
    with pytest.raises(nc.InputError, match="disagree on forgetting_features"):
        _ = LocatedFolder(quick(run_dir=str(folder), **SHORT)).complete


def test_a_refit_that_runs_out_of_iterations_is_recorded_and_said(cli, monkeypatch, capsys):
    fit, verdicts = probes.converged_probe, iter([True, True, True, False, True])
    monkeypatch.setattr(
        probes, "converged_probe", lambda *a: replace(fit(*a), converged=next(verdicts))
    )
    files = planted()
    files[-1] = files[-1] | {"train_features": 1.01 * files[-1]["train_features"]}
    found = nc.analyze_tasks(files, "run").summary
    assert (found["probe_converged"], found["refits_converged"]) == ([True] * 3, [True, False])
    assert capsys.readouterr().err.count("ran out of iterations") == 1
    assert "ran out of iterations in 1 of 1 runs" in cli("report", "run").out


def test_pooled_accuracy_weighs_a_large_first_task_by_its_samples():
    files = planted(classes=(6, 2, 2), spread=2, bias=3)
    folder = nc.analyze_tasks(files, "run").path
    found, cases = final(folder), [reference.Case(arrays) for arrays in files]
    for readout in ("head", "probe"):
        classifier = getattr(reference, f"{readout}_accuracy")
        expected = [reference.pooled_accuracy(case, classifier) for case in cases]
        assert found[f"{readout}_pooled_accuracy", None] == approx(expected[-1])
        assert found[f"{readout}_pooled_incremental_accuracy", None] == approx(np.mean(expected))
    assert found["head_pooled_accuracy", None] < found["head_accuracy", None] - 3
    assert config(folder)["classes_per_task"] == [6, 2, 2]


def test_a_task_without_test_data_adds_nothing_to_the_pool():
    assert pooled_accuracy([Undefined("no test data"), 40.0], [0, 5]) == 40
    assert pooled_accuracy([Undefined("one class"), 40.0], [5, 5]).reason == "one class"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_task_confusion_equals_the_reference_even_with_an_unknown_buffer(scenario):
    files = planted(scenario, (3, 3, 3) if scenario == "dil" else (4, 2, 3), spread=2, bias=2)
    case = reference.Case(files[-1])
    for arrays in files:
        arrays |= {"observed": None, "observed_unknown": "it is not given"}
    path = nc.analyze_tasks(files, "run").path / "pictures-task2.npz"
    assert path.exists() == (scenario == "cil")
    for readout in ("head", "probe") if scenario == "cil" else ():
        expected = reference.task_confusion(case, getattr(reference, f"{readout}_accuracy"))
        np.testing.assert_allclose(np.load(path)[f"confusion_{readout}"], expected, atol=1e-6)


def test_a_prediction_of_no_seen_class_counts_for_no_task():
    owners = torch.tensor([[False, True, False], [True, False, False]])
    found = task_confusion(torch.tensor([-1, 2, 0, 1]), torch.tensor([0, 0, 0, 0]), owners)
    np.testing.assert_array_equal(found, [[0.25, 0.25], [np.nan, np.nan]])
