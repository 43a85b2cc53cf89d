"""What commit 61a177b wrote still opens, and what its docs offered still runs.

The files come from one machine, so values that are computed again may differ by rounding.
"""

import re
import shutil
from importlib import import_module
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import summary
from safetensors import safe_open

import nc_extension as nc

RELEASED = Path(__file__).parent / "released"
COMPLETE = Path("runs/er_nc-digits-cil-buf18-seed1000-6ff0673f")
KILLED = Path("runs/er_nc-digits-til-buf18-seed1000-e2f41119")
LINES = (RELEASED / "commands.txt").read_text().splitlines()
COMMANDS = {COMPLETE: [*LINES[0].split(), "--probe=paper"], KILLED: LINES[1].split()}


@pytest.fixture
def runs(tmp_path):
    """Copy the released runs to where the command would look for them."""
    return shutil.copytree(RELEASED / "runs", tmp_path / "runs")


@pytest.fixture
def drift_on_trust(monkeypatch):
    """These runs have 8 features, whose drift map the release never checked against the buffer."""
    monkeypatch.setattr("nc_extension.classifiers.corrected.WIDE", 0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def values(path):
    """Read metrics.csv by (step, name, task)."""
    table = pd.read_csv(path)
    rows = zip(table.step, table.metric, table.task, table.value, strict=True)
    found = {(step, name, None if task != task else int(task)): v for step, name, task, v in rows}
    assert len(found) == len(table), "a value is logged twice"
    return found


def assert_holds(found, released):
    """Check that the released values are still found. A later release may add others.

    Accuracies and other shares move in steps of one test sample, and a task has about 110.
    """
    assert released
    for key, value in released.items():
        name = key[-2]
        slack = 1e-3
        if re.search("accuracy|forgetting|^lda_", name):
            slack = 3 if re.match("probe|deep", name) else 2
        elif name == "nc4_agreement":
            slack = 0.02
        elif name == "probe_converged":
            slack = 1  # a probe that stops near its limit may fall on either side
        assert found[key] == pytest.approx(value, rel=1e-3, abs=slack, nan_ok=True), key


def test_the_same_command_finds_the_complete_run(runs, cli):
    before = contents(runs)
    result = cli(*COMMANDS[COMPLETE])
    assert (result.status, "already complete" in result.out + result.err) == (0, True)
    assert "stored without the three parts" in result.out
    assert contents(runs) == before


def test_the_same_command_resumes_the_killed_run(runs, cli, drift_on_trust):
    with safe_open(KILLED / "checkpoint.safetensors", "pt") as file:
        assert "learner.optimizer.0.exp_avg" in list(file.keys())
    before = values(KILLED / "metrics.csv")
    result = cli(*COMMANDS[KILLED])
    assert (result.status, "from step 29" in result.out + result.err) == (0, True)
    assert {path.name for path in runs.iterdir()} == {COMPLETE.name, KILLED.name}
    found, released = values(KILLED / "metrics.csv"), values(RELEASED / "resumed.csv")
    assert_holds(found, released)
    kept = [key for key in before if key[0] <= 29]
    np.testing.assert_array_equal([found[key] for key in kept], [before[key] for key in kept])
    results = summary(KILLED)
    assert results["status"] == "complete"
    for readout in ("head", "probe", "corrected"):
        assert results["accuracy"][readout] == [
            pytest.approx([found[20 * (i + 1), f"{readout}_accuracy", j] for j in range(i + 1)])
            for i in range(3)
        ]
    parts = [results[f"forgetting_{part}"] for part in ("features", "competition", "head")]
    assert sum(parts) == pytest.approx(results["shallow_forgetting"])
    sizes = np.bincount(np.load(KILLED / "features.npz")["test_tasks"])
    pooled = [np.average(row, weights=sizes[: len(row)]) for row in results["accuracy"]["head"]]
    assert found[60, "head_pooled_incremental_accuracy", None] == pytest.approx(np.mean(pooled))
    images = np.load(RELEASED / "predictions.npz")["images"]
    assert set(nc.load_model(KILLED).predict_corrected(images, [2] * 40).tolist()) == {4, 5}


@pytest.mark.parametrize("folder", [COMPLETE, KILLED], ids=["afresh", "resumed"])
def test_the_same_command_changes_only_the_corrected_head_and_for_the_better(runs, cli, folder):
    shutil.rmtree(COMPLETE)
    assert cli(*COMMANDS[folder]).status == 0
    found = values(folder / "metrics.csv")
    released = values(RELEASED / ("resumed.csv" if folder == KILLED else folder / "metrics.csv"))
    assert_holds(found, {key: v for key, v in released.items() if "corrected" not in key[1]})
    final = 60, "corrected_accuracy", None
    assert found[final] > released[final] + 1


def test_they_load_as_tables(runs):
    finals, curves = nc.load_runs("runs"), nc.load_metrics("runs")
    final, logged = finals[finals.scenario == "cil"].iloc[0], values(COMPLETE / "metrics.csv")
    assert (final.model, final.buffer_size, final.seed) == ("er_nc", 18, 1000)
    for name in ("head_accuracy", "corrected_accuracy", "deep_forgetting", "nc1_ratio", "snr"):
        assert final[name] == pytest.approx(logged[60, name, None])
    # The spread of a lone pair of classes was logged as 0, and is undefined.
    expected = [np.nan if "cos_std" in k[1] and v < 1e-9 else v for k, v in logged.items()]
    np.testing.assert_allclose(curves[curves.run == final.run].value, expected)


def test_they_are_reported_and_left_as_they_were(runs, cli):
    before = contents(runs)
    result = cli("report", "runs")
    assert result.status == 0, result.err
    assert KILLED.name in result.out  # as left out
    header, row = result.out.splitlines()[:2]
    for depth in ("shallow", "deep"):
        shown = row[: header.index(depth) + len(depth)].split()[-1]  # columns align right
        assert shown == f"{summary(COMPLETE)[f'{depth}_forgetting']:.1f}"
    assert "stored without the three parts" in result.out
    assert f"The corrected head of {COMPLETE.name} is from an earlier release" in result.out
    assert "in the features" not in result.out + (runs / "report" / "index.html").read_text()
    assert len(pd.read_csv(runs / "report" / "summary.csv")) == 1
    assert list((runs / "report").glob("*.png"))
    assert contents(runs).items() > before.items()


def test_the_complete_run_predicts_as_it_did(runs):
    saved, model = np.load(RELEASED / "predictions.npz"), nc.load_model(COMPLETE)
    assert model.class_names == ["8", "2", "6", "5", "9", "0"]
    np.testing.assert_allclose(model.features(saved["images"]), saved["features"], atol=1e-5)
    np.testing.assert_array_equal(model.predict_corrected(saved["images"]), saved["labels"])
    head, features = nc.load_corrected_head(COMPLETE), model.features(saved["images"])
    np.testing.assert_array_equal(head.predict(features), saved["labels"])
    np.testing.assert_allclose(head.probabilities(features), saved["probabilities"], atol=1e-3)


@pytest.mark.parametrize(
    ("file", "step"),
    [
        (COMPLETE / "features-task1.npz", 40),
        (COMPLETE / "features.npz", 60),
        (KILLED / "features-task0.npz", 20),
    ],
    ids=["a middle task", "the last task", "the killed run"],
)
def test_their_features_give_the_values_that_were_logged(file, step):
    logged = {
        (name, task): value
        for (at, name, task), value in values(RELEASED / file.parent / "metrics.csv").items()
        if at == step and not re.search("forgetting|corrected|train_loss", name)
    }
    assert_holds(nc.analyze(RELEASED / file), logged)


def test_its_examples_run_unchanged(tmp_path):
    names, examples = (
        {},
        re.findall(r"```python\n(.*?)```", (RELEASED / "api.md").read_text(), re.S),
    )
    assert len(examples) == 5
    for example in examples:
        exec(example, names)
    assert names["values"]["snr", 0] > 0
    results = names["monitor"].results
    assert results["shallow_forgetting"] > results["deep_forgetting"]
    assert len(names["finals"]) == 1
    assert names["run"].path.parent == tmp_path / "runs"
    predicted = names["trained"].predict_corrected(names["images"])
    right = [names["trained"].class_names[label] == str(i) for i, label in enumerate(predicted)]
    assert sum(right) >= 3


# Each module's names, with the arguments that a caller may have given by position or by keyword.
OFFERED = {
    "nc_extension": {
        "analyze": "",
        "attach": "model head train test run_dir transform",
        "load_runs": "",
        "load_metrics": "",
        "load_model": "run_dir device",
        "load_corrected_head": "run_dir",
    },
    "nc_extension.config": {"resolve": ""},
    "nc_extension.hosts.builtin": {"train": "settings"},
    "nc_extension.cli": {"main": ""},
    "nc_extension.measure.theory": {
        "ood_mean": "initial steps v",
        "ood_variance": "beta steps v",
        "snr_without_replay": "beta steps v",
        "snr_with_replay": "beta steps v pi delta",
    },
    "nc_extension.metrics": {
        **dict.fromkeys(["nc1_within", "nc1_ratio", "nc1_papyan"], "features labels"),
        **dict.fromkeys(["nc2_cos_mean", "nc2_cos_std", "nc2_norm_cv"], "features labels"),
        **dict.fromkeys(["means_rank", "snr", "variance_ratio"], "features labels"),
        **dict.fromkeys(["nc3_distance", "nc3_cos"], "features labels head_weight"),
        **dict.fromkeys(["projection_norm", "inactive_ratio", "nc5_cos"], "features labels means"),
        **dict.fromkeys(["mean_gap", "cov_gap"], "population buffer"),
        "cov_rank": "features",
    },
}


@pytest.mark.parametrize("module", OFFERED)
def test_its_import_paths_and_arguments_stay(module):
    for name, arguments in OFFERED[module].items():
        parameters = list(signature(getattr(import_module(module), name)).parameters)
        assert parameters[: len(arguments.split())] == arguments.split(), name


def test_its_error_and_undefined_types_stay():
    with pytest.raises(nc.InputError) as caught:
        nc.load_model("nowhere")
    assert isinstance(caught.value, ValueError)
    value = nc.analyze(train_features=np.eye(2), train_labels=[0, 1])["nc1_within", None]
    assert isinstance(value, nc.Undefined)
    assert (np.isnan(value), "two samples" in value.reason) == (True, True)
