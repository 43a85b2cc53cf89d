"""Turning one features file per task into a run folder."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import BETWEEN_STEPS, ROOT, blobs, config, metrics, run, summary
from pytest import approx
from torch import nn

from nc_extension import InputError, analyze, analyze_tasks, attach, load_runs

SHORT = {"n_classes": 6, "n_tasks": 3, "n_iters": 10, "nc_every": 0, "save_features": "all"}


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    """TensorBoard's pictures take most of the time."""
    monkeypatch.setattr("nc_extension.store.board.Board.pictures", lambda *_: None)
    monkeypatch.setattr("nc_extension.store.board.Board.diagnose", lambda *_: None)


def files_of(folder):
    return [*sorted(folder.glob("features-task*.npz")), folder / "features.npz"]


def values(folder):
    rows = metrics(folder).fillna({"task": -1})
    rows = rows[~rows.metric.str.contains(f"train_loss|{BETWEEN_STEPS}")]
    return rows.set_index(["trained_task", "metric", "task"]).value


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_a_runs_own_files_give_all_of_its_values(cli, tmp_path, scenario):
    live = run(tmp_path / "live", scenario=scenario, readouts="knn", **SHORT)
    flags = ["--run-dir", "again", "--readouts", "knn", "--model", "mine", "--seed", 3]
    result = cli("analyze", *files_of(live), *flags)
    assert (result.status, "forgetting" in result.out) == (0, True)
    pd.testing.assert_series_equal(values(tmp_path / "again"), values(live), rtol=1e-9)
    assert values(live)[2, "cka", -1] < 1
    row = load_runs("again").iloc[0]
    assert (row.status, row.model, row.seed, row.lr, row.backbone) == (
        "complete",
        "mine",
        3,
        None,
        None,
    )
    assert row.shallow_forgetting == approx(summary(live)["shallow_forgetting"])


def test_released_files_give_their_runs_forgetting():
    (live,) = (ROOT / "tests/released/runs").glob("*-cil-*")
    found = analyze_tasks(files_of(live), "again").summary
    assert found["shallow_forgetting"] == approx(summary(live)["shallow_forgetting"])
    assert found["deep_forgetting"] == approx(summary(live)["deep_forgetting"], abs=2)


class Cosine(nn.Linear):
    def forward(self, x):
        return 9 * nn.functional.normalize(x) @ nn.functional.normalize(self.weight).T


class Net(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.head = nn.Linear(12, 8), head

    def forward(self, x):
        x = self.body(x)
        return [h(x) for h in self.head] if isinstance(self.head, nn.ModuleList) else self.head(x)


HEADS = {
    "growing": lambda task: nn.Linear(8, 2 * task + 2),
    "gaps": lambda task: nn.Linear(8, 4 * task + 4),
    "cosine": lambda task: Cosine(8, 2 * task + 2, bias=False),
    "list": lambda task: nn.ModuleList(nn.Linear(8, 2) for _ in range(task + 1)),
    "deep": lambda task: nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 4)),
}


@pytest.mark.parametrize("kind", HEADS)
def test_every_file_that_attach_writes_is_read(tmp_path, kind):
    torch.manual_seed(0)
    arrays, rows = blobs(n_tasks=2, per_task=2, n=10), torch.randperm(40)
    x, y, t = (torch.tensor(arrays[f"train_{k}"])[rows] for k in ("features", "labels", "tasks"))
    data = x.float(), {"gaps": 2 * y, "list": y % 2}.get(kind, y), t
    model, live = Net(HEADS[kind](0)), []
    options = {"save_features": "all", "scenario": "til" if kind == "list" else "cil"}
    with attach(model, "head", data, data, "live", **options) as monitor:
        for task in range(2):
            model.body, model.head = nn.Linear(12, 8), HEADS[kind](task)
            live.append(monitor.end_task(None if kind == "deep" else range(20)))
    for file, logged in zip(files := files_of(tmp_path / "live"), live, strict=True):
        found = analyze(file)
        assert {("head_accuracy", 0), ("nc3_cos", None), ("entropy_current", None)} < found.keys()
        assert found == approx({key: logged[key] for key in found}, nan_ok=True)
    again = analyze_tasks(files, "again").path
    # A file holds no test logits, so offsets can be scored only if the head's weights give them.
    left_out = re.compile(
        f"{BETWEEN_STEPS}|debias" if kind in ("cosine", "deep", "gaps") else BETWEEN_STEPS
    )
    saved, measured = (values(folder) for folder in (again, tmp_path / "live"))
    saved, measured = (
        own[[not left_out.match(k[1]) for k in own.index]] for own in (saved, measured)
    )
    pd.testing.assert_series_equal(saved, measured, rtol=1e-9)
    reasons = (summary(folder)["undefined"].items() for folder in (again, tmp_path / "live"))
    of_files, of_model = ({k: v for k, v in own if not left_out.match(k)} for own in reasons)
    assert of_files == of_model


def drifting(n_tasks=3):
    """Make one file per task. Each holds every task, in one shuffled order, and features drift."""
    arrays = blobs(n_tasks=n_tasks, per_task=2, n=8, d=6)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(arrays["observed"]))
    fixed = {k: v[order] for k, v in arrays.items() if k.startswith(("train_", "test_"))}
    files = []
    for task in range(n_tasks):
        keys = ("train_features", "test_features")
        moved = {k: fixed[k] + task * rng.normal(size=fixed[k].shape) for k in keys}
        own = {"head_weight": arrays["head_weight"], "probe": "converged", "test_ids": order}
        files.append(fixed | moved | own)
    return files


def rows_of(arrays, split, rows):
    return arrays | {k: v[rows] for k, v in arrays.items() if k.startswith(split)}


def so_far(arrays, task):
    for split in ("train", "test"):
        arrays = rows_of(arrays, split, arrays[f"{split}_tasks"] <= task)
    return arrays


def shuffled(arrays, task):
    for split in ("train", "test"):
        rng = np.random.default_rng(task)
        arrays = rows_of(arrays, split, rng.permutation(len(arrays[f"{split}_labels"])))
    return arrays


def spelled(arrays, labels, tasks):
    names = {"labels": np.array(labels), "tasks": np.array(tasks)}
    return arrays | {
        f"{split}_{part}": names[part][arrays[f"{split}_{part}"]]
        for split in ("train", "test")
        for part in names
    }


def without(arrays, *keys):
    return {key: value for key, value in arrays.items() if key not in keys}


def with_ids(arrays):
    return arrays | {"test_ids": np.array([f"{i}.png" for i in range(len(arrays["test_labels"]))])}


FORMS = {
    "tasks so far": so_far,
    "every test row": lambda a, t: rows_of(a, "train", a["train_tasks"] <= t),
    "no task ids": lambda a, t: without(so_far(a, t), "train_tasks", "test_tasks"),
    "a growing head": lambda a, t: a | {"head_weight": a["head_weight"][: 2 * t + 2]},
    "from one": lambda a, t: spelled(so_far(a, t), range(1, 7), ["task9", "task10", "task11"]),
    "names": lambda a, t: spelled(so_far(a, t), list("abcdef"), ["sky", "land", "sea"]),
    "any order, with ids": lambda a, t: shuffled(so_far(with_ids(a), t), t),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return analyze_tasks(drifting(), tmp_path_factory.mktemp("clean")).summary


def test_forgetting_is_the_drop_between_the_files(clean):
    each = [analyze(**arrays, current_task=task) for task, arrays in enumerate(drifting())]
    for readout, name in (("head", "shallow_forgetting"), ("probe", "deep_forgetting")):
        key = f"{readout}_accuracy"
        assert clean[name] == approx(np.mean([each[j][key, j] - each[2][key, j] for j in (0, 1)]))
    assert clean["deep_forgetting"] > 5


@pytest.mark.parametrize("form", FORMS)
def test_files_in_any_form_give_the_same_run(clean, form):
    files = [FORMS[form](arrays, task) for task, arrays in enumerate(drifting())]
    found = analyze_tasks(files, "run")
    for readout in ("head", "probe"):
        assert found.summary["accuracy"][readout] == [*map(approx, clean["accuracy"][readout])]
    first, _, last = (a["test_features"][a["test_tasks"] == 0] for a in drifting())
    a, b = first - first.mean(0), last - last.mean(0)
    norms = np.linalg.norm(a.T @ a) * np.linalg.norm(b.T @ b)
    assert values(found.path)[2, "cka", 0] == approx(np.linalg.norm(a.T @ b) ** 2 / norms)
    assert len(config(found.path)["class_names"]) == 6


@pytest.mark.parametrize("by_class", [False, True])
def test_cka_is_undefined_for_rows_that_cannot_be_paired(clean, by_class):
    files = [
        without(shuffled(a, task), "head_weight", "test_ids") for task, a in enumerate(drifting())
    ]
    if by_class:
        files = [rows_of(a, "test", a["test_labels"].argsort()) for a in files]
    found = analyze_tasks(files, "run").summary
    assert found["deep_forgetting"] == approx(clean["deep_forgetting"])
    assert "test_ids" in found["undefined"]["cka"]
    assert "neither head_weight" in found["undefined"]["head_accuracy"]
    assert load_runs("run").status[0] == "complete"


def numbered(files):
    return [arrays | {"current_task": task} for task, arrays in enumerate(files)]


def last_with(files, change):
    return [*files[:-1], change(files[-1])]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f[:2], "2 files for the 3 tasks"),
        (lambda f: numbered(f)[::-1], r"files\[0\]: its current_task is '2'"),
        (lambda f: numbered(f)[1:], r"files\[0\]: its current_task is '1'"),
        (lambda f: [so_far(f[1], 1), so_far(f[0], 0), f[2]], r"files\[1\]: .*no training row"),
        (lambda f: [rows_of(a, "train", a["train_tasks"] == t) for t, a in enumerate(f)], "so far"),
        (lambda f: [rows_of(a, "test", a["test_tasks"] == t) for t, a in enumerate(f)], "no test"),
        (lambda f: [without(a, "train_tasks", "test_tasks") for a in f], "no new label"),
        (lambda f: last_with(f, lambda a: without(a, "train_tasks")), "train_tasks is missing"),
        (lambda f: last_with(f, lambda a: a | {"probe": "paper"}), "differ in probe"),
        (lambda f: last_with(f, lambda a: spelled(a, range(6), [1, 0, 2])), "several tasks"),
        (lambda f: sorted(f"T{task}.npz" for task in range(11)), "T10.npz comes before T2.npz"),
        (lambda f: ["a.npz", "a.npz"], "given twice"),
        (lambda f: "a.npz", "must be a list"),
    ],
)
def test_files_that_do_not_make_a_run_are_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        analyze_tasks(change(drifting()), "run")
    assert not Path("run/summary.json").exists() or summary(Path("run"))["status"] == "failed"


def test_the_first_files_of_a_run_and_where_they_may_go(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for task, arrays in enumerate(numbered(drifting())):
        np.savez(f"T{task}.npz", **so_far(arrays, task + 1))
    files = ["analyze", "T0.npz", "T1.npz"]
    result = cli(*files, "--run_dir=~/run", "--json")
    assert f'"deep_forgetting": {summary(tmp_path / "run")["deep_forgetting"]}' in result.out
    assert config(tmp_path / "run")["settings"]["n_tasks"] == 2
    for flags, cause in {
        "": "give --run_dir",
        "--run_dir run": "holds a complete run",
        "--run_dir .": "give a new folder",
        "--run_dir other --readouts probe_all": "every task in every file",
    }.items():
        result = cli(*files, *flags.split())
        assert (result.status, cause in result.err) == (2, True)
