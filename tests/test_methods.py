"""Adding a method, and a method's own settings."""

import re
import shutil
from dataclasses import make_dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    MAIN,
    ROOT,
    config,
    flags,
    metrics,
    quick,
    run,
    same_run,
    same_tensors,
    summary,
    weights,
)
from safetensors.torch import load_file

from nc_extension import InputError, load_runs
from nc_extension.config import Settings
from nc_extension.config.flags import parse_known
from nc_extension.config.identity import identity
from nc_extension.config.models import method_fields
from nc_extension.config.options import option
from nc_extension.hosts.setup import Setup
from nc_extension.methods.base import Method
from nc_extension.methods.er_nc import ErNc
from nc_extension.sweep.plan import parse_grid, plan

# Runs a command with the package in `argv[1]`, and kills it after the step in `argv[2]`.
WITH_COPY = """
import os, runpy, signal, sys

_, package, last_step, *sys.argv = sys.argv
sys.path.insert(0, package)
from nc_extension.methods.trainer import Trainer
from nc_extension.store.board import Board

Board.pictures = lambda *_: None  # for speed
Board.diagnose = lambda *_: None  # for speed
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
    """Launch with a copy of the package, to which the manual's examples have been added."""
    package = shutil.copytree(ROOT / "nc_extension", tmp_path / "copy" / "nc_extension")
    manual = (ROOT / "docs" / "development.md").read_text()
    (source,) = re.findall(r'```python\n("""`er_anchor`.*?)```', manual, re.S)
    (package / "methods" / "er_anchor.py").write_text(source)
    registry = package / "config" / "models.py"
    registry.write_text(registry.read_text().replace('"frozen")', '"frozen", "er_anchor")'))
    (source,) = re.findall(r'```python\n("""The nearest class mean.*?)```', manual, re.S)
    (package / "classifiers" / "euclidean.py").write_text(source)
    (row,) = re.findall(r'```python\n("euclidean": .*?)```', manual, re.S)
    table = package / "config" / "classifiers.py"
    table.write_text(table.read_text().replace("CLASSIFIERS = {", "CLASSIFIERS = {" + row))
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


PREDICT = """
import numpy, nc_extension
numpy.save("labels.npy", nc_extension.load_model("predicting").predict(numpy.load("images.npy")))
"""


def test_a_classifier_of_one_class_and_one_row_works_everywhere(extended):
    def train(folder, killed_after=-1, **changes):
        words = flags(run_dir=folder, checkpoint_every=0, **SHORT | changes)
        return extended("nc_extension", "train", *words, killed_after=killed_after)

    for folder, flag in (("predicting", "classifier"), ("beside", "readouts")):
        assert train(folder, killed_after=25, **{flag: "euclidean"}).status == -9
        result = train(folder, **{flag: "euclidean"})
        assert (result.status, "from step 25" in result.out) == (0, True)
    own, beside = (summary(Path(folder))["accuracy"] for folder in ("predicting", "beside"))
    assert own["head"] == beside["euclidean"] != beside["head"]
    # After the first task there is no drift, so it is the nearest mean that every run measures.
    rows = metrics(Path("beside"))
    nearest_mean = rows[rows.metric == "lda_population_means"].value.iloc[0]
    assert own["head"][0][0] == pytest.approx(nearest_mean)

    test = Setup.load(quick(**SHORT)).stream.test
    np.save("images.npy", test.images(torch.arange(len(test))))
    Path("predict.py").write_text(PREDICT)
    assert extended("predict.py").status == 0
    accuracy = 100 * (np.load("labels.npy") == test.labels.numpy()).mean()
    assert accuracy == pytest.approx(summary(Path("predicting"))["pooled"]["head"][-1])


def test_a_methods_own_setting_counts_only_off_its_default():
    plain = quick(model="er_keep")
    assert quick(model="er_keep", recovery_weight=6, shape_rank=16) == plain
    changed = quick(model="er_keep", recovery_weight=1)
    assert identity(changed) == identity(plain) | {"recovery_weight": 1.0}
    assert {Settings(**vars(changed))} == {changed} != {plain}
    with pytest.raises(InputError, match="--recovery_weight is for er_keep, not er_nc"):
        quick(recovery_weight=1)


def test_a_methods_own_setting_is_swept_and_names_its_variants(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nc_extension.report.build.plan_figures", lambda *_: [])
    words = flags(model="er-keep", recipe=1, **SHORT | {"n_iters": 2, "n_tasks": 2})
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
    manual = (ROOT / "docs" / "flags.md").read_text()
    shown, plain = cli("train", "--model", "er_keep", "--help").out, cli("train", "--help").out
    names = method_fields("er_keep")
    assert len(names) == 6
    for name in names:
        assert f"--{name}" in shown and f"--{name}" not in plain and f"`--{name}`" in manual


class Scaled(Method):
    """It is built on the interface alone, and its optimiser trains a tensor of its memory."""

    def begin_task(self, task):
        scale = self.memory.setdefault("scale", torch.ones(())).requires_grad_()
        self.optimizer = torch.optim.SGD([*self.net.parameters(), scale], lr=0.1)
        self.samples = self.observed(task)

    def step(self, index):
        train, batch = self.stream.train, self.samples[torch.randint(len(self.samples), (16,))]
        logits = self.memory["scale"] * self.net(self.preprocess(train.images(batch)))
        loss = torch.nn.functional.cross_entropy(logits, train.labels[batch])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def test_memory_that_an_optimiser_trains_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("nc_extension.hosts.setup.method_class", lambda _: Scaled)
    options = SHORT | {"measure": False}
    setup = Setup.load(quick(run_dir=str(tmp_path / "broken"), checkpoint_every=0, **options))
    with setup.trainer(setup.network()) as active:
        active.begin_task()
        active.take_step()
        active.method.state = lambda: {"losses": torch.ones(1)}
        with pytest.raises(InputError, match="saves 'losses' itself"):
            active.take_step()
    broken, whole = (
        load_file(run(tmp_path / name, **options) / "checkpoint.safetensors")
        for name in ("broken", "whole")
    )
    assert same_tensors(broken, whole) and whole["method.scale"] != 1


def declare(monkeypatch, *field):
    monkeypatch.setattr(ErNc, "Options", make_dataclass("Own", [field], frozen=True))


def test_a_methods_own_setting_may_be_a_choice_of_numbers(monkeypatch):
    declare(monkeypatch, "recipe", Literal[1, 2], option(1, "which recipe"))
    assert parse_known(["--Recipe", "2"], "train") == ({"recipe": 2}, [])
    with pytest.raises(InputError, match="choose from 1, 2"):
        quick(recipe=3)


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        (("lr", float, option(0.5, "a rate")), "a shared setting already"),
        (("alpha", float, 0.5), "declare it with option"),
        (("alpha", "float", option(0.5, "a weight")), "__future__"),
    ],
)
def test_a_setting_that_is_declared_wrongly_is_named(monkeypatch, tmp_path, field, cause):
    declare(monkeypatch, *field)
    with pytest.raises(InputError, match=cause):
        run(tmp_path)


def test_an_axis_of_one_methods_setting_leaves_the_other_methods_alone(tmp_path):
    grid = parse_grid(["model=er_nc,er-keep", "recovery_weight=1,3"])
    labels = [job.label for job in plan(flags(), grid, tmp_path, None)[0]]
    assert labels == ["model=er_nc", *(f"model=er-keep recovery_weight={w}" for w in (1, 3))]
