"""A report writes its tables first, and then replaces the figures of the report before it."""

import shutil
import signal

import pytest
from made_up import write_run

from nc_extension.errors import RunError
from nc_extension.report.build import begin_report
from nc_extension.report.figures import saving

PNGS = {"overview-digits.png", "overview-fashion-mnist.png"}
PDFS = {"overview-digits.pdf", "overview-fashion-mnist.pdf"}


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """Two benchmarks, each with the overview as its only figure, and with PDFs."""
    out = tmp_path_factory.mktemp("reported")
    write_run(out / "digits", preset="digits")
    write_run(out / "fashion-mnist", preset="fashion-mnist", model="er_keep")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "KINDS", ())
        begin_report(out, pdf=True).add_figures()
    return out


@pytest.fixture
def runs(reported, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "KINDS", ())
    return shutil.copytree(reported, tmp_path / "runs")


def figures(runs):
    return {path.name for path in (runs / "report").iterdir() if path.suffix in (".png", ".pdf")}


def page(runs):
    return (runs / "report" / "index.html").read_text()


def test_pdfs_are_there_only_after_a_report_that_asks_for_them(runs, cli):
    assert cli("report", runs).status == 0
    assert figures(runs) == PNGS and ".pdf" not in page(runs)
    assert cli("report", runs, "--pdf").status == 0
    assert figures(runs) == PNGS | PDFS and "overview-digits.pdf" in page(runs)


def test_the_tables_come_first_and_no_old_figure_stays_beside_them(runs):
    (runs / "report" / "summary.csv").unlink()
    report = begin_report(runs)
    assert (runs / "report" / "summary.csv").exists() and "Report: " in report.text
    assert 'class="diagnosis"' in page(runs) and "not drawn yet" in page(runs)
    assert "<img" not in page(runs) and not figures(runs)


def test_old_figures_are_removed_even_if_their_page_was_moved(runs):
    (runs / "report" / "index.html").rename(runs / "sent.html")
    begin_report(runs)
    assert not figures(runs)


def test_a_report_in_between_leaves_no_pdf_behind(runs):
    first = begin_report(runs)
    begin_report(runs, pdf=True).add_figures()
    first.add_figures()
    assert figures(runs) == PNGS


def test_a_users_own_files_are_kept(runs):
    out, own = runs / "report", {"digits.pdf", "mine.png", "overview-digits.pdf"}
    shutil.copy(out / "overview-digits.pdf", out / "digits.pdf")
    shutil.copy(out / "overview-digits.png", out / "mine.png")
    begin_report(runs)
    (out / "overview-digits.pdf").write_text("converted from the PNG")
    begin_report(runs, pdf=True)  # it is stopped before it draws
    begin_report(runs).add_figures()
    assert figures(runs) == own | PNGS


def test_a_figure_alone_keeps_the_name_and_colour_of_its_method(runs):
    study = begin_report(runs).content.study
    last = study.groups[-1]
    assert study.part([last]).method(last) == study.method(last)
    assert study.method(last).index == 1


def test_a_small_report_starts_no_worker(runs, monkeypatch):
    drawn_here = []
    monkeypatch.setattr(saving.FigureFiles, "write", lambda files, _: drawn_here.append(files))
    begin_report(runs).add_figures(most_workers=8)
    assert {files.png.name for files in drawn_here} == PNGS


def test_the_commands_workers_draw_what_one_process_draws(runs, reported, cli, monkeypatch):
    monkeypatch.setattr(saving, "FIGURES_PER_WORKER", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert cli("report", runs, "--pdf").status == 0
    assert page(runs).count("<img") == 2
    for name in PNGS:
        ours, theirs = (folder / "report" / name for folder in (runs, reported))
        assert ours.read_bytes() == theirs.read_bytes()
        assert ours.with_suffix(".pdf").stat().st_size == theirs.with_suffix(".pdf").stat().st_size


def test_a_killed_worker_is_a_clear_error_and_the_tables_stay(runs, monkeypatch):
    shutil.rmtree(runs / "report")
    monkeypatch.setattr(saving, "FIGURES_PER_WORKER", 1)
    monkeypatch.setattr(saving.FigureFiles, "write", lambda *_: signal.raise_signal(signal.SIGKILL))
    with pytest.raises(RunError, match="was killed"):
        begin_report(runs).add_figures(most_workers=2)
    assert (runs / "report" / "summary.csv").exists()
