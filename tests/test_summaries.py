"""The small files that stand for finished runs, in a sweep and in a report."""

import json
import os
import shutil
import subprocess

import pandas as pd
import pytest
from helpers import ROOT, flags
from made_up import write_run
from test_claims import write_world

from nc_extension.cli import main
from nc_extension.report import build
from nc_extension.report.claims.judge import judge
from nc_extension.report.claims.tables import full_table
from nc_extension.report.figures.catalog import KINDS
from nc_extension.report.runs.study import Study
from nc_extension.report.tables import final_values
from nc_extension.store.summaries import summary_path, write_run_summary

SMALL = flags(n_classes=9, n_tasks=3, nc_every=10)
GRID = ["--grid", "scenario=cil,dil", "buffer_percent=0,5"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A folder with `out`, which holds four runs, and with their summaries in `kept`."""
    root = tmp_path_factory.mktemp("swept")
    main(["sweep", f"--out={root / 'out'}", f"--summaries={root / 'kept'}", *SMALL, *GRID])
    return root


@pytest.fixture
def kept(swept, tmp_path):
    return shutil.copytree(swept / "kept", tmp_path / "kept")


def assert_same_tables(whole, summarised):
    for table in (final_values.full_table, lambda study: full_table(study, judge(study))):
        pd.testing.assert_frame_equal(table(summarised), table(whole), rtol=1e-4, atol=1e-3)


def test_summaries_give_the_tables_and_verdicts_of_their_runs(swept, tmp_path):
    whole, summarised = Study.load(swept / "out"), Study.load(tmp_path, swept / "kept")
    assert [group.is_whole for group in summarised.groups] == [False] * 4
    assert sum(map(bool, judge(whole).values())) > 20
    assert_same_tables(whole, summarised)


def test_summaries_give_the_diagnosis_and_advice_of_their_runs(swept, tmp_path):
    whole = build.begin_report(swept / "out").text.splitlines()
    summarised = build.begin_report(tmp_path / "new", summaries=swept / "kept").text.splitlines()
    added = [line for line in summarised[:-1] if line not in whole]
    assert len(summarised) == len(whole) + 1
    assert [line[:42] for line in added] == ["4 of 4 runs are read from their summaries."]


def test_summaries_keep_what_every_claim_reads(tmp_path):
    write_world(tmp_path / "out", true=True)
    for folder in (tmp_path / "out").iterdir():
        write_run_summary(folder, summary_path(folder, tmp_path / "kept"))
    summarised = Study.load(tmp_path / "nothing", tmp_path / "kept")
    assert all(judge(summarised).values())
    assert_same_tables(Study.load(tmp_path / "out"), summarised)


def test_figures_of_curves_are_not_drawn_from_summaries(swept, tmp_path):
    study = Study.load(tmp_path, swept / "kept")
    drawn = {kind.name for kind in KINDS if any(plan.draw(study) for plan in kind.plans(study))}
    assert drawn == {"forgetting-parts", "forgetting", "accuracy", "separability"}


def test_a_summary_is_small_and_names_no_path(swept):
    for path in (swept / "kept").iterdir():
        assert path.stat().st_size < 8000
        assert str(swept) not in path.read_text()


def test_another_machine_runs_only_what_has_no_summary(cli, swept, kept, tmp_path):
    missing = min(kept.iterdir())
    missing.unlink()
    result = cli("sweep", "--out", tmp_path / "out", "--summaries", kept, *SMALL, *GRID)
    assert "4 runs, of which 3 are already complete." in result.err
    assert len([*(tmp_path / "out").glob("er_nc*")]) == 1
    assert missing.read_text() == (swept / "kept" / missing.name).read_text()
    study = Study.load(tmp_path / "out", kept)
    assert sorted(group.is_whole for group in study.groups) == [False, False, False, True]
    assert not study.left_out


def test_runs_that_are_complete_already_get_their_summaries(cli, swept, tmp_path):
    command = ["sweep", "--out", swept / "out", "--summaries", tmp_path / "late", *SMALL, *GRID]
    cli(*command, "--dry_run")
    assert not (tmp_path / "late").exists()
    cli(*command)
    for path in (swept / "kept").iterdir():
        assert (tmp_path / "late" / path.name).read_text() == path.read_text()


def test_a_run_that_was_left_unfinished_here_is_read_from_its_summary(swept, tmp_path):
    folder = min((swept / "out").glob("er_nc*"))
    copy = shutil.copytree(folder, tmp_path / folder.name)
    (copy / "summary.json").write_text('{"status": "running"}')
    study = Study.load(tmp_path, swept / "kept")
    assert (len(study.groups), study.left_out) == (4, [])


def test_a_failed_run_gets_no_summary(cli, tmp_path):
    result = cli("sweep", "--out", tmp_path, "--summaries", tmp_path / "kept", *flags(lr=1e30))
    assert result.status == 1
    assert not (tmp_path / "kept").exists()


def edited(text, change):
    content = json.loads(text)
    change(content)
    return json.dumps(content)


DAMAGE = {
    "can't be read (Expecting": lambda text: f"<<<<<<< HEAD\n{text}",
    "can't be read (": lambda text: text[: len(text) // 2],
    "has format 3, from a later release": lambda text: text.replace('"format":2', '"format":3'),
    "has no final": lambda text: edited(text, lambda content: content.pop("final")),
    "has no identity": lambda text: text.replace('"identity"', '"other"'),
    "can't be read (zip": lambda text: edited(text, lambda content: content["curve_steps"].pop()),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_summary_is_named_and_kept(cli, kept, tmp_path, problem):
    path = min(kept.iterdir())
    path.write_text(damaged := DAMAGE[problem](path.read_text()))
    result = cli("sweep", "--out", tmp_path / "out", "--summaries", kept, *SMALL, *GRID)
    assert result.status == 1
    assert f"{path} {problem}" in result.err
    assert path.read_text() == damaged
    study = Study.load(tmp_path / "out", kept)
    assert len(study.groups) == 3
    assert [problem in note.reason for note in study.left_out] == [True]


def test_a_summary_that_an_editor_saved_again_reads_the_same(swept, kept, tmp_path):
    for path in kept.iterdir():
        text = json.dumps(json.loads(path.read_text()), indent=4)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same_tables(Study.load(swept / "out"), Study.load(tmp_path / "nothing", kept))


def test_a_summary_under_another_runs_name_is_not_taken_for_that_run(cli, kept, tmp_path):
    first, second, *_ = sorted(kept.iterdir())
    shutil.copy(first, second)
    result = cli("sweep", "--out", tmp_path / "out", "--summaries", kept, *SMALL, *GRID)
    assert f"{second} belongs to a run with other settings, images or labels" in result.err


def test_a_summary_of_other_images_is_not_taken_for_the_run(cli, kept, tmp_path, monkeypatch):
    path = min(kept.iterdir())
    path.write_text(edited(path.read_text(), lambda run: run["config"].update(data_digest="then")))
    for other in sorted(kept.iterdir())[1:]:
        other.unlink()
    command = ["sweep", "--out", tmp_path / "out", "--summaries", kept, *SMALL, *GRID, "--dry_run"]
    for digest, state in ((None, "complete"), ("then", "complete"), ("now", "damaged")):
        monkeypatch.setattr("nc_extension.sweep.plan.data_digest", lambda _, found=digest: found)
        assert cli(*command).out.split()[0] == state


def test_a_wrong_place_for_summaries_is_refused(cli, tmp_path):
    run = write_run(tmp_path / "out" / "run")
    result = cli("sweep", "--out", tmp_path, "--summaries", run / "config.json", *SMALL)
    assert (result.status, "is a file; give a folder" in result.err) == (2, True)
    result = cli("report", tmp_path / "out", "--summaries", tmp_path / "typo")
    assert (result.status, "typo holds no summary of a run" in result.err) == (2, True)


def test_the_scripts_pass_summaries_to_the_sweep_and_the_report(tmp_path):
    (tmp_path / "nc-extension").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "nc-extension").chmod(0o755)
    chosen = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SUMMARIES": "my results"}
    command = [ROOT / "sweeps" / "no_replay.sh", "digits"]
    words = subprocess.check_output(command, env=chosen, text=True).splitlines()
    assert words.count("--summaries=my results") == 2
