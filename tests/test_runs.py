import json
import re

import numpy as np
import pytest
from helpers import (
    ROOT,
    config,
    flags,
    metrics,
    quick,
    run,
    same_run,
    same_tensors,
    summary,
    use_classifier,
    weights,
)
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nc_extension import RandomProjectionClassifier
from nc_extension.hosts.setup import Setup
from nc_extension.monitor import console
from nc_extension.readouts.table import FORGETTING, NAMES
from nc_extension.store.board import ACCURACY, DIAGNOSIS, tag

WITH_BATCH_NORM = {"backbone": "small-cnn", "augment": True, "n_iters": 12, "nc_every": 5}


def test_train_shows_the_table_and_the_tensorboard_command(cli, tmp_path):
    result = cli("train", *flags(n_iters=200, probe="paper"))
    (folder,) = (tmp_path / "runs").iterdir()
    found = summary(folder)
    assert f"tensorboard --logdir runs/{folder.name}/tensorboard" in result.out
    assert f"{found['shallow_forgetting']:.1f}" in result.out
    assert result.err.count("ran out of iterations") == 1
    assert False in found["probe_converged"]
    assert found["shallow_forgetting"] > found["deep_forgetting"] + 5
    head = found["accuracy"]["head"]
    assert [len(row) for row in head] == [1, 2, 3, 4, 5]
    assert found["shallow_forgetting"] == approx(
        np.mean([head[j][j] - head[4][j] for j in range(4)])
    )
    assert "already complete" in cli("train", *flags(n_iters=200, probe="paper")).err


def test_the_same_seed_repeats_exactly(tmp_path):
    a, b, c = (run(tmp_path / str(i), seed=s, **WITH_BATCH_NORM) for i, s in enumerate((1, 1, 2)))
    assert same_run(a, b)
    assert not same_run(a, c)


def test_measuring_leaves_the_weights_bit_identical(tmp_path):
    everything = {"track_population": True, "corrected_head": True, "nc_samples": 20}
    on = run(tmp_path / "on", **WITH_BATCH_NORM, **everything)
    off = run(tmp_path / "off", **WITH_BATCH_NORM, measure=False)
    assert same_tensors(weights(on), weights(off))
    assert set(metrics(off).metric) == {"train_loss"}


@pytest.mark.parametrize("percent", [0, 100])
def test_every_task_takes_the_same_steps(tmp_path, percent):
    folder = run(tmp_path / "run", n_iters=None, n_epochs=2, buffer_percent=percent, batch_size=50)
    steps = config(folder)["steps_per_task"]
    assert steps in (10, 12)  # about 250 samples a task
    assert metrics(folder).groupby("trained_task").step.max().tolist() == [
        steps * t for t in range(1, 6)
    ]


def test_what_is_logged_and_when(tmp_path):
    folder = run(tmp_path / "run", track_population=True, bottleneck_dim=3, save_features="final")
    rows = metrics(folder)
    assert not rows.duplicated(["step", "metric", "task"]).any()
    ends, every = [30, 60, 90, 120, 150], [20, 40, 80, 100, 140]
    for name in ("nc1_within", "nc2_cos_mean", "nc3_distance", "nc4_agreement", "projection_norm"):
        assert sorted(rows[(rows.metric == name) & (rows.task == 0)].step) == sorted(ends + every)
    assert sorted(set(rows[rows.metric == "snr"].step)) == ends
    assert np.load(folder / "features.npz")["train_features"].shape == (1257, 3)
    assert "fills" in summary(folder)["undefined"]["inactive_ratio"]

    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    for (name, task), own in rows.dropna(subset="value").groupby(["metric", rows.task.fillna(-1)]):
        events = board.Scalars(tag(name, None if task < 0 else int(task)))
        assert {e.step: e.value for e in events} == approx(
            dict(zip(own.step, own.value, strict=True)), abs=1e-4
        )
    assert set(board.Tags()["images"]) - {DIAGNOSIS, ACCURACY} == {
        f"pictures/{name}" for name in ("gram", "boundary", "confusion_head", "confusion_probe")
    }


def test_the_tables_name_what_is_logged_and_what_the_reference_page_describes(
    tmp_path, monkeypatch
):
    paragraphs = (ROOT / "docs" / "metrics.md").read_text().split("\n\n")
    lines = "\n".join(text for text in paragraphs if text.startswith("| Name |")).splitlines()
    first_cells = " ".join(line.split("|")[1] for line in lines if line.startswith("| `"))
    use_classifier(monkeypatch, "ranpac", lambda: RandomProjectionClassifier(n_random=40))
    readouts = "corrected,knn,probe_all,probe_authors,ncm,ridge,ranpac,gaussian,quadratic"
    options = {"scenario": "til", "n_tasks": 2, "readouts": readouts}
    logged = set(metrics(run(tmp_path / "run", **options)).metric)
    logged |= set(metrics(run(tmp_path / "cil", n_tasks=2, track_accuracy=True)).metric)
    for name in re.findall(r"`<readout>(\w+)`", first_cells):
        first_cells += " ".join(f"`{readout}{name}`" for readout in FORGETTING)
    assert logged == set(NAMES) == set(re.findall(r"`(\w+)`", first_cells))


def test_nc_samples_caps_in_training_measurements_only(tmp_path):
    capped, whole = (metrics(run(tmp_path / str(n), nc_samples=n)) for n in (3, None))
    differs = (
        (capped.value != whole.value) & whole.value.notna() & (whole.metric != "anytime_accuracy")
    )
    assert set(whole.step[differs]) == {20, 40, 80, 100, 140}


def test_undefined_is_null_in_strict_json(tmp_path, capsys):
    text = (run(tmp_path / "run", n_tasks=10, n_iters=2) / "summary.json").read_text()
    found = json.loads(text, parse_constant=pytest.fail)
    assert found["accuracy"]["probe"][0] == [None]  # one class
    probe = found["accuracy"]["probe"]
    drops = [probe[j][j] - probe[-1][j] for j in range(1, 9)]
    assert found["deep_forgetting"] == approx(np.mean(drops))
    assert found["undefined"]["deep_forgetting/0"]
    assert "Deep forgetting leaves out task 0" in capsys.readouterr().err


def test_a_run_that_ends_at_chance_says_so(cli):
    options = {"n_tasks": 2, "n_iters": 20, "nc_every": 0}
    assert "guessing gets 10.0%" in cli("train", *flags(lr=0, **options)).err
    assert "guessing" not in cli("train", *flags(**options)).err


def test_a_nan_loss_stops_the_run_and_names_the_step(cli, tmp_path):
    result = cli("train", *flags(lr=1e30, run_dir="run"))
    assert result.status == 1
    assert "the loss is nan at step 2 " in result.err
    assert summary(tmp_path / "run")["status"] == "failed"


def test_other_folders_are_never_overwritten(cli, tmp_path):
    folder = run(tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    result = cli("train", *flags(run_dir="run", lr=0.2))
    assert (result.status, "other settings (lr)" in result.err) == (2, True)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    assert "not a run folder" in cli("train", *flags(run_dir=".")).err
    (folder / "config.json").write_text(json.dumps(config(folder) | {"format": 3}))
    assert "upgrade" in cli("train", *flags(run_dir="run")).err


@pytest.mark.parametrize(("preset", "warns"), [("cifar100", True), ("digits", False)])
def test_a_paper_size_preset_on_a_cpu_says_how_long(monkeypatch, capsys, preset, warns):
    setup = Setup.load(quick(preset=preset, dataset="digits", n_tasks=5, measure=False))
    progress = console.Progress(setup.settings, setup.stream, setup.origin(17_280, None), 0)
    for step in range(1, 9):
        monkeypatch.setattr(console.time, "monotonic", lambda step=step: 2.0 * step)
        progress.step(step, 0)
    said = "about 48 hours. For a run of a few minutes, use --preset cifar100-cpu"
    assert capsys.readouterr().err.count(said) == warns
