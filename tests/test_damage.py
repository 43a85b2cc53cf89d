"""Run folders whose files were truncated, or saved again by another program."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, flags, metrics, quick, run, same_run, summary

from nc_extension import InputError, load_runs
from nc_extension.hosts.setup import Setup
from nc_extension.store.checkpoint import Checkpoint
from nc_extension.store.metrics_file import MetricsFile, by_step, read_rows, rows_before
from nc_extension.store.releases.logs import row_count
from nc_extension.sweep.plan import Job

SHORT = {"n_classes": 4, "n_tasks": 2, "n_iters": 6, "nc_every": 2, "checkpoint_every": 0}
(RELEASED_KILLED,) = (ROOT / "tests/released/runs").glob("*-til-*")


def by_pandas(**options):
    def save(data):
        table = pd.read_csv(io.BytesIO(data), converters={"value": float})
        return table.to_csv(**options).encode()

    return save


LOSSLESS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "mark": lambda data: b"\xef\xbb\xbf" + data,
    "empty rows": lambda data: data + b",,,,\n\n",
    "torn": lambda data: data + b"9,1,nc1_wi",
    "spaces": lambda data: data.replace(b",", b" , ").replace(b"step", b"Step"),
    "pandas": by_pandas(),
    "quoted": by_pandas(index=False, quoting=1),
}
ROUNDED = by_pandas(index=False, float_format="%.9g", lineterminator="\r\n")


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def without_last(count):
    return lambda data: b"".join(data.splitlines(keepends=True)[:-count])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A whole run, and that run stopped with rows logged after its checkpoint at step 8."""
    folder = tmp_path_factory.mktemp("made")
    run(folder / "whole", **SHORT)
    setup = Setup.load(quick(run_dir=str(folder / "stopped"), **SHORT))
    with pytest.raises(KeyboardInterrupt), setup.trainer(setup.network()) as active:
        for task in range(2):
            active.begin_task()
            while active.steps_left:
                active._saved_at = float("inf") if active.recorder.steps >= 8 else 0
                active.take_step()
            if task == 1:
                raise KeyboardInterrupt
            active.end_task()
    return folder


def notes(folder):
    return Checkpoint.load(folder / "checkpoint.safetensors").notes


def rows_kept(log, notes, steps):
    if "metrics_bytes" in notes:
        notes = notes | {"metrics_rows": row_count(log, notes, steps)}
    return rows_before(log, notes, steps)


@pytest.mark.parametrize("form", [*LOSSLESS, "rounded"])
@pytest.mark.parametrize("released", [False, True])
def test_resuming_keeps_the_same_rows_however_they_were_saved(made, tmp_path, form, released):
    source, steps = (RELEASED_KILLED, 20) if released else (made / "stopped", 6)
    log = shutil.copy(source / "metrics.csv", tmp_path / "metrics.csv")
    table = metrics(source)
    assert table.step.max() > notes(source)["step"]
    edit(log, LOSSLESS.get(form, ROUNDED))
    kept = pd.DataFrame(rows_kept(log, notes(source), steps))
    pd.testing.assert_frame_equal(kept, table[table.step <= notes(source)["step"]], rtol=1e-8)


@pytest.mark.parametrize("released", [False, True])
def test_rows_lost_before_the_checkpoint_are_refused(made, tmp_path, released):
    source, steps = (RELEASED_KILLED, 20) if released else (made / "stopped", 6)
    data, log = (source / "metrics.csv").read_bytes(), tmp_path / "metrics.csv"
    later = int((metrics(source).step > notes(source)["step"]).sum())
    for left in (without_last(later + 1)(data), data[:200], data[:10], b""):
        log.write_bytes(left)
        with pytest.raises(InputError, match=r"metrics\.csv"):
            rows_kept(log, notes(source), steps)


def test_a_checkpoint_of_a_tasks_last_step_comes_before_its_rows(made):
    rows = read_rows(log := made / "whole" / "metrics.csv")
    before = [row for row in rows if row.step < 6]
    assert rows_before(log, {"step": 6, "task": 0, "metrics_rows": len(before)}, 6) == before


def test_a_run_resumes_past_crlf_and_a_truncated_picture(made, tmp_path, cli):
    folder = shutil.copytree(made / "stopped", tmp_path / "run")
    edit(folder / "metrics.csv", lambda data: LOSSLESS["mark"](LOSSLESS["crlf"](data)))
    edit(folder / "pictures-task0.npz", lambda data: data[:-40])
    result = cli("train", *flags(run_dir=folder, **SHORT))
    assert (result.status, "pictures-task0.npz can't be read" in result.err) == (0, True)
    assert same_run(folder, made / "whole")


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("metrics.csv", without_last(1)),
        ("metrics.csv", lambda data: data[:-3]),
        ("metrics.csv", lambda data: data.replace(data.splitlines(keepends=True)[3], b"")),
        ("metrics.csv", lambda data: b""),
        ("metrics.csv", None),
        ("summary.json", lambda data: data[:50]),
        ("summary.json", lambda data: b"{}"),
        ("summary.json", None),
        ("config.json", lambda data: data[:50]),
    ],
)
def test_train_a_sweep_and_a_report_name_the_same_file(made, tmp_path, cli, file, change):
    shutil.copytree(made / "whole", tmp_path / "good")
    path = shutil.copytree(made / "whole", tmp_path / "bad") / file
    edit(path, change) if change else path.unlink()
    before = {p: p.read_bytes() for p in path.parent.glob("*.*")}
    result = cli("train", *flags(run_dir=path.parent, **SHORT))
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    job = Job(quick(run_dir=str(path.parent), **SHORT), "bad", None)
    assert (job.state, job.damage.startswith(f"{path} ")) == ("damaged", True)
    assert job.damage in result.err
    with pytest.warns(UserWarning, match=f"bad is damaged: {file}"):
        assert load_runs(tmp_path).head_accuracy.count() == 1
    assert {p: p.read_bytes() for p in path.parent.glob("*.*")} == before


def test_a_spreadsheets_copy_and_a_truncated_picture_leave_a_run_complete(made, tmp_path, cli):
    folder = shutil.copytree(made / "whole", tmp_path / "run")
    edit(folder / "metrics.csv", ROUNDED)
    edit(folder / "pictures-task1.npz", lambda data: data[:100])
    result = cli("train", *flags(run_dir=folder, **SHORT))
    assert (result.status, "already complete" in result.err) == (0, True)
    assert "pictures-task1.npz can't be read" in result.err
    expected = pytest.approx(summary(folder)["deep_forgetting"])
    assert load_runs(folder).deep_forgetting[0] == expected


def test_a_layers_name_stays_text(tmp_path):
    values = {(f"cka@{name}", None): 1 / 3 for name in ('a,"b"', "two\nlines", "=1+1", "é")}
    MetricsFile(tmp_path / "metrics.csv", []).append(1, 0, values | {("snr", 2): np.float64(8)})
    assert by_step(read_rows(tmp_path / "metrics.csv")) == {1: values | {("snr", 2): 8}}
    assert metrics(tmp_path).metric.tolist() == [*(name for name, _ in values), "snr"]
