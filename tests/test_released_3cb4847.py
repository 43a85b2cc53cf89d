"""What commit 3cb4847 wrote still opens, and resumes with the values that it was made with."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import config, summary
from test_released import assert_holds, contents, values
from test_released_8696445 import assert_same_head

import nc_extension as nc
from nc_extension.report.runs.study import Study

RELEASED = Path(__file__).parent / "released" / "3cb4847"
KEEP = Path("runs/er_keep-digits-cil-buf18-seed1000-f0bfb0db")
KEEP_CUT_OFF = Path("runs/er_keep-digits-dil-buf18-seed1000-e6079ed4")
FROZEN = Path("runs/frozen-digits-cil-0pct-seed1000-131c568b")
FROZEN_CUT_OFF = Path("runs/frozen-digits-cil-0pct-seed1000-5e0b692c")
OWN, OWN_CUT_OFF = Path("runs/own-loop-finished"), Path("runs/own-loop-cut-off")
LINES = [line.split() for line in (RELEASED / "commands.txt").read_text().splitlines()]
COMMANDS = dict(zip((KEEP, KEEP_CUT_OFF, FROZEN, FROZEN_CUT_OFF), LINES, strict=True))


@pytest.fixture
def runs(tmp_path, no_pictures):
    return shutil.copytree(RELEASED / "runs", tmp_path / "runs")


def assert_resumed_as_released(folder):
    resumed = RELEASED / "resumed" / folder.name
    assert summary(folder)["status"] == "complete"
    assert_holds(values(folder / "metrics.csv"), values(resumed.with_suffix(".csv")))
    assert_same_head(folder / "corrected_head.safetensors", resumed.with_suffix(".safetensors"))


@pytest.mark.parametrize(("name", "folder"), [("er_keep", KEEP), ("frozen", FROZEN)])
def test_a_finished_run_is_found_and_predicts_as_it_did(runs, cli, name, folder):
    before = contents(runs)
    assert "already complete" in cli(*COMMANDS[folder], "--probe", "paper").err
    saved, model = np.load(RELEASED / "predictions.npz"), nc.load_model(folder)
    features = model.features(saved["images"])
    np.testing.assert_allclose(features, saved[f"{name}_features"], atol=1e-5)
    np.testing.assert_array_equal(model.predict(saved["images"]), saved[f"{name}_labels"])
    probabilities = nc.load_corrected_head(folder).probabilities(features)
    np.testing.assert_allclose(probabilities, saved[f"{name}_probabilities"], atol=1e-3)
    assert contents(runs) == before


def test_the_corrected_head_of_a_users_loop_predicts_as_it_did():
    saved = np.load(RELEASED / "predictions.npz")
    found = nc.load_corrected_head(RELEASED / OWN).probabilities(
        torch.tensor(saved["own_features"])
    )
    np.testing.assert_allclose(found, saved["own_probabilities"], atol=1e-3)


@pytest.mark.parametrize("folder", [KEEP_CUT_OFF, FROZEN_CUT_OFF], ids=["er_keep", "frozen"])
def test_a_cut_off_run_resumes_to_the_releases_results(runs, cli, folder):
    result = cli(*COMMANDS[folder], "--probe", "paper")
    assert (result.status, f"Resuming {folder.name}" in result.err) == (0, True)
    assert_resumed_as_released(folder)


def test_a_users_loop_is_told_the_keyword_that_resumes_it(runs):
    learn = runpy.run_path(str(RELEASED / "loop.py"))["learn"]
    saved, before = shutil.copy(RELEASED / "own-loop-cut-off.pt", "saved.pt"), contents(runs)
    with pytest.raises(nc.InputError, match="probe='paper'"):
        learn(OWN_CUT_OFF, saved)
    assert contents(runs) == before
    assert learn(OWN_CUT_OFF, saved, probe="paper").corrected.n_labels == 6
    assert_resumed_as_released(OWN_CUT_OFF)


def test_an_old_command_makes_a_new_run_that_the_report_keeps_apart(runs, cli):
    before = contents(runs)
    result = cli(*COMMANDS[FROZEN])
    assert (result.status, result.err.count("add --probe paper")) == (0, 1)
    (new,) = set(runs.iterdir()) - {runs / old.name for old in (RELEASED / "runs").iterdir()}
    assert config(new)["settings"]["probe"] == "converged"

    assert cli("report", "runs").status == 0
    assert contents(runs).items() > before.items()
    rows = pd.read_csv(runs / "report" / "summary.csv")
    assert len(rows) == 4  # the three finished runs and the new one, each alone
    finals = nc.load_runs("runs").set_index("run").rename(lambda path: Path(path).name)
    for folder in (KEEP, FROZEN, OWN, new):
        found = finals.loc[folder.name]
        assert found.probe == ("converged" if folder is new else "paper")
        assert found.deep_forgetting == pytest.approx(summary(folder)["deep_forgetting"])


def test_its_corrected_readout_is_not_averaged_with_todays(runs, cli):
    command = [*COMMANDS[FROZEN], "--probe", "paper", "--seed", 1]
    assert cli(*command).status == 0
    frozen = [group for group in Study.load(runs).groups if group["model"] == "frozen"]
    assert sorted(trial.seed for group in frozen for trial in group.trials) == [1, 1000]
    assert len(frozen) == 2
    assert cli("report", "runs").status == 0


def test_its_examples_run_unchanged(no_pictures):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (RELEASED / "api.md").read_text(), re.S):
        exec(example, names)
    assert summary(Path("runs/my-loop"))["status"] == names["run"].summary["status"] == "complete"
