"""What commit 8696445 wrote still opens and resumes, and its examples still run."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, summary
from safetensors.torch import load_file
from test_released import assert_holds, contents, values

import nc_extension as nc

RELEASED = Path(__file__).parent / "released" / "8696445"
FINISHED = Path("runs/er_keep-digits-cil-buf18-seed1000-b04c4890")
INTERRUPTED = Path("runs/er_keep-digits-dil-buf18-seed1000-a13620ff")
INTERRUPTED_READOUT = Path("runs/er_nc-digits-cil-buf18-seed1000-0a9e9444")
INTERRUPTED_NARROW = Path("runs/er_keep-digits-cil-buf18-seed1000-ed3758b3")
TYPED = [line.split() for line in (RELEASED / "commands.txt").read_text().splitlines()]
LINES = [[*w, "--probe=paper", *(["--recipe=1"] if "er_keep" in w else [])] for w in TYPED]
COMMANDS = dict(
    zip((FINISHED, INTERRUPTED, INTERRUPTED_READOUT, INTERRUPTED_NARROW), LINES, strict=True)
)


@pytest.fixture
def runs(tmp_path, no_pictures):
    return shutil.copytree(RELEASED / "runs", tmp_path / "runs")


def assert_same_head(found, released):
    """Compare the rows by direction, since another processor's rounding moves the fit a little."""
    rows = [load_file(path)["head.weight"] for path in (found, released)]
    assert torch.cosine_similarity(*rows).min() > 0.999


def test_the_finished_run_is_found_predicts_and_is_reported(runs, cli):
    before = contents(runs)
    assert "already complete" in cli(*COMMANDS[FINISHED]).err
    saved, model = np.load(RELEASED / "predictions.npz"), nc.load_model(FINISHED)
    features = model.features(saved["images"])
    np.testing.assert_allclose(features, saved["features"], atol=1e-5)
    np.testing.assert_array_equal(model.predict(saved["images"]), saved["labels"])
    probabilities = nc.load_corrected_head(FINISHED).probabilities(features)
    np.testing.assert_allclose(probabilities, saved["probabilities"], atol=1e-3)
    final = values(FINISHED / "metrics.csv")[60, "head_accuracy", None]
    assert nc.analyze(FINISHED / "features.npz")["head_accuracy", None] == pytest.approx(final)
    assert contents(runs) == before

    assert cli(*COMMANDS[FINISHED], "--seed", 1).status == 0
    result = cli("report", "runs")
    assert (result.status, "earlier release, which" in result.out) == (0, False)
    assert "1 1000" in (runs / "report" / "summary.csv").read_text()  # one group of two seeds


def test_the_same_command_begins_as_the_stored_run_did(cli):
    """Mostly early steps are compared, since another processor's rounding grows in training."""
    assert cli(*COMMANDS[FINISHED]).status == 0
    stored = values(RELEASED / FINISHED / "metrics.csv")
    early = {key: value for key, value in stored.items() if key[0] in (10, 30)}
    early[60, "head_accuracy", None] = stored[60, "head_accuracy", None]
    assert_holds(values(FINISHED / "metrics.csv"), early)


def test_the_same_command_gives_what_the_releases_code_gives_on_this_machine(cli, tmp_path):
    release = tmp_path / "release"
    archive = ["git", "-C", ROOT, "archive", "8696445", "nc_extension", "-o", f"{release}.tar"]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip("needs the repository's history, back to commit 8696445")
    shutil.unpack_archive(f"{release}.tar", release)
    subprocess.run([sys.executable, "-m", "nc_extension", *TYPED[0]], cwd=release, check=True)

    assert cli(*COMMANDS[FINISHED]).status == 0
    assert_holds(values(FINISHED / "metrics.csv"), values(release / FINISHED / "metrics.csv"))
    head = FINISHED / "corrected_head.safetensors"
    assert_same_head(head, release / head)


@pytest.mark.parametrize(
    "folder", [INTERRUPTED, INTERRUPTED_READOUT], ids=["er_keep", "corrected_head"]
)
def test_an_interrupted_run_resumes_to_the_releases_results(runs, cli, folder):
    result = cli(*COMMANDS[folder])
    assert (result.status, "from step 32" in result.err) == (0, True)
    resumed = RELEASED / "resumed" / folder.name
    found, released = values(folder / "metrics.csv"), values(resumed.with_suffix(".csv"))
    if folder == INTERRUPTED:  # in DIL, NC3 was of the mean of rows that are no linear head
        of_mean_rows = [key for key in released if key[0] in (40, 60) and "nc3" in key[1]]
        assert np.isnan([found[key] for key in of_mean_rows]).all()
        released = {key: value for key, value in released.items() if key not in of_mean_rows}
    assert_holds(found, released)
    assert_same_head(folder / "corrected_head.safetensors", resumed.with_suffix(".safetensors"))


def test_an_ablated_run_with_narrow_features_resumes(runs, cli):
    result = cli(*COMMANDS[INTERRUPTED_NARROW])
    assert (result.status, "from step 32" in result.err) == (0, True)
    assert summary(INTERRUPTED_NARROW)["status"] == "complete"
    images = np.load(RELEASED / "predictions.npz")["images"]
    assert nc.load_model(INTERRUPTED_NARROW).features(images).shape == (40, 2)


def test_its_examples_run_unchanged(no_pictures):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (RELEASED / "api.md").read_text(), re.S):
        exec(example, names)
    assert summary(Path("saved/mine"))["status"] == names["run"].summary["status"] == "complete"
    assert names["run"].settings.corrected_head
