"""Forgetting for each class of a run."""

import html

import loops
import pandas as pd
import pytest
import torch
from helpers import config, run, summary
from loops import LABELS, TASKS, TEST, TRAIN
from planted import planted
from pytest import approx

import nc_extension as nc

pytestmark = pytest.mark.usefixtures("no_pictures")


def reported(cli, folder):
    assert cli("report", folder).status == 0
    return pd.read_csv(folder / "report/by-class.csv", dtype={"class": str, "mistaken_for": str})


def test_a_planted_mistake_is_named_in_the_users_own_labels(cli, tmp_path):
    own_label = torch.tensor([5, 3, 0, 4, 1, 2])
    train, test = ((x, own_label[LABELS], TASKS) for x, *_ in (TRAIN, TEST))
    model = loops.fitted(loops.plain(), TRAIN[0], train[1])
    with nc.attach(model, None, train, test, "run") as monitor:
        monitor.end_task()
        monitor.end_task()
        with torch.no_grad():  # label 2 now takes every sample of label 5
            model[-1].weight[2], model[-1].bias[2] = model[-1].weight[5], model[-1].bias[5] + 0.01
        monitor.end_task()
    table = reported(cli, tmp_path / "run")
    worst = table.iloc[0]
    assert (worst["class"], worst.after, worst.mistaken_for) == ("5", 0, "2")
    assert worst.low < worst.forgetting == worst.before > 70
    assert sorted(table["class"]) == ["0", "3", "4", "5"]


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_the_classes_add_up_to_their_tasks(cli, tmp_path, scenario):
    folder = run(tmp_path / "run", scenario=scenario, buffer_percent=0, n_classes=9, n_tasks=3)
    table, head = reported(cli, folder), summary(folder)["accuracy"]["head"]
    names = config(folder)["class_names"]
    for task in (0, 1):
        own = table[table["class"].isin(names[3 * task : 3 * task + 3])]
        means = [
            (own[when] * own.samples).sum() / own.samples.sum() for when in ("before", "after")
        ]
        assert len(own) == 3 and means == approx([head[task][task], head[2][task]])


def test_saved_rows_must_be_paired_and_a_name_stays_text(cli, tmp_path):
    files = planted(bias=60)
    for file in files:
        for key in ("train_labels", "test_labels"):
            file[key] = [f"<b>{label}" for label in file[key]]
    nc.analyze_tasks(files, "unpaired")
    assert cli("report", "unpaired").status == 0
    assert not (tmp_path / "unpaired/report/by-class.csv").exists()

    for file in files:
        file["test_ids"] = pd.Series(file["test_labels"]).groupby(file["test_labels"]).cumcount()
    nc.analyze_tasks(files, "paired")
    assert set(reported(cli, tmp_path / "paired").mistaken_for) <= {"<b>6", "<b>7", "<b>8"}
    page = (tmp_path / "paired/report/index.html").read_text()
    assert html.escape("<b>0") in page and "<b>0" not in page
