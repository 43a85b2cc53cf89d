"""The table of Last, Avg and forgetting, in its three formats."""

import re
import shutil
import subprocess

import pandas as pd
import pytest
from made_up import write_run
from pytest import approx
from scipy import stats

from nc_extension.report.runs.study import Study
from nc_extension.report.tables import latex
from nc_extension.report.tables.paper_table import paper_tables


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    monkeypatch.setattr("nc_extension.report.build.plan_figures", lambda *_: [])


def write_method(folder, model, percent, last, average, forgetting, more=None, seeds=(-1, 0, 1)):
    for shift in seeds:
        values = {
            "head_pooled_accuracy": last + shift,
            "head_pooled_incremental_accuracy": average + shift,
            "shallow_forgetting": forgetting + shift,
        }
        settings = {"model": model, "buffer_percent": percent, "seed": shift + 1}
        write_run(folder / f"{model}-{percent}-{shift}", values | (more or {}), **settings)


def bold_means(folder):
    return re.findall(r"\\textbf\{(.*?)\} ", latex.paper_document(paper_tables(Study.load(folder))))


def test_the_three_formats_have_the_same_numbers_and_the_same_best(cli, tmp_path):
    write_method(tmp_path, "er_nc", 1, 20, 45, 50)
    write_method(tmp_path, "der", 1, 25, 40, 30)
    write_method(tmp_path, "er_nc", 5, 33, 55, 10)
    write_method(tmp_path, "der", 5, 33.02, 52, 12)
    assert cli("report", ".").status == 0
    best = ["45.0", "25.0", "30.0", "33.0", "55.0", "10.0", "33.0"]

    page = (tmp_path / "report/index.html").read_text()
    assert re.findall(r'<td class="number"><b>(.*?)</b><small> ± 2.5', page) == best
    source = (tmp_path / "report/paper-table.tex").read_text()
    assert re.findall(r"\\textbf\{(.*?)\}", source) == best
    row = r"er\_nc & 1\% & 3 & 20.0 $\pm$ 2.5 & \textbf{45.0} $\pm$ 2.5 & 50.0 $\pm$ 2.5 \\"
    assert row in source and "at each buffer size" in source

    table = pd.read_csv(tmp_path / "report/paper-table.csv")
    assert table.last_best.tolist() == [False, True, True, True]
    assert table.forgetting_best.tolist() == [False, True, True, False]
    assert table.avg_mean.tolist() == [45, 40, 55, 52]
    interval = stats.ttest_1samp([19, 20, 21], 0).confidence_interval()
    assert (table.last_low[0], table.last_high[0]) == approx(interval)


def test_methods_that_share_no_buffer_size_all_compete(tmp_path):
    write_method(tmp_path, "er_keep", 0, 41, 50, 18)
    assert bold_means(tmp_path) == []
    write_method(tmp_path, "er_nc", 20, 40, 52, 8)
    assert bold_means(tmp_path) == ["41.0", "52.0", "8.0"]


def test_a_readout_has_a_row_only_on_request(cli, tmp_path):
    names = ("accuracy", "pooled_accuracy", "pooled_incremental_accuracy", "forgetting")
    corrected = {f"corrected_{name}": v for name, v in zip(names, (1, 31, 44, 28), strict=True)}
    write_method(tmp_path, "er_nc", 1, 20, 45, 50, corrected)
    (table,) = paper_tables(Study.load(tmp_path))
    assert [entry.name for entry in table.entries] == ["er_nc"]
    assert cli("report", tmp_path, "--rows", "corrected,probe").status == 0
    table = pd.read_csv(tmp_path / "report/paper-table.csv")
    assert table.method.tolist() == ["er_nc", "er_nc + corrected head", "er_nc + probe"]
    assert table.last_best.tolist() == table.forgetting_best.tolist() == [False, True, False]
    refused = cli("report", tmp_path, "--rows", "ridge")
    assert refused.status == 2 and "choose from probe, corrected" in refused.err


def test_the_mean_over_tasks_of_an_older_run_is_never_passed_off_as_last(tmp_path):
    write_run(tmp_path / "old", {"head_accuracy": 99}, model="der", seed=1)
    write_run(tmp_path / "old-seed", seed=7)
    write_method(tmp_path, "er_nc", 5, 20, 45, 50, seeds=(0, 1))
    (table,) = paper_tables(Study.load(tmp_path))
    mixed, old = table.entries
    assert old.texts("last") == ("not recorded", "")
    assert mixed.texts("last") == ("20.5", " ± 6.4 (n = 2)")


def test_nothing_is_best_while_a_rival_has_no_value(tmp_path):
    write_method(tmp_path, "er_nc", 5, 20, 45, 50)
    write_method(tmp_path, "der", 5, 25, 40, 20)
    write_run(tmp_path / "old", {"head_accuracy": 99}, model="fdr", buffer_percent=5)
    assert bold_means(tmp_path) == ["20.0"]  # forgetting, which all three have


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_it_compiles_alone_and_fits_a_papers_column(tmp_path):
    write_method(tmp_path, "er_nc", 5, 20, 45, -5)
    write_method(tmp_path, "der", 5, 25, 40, 30)
    write_run(tmp_path / "odd", own={"model": r"[$x_$ & 50% \ {é}]"})
    (tmp_path / "table.tex").write_text(latex.paper_document(paper_tables(Study.load(tmp_path))))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{table}\end{document}"
    )
    for name in ("table", "paper"):
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", name]
        assert "Overfull" not in subprocess.check_output(command, text=True)
    assert r"\newlabel{tab:digits-cil}{{1}" in (tmp_path / "paper.aux").read_text()


def test_a_joint_run_is_a_row_of_its_own_and_never_the_best(cli, tmp_path):
    write_method(tmp_path, "er_nc", 5, 20, 45, 50)
    write_method(tmp_path, "der", 5, 25, 40, 30)
    write_run(tmp_path / "joint", {"head_pooled_accuracy": 70}, n_tasks=1)
    write_run(tmp_path / "other data", {"head_pooled_accuracy": 99}, n_tasks=1, n_classes=4)
    write_run(tmp_path / "til", {"head_pooled_accuracy": 80}, scenario="til")
    assert cli("report", ".").status == 0
    source = (tmp_path / "report/paper-table.tex").read_text()
    assert re.findall("joint er.*", source) == [r"joint er\_nc & n/a & 1 & 70.0 & n/a & n/a \\"]
    assert bold_means(tmp_path) == ["45.0", "25.0", "30.0"]
    assert "<td>joint er_nc</td>" in (tmp_path / "report/index.html").read_text()


def test_each_frozen_backbone_has_its_joint_probe(tmp_path):
    for backbone, probe in (("mlp", 80), ("small-cnn", 60)):
        for classifier in ("ncm", "ridge"):
            settings = {"model": "frozen", "backbone": backbone, "classifier": classifier}
            write_run(
                tmp_path / backbone / classifier, {"probe_pooled_accuracy": probe}, **settings
            )
    write_run(tmp_path / "trained", {"probe_pooled_accuracy": 99})
    (table,) = paper_tables(Study.load(tmp_path))
    bounds = {entry.name: entry.texts("last")[0] for entry in table.sections[-1]}
    assert bounds == {"joint linear probe, mlp": "80.0", "joint linear probe, small-cnn": "60.0"}


def test_a_classifier_is_named_even_if_it_is_the_only_one(tmp_path):
    write_run(tmp_path / "replaced", classifier="ridge")
    write_run(tmp_path / "own", model="er_keep")
    (table,) = paper_tables(Study.load(tmp_path))
    assert [entry.name for entry in table.entries] == ["er_nc, ridge classifier", "er_keep"]
