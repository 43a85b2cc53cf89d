"""What a report says and draws."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import metrics, run, summary
from made_up import write_run
from matplotlib import rc_context
from pytest import approx
from scipy import stats

from nc_extension import InputError, load_metrics, load_runs
from nc_extension.report.figures.against_buffer import decay_factor
from nc_extension.report.figures.catalog import KINDS, OVERVIEW
from nc_extension.report.figures.drawing import STYLE
from nc_extension.report.findings import sentences
from nc_extension.report.runs.baseline import against_baseline
from nc_extension.report.runs.study import Study
from nc_extension.report.tables import latex
from nc_extension.report.tables.final_values import difference_table, headline_table
from nc_extension.store.pictures import plane

KIND = {kind.name: kind for kind in (OVERVIEW, *KINDS)}
ODD = r"<b>$x_$ & 50% \ {é} [α] 雪"
HEADS = {"er_nc": [30, 40, 50], "der": [35, 46, 54]}
PROBES = {"er_nc": 60, "der": 61}


def draw(name, folder):
    study = Study.load(folder)
    with rc_context(STYLE):
        return [figure for plan in KIND[name].plans(study) if (figure := plan.draw(study))]


def legend(figure):
    return {
        text.get_text().strip(): line
        for text, line in zip(
            figure.legends[0].texts, figure.legends[0].legend_handles, strict=True
        )
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    for percent in (0, 5, 100):
        layers = "body.1" if percent == 5 else None
        options = {"buffer_percent": percent, "layers": layers}
        run(out / str(percent), n_tasks=3, n_classes=6, n_iters=25, **options)
    run(out / "narrow", bottleneck_dim=2, n_tasks=3, n_classes=6, n_iters=25)
    return out


@pytest.fixture(scope="module")
def two_methods(tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    for model, heads in HEADS.items():
        for percent in (1, 5):
            for seed, head in enumerate(heads):
                values = {"head_accuracy": head + percent, "probe_accuracy": PROBES[model]}
                settings = {"model": model, "seed": seed, "buffer_percent": percent}
                write_run(out / f"{model}-{percent}-{seed}", values, **settings)
    return out


CURVES = "nc1_ratio nc2_cos_mean nc2_cos_std nc3_distance nc4_agreement"
# For each figure, a run that it shows, and that run's final metrics or pictures that it must hold.
SHOWN = {
    "overview": ("5", "head_accuracy probe_accuracy shallow_forgetting deep_forgetting"),
    "forgetting-parts": ("5", "forgetting_features forgetting_competition forgetting_head"),
    "accuracy-by-classes": ("5", "head_pooled_accuracy"),
    "task-confusion": ("5", "confusion_head confusion_probe"),
    "forgetting": ("0", "shallow_forgetting deep_forgetting"),
    "accuracy": ("0", "head_accuracy probe_accuracy"),
    "accuracy-over-tasks": ("5", "head_accuracy probe_accuracy"),
    "stability": ("5", "tracked_accuracy tracked_accuracy_past"),
    "accuracy-matrices": ("5", "head_accuracy/0 probe_accuracy/1"),
    "forgetting-by-depth": ("5", "deep_forgetting deep_forgetting@body.1"),
    "collapse": ("5", f"{CURVES} nc1_ratio/0"),
    "collapse-by-method": ("narrow", CURVES),
    "collapse-by-buffer": ("100", CURVES),
    "rank": ("5", "means_rank"),
    "projection": ("0", "projection_norm/0 projection_norm/2"),
    "snr-decay": ("0", "snr/0"),
    "separability": ("5", "snr variance_ratio inactive_ratio mean_norm_observed mixture_weight"),
    "gap": ("5", "mean_gap cov_gap cov_rank_population lda_population lda_buffer"),
    "gram": ("0", "gram"),
    "norms": ("5", "mean_norm_observed mean_norm_population"),
}


def drawn_numbers(figure):
    parts = []
    for axes in figure.axes:
        parts += [line.get_xydata() for line in axes.lines]
        parts += [points.get_offsets() for points in axes.collections]
        parts += [image.get_array() for image in axes.images]
        parts += [
            bar.get_width() for bars in axes.containers for bar in getattr(bars, "patches", ())
        ]
    return np.concatenate([np.ravel(np.asarray(part, dtype=float)) for part in parts])


def stored_numbers(folder, name):
    pictures = np.load(folder / f"pictures-task{1 if name == 'gram' else 2}.npz")
    if name in pictures:
        return pictures[name].ravel() * (100 if name.startswith("confusion") else 1)
    metric, _, task = name.partition("/")
    rows = metrics(folder).fillna({"task": -1})
    return [rows[(rows.metric == metric) & (rows.task == int(task or -1))].value.iloc[-1]]


@pytest.mark.parametrize("name", [name for name in KIND if name != "boundary"])
def test_every_kind_of_figure_shows_the_values_of_real_runs(trained, name):
    figure, (folder, quantities) = draw(name, trained)[0], SHOWN[name]
    drawn = drawn_numbers(figure)
    for quantity in quantities.split():
        for value in stored_numbers(trained / folder, quantity):
            length = abs(value) if name == "forgetting-parts" else value  # a gain points left
            assert np.isclose(drawn, length, rtol=1e-5).any(), quantity
    assert not figure.get_suptitle()


def test_the_boundary_figure_shows_each_tasks_plane_and_names_its_marks(trained):
    (figure,) = draw("boundary", trained)
    for task, axes in enumerate(figure.axes[:3]):
        stored = plane(np.load(trained / "5" / f"pictures-task{task}.npz"))
        assert np.array_equal(axes.images[0].get_array(), stored)
    assert legend(figure)["fitted to observed data"].get_linestyle() == "--"
    assert sum(name.endswith("in the buffer") for name in legend(figure)) == 2
    assert not figure.get_suptitle()


def test_pandas_loaders(trained):
    table = load_runs(trained).set_index("run")
    expected = summary(trained / "5")["deep_forgetting"]
    assert table.loc[str(trained / "5"), "deep_forgetting"] == expected
    assert table.loc[str(trained / "narrow"), "bottleneck_dim"] == 2
    counts = load_metrics(trained).groupby("run").size()
    assert counts[str(trained / "0")] == len(metrics(trained / "0"))


def test_the_answer_says_which_is_better_and_why(two_methods):
    study = Study.load(two_methods)
    low, high = stats.ttest_rel(HEADS["der"], HEADS["er_nc"]).confidence_interval()
    assert sentences.rankings(study, []) == [
        "CIL, buffer 5%: der is better than er_nc, by 5.0 points of final accuracy "
        f"(95% interval {low:.1f} to {high:.1f}, from 3 paired seeds). The lead comes mostly from "
        "its head: the features account for +1.0 ± 0.0 points (the difference between the two "
        "probes), and the head for +4.0 ± 2.5. "
        "Of the 2 buffer sizes that both were run with, der is ahead at 2."
    ]


@pytest.mark.parametrize(
    ("heads", "words"),
    [([41, 30, 55], "chance could explain that"), ([45], "one seed, so no interval")],
)
def test_no_method_is_called_better_without_evidence(tmp_path, heads, words):
    for seed, head in enumerate(heads):
        write_run(tmp_path / f"a{seed}", seed=seed)
        write_run(tmp_path / f"b{seed}", {"head_accuracy": head}, seed=seed, lr=0.5)
    (sentence,) = sentences.rankings(Study.load(tmp_path), [])
    assert words in sentence and "better" not in sentence


def test_a_corrected_head_is_compared_too(tmp_path):
    write_run(tmp_path / "a", {"corrected_accuracy": 55})
    write_run(tmp_path / "b", {"head_accuracy": 50}, model="der")
    (sentence,) = sentences.rankings(Study.load(tmp_path), [])
    assert "der is ahead of er_nc by 10.0" in sentence
    assert "With its corrected head, er_nc is 5.0 points above der with its own head" in sentence


def test_a_baseline_is_paired_at_each_buffer_unless_it_names_one(two_methods):
    study = Study.load(two_methods)

    def differences(*words):
        pairs, _ = against_baseline(study, words)
        return [(study.describe(p.group), p.difference("head_accuracy").mean) for p in pairs]

    assert differences("er-nc") == [("der, CIL, buffer 1%", 5), ("der, CIL, buffer 5%", 5)]
    assert differences("lr=1e-1") == differences("model=er_nc") == differences("er-nc")
    assert [lead for _, lead in differences("er_nc", "buffer_percent=5%")] == [-4, 1, 5]
    with pytest.raises(InputError, match=r"matches no run.*er_nc; der"):
        differences("ewc")
    with pytest.raises(InputError, match="'er_nc lr=1' matches no run"):  # one word, by its quotes
        differences("er_nc lr=1")


def test_each_run_is_paired_with_the_baseline_that_differs_from_it_least(tmp_path):
    for rate, head in ((0.1, 40), (0.5, 30)):
        write_run(tmp_path / f"base{rate}", {"head_accuracy": head}, lr=rate)
        write_run(tmp_path / f"kept{rate}", {"head_accuracy": 45}, lr=rate, model="er_keep")
    write_run(tmp_path / "between", lr=0.3, model="er_keep")
    pairs, left_out = against_baseline(Study.load(tmp_path), ["er_nc"])
    leads = {pair.group["lr"]: pair.difference("head_accuracy").mean for pair in pairs}
    assert leads == {0.1: 5, 0.5: 15}
    assert [(note.run, note.reason) for note in left_out] == [
        ("between", "several baselines fit it; name more settings in --baseline")
    ]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({}, "er_keep, recipe 2"),
        ({"lr": 0.1}, "er_keep, learning rate 0.1, recipe 2"),
        ({"recovery_weight": 3}, "er_keep, recipe 2, recovery weight 3"),
    ],
)
def test_recipe_2_is_named_without_the_defaults_that_it_sets(tmp_path, given, name):
    write_run(tmp_path / "first", model="er_keep", recipe=1)
    write_run(tmp_path / "second", model="er_keep", recipe=2, **given)
    study = Study.load(tmp_path)
    assert {method.name for method in study.by_method(study.groups)} == {"er_keep, recipe 1", name}


def test_a_training_setting_that_is_off_is_not_named(tmp_path):
    write_run(tmp_path / "first")
    write_run(tmp_path / "second", label_smoothing=0.1)
    study = Study.load(tmp_path)
    names = {method.name for method in study.by_method(study.groups)}
    assert names == {"er_nc", "er_nc, label smoothing 0.1"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.95),
        ({"freeze_after": 0}, None),
        ({"lr_schedule": "linear"}, None),
    ],
)
def test_the_theorems_are_drawn_only_for_features_that_go_on_learning(tmp_path, settings, expected):
    write_run(tmp_path / "run", lr=0.1, optim_wd=0.5, **settings)
    assert decay_factor(Study.load(tmp_path).groups[0].trials[0]) == approx(expected)


def test_a_run_that_the_baseline_cant_pair_is_named(tmp_path):
    for name, settings in {"base": {}, "a": {"lr": 1}, "b": {"lr": 1, "seed": 2}}.items():
        write_run(tmp_path / name, **settings)
    write_run(tmp_path / "c", lr=1, scenario="til")
    (pair,), left_out = against_baseline(Study.load(tmp_path), ["lr=0.1"])
    assert pair.n_seeds == 1
    assert {note.run: note.reason for note in left_out} == {
        "b": "the baseline lacks its seed",
        "c": "no baseline has its data, scenario and buffer",
    }


def test_methods_share_a_plot_and_keep_their_colours(two_methods):
    (figure,) = draw("accuracy", two_methods)
    (axes,) = figure.axes
    lines = {tuple(line.get_ydata()): line.get_color() for line in axes.lines}
    assert lines[41, 45] == lines[60, 60] != lines[46, 50] == lines[61, 61]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1%", "5%"]
    bar = axes.collections[0].get_segments()[0][:, 1]
    assert bar == approx(stats.ttest_1samp([31, 41, 51], 0).confidence_interval())
    for name in ("forgetting", "accuracy-over-tasks"):
        assert legend(draw(name, two_methods)[0])["der"].get_color() == lines[46, 50]


def test_many_methods_get_a_panel_for_each_readout_and_lines_at_their_own_buffers(tmp_path):
    heads = {"er_nc": {0: 10, 1: 20, 5: 30}, "er_keep": {0: 38, 5: 42}, "der": {1: 24, 5: 33}}
    for model, by_buffer in heads.items():
        for percent, head in by_buffer.items():
            values = {"head_accuracy": head, "probe_accuracy": head + 15}
            write_run(tmp_path / f"{model}-{percent}", values, model=model, buffer_percent=percent)
    (figure,) = draw("accuracy", tmp_path)
    for axes, lead in zip(figure.axes, (0, 15), strict=True):
        ticks = [label.get_text() for label in axes.get_xticklabels()]
        drawn = {
            line.get_color(): {ticks[round(x)]: y for x, y in line.get_xydata()}
            for line in axes.lines
            if len(line.get_xdata())
        }
        assert drawn == {
            legend(figure)[model].get_color(): {f"{b}%": v + lead for b, v in by_buffer.items()}
            for model, by_buffer in heads.items()
        }


def test_the_accuracy_matrix_is_the_runs(trained, tmp_path):
    shutil.copytree(trained / "5", tmp_path / "run")
    (figure,) = draw("accuracy-matrices", tmp_path)
    for axes, readout in zip(figure.axes, ("head", "probe"), strict=False):
        drawn = [row.compressed().tolist() for row in axes.images[0].get_array()]
        assert drawn == summary(trained / "5")["accuracy"][readout]


def test_depth_ends_with_the_heads_input_and_the_head(tmp_path):
    write_run(tmp_path / "run", {"deep_forgetting@stem": 1, "deep_forgetting@block.0": 4})
    (axes,) = draw("forgetting-by-depth", tmp_path)[0].axes
    ticks = [label.get_text() for label in axes.get_xticklabels()]
    assert ticks == ["stem", "block.0", "head's input", "head"]
    assert list(axes.lines[0].get_ydata()) == [1, 4, 9, 30]
    assert not axes.collections  # one seed has no interval, not one of width 0


def test_long_curves_keep_every_point(tmp_path):
    folder = write_run(tmp_path / "run", {"nc1_within": 1, "nc1_ratio": 1})
    rows = metrics(folder).assign(step=lambda table: table.step * 1000)
    dense = pd.DataFrame(
        {"step": range(1, 12_001), "trained_task": 0, "metric": "nc1_ratio", "value": 0.5}
    )
    pd.concat([dense, rows]).astype({"task": "Int64"}).to_csv(folder / "metrics.csv", index=False)
    (figure,) = draw("collapse", tmp_path)
    assert max(len(line.get_xdata()) for line in figure.axes[0].lines) > 12_000


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_page_stands_alone_and_keeps_text_as_text(cli, tmp_path):
    out = tmp_path / "<b>"
    for tag in (1, ODD):
        for seed, deep in ((1, 8), (2, 11)):
            own = {"model": "_mine", "dataset": "=$x_$", "seed": seed, "tags": {"kind": tag}}
            write_run(out / f"{tag == 1}-{seed}", {"deep_forgetting": deep}, own=own)
    (out / "report").mkdir()
    (out / "report" / "index.html").write_text("<figcaption>collapse-2.png, collapse-2.pdf")
    for name in ("collapse-2.png", "collapse-2.pdf", "overview-mine.png"):
        (out / "report" / name).touch()
    result = cli("report", out, "--baseline", "kind=1")
    assert result.status == 0, result.err
    figures = ("overview", "accuracy-over-tasks", "accuracy-matrices")
    assert {path.name for path in (out / "report").iterdir()} == {
        *("index.html", "summary.csv", "summary.tex", "claims.csv", "claims.md", "differences.csv"),
        *(f"{name}.png" for name in figures),
        *("paper-table.csv", "paper-table.tex", "overview-mine.png", ".lock"),
    }
    page = (out / "report" / "index.html").read_text()
    assert "<b>$" not in page and "&lt;b&gt;$x_$" in page
    assert page.index('class="bar"') < page.index("<table") < page.index("<img")
    assert "sweeps/bottleneck.sh PRESET" in page
    links = re.findall(r'(?:src|href)="([^"]*)', page)
    assert all(link.startswith(("#", "data:")) for link in links)
    table = pd.read_csv(out / "report" / "summary.csv")
    assert table["tags.kind"].tolist() == ["1", ODD]
    assert not {"lr", "buffer_percent"} & set(table.columns)
    row = table.iloc[0]
    assert (row.dataset, row.n_seeds, row.seeds) == ("'=$x_$", 2, "1 2")
    assert (row.deep_forgetting_mean, row.deep_forgetting_std) == approx((9.5, 4.5**0.5))
    assert "_mine, kind 1" in legend(draw("accuracy-over-tasks", out)[0])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_table_compiles_alone_and_within_a_paper(tmp_path):
    write_run(tmp_path / "run", own={"model": f'[{ODD}] #~^|"ñþ\n--'})
    study = Study.load(tmp_path)
    (tmp_path / "summary.tex").write_text(
        latex.document({ODD: headline_table(study, study.groups)})
    )
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\input{summary}\typeout{And more}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode"]
    assert "Overfull" not in subprocess.check_output([*command, "summary"], text=True)
    assert "And more" in subprocess.check_output([*command, "paper"], text=True)


def test_a_baseline_at_one_buffer_is_paired_with_no_other_size(tmp_path):
    write_run(tmp_path / "base", buffer_percent=5)
    for percent in (0, 1, 5):
        write_run(tmp_path / f"at{percent}", model="er_keep", buffer_percent=percent)
    study = Study.load(tmp_path)
    pairs, (left_out,) = against_baseline(study, ["er_nc"])
    assert (left_out.run, "name one in --baseline" in left_out.reason) == ("at1", True)
    table = difference_table(study, pairs)
    assert table["", "Baseline"].tolist() == ["er_nc, buffer 5%", "er_nc"]
