import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, summary
from pytest import approx

from benchmarks.rivals import __main__ as command
from benchmarks.rivals import exemplar_free
from benchmarks.rivals.tables import comparison
from benchmarks.rivals.tables import tested as on_the_test_set
from nc_extension import InputError

TOOLBOXES = Path(os.environ.get("NC_TOOLBOXES", ROOT / "toolboxes")).absolute()
DATA = Path(os.environ.get("NC_DATA_ROOT", ROOT / "data")).absolute()
TINY = ["--preset=digits", "--n_classes=4", "--n_tasks=2", "--n_iters=60", "--results=results.csv"]


def recorded():
    """The one row that was written, which must agree with its run's own summary."""
    (row,), (folder,) = pd.read_csv("results.csv").itertuples(), Path("runs/rivals").iterdir()
    assert row.accuracy == approx(np.mean(summary(folder)["accuracy"]["head"][-1]), abs=1e-3)
    assert row.forgetting_head == approx(summary(folder)["forgetting_head"], abs=1e-3)
    assert row.seconds > 0 < row.er_nc_seconds
    return row


def test_a_run_adds_its_row_with_its_flags_and_the_bytes_of_its_buffer(monkeypatch, no_pictures):
    monkeypatch.setattr(
        "sys.argv", ["rivals", "replay-20", "buffer_percent=null", "buffer_size=40", *TINY]
    )
    command.main()
    assert (recorded().flags, recorded().stored_bytes) == (
        "buffer_percent=None buffer_size=40",
        40 * 64,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("frozen --lr=0.5", "--lr is not taken here"),
        ("frozen --probe=paper", "--probe is not taken here"),
        ("frozen --sed=1", "--sed=1 is not taken here"),
        ("frozen holdout=50", "holdout is the same for every contender"),
        ("frozen --n_iters=1", "give --results another file"),
        ("adagauss lambda=1", "lambda is not a flag of this contender"),
    ],
)
def test_a_run_that_its_row_would_misdescribe_is_refused(monkeypatch, words, message):
    monkeypatch.setattr("sys.argv", ["rivals", *words.split(), "--preset=digits"])
    with pytest.raises(InputError, match=message):
        command.main()


def run_rival(checkout, words):
    if not (TOOLBOXES / checkout).is_dir() or not (DATA / "cifar100").is_dir():
        pytest.skip(f"needs {checkout} and CIFAR-100's image folders: see test_toolboxes.py")
    line = [sys.executable, "-m", "benchmarks.rivals", *words.split(), *TINY]
    line += ["--preset=cifar100-cpu", f"--data_root={DATA}"]
    paths = {"PYTHONPATH": f"{ROOT}{os.pathsep}{TOOLBOXES / 'packages'}"}
    environment = os.environ | paths | {"NC_TOOLBOXES": str(TOOLBOXES)}
    done = subprocess.run(line, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-2000:]


def test_lwf_runs_from_its_own_checkout():
    run_rival("PyCIL", "lwf")
    assert recorded().accuracy > 35  # chance is 25


def test_adagauss_runs_from_its_own_checkout_and_scores_alike_when_it_is_not_measured():
    run_rival("AdaGauss", "adagauss S=8 lamb=10 lr=0.1")
    assert (measured := recorded().accuracy) > 35  # chance is 25
    run_rival("AdaGauss", "adagauss S=8 lamb=10 lr=0.1 --measure=off")
    assert pd.read_csv("results.csv").accuracy.tolist() == approx([measured, measured])


def test_the_tables_pair_by_seed_and_keep_the_search_out():
    def row(contender, flags, seed, accuracy, holdout=0, n_tasks=5):
        about = {"preset": "cifar100-cpu", "contender": contender, "flags": flags}
        about |= {"holdout": holdout, "n_classes": 50, "n_tasks": n_tasks}
        parts = {"forgetting_features": -1, "forgetting_competition": 2, "forgetting_head": 3}
        costs = {"seconds": 6, "er_nc_seconds": 4, "stored_bytes": 1_234_000}
        return about | {"seed": seed, "accuracy": accuracy, "probe": 50} | parts | costs

    rows = [row("recipe-2", "model=er_keep recipe=2", seed, 10 * seed) for seed in (1, 2, 3)]
    rows += [row("recipe-1", "model=er_keep recipe=1", seed, 9 * seed) for seed in (3, 1, 2)]
    rows += [row("recipe-1", "model=er_keep recipe=1", 1, 77, 10), row("recipe-1", "lr=1", 1, 88)]
    rows += [row("recipe-1", "model=er_keep recipe=1", 1, 66, n_tasks=2)]
    table = comparison(on_the_test_set(pd.DataFrame(rows), "cifar100-cpu"))
    assert table.endswith("| 18.0 ± 22.4 | 2.0 ± 2.5 | 50.0 | 1.50 | 1,234 |")


def test_the_exemplar_free_table_shows_only_whole_runs_on_the_test_set():
    def row(seed, accuracy, **changes):
        about = {"preset": "cifar100-cold", "contender": "preset", "flags": None, "seed": seed}
        about |= {"holdout": 0, "n_classes": 100, "n_tasks": 10, "seconds": 600}
        return about | {"stored_bytes": 5e7, "accuracy": accuracy, "unmirrored": 1} | changes

    rows = [row(1, 99), row(1, 50), row(2, 51), row(3, 52), row(1, 40, n_tasks=20)]
    rows += [row(4, 99, holdout=10), row(5, 99, n_classes=20), row(6, 99, flags="lr=1")]
    ours, _, frozen, *_ = (exemplar_free.cells(r, pd.DataFrame(rows)) for r in exemplar_free.ROWS)
    assert ours[4:] == ["51.0 ± 2.5", "40.0 (one seed)", "10", "50"]
    assert frozen[4:] == ["not run", "", "", ""]


@pytest.mark.parametrize("words", ["slca backbone_lr=0.01", "preset model=er_keep mirror=true"])
def test_a_run_that_is_not_measured_is_scored_after_its_last_task(monkeypatch, words):
    monkeypatch.setattr("sys.argv", ["rivals", *words.split(), *TINY, "--measure=off"])
    command.main()
    (row,) = pd.read_csv("results.csv").itertuples()
    assert row.accuracy > 70  # with only the last task's classes, it would be 50
    assert np.isnan(row.probe) and np.isnan(row.unmirrored) == ("mirror" not in words)
