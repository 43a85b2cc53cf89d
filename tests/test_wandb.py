"""Weights & Biases, with the real package in offline mode. Its own files are read back."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import MAIN, flags, metrics, run, same_run, summary
from loops import TEST, TRAIN, net

import nc_extension as nc
from nc_extension.hosts.mammoth.command import asks_for_us
from nc_extension.methods.trainer import Trainer

wandb = pytest.importorskip("wandb", reason="needs the extra `wandb`")
pytestmark = pytest.mark.usefixtures("no_pictures")
SHORT = {"n_tasks": 2, "n_iters": 6, "nc_every": 3}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    yield
    wandb.teardown()


def records(path):
    """Read a .wandb file, which is a LevelDB log: blocks of 32 KiB, cut into fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, content = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        content, at = content + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(content)
            content = b""


def sessions(folder):
    """Return (run, logged rows, exit code) for each time that a W&B run was opened."""
    found = []
    for path in sorted(Path(folder).rglob("*.wandb"), key=lambda path: path.stat().st_mtime):
        each = list(records(path))
        rows = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
            for r in each
            if r.HasField("history")
        ]
        first = {
            kind: [getattr(r, kind) for r in each if r.HasField(kind)] for kind in ("run", "exit")
        }
        found.append((first["run"][0], rows, first["exit"][0].exit_code))
    return found


def assert_has_the_values(rows, folder):
    table = metrics(folder).query("metric == 'nc1_ratio' and task.isna()")
    logged = {row["step"]: row["nc1_ratio"] for row in rows if "nc1_ratio" in row}
    assert logged == pytest.approx(dict(zip(table.step, table.value, strict=True)))
    assert rows[-1]["forgetting_head"] == summary(folder)["forgetting_head"]


def test_a_resumed_run_continues_the_same_wandb_run(tmp_path, monkeypatch):
    begin_task = Trainer.begin_task

    def stop_at_the_second(self):
        if self.task == 1:
            raise KeyboardInterrupt
        begin_task(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "begin_task", stop_at_the_second)
        run(tmp_path / "run", wandb_project="mine", **SHORT)
    folder = run(tmp_path / "run", wandb_project="mine", **SHORT)
    (first, early, stopped), (second, late, finished) = sessions(folder)
    assert (first.run_id, first.project, stopped, finished) == (second.run_id, "mine", 1, 0)
    assert [row["step"] for row in early + late] == [3, 6, 9, 12]
    assert_has_the_values(early + late, folder)
    assert same_run(folder, run(tmp_path / "plain", **SHORT))


def test_attach_sends_earlier_tasks_and_leaves_the_users_run_alone(tmp_path):
    with nc.attach(net(), "2", TRAIN, TEST, "run", buffer_size=0) as monitor:
        monitor.end_task()
    with wandb.init(project="theirs", dir=tmp_path / "theirs") as theirs:
        options = {
            "buffer_size": 0,
            "start_task": 1,
            "wandb_project": "ours",
            "on_metrics": wandb.log,
        }
        with nc.attach(net(), "2", TRAIN, TEST, "run", **options) as monitor:
            monitor.end_task(), monitor.end_task()
        assert wandb.run is theirs
    assert_has_the_values(sessions("run")[0][1], tmp_path / "run")
    assert [row["trained_task"] for row in sessions("theirs")[0][1]] == [1, 2]


@pytest.mark.parametrize("fault", ["absent", "init", "log"])
def test_the_run_goes_on_if_wandb_fails(tmp_path, monkeypatch, capsys, fault):
    def fail(*_, **__):
        raise wandb.errors.CommError("no network")

    if fault == "absent":
        monkeypatch.setitem(sys.modules, "wandb", None)
    else:
        monkeypatch.setattr(wandb if fault == "init" else wandb.Run, fault, fail)
    assert summary(run(tmp_path / "run", wandb_project="mine", **SHORT))["status"] == "complete"
    said = capsys.readouterr().err
    assert said.count("Weights & Biases failed") == 1
    assert ("pip install wandb" if fault == "absent" else "no network") in said


def test_a_sweep_has_a_wandb_run_for_each_of_its_runs(tmp_path):
    words = ["sweep", "--out=out", *flags(wandb_project="mine", **SHORT), "--grid", "seed=1,2"]
    subprocess.run([sys.executable, "-m", "nc_extension", *words], check=True)
    assert len({own.run_id for own, _, status in sessions("out") if status == 0}) == 2


def test_the_flag_alone_leaves_mammoth_to_itself():
    assert not asks_for_us(["--model", "er", "--dataset", "seq-mnist", "--wandb_project", "p"])


@pytest.mark.mammoth
@pytest.mark.parametrize("model", ["er_nc", "er"])
def test_mammoths_values_and_ours_reach_one_wandb_run(tmp_path, monkeypatch, model):
    monkeypatch.setenv("WANDB_PROJECT", "mammoths")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    words = flags(model=model, wandb_project="mine", run_dir="run", **SHORT)
    subprocess.run(
        [sys.executable, MAIN, *words, "--wandb_entity=lab", "--wandb_name=x"], check=True
    )
    ((own, rows, status),) = sessions(tmp_path)
    assert (own.project, own.entity, own.display_name, status) == ("mine", "lab", "x", 0)
    assert_has_the_values([row for row in rows if "trained_task" in row], tmp_path / "run")
    theirs = {row["step"]: row["RESULT_class_acc_0"] for row in rows if "Task" in row}
    head = summary(tmp_path / "run")["accuracy"]["head"]
    assert theirs == pytest.approx({6: head[0][0], 12: head[1][0]})
    assert sum("loss" in row for row in rows) == (12 if model == "er" else 0)


@pytest.mark.mammoth
@pytest.mark.parametrize("fault", ["absent", "init"])
def test_mammoth_goes_on_if_wandb_fails(launch, fault):
    breaks = {"absent": "sys.modules['wandb'] = None", "init": "import wandb; wandb.init = None"}
    Path("broken.py").write_text(
        f"import runpy, sys\n{breaks[fault]}\nrunpy.run_path({MAIN!r}, run_name='__main__')"
    )
    words = flags(model="er", wandb_project="mine", wandb_entity="lab", run_dir="run", **SHORT)
    result = launch("broken.py", *words)
    assert (result.status, result.out.count("Weights & Biases failed")) == (0, 1), result.out
    assert summary(Path("run"))["status"] == "complete"
