"""A user's script that is killed and started again loses nothing, and can continue its run."""

import copy
import re
import shutil

import pandas as pd
import pytest
import torch
from helpers import metrics, summary
from loops import LABELS, TASKS, TEST, TRAIN, measured, net
from torch import nn

import nc_extension as nc
from nc_extension import InputError

pytestmark = pytest.mark.usefixtures("no_pictures")
OPTIONS = {"corrected_head": True, "readouts": "ridge", "layers": "0", "nc_every": 4}


class Killed(BaseException):
    pass


def script(folder, start_task=None, killed_in=None, lr=0.3, **options):
    """Its checkpoints lie in the run folder, as many users' do."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6))
    options = OPTIONS | {"save_features": "all", "start_task": start_task} | options
    with nc.attach(model, "2", TRAIN, TEST, folder, **options) as monitor:
        if start_task:
            model.load_state_dict(torch.load(folder / f"mine{start_task - 1}.pt"))
            monitor.at_start = copy.deepcopy(monitor.corrected)
        for task in range(start_task or 0, 3):
            optimizer, buffer = torch.optim.SGD(model.parameters(), lr), range(0, 40 * task, 10)
            rows = [*(task == TASKS).nonzero().flatten().tolist(), *buffer]
            for step in range(10):
                if (task, step) == (killed_in, 9):
                    raise Killed
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(TRAIN[0][rows]), LABELS[rows]).backward()
                optimizer.step()
                monitor.step(buffer)
            monitor.end_task(buffer)
            torch.save(model.state_dict(), folder / f"mine{task}.pt")
        if killed_in == 3:
            raise Killed
    return monitor


def killed(folder, task, **options):
    with pytest.raises(Killed):
        script(folder, killed_in=task, **options)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    torch.set_num_threads(1)
    return folder, script(folder)


@pytest.mark.parametrize(("killed_in", "start_task"), [(1, 1), (2, 2), (2, 1), (3, 3), (3, 1)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, unbroken, killed_in, start_task):
    (whole, first), folder = unbroken, killed(tmp_path / "run", killed_in)
    monitor = script(folder, start_task)
    assert summary(folder) == summary(whole) and summary(folder)["forgetting_features"] is not None
    pd.testing.assert_frame_equal(metrics(folder), metrics(whole))
    assert contents(folder).keys() == contents(whole).keys()
    assert not list(folder.glob("resume-*"))
    saved = "corrected_head.safetensors"
    assert contents(folder)[saved] == contents(whole)[saved]
    assert monitor.at_start.n_labels == 2 * start_task
    assert torch.equal(monitor.corrected.weight, first.corrected.weight)


def test_later_tasks_are_replaced(tmp_path):
    folder = killed(tmp_path / "run", 3)
    before = metrics(folder)
    killed(folder, 1, start_task=1, lr=0.01)
    after = metrics(folder)
    pd.testing.assert_frame_equal(after[after.step <= 10], before[before.step <= 10])
    assert after.trained_task.max() == 1 and len(summary(folder)["accuracy"]["head"]) == 1
    assert [path.name for path in folder.glob("features*")] == ["features-task0.npz"]
    assert len(nc.load_corrected_head(folder).labels) == 2
    with pytest.raises(InputError, match="only 1 of the tasks"):
        script(folder, 2)


@pytest.mark.parametrize("start_task", [None, 0])
def test_without_start_task_the_old_results_are_moved_aside(tmp_path, capsys, start_task, unbroken):
    folder, places = tmp_path / "run", []
    for task in (2, 1):
        killed(folder, task, start_task=start_task)
        places.append(contents(folder))
    (folder / "notes.txt").write_text("mine")
    script(folder, start_task)
    named = re.findall(r"which are now in (\S+)\. ", capsys.readouterr().err)
    for before, place in zip(places, named, strict=True):
        ours = {name: data for name, data in before.items() if not name.startswith(("mine", "."))}
        assert contents(folder / place) == ours
    assert (folder / "notes.txt").exists() and summary(folder) == summary(unbroken[0])
    assert nc.load_runs(tmp_path).status.tolist() == ["complete"]


def test_a_refusal_changes_nothing(tmp_path, unbroken):
    folder = killed(tmp_path / "run", 2)
    before = contents(folder)
    for start_task, cause in ((3, "only 2 of the tasks"), (-1, "from 0"), ("2", "from 0")):
        with pytest.raises(InputError, match=cause):
            script(folder, start_task)
    with pytest.raises(InputError, match="other settings"):
        script(folder, 2, name="another")
    with pytest.raises(InputError, match="on other data"):
        fewer = tuple(part[1:] for part in TRAIN)
        options = OPTIONS | {"save_features": "all", "start_task": 2}
        nc.attach(net(), "2", fewer, TEST, folder, **options).__enter__()
    assert contents(folder) == before
    with pytest.raises(InputError, match="only 0 of the tasks"):
        script(tmp_path / "absent", 1)
    assert not (tmp_path / "absent").exists()
    for start_task in (None, 0, 2):
        with pytest.raises(InputError, match="complete run"):
            script(unbroken[0], start_task)


def test_one_monitor_may_be_opened_for_each_task(tmp_path):
    monitor = nc.attach(net(), "2", TRAIN, TEST, "run", buffer_size=0)
    for _ in range(3):
        with monitor:
            found = monitor.end_task()
    assert found == pytest.approx(measured(buffer=()), nan_ok=True)
    assert summary(tmp_path / "run")["status"] == "complete"


def test_a_run_without_resume_files_continues(tmp_path, unbroken):
    """What needs the monitor's state is undefined."""
    folder = killed(tmp_path / "run", 2)
    for path in folder.glob("resume-*"):
        path.unlink()
    again = shutil.copytree(folder, tmp_path / "again")
    options = OPTIONS | {"save_features": "all"}
    model = net()
    with nc.attach(model, "2", TRAIN, TEST, again, start_task=1, **options) as monitor:
        monitor.end_task()
    with nc.attach(model, "2", TRAIN, TEST, again, start_task=2, **options) as monitor:
        found = monitor.end_task()
    assert summary(again)["accuracy"]["head"][0] == summary(unbroken[0])["accuracy"]["head"][0]
    assert "not at hand" in found["cka", 0].reason and found["cka", 1] == pytest.approx(1)
    assert nc.load_runs(again).status.tolist() == ["complete"]


def test_cka_is_undefined_if_the_test_rows_come_in_another_order():
    with nc.attach(net(), "2", TRAIN, TEST, "run") as monitor:
        monitor.end_task()
    swapped = tuple(part[torch.arange(120) ^ 1] for part in TEST)
    with nc.attach(net(), "2", TRAIN, swapped, "run", start_task=1) as monitor:
        assert "not at hand" in monitor.end_task()["cka", 0].reason


def test_on_metrics_gets_each_defined_value_once(tmp_path):
    calls, folder = [], tmp_path / "run"

    def log(values):
        calls.append(values)
        torch.rand(1)  # a logger's draws must not reach the training

    script(folder, on_metrics=log)
    state = torch.get_rng_state()
    script(tmp_path / "silent")
    assert torch.equal(state, torch.get_rng_state())
    assert {type(value) for values in calls for value in values.values()} == {float}
    rows = pd.read_csv(
        folder / "metrics.csv", dtype={"task": "Int64"}, float_precision="round_trip"
    )
    expected = {}
    for row in rows.dropna(subset="value").itertuples():
        values = expected.setdefault(row.step, {"step": row.step, "trained_task": row.trained_task})
        values[row.metric if pd.isna(row.task) else f"{row.metric}/{row.task}"] = row.value
    assert calls == list(expected.values())


def test_a_failing_on_metrics_is_said_once(capsys):
    def log(values):
        raise ConnectionError(f"at step {values['step']}")

    assert measured(on_metrics=log)["head_accuracy", None] > 70
    assert capsys.readouterr().err == "on_metrics failed (at step 1.0). The run continues.\n"


def test_the_name_is_the_row_of_the_table(cli):
    measured(run_dir="runs/a", name="lwf")
    measured(run_dir="runs/b", name="er_keep")  # one of our own names, for the user's version
    assert nc.load_runs("runs").model.tolist() == ["lwf", "er_keep"]
    assert re.search(r" lwf +CIL", cli("report", "runs").out)
    with pytest.raises(InputError, match="name is 3"):
        measured(name=3)


def test_each_run_shows_its_own_warnings(capsys):
    foreign = TRAIN[0][:3] + 1
    monitors = [nc.attach(net(), "2", TRAIN, TEST, f"run{number}") for number in range(2)]
    for monitor in monitors:
        with monitor:
            for _ in range(3):
                monitor.end_task(foreign)
        assert capsys.readouterr().err.count("inputs that train lacks") == 1
    for _ in range(2):
        nc.analyze(train_features=[[0], [1], [2]], train_labels=[0, 1, -100])
        assert "1 of 3 samples" in capsys.readouterr().err


def test_an_attempt_that_was_moved_aside_can_be_finished(tmp_path, unbroken):
    folder = killed(tmp_path / "run", 2)
    saved = (folder / "mine1.pt").read_bytes()
    killed(folder, 0)
    (folder / "attempt-1" / "mine1.pt").write_bytes(saved)
    script(folder / "attempt-1", 2)
    assert summary(folder / "attempt-1") == summary(unbroken[0])
    assert nc.load_runs(folder).status.tolist() == ["failed", "complete"]
