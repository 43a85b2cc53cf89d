"""`monitor.log`."""

import loops
import numpy as np
import pytest
import torch
from helpers import metrics
from loops import TEST, TRAIN
from test_report_board import curve, opened

import nc_extension as nc

pytestmark = pytest.mark.usefixtures("no_pictures")


def test_values_are_averaged_until_they_are_written(tmp_path):
    heard, loss = [], torch.zeros((), requires_grad=True)
    options = {"nc_every": 4, "buffer_size": 0, "on_metrics": heard.append}
    with nc.attach(loops.plain(), None, TRAIN, TEST, "run", **options) as monitor:
        for task in range(3):
            for step in range(6 * task + 1, 6 * task + 7):
                loss.data.fill_(step)
                monitor.log(loss=loss)
                monitor.step()
            monitor.log({"val/head_accuracy": np.float32(task)})
            values = monitor.end_task()
    expected = [(4, 2.5), (6, 5.5), (8, 7.5), (12, 10.5), (16, 14.5), (18, 17.5)]
    rows = metrics(tmp_path / "run").query("metric == 'log.loss'")
    assert [*zip(rows.step, rows.value, strict=True)] == expected
    assert curve(opened(tmp_path / "run/tensorboard"), ".", "train/log.loss") == expected
    assert [(each["step"], each["log.loss"]) for each in heard] == expected
    assert (
        values["log.val.head_accuracy", None]
        == nc.load_runs("run")["log.val.head_accuracy"][0]
        == 2
    )


def test_values_after_the_last_task_are_kept(tmp_path):
    heard = []
    with nc.attach(loops.plain(), None, TRAIN, TEST, "run", on_metrics=heard.append) as monitor:
        for task in range(3):
            monitor.log(loss=task)
            monitor.end_task()
        monitor.log(loss=7, score=1)
        monitor.log(score=2)
    assert heard[-1] == {"step": 3, "trained_task": 2, "log.loss": 7, "log.score": 1.5}
    rows = metrics(tmp_path / "run").query("metric == 'log.loss'")
    assert rows.value.tolist() == [0, 1, 2, 7]
    (run,) = nc.load_runs("run").to_dict("records")
    assert (run["status"], run["log.score"], run["log.loss"]) == ("complete", 1.5, 7)
    assert run["probe_accuracy"] == heard[-2]["probe_accuracy"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (0.5, "needs a name"),
        ({"loss": torch.ones(3)}, r"loss has shape \(3,\)"),
        ({"loss": "0.5"}, "loss is a str"),
        ({"a@b": 1}, "can't name"),
        ({3: 1}, "can't name"),
    ],
)
def test_a_bad_value_is_refused_and_the_run_goes_on(given, cause):
    with nc.attach(loops.plain(), None, TRAIN, TEST, "run") as monitor:
        with pytest.raises(nc.InputError, match=cause):
            monitor.log(given)
        monitor.log(rate=1)
        first, *_ = (monitor.end_task() for _ in range(3))
    assert nc.load_runs("run").status.item() == "complete"
    assert first["log.rate", None] == 1
