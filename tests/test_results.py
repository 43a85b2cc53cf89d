"""The manual's results against the stored runs, and those against sweeps/results.sh."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import ROOT
from made_up import write_run

from benchmarks.replay import tables as replay
from benchmarks.results import measurements, verdicts
from benchmarks.results.pages import PAGES, PLACE, SUMMARIES, files
from benchmarks.results.studies import Studies, whole_study
from nc_extension import InputError
from nc_extension.report.claims.paper import CLAIMS
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.study import Study
from nc_extension.report.runs.summarised import read_summaries

STORED = sorted(SUMMARIES.iterdir())


@pytest.fixture(scope="module")
def studies():
    return Studies.load(SUMMARIES)


def test_the_readme_and_the_pages_show_the_stored_runs(studies):
    """If this fails, run `python -m benchmarks.results`, and read the pages' sentences again."""
    made = files(studies)
    assert all(PLACE.search(made[page]) for page in PAGES)
    assert [path for path, text in made.items() if path.read_text(encoding="utf-8") != text] == []


def test_the_readmes_sentences_follow_from_the_verdicts(studies):
    found = verdicts.judge_studies(studies)["CIFAR-100"]
    by_claim = split([finding for _, finding in found], lambda finding: finding.claim.name)
    for name in ("gap", "gap-other-methods", "forgotten-as-unseen"):
        assert {finding.verdict for finding in by_claim[name]} == {"holds"}
    assert {finding.verdict for finding in by_claim["small-buffer-deep"]} == {"fails", "unclear"}
    assert "about a third of the current task's projection" in (ROOT / "README.md").read_text()
    for finding in by_claim["forgotten-orthogonal"]:
        assert finding.verdict == "fails"
        assert finding.effect.mean == pytest.approx(100 / 3, abs=3)


def test_every_row_with_a_buffer_has_the_three_seeds():
    groups = whole_study(*read_summaries(replay.SUMMARIES)).groups
    assert {tuple(sorted(t.seed for t in group.trials)) for group in groups} == {(1000, 2000, 3000)}


def test_the_corrected_heads_row_follows_from_the_stored_accuracies():
    stored = [json.loads(path.read_text()) for path in replay.SUMMARIES.glob("er_nc-*-1pct-*")]
    final = [run["results"]["accuracy"]["corrected"][-1] for run in stored]
    (row,) = re.findall(r"\| 1% \| `er_nc`, corrected head \| (\S+)", replay.tables()["replay"])
    assert len(final) == 3
    assert row == f"{np.mean(final):.1f}"


def test_every_claim_has_a_verdict_on_cifar_100(studies):
    found = verdicts.judge_studies(studies)["CIFAR-100"]
    assert {finding.claim for _, finding in found} == set(CLAIMS)


def test_each_method_ran_at_the_rate_that_held_out_data_chose(studies):
    groups = [*studies.other_methods.groups, *studies.pretraining.groups]
    used = {(group["model"], group["lr"]) for group in groups}
    assert used == set(measurements.chosen_rates(studies.rates).items())


def test_the_reduced_table_4_follows_from_the_stored_accuracies(studies):
    header, _, *lines = measurements.table_4(studies.table4).splitlines()
    shown = {line.split("|")[1].strip(): line.split("|")[2:-1] for line in lines}
    assert [group.scenario for group in studies.table4.groups] == ["CIL", "TIL", "DIL"]
    rows = {"head": "Shallow forgetting, here", "probe_authors": "Deep forgetting, here"}
    for column, group in enumerate(studies.table4.groups):
        assert header.split("|")[2 + column].strip() == group.scenario
        stored = [json.loads(run.path.read_text())["results"]["accuracy"] for run in group.runs]
        for readout, row in rows.items():
            drops = [run[readout][j][j] - run[readout][3][j] for run in stored for j in range(3)]
            assert shown[row][column].split()[0] == f"{np.mean(drops):.2f}"


def test_a_rate_is_chosen_by_its_heads_accuracy(tmp_path):
    for lr, head, probe in ((0.03, 20, 60), (0.1, 30, 50), (0.3, 25, 55)):
        values = {"head_accuracy": head, "probe_accuracy": probe}
        write_run(tmp_path / str(lr), values, model="der", lr=lr, holdout=10)
    assert measurements.chosen_rates(Study.load(tmp_path)) == {"der": 0.1}


def test_the_summaries_stay_under_2_mb():
    assert sum(path.stat().st_size for path in STORED) < 2_000_000


def test_no_table_is_made_while_a_summary_is_damaged(tmp_path):
    shutil.copy(STORED[0], tmp_path)
    (tmp_path / STORED[1].name).write_text("{")
    with pytest.raises(InputError, match=re.escape(STORED[1].name)):
        Studies.load(tmp_path)


@pytest.mark.parametrize(
    ("names", "models"),
    [
        ("collapse digits centring pretraining table4", ("er_nc",)),
        pytest.param("rates other_methods", ("der", "fdr", "icarl"), marks=pytest.mark.mammoth),
    ],
)
def test_the_stored_runs_are_those_that_the_script_plans(cli, monkeypatch, tmp_path, names, models):
    """The script starts the command for each sweep. Here those lines are planned in process."""
    monkeypatch.setattr("nc_extension.sweep.plan.model_code", lambda *_: None)  # none is stored
    (tmp_path / "nc-extension").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "nc-extension").chmod(0o755)
    chosen = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STUDIES": names}
    lines = subprocess.check_output(ROOT / "sweeps" / "results.sh", env=chosen, text=True)
    *sweeps, last = lines.splitlines()
    assert last == "report runs/results"
    planned = "".join(cli(*line.split(), "--dry_run").out for line in sweeps)
    stored = {path.name.split(".")[0] for path in STORED if path.name.startswith(models)}
    assert stored == set(re.findall(r"\w+-\S+-seed\d+-\w+", planned))
