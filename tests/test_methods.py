"""Adding a method, and a method's own settings."""

import re
import shutil

import pandas as pd
import pytest
from helpers import MAIN, ROOT, config, flags, quick, run, same_run, same_tensors, summary, weights
from safetensors.torch import load_file

from nc_extension import InputError, load_runs
from nc_extension.config import Settings
from nc_extension.config.identity import identity
from nc_extension.config.models import method_fields
from nc_extension.sweep.plan import parse_grid, plan

# Runs a command with the package in `argv[1]`, and kills it after the step in `argv[2]`.
WITH_COPY = """
import os, runpy, signal, sys

_, package, last_step, *sys.argv = sys.argv
sys.path.insert(0, package)
from nc_extension.methods.trainer import Trainer

take_step = Trainer.take_step


def mortal_step(trainer):
    if trainer.recorder.steps == int(last_step):
        os.kill(os.getpid(), signal.SIGKILL)
    take_step(trainer)


Trainer.take_step = mortal_step
start = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
start(sys.argv[0], run_name="__main__")
"""
SHORT = {"n_classes": 6, "n_tasks": 3, "n_iters": 10, "nc_every": 0}


@pytest.fixture
def extended(launch, tmp_path):
    """Launch with a copy of the package, to which the manual's example method has been added."""
    package = shutil.copytree(ROOT / "nc_extension", tmp_path / "copy" / "nc_extension")
    manual = (ROOT / "docs" / "development.md").read_text()
    (source,) = re.findall(r'```python\n("""`er_anchor`.*?)```', manual, re.S)
    (package / "methods" / "er_anchor.py").write_text(source)
    registry = package / "config" / "models.py"
    registry.write_text(registry.read_text().replace('"er_keep")', '"er_keep", "er_anchor")'))
    (tmp_path / "with_copy.py").write_text(WITH_COPY)

    def call(*argv, killed_after=-1):
        return launch(tmp_path / "with_copy.py", package.parent, killed_after, *argv)

    return call


@pytest.mark.parametrize(
    "host",
    [
        ["nc_extension", "train"],
        pytest.param([MAIN, "--base_path=base"], marks=pytest.mark.mammoth),
    ],
    ids=["builtin", "mammoth"],
)
def test_a_method_in_one_file_trains_resumes_and_is_reported(extended, tmp_path, host):
    host = [word.replace("=base", f"={tmp_path / 'base'}") for word in host]
    runs = tmp_path / "runs"

    def train(folder, killed_after=-1, host=host, **changes):
        words = flags(model="er_anchor", run_dir=folder, **SHORT | {"anchor_weight": 2} | changes)
        return extended(*host, *words, killed_after=killed_after)

    assert train("whole", host=["nc_extension", "train"]).status == 0
    assert train(runs / "broken", killed_after=10).status == -9  # between two tasks
    result = train(runs / "broken", killed_after=25, checkpoint_every=0)  # within one
    assert (result.status, "from step 10" in result.out) == (-9, True)
    result = train(runs / "broken")
    assert (result.status, "from step 25" in result.out) == (0, True)
    assert same_run(tmp_path / "whole", runs / "broken")
    assert "method.body.1.weight" in load_file(runs / "broken" / "checkpoint.safetensors")

    plain = run(runs / "plain", **SHORT)
    assert not same_tensors(weights(plain), weights(runs / "broken"))
    assert extended("nc_extension", "report", runs).status == 0
    table = pd.read_csv(runs / "report" / "summary.csv").set_index("method")
    assert table.anchor_weight["er_anchor"] == 2
    final = summary(runs / "broken")["shallow_forgetting"]
    assert table.shallow_forgetting_mean["er_anchor"] == pytest.approx(final)
    assert "er_anchor" in (runs / "report" / "index.html").read_text()


def test_a_methods_own_setting_counts_only_off_its_default():
    plain = quick(model="er_keep")
    assert quick(model="er_keep", recovery_weight=3, shape_rank=16) == plain
    changed = quick(model="er_keep", recovery_weight=1)
    assert identity(changed) == identity(plain) | {"recovery_weight": 1.0}
    assert Settings(**vars(changed)) == changed
    with pytest.raises(InputError, match="--recovery_weight is for er_keep, not er_nc"):
        quick(recovery_weight=1)


def test_a_methods_own_setting_is_swept_and_names_its_variants(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nc_extension.report.build._draw", lambda *_: [])
    words = flags(model="er-keep", **SHORT | {"n_iters": 2, "n_tasks": 2})
    grid = parse_grid(["recovery-weight=1,3,3.0", "shape_rank=2,4"])
    jobs, _ = plan([*words, "--Shape-Rank", "1e1"], grid, tmp_path / "runs", None)
    changed = [job.settings.method_settings for job in jobs]
    assert changed == [{"recovery_weight": 1, "shape_rank": 10}, {"shape_rank": 10}]
    for job in jobs:
        assert (
            cli(
                "train", *words, "--shape_rank=10", f"--{job.label}", "--run_dir", job.folder
            ).status
            == 0
        )
    assert config(job.folder)["settings"]["method_settings"]["recovery_weight"] == 3
    assert sorted(load_runs("runs").recovery_weight) == [1, 3]
    assert cli("report", "runs", "--baseline", "recovery_weight=3").status == 0
    table = pd.read_csv("runs/report/summary.csv")
    assert table.method.tolist() == ["er_keep", "er_keep, recovery weight 1"]
    assert set(pd.read_csv("runs/report/differences.csv").baseline) == {"er_keep, CIL, buffer 5%"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "er_nc", "recovery_weight": 1}, "--recovery_weight is for er_keep, not er_nc"),
        ({"recovery_weight": -1}, "--recovery_weight must be a number of 0 or more"),
        ({"recovery_weight": "nan"}, "--recovery_weight must be a number of 0 or more"),
        ({"recovery_weight": "much"}, "invalid float value"),
        ({"shape_rank": 10**9}, "over the limit of 1,024"),
        ({"ablate": "head"}, "choose from nothing, less_replay, recovery, shapes"),
        ({"recovery": 1}, "--recovery"),
    ],
)
def test_a_bad_setting_of_a_method_is_one_line(cli, tmp_path, changes, cause):
    result = cli("train", *flags(**{"model": "er_keep"} | changes))
    assert (result.status, result.err.count("\n"), cause in result.err) == (2, 1, True)
    assert not (tmp_path / "runs").exists()


def test_a_methods_own_settings_are_in_its_help_and_the_manual(cli):
    manual = (ROOT / "docs" / "settings.md").read_text()
    shown, plain = cli("train", "--model", "er_keep", "--help").out, cli("train", "--help").out
    names = method_fields("er_keep")
    assert len(names) == 3
    for name in names:
        assert f"--{name}" in shown and f"--{name}" not in plain and f"`--{name}`" in manual
