"""A report writes its tables first, and draws only the figures that have changed."""

import os
import shutil
import signal
import sys

import matplotlib
import pytest
from made_up import write_run

from nc_extension.errors import RunError
from nc_extension.report.build import begin_report, build_report
from nc_extension.report.figures import saving
from nc_extension.report.figures.catalog import KINDS
from nc_extension.report.runs.study import Study

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
FIGURES = {"overview-digits", "overview-fashion-mnist"}


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """Two benchmarks, each with the overview as its only figure."""
    out = tmp_path_factory.mktemp("reported")
    for preset in ("digits", "fashion-mnist"):
        write_run(out / preset, preset=preset)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "KINDS", ())
        build_report(out)
    return out


@pytest.fixture
def runs(reported, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "KINDS", ())
    return shutil.copytree(reported, tmp_path / "runs")


def to_draw(runs):
    return {figure.png.stem for figure in begin_report(runs).figures if not figure.is_drawn}


def page(runs):
    return (runs / "report" / "index.html").read_text()


def test_a_second_report_draws_nothing_and_shows_everything(runs, monkeypatch):
    before = page(runs)
    monkeypatch.setattr(saving.FigureFiles, "write_png", lambda *_: pytest.fail("drawn again"))
    build_report(runs)
    assert page(runs).count("<img") == 2
    assert page(runs).partition("</h1>")[2] == before.partition("</h1>")[2]


def test_a_new_seed_redraws_its_own_benchmark_only(runs):
    write_run(runs / "another", preset="digits", seed=7)
    assert to_draw(runs) == {"overview-digits"}
    assert not list((runs / "report").glob("overview-digits.*"))  # it would show the old numbers


def test_other_values_in_the_same_folder_are_noticed(runs):
    shutil.rmtree(runs / "digits")
    write_run(runs / "digits", {"deep_forgetting": 3.5}, preset="digits")
    assert to_draw(runs) == {"overview-digits"}


def test_a_figure_follows_the_colour_that_another_benchmark_moves(runs):
    for name, dataset in (("b", "digits"), ("c", "fashion-mnist")):
        shutil.rmtree(runs / dataset)
        write_run(runs / dataset, own={"model": name, "dataset": dataset})
    before = [figure.fingerprint for figure in begin_report(runs).figures]
    write_run(runs / "first", own={"model": "a", "dataset": "digits"})
    assert begin_report(runs).figures[1].fingerprint != before[1]


def test_other_code_or_another_style_redraws_everything(runs, monkeypatch):
    with matplotlib.rc_context({"axes.grid": True}):
        planned = saving.plan_figures(Study.load(runs), runs / "report")
    assert [figure.is_drawn for figure in planned] == [False, False]
    assert to_draw(runs) == set()
    monkeypatch.setattr(saving, "_source_digest", lambda: "of a later release")
    assert to_draw(runs) == FIGURES


@pytest.mark.parametrize("suffix", ["png", "pdf"])
def test_a_truncated_or_missing_file_is_made_again(runs, suffix):
    path = runs / "report" / f"overview-digits.{suffix}"
    whole = path.read_bytes()
    if suffix == "png":
        path.write_bytes(whole[:-500])
    else:
        path.unlink()
    build_report(runs)
    assert len(path.read_bytes()) == len(whole)


def test_the_tables_and_the_diagnosis_come_before_any_figure(runs, monkeypatch):
    shutil.rmtree(runs / "report")
    monkeypatch.setattr(saving, "KINDS", KINDS)
    report = begin_report(runs)
    assert (runs / "report" / "summary.csv").exists() and "Report: " in report.text
    assert 'class="diagnosis"' in page(runs) and "not drawn yet" in page(runs)
    assert "<img" not in page(runs) and not list((runs / "report").glob("*.png"))


@on_linux
def test_the_commands_workers_draw_what_one_process_draws(runs, reported, cli, monkeypatch):
    shutil.rmtree(runs / "report")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert cli("report", runs).status == 0
    assert "not drawn yet" not in page(runs)
    for name in FIGURES:
        ours, theirs = (folder / "report" / name for folder in (runs, reported))
        assert ours.with_suffix(".png").read_bytes() == theirs.with_suffix(".png").read_bytes()
        assert ours.with_suffix(".pdf").stat().st_size == theirs.with_suffix(".pdf").stat().st_size


@on_linux
def test_a_killed_worker_is_a_clear_error_and_the_tables_stay(runs, monkeypatch):
    shutil.rmtree(runs / "report")
    monkeypatch.setattr(
        saving.FigureFiles, "write_png", lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    )
    with pytest.raises(RunError, match="was killed"):
        begin_report(runs).add_figures(n_workers=2)
    assert (runs / "report" / "summary.csv").exists()
