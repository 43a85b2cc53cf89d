"""A Mammoth model whose code is edited between two runs of one command."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, config, flags, summary

from nc_extension.errors import RunError
from nc_extension.report.runs.study import Study
from nc_extension.sweep import worker
from nc_extension.sweep.plan import plan

SHORT = {"n_classes": 4, "n_tasks": 2, "n_iters": 20, "nc_every": 0}
MINE = """
from models import er
from models.mine_utils.rates import SCALE

class Mine(er.Er):
    NAME = "mine"

    def begin_task(self, dataset):
        self.opt.param_groups[0]["lr"] *= SCALE
"""
SKETCH = {
    "models/er.py": "from models.base import Base\ndef f():\n    import helpers.losses",
    "models/base.py": "from .parts import head\nimportlib.import_module('utils.late')",
    "models/parts/__init__.py": "",
    "models/parts/head.py": "from ..tools import *",
    "models/tools.py": "import torch, models.er, neighbour",
    "models/neighbour.py": "",
    "models/config/er.yaml": "",
    "models/second_try.py": "class Er:\n    NAME = 'er'",
    "helpers/losses.py": "",
    "utils/late.py": "",
    "utils/training.py": "",
}
UNUSED = {"models/der.py": "import models.er\nNAME = 'der'", "backbone/net.py": ""}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def planned(checkout, **changes):
    (job,), _ = plan(flags(**{"model": "er"} | changes), {}, Path("out"), checkout)
    return job


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def checkout(tmp_path):
    """A copy of Mammoth with a user's model in it."""
    copy = tmp_path / "mammoth"
    shutil.copytree(ROOT / "mammoth", copy, ignore=shutil.ignore_patterns(".git", "docs", "data"))
    return write(copy, {"models/mine.py": MINE, "models/mine_utils/rates.py": "SCALE = 1"})


@pytest.fixture
def start(launch, checkout):
    def call(**options):
        result = launch(checkout / "main.py", *flags(**{"model": "mine"} | SHORT | options))
        assert result.status == 0, result.out
        return result.out

    return call


def stop_learning(checkout):
    write(checkout, {"models/mine_utils/rates.py": "SCALE = 0.0"})


@pytest.mark.parametrize("edited", [*SKETCH, *UNUSED])
def test_a_run_is_named_after_the_files_that_its_model_uses(tmp_path, edited):
    files = SKETCH | UNUSED
    first = planned(write(tmp_path / "a", files))
    second = planned(write(tmp_path / "b", files | {edited: f"{files[edited]}\nx = 1"}))
    assert (first.folder != second.folder) == (edited in SKETCH)


def test_mammoths_backbones_count_where_one_is_used(tmp_path):
    before = planned(write(tmp_path, SKETCH | UNUSED), backbone="resnet32")
    after = planned(write(tmp_path, {"backbone/net.py": "def ("}), backbone="resnet32")
    assert before.folder != after.folder


def test_a_sweep_starts_no_run_on_code_that_changed_after_its_plan(tmp_path):
    job = planned(write(tmp_path, SKETCH))
    write(tmp_path, {"models/tools.py": ""})
    with pytest.raises(RunError, match="code of er has changed"):
        worker.work_in_place(job)


@pytest.mark.mammoth
def test_an_edited_model_trains_beside_its_earlier_results(start, checkout):
    start()
    (old,) = Path("runs").iterdir()
    before = contents(old)
    stop_learning(checkout)
    assert f"{old.name} was trained with other code" in start()
    (new,) = set(Path("runs").iterdir()) - {old}
    assert contents(old) == before
    assert summary(new)["accuracy"]["head"] != summary(old)["accuracy"]["head"]
    again = start()
    assert "already complete" in again and f"Run folder: {new}\n" in again


@pytest.mark.mammoth
def test_a_named_folder_gets_the_edited_models_run_and_keeps_the_earlier_one(start, checkout):
    start(run_dir=(folder := Path("mine")))
    before = {path.relative_to(folder): content for path, content in contents(folder).items()}
    del before[Path(".lock")]
    (folder / "notes.txt").write_text("mine")
    stop_learning(checkout)
    assert "earlier run is in" in start(run_dir=folder)
    old = folder / "attempt-1"
    assert {path.relative_to(old): content for path, content in contents(old).items()} == before
    assert summary(folder)["accuracy"]["head"] != summary(old)["accuracy"]["head"]
    assert (folder / "notes.txt").exists()
    assert "already complete" in start(run_dir=folder)
    assert len(Study.load(folder).groups) == 2


@pytest.mark.mammoth
def test_a_run_that_recorded_no_code_is_not_taken_for_todays(start, launch, checkout):
    start(model="der", run_dir="runs/der", probe="paper")
    stored = config(old := Path("runs/der"))
    for part in ("settings", "identity"):
        stored[part].pop("model_code", None)
    (old / "config.json").write_text(json.dumps(stored))
    before = contents(old)
    result = launch(checkout / "main.py", *flags(model="der", run_dir=old, **SHORT))
    assert (result.status, "did not record its model's code" in result.out) == (2, True)
    assert contents(old) == before


@pytest.mark.mammoth
def test_a_sweep_trains_an_edited_model_again_and_keeps_the_two_apart(cli, checkout):
    words = ["sweep", "--out=out", "--summaries=kept", "--host=mammoth", f"--mammoth={checkout}"]
    words += [*flags(model="mine", **SHORT), "--jobs=1", "--grid"]
    assert cli(*words, "seed=1").status == 0
    shutil.rmtree("out")  # as on a second machine, which has only the summary
    stop_learning(checkout)
    result = cli(*words, "seed=1,2")
    assert "2 runs, of which 0 are already complete" in result.err
    assert result.err.count("was trained with other code") == 1
    groups = Study.load(Path("out"), Path("kept")).groups
    seeds = [[trial.seed for trial in group.trials] for group in groups]
    assert sorted(seeds) == [[1], [1, 2]]
