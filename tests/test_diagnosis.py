"""What the report says of where a method forgets, and what it advises."""

import html
import json
import re

import numpy as np
import pytest
from made_up import write_run
from planted import planted
from pytest import approx

import nc_extension as nc
from nc_extension.report.figures import accuracy, forgetting
from nc_extension.report.findings.advice import advise
from nc_extension.report.findings.diagnosis import Diagnosis
from nc_extension.report.runs.study import Study

NAN = float("nan")


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    """Pictures take most of the time, and the page's text needs none."""
    monkeypatch.setattr("nc_extension.store.board.Board.pictures", lambda *_: None)
    monkeypatch.setattr("nc_extension.store.board.Board.diagnose", lambda *_: None)
    monkeypatch.setattr("nc_extension.report.build.plan_figures", lambda *_: [])


def only_group(folder):
    (group,) = Study.load(folder).groups
    return group


def with_parts(features, competition, head, **more):
    return {
        "forgetting_features": features,
        ("forgetting_features", 0): features,
        ("forgetting_features", 1): features,
        "forgetting_competition": competition,
        "forgetting_head": head,
        "deep_forgetting": features + competition,
        "shallow_forgetting": features + competition + head,
    } | more


@pytest.mark.parametrize(
    ("fault", "part", "advised"),
    [
        (
            {"bias": 60},
            "head",
            "The head assigns 100% of the past tasks' test samples to the newest",
        ),
        ({"scrambled": 5}, "head", "With all the old training data, a refitted head (the probe)"),
        ({"noise": 4}, "features", "Protect the features"),
        ({"spread": 2}, "competition", "The features were never good enough"),
        ({}, None, "No change that was measured gains much"),
    ],
    ids=["a biased head", "a noisy head", "noisy features", "poor frozen features", "no fault"],
)
def test_a_planted_fault_gets_its_diagnosis_and_advice(cli, tmp_path, fault, part, advised):
    for seed in (1, 2):
        nc.analyze_tasks(planted(seed=seed, **fault), f"runs/{seed}", seed=seed)
    group = only_group(tmp_path / "runs")
    diagnosis, advice = Diagnosis.of(group), advise(group)
    if part:
        assert diagnosis.parts[part] > max(5, diagnosis.total.mean / 2)
        assert re.match(rf"[^:,]*(: [\d.]+ ± [\d.]+|, all) (in the|to) {part}", diagnosis.sentence)
    else:
        assert diagnosis.sentence == "loses nothing on past tasks. Its features lose nothing."
    assert ("Its features lose nothing." in diagnosis.sentence) == ("noise" not in fault)
    assert advised in advice.text
    assert ("The head assigns" in advice.text) == ("bias" in fault)
    printed = cli("report", "runs").out
    page = html.unescape((tmp_path / "runs/report/index.html").read_text())
    for text in (diagnosis.sentence, advice.text):
        assert text in printed and text in page


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_the_page_never_blames_frozen_features(cli, tmp_path, scenario):
    nc.analyze_tasks(planted(scenario, spread=2), "run")
    text = cli("report", "run").out + (tmp_path / "run/report/index.html").read_text()
    assert "Its features lose nothing." in text
    assert "in the features" not in text and "Protect the features" not in text


@pytest.mark.parametrize(
    ("parts", "sentence"),
    [
        (
            (5, 15, 60),
            "loses 80.0 points on past tasks: 60.0 in the head, 15.0 to competition from later "
            "classes and 5.0 in the features.",
        ),
        (
            (0, 10.1, 0),
            "loses 10.1 points on past tasks, all to competition from later classes. "
            "Its features lose nothing.",
        ),
        (
            (3, 16, -2),
            "loses 17.0 points on past tasks: 16.0 to competition from later classes and 3.0 in "
            "the features. The head's gap to the probe narrows, which wins back 2.0 points.",
        ),
        (
            (-5, 2, 0),
            "gains 3.0 points on past tasks, although it loses 2.0 to competition from later "
            "classes. Its features improve, which wins back 5.0 points.",
        ),
        (
            (4, 0, NAN),
            "loses 4.0 points on past tasks, as measured by its probe, all in the features. "
            "The head's part is undefined: no reason is recorded.",
        ),
        (
            (NAN, NAN, NAN),
            "has no forgetting to split into parts. Final accuracy is 40.0 for its head and 60.0 "
            "for its probe.",
        ),
    ],
)
def test_the_sentence(tmp_path, monkeypatch, parts, sentence):
    write_run(tmp_path / "run", with_parts(*parts))
    monkeypatch.setattr("nc_extension.report.findings.diagnosis.remarks", lambda _: [])
    said = Diagnosis.of(only_group(tmp_path)).sentence
    assert ("One seed gives no interval." in said) == (parts[0] is not NAN)
    assert said.replace(" One seed gives no interval.", "") == sentence


@pytest.mark.parametrize(
    ("seeds", "sentence"),
    [
        (
            [(4, 15, 60), (5, 15, 61), (6, 15, 62)],
            "loses 81.0 ± 5.0 points on past tasks: 61.0 ± 2.5 in the head, 15.0 ± 0.0 to "
            "competition from later classes and 5.0 ± 2.5 in the features.",
        ),
        (
            [(-1, 10, 10), (0, 10, 34), (1, 10, 58)],
            "loses 44.0 ± 62.1 points on past tasks: 34.0 ± 59.6 in the head and 10.0 ± 0.0 to "
            "competition from later classes. The seeds can't tell the feature part or the head "
            "part from 0, or settle which part is the largest.",
        ),
    ],
)
def test_the_sentence_gives_its_intervals_and_what_they_leave_open(tmp_path, seeds, sentence):
    for seed, parts in enumerate(seeds):
        write_run(tmp_path / str(seed), with_parts(*parts), seed=seed)
    assert Diagnosis.of(only_group(tmp_path)).sentence == sentence


def test_the_layer_is_named_where_the_loss_rises_and_where_a_head_does_better(tmp_path):
    layers = {"deep_forgetting@a": 2, "deep_forgetting@b": 3, "deep_forgetting@c": 17}
    write_run(tmp_path / "run", with_parts(3, 15, 30, **layers, **{"probe_accuracy@b": 70}))
    group = only_group(tmp_path)
    assert Diagnosis.of(group).sentence.endswith("rises most at the layer c, by 14.0 points.")
    assert "a head on the layer b gained 30.0 points" in advise(group).text


def test_the_bars_open_the_page_on_one_scale_and_agree_with_the_figure(cli, tmp_path):
    write_run(tmp_path / "a", with_parts(5, 15, 60))
    write_run(tmp_path / "b", with_parts(-8, 30, -12), model="der")
    cli("report", ".")
    page = (tmp_path / "report/index.html").read_text()
    drawn = re.findall(r'title="(\w+): \S+ points" style="left: (\S+)%; width: (\S+)%', page)
    # The scale runs from −20 to 80, so a percent of it is a point.
    expected = [(0, 5), (5, 15), (20, 60), (-8, 8), (0, 30), (-20, 12)]
    assert [(float(left) - 20, float(width)) for _, left, width in drawn] == expected
    assert [part for part, *_ in drawn] == 2 * ["features", "competition", "head"]
    assert page.index('class="bar"') < page.index('class="answer"') < page.index("<table")
    study = Study.load(tmp_path)
    (axes,) = forgetting.parts(study, study.groups).axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == expected
    assert [bar.get_label() for bar in axes.patches] == [part for part, *_ in drawn]


@pytest.mark.parametrize("scenario", ["cil", "til"])
def test_a_run_without_the_parts_says_so_and_blames_nothing(tmp_path, scenario):
    values = {"shallow_forgetting": 10.1, "deep_forgetting": 12, "head_accuracy": 59}
    write_run(tmp_path / "run", values, scenario=scenario)
    group = only_group(tmp_path)
    diagnosis = Diagnosis.of(group)
    assert diagnosis.sentence.startswith(
        "loses 10.1 points on past tasks, and its probe loses 12.0 points. Its runs were stored "
        "without the three parts"
    )
    assert [(s.part, s.value) for s in diagnosis.segments] == [("not split", 10.1)]
    assert "do not show whether the features were ever better" in advise(group).text


def test_the_page_defines_its_terms_before_the_first_bar(cli, tmp_path):
    for scenario in ("cil", "dil"):
        write_run(tmp_path / scenario, with_parts(5, 15, 60), scenario=scenario)
    cli("report", ".")
    opening = (tmp_path / "report/index.html").read_text().partition('class="diagnosis"')[0]
    assert set(re.findall(r"<b>([\w ]+):?</b>", opening)) == {
        *("head", "probe", "Shallow", "deep", "CIL", "DIL", "buffer", "corrected head"),
        *("Features", "Competition", "Head"),
    }


def test_a_probe_on_all_classes_gives_its_reason(tmp_path):
    files = planted()
    every = {k: v for k, v in files[-1].items() if k.startswith(("train", "test"))}
    files = [every | {"current_task": t, "observed": every["train_tasks"] <= t} for t in range(3)]
    nc.analyze_tasks(files, "run", probe_classes="all")
    assert "need the probe on seen classes" in Diagnosis.of(only_group(tmp_path)).sentence


def test_a_first_task_of_one_class_is_left_out_and_the_head_is_still_blamed(tmp_path):
    nc.analyze_tasks(planted(classes=(1, 2, 2, 2), bias=60), "run")
    diagnosis = Diagnosis.of(only_group(tmp_path))
    assert diagnosis.parts == approx({"features": 0, "competition": 0, "head": 100}, abs=1)
    assert "This leaves out 1 of its 3 past tasks" in diagnosis.sentence


def test_old_and_new_runs_together_use_only_the_seeds_with_parts(tmp_path):
    write_run(tmp_path / "a-old", {"shallow_forgetting": 30}, seed=1)
    write_run(tmp_path / "b-again", with_parts(4, 5, 21), seed=1)
    write_run(tmp_path / "c-old", {"shallow_forgetting": 50}, seed=2)
    diagnosis = Diagnosis.of(only_group(tmp_path))
    assert diagnosis.sentence.startswith("loses 30.0 points on past tasks: 21.0 in the head")
    assert diagnosis.sentence.endswith("Only 1 of its 2 seeds have these parts.")


WEAK = (
    "With all the old training data, a refitted head (the probe) gained 17.0 points of final "
    "accuracy. "
)
NO_OLD_DATA = "points of final accuracy, with no further old data. With all the old training data"


@pytest.mark.parametrize(
    ("values", "about", "text"),
    [
        (
            {"corrected_accuracy": 32},
            {},
            f"Predicting by the corrected head gained 11.0 {NO_OLD_DATA}",
        ),
        (
            {"corrected_accuracy": 30, "lda_buffer": 33, "lda_buffer_means": 31},
            {},
            f"Predicting by an LDA of the buffer and the current task gained 12.0 {NO_OLD_DATA}, a "
            "refitted head (the probe) gained 17.0 points. The corrected head gained 9.0 points.",
        ),
        (
            {"corrected_accuracy": 19},
            {},
            WEAK
            + "With no further old data, the best was the corrected head, which lost 2.0 points.",
        ),
        ({}, {}, WEAK + "To try the corrected head, run again with --corrected_head on."),
        (
            {},
            {"own": {}},
            WEAK + "To try the corrected head, run again with corrected_head=True in attach, and "
            "a new run folder beside this one.",
        ),
        ({}, {"model": "er_keep"}, WEAK + "This method already predicts with the corrected head."),
        ({"corrected_accuracy": NAN}, {}, WEAK + "The corrected head is undefined here"),
        ({"initial_probe_accuracy": 40}, {}, WEAK),
        ({"head_accuracy": 33, "initial_probe_accuracy": 40}, {}, "With all the old training data"),
        (
            {"initial_probe_accuracy": 41},
            {},
            "With all the old training data, a head on the network as it was before its first "
            "step gained 20.0 points",
        ),
        (
            {"head_accuracy": 38, "forgetting_features": 27},
            {},
            "Protect the features: the feature part is 27.0 points. Try a larger buffer, a lower "
            "learning rate or feature distillation, which these runs did not measure.",
        ),
        (
            {"head_accuracy": 32},
            {},
            "No change that was measured gains much: the probe reaches 38.0% and the head 32.0%. "
            "The features were never good enough",
        ),
        ({"head_accuracy": NAN}, {}, "These runs have no head to improve on"),
        ({"probe_accuracy": NAN}, {}, "There is no advice without a probe"),
    ],
)
def test_the_advice_and_its_numbers(tmp_path, values, about, text):
    usual = with_parts(3, 15, 30, head_accuracy=21, probe_accuracy=38)
    write_run(tmp_path / "run", usual | values, **about)
    assert advise(only_group(tmp_path)).text.startswith(text)


def test_a_bias_is_credited_with_what_its_removal_gained(tmp_path):
    folder = write_run(tmp_path / "run", with_parts(0, 5, 30, debiased_accuracy=51))
    head = [[0.6, 0.0, 0.4], [0.0, 0.8, 0.2], [0.03, 0.0, 0.97]]
    probe = [[0.9, 0.0, 0.1], [0.0, 0.9, 0.1], [0.0, 0.0, 1.0]]
    np.savez(folder / "pictures-task2.npz", confusion_head=head, confusion_probe=probe)
    study = Study.load(tmp_path)
    assert (
        "An offset for each task's logits, fitted to it too, gained 11.0 points. The head assigns "
        "30% of the past tasks' test samples to the newest task, and the probe assigns 10%."
    ) in advise(study.groups[0]).text
    figure = forgetting.confusion(study, study.groups)
    for axes, shares in zip(figure.axes, (head, probe), strict=False):
        np.testing.assert_allclose(axes.images[0].get_array(), 100 * np.array(shares))


REFIT, DAMAGE, POOR = "a refitted head", "Protect the features", "never good enough"


@pytest.mark.parametrize(
    ("head", "probe", "damage", "advised"),
    [
        (40, 60, 6.1, {REFIT, DAMAGE}),
        (40, 46.1, 0, {REFIT}),  # a tenth of the errors
        (40, 45.9, 0, {POOR}),
        (40, 40, 6.1, {DAMAGE}),
        (40, 40, 5.9, {POOR}),
        (90, 93.1, 0, {REFIT}),  # three points
        (90, 92.9, 0, set()),
        (89.9, 89, 0, {POOR}),  # ten points below 100
        (90.1, 89, 0, set()),
        (89, 88, 1.1, set()),  # the damage is no fault of the first features
        (91, 91, -5, set()),
    ],
)
def test_the_advice_changes_at_its_documented_limits(tmp_path, head, probe, damage, advised):
    write_run(tmp_path / "run", with_parts(damage, 5, 30, head_accuracy=head, probe_accuracy=probe))
    text = advise(only_group(tmp_path)).text
    assert {words for words in (REFIT, DAMAGE, POOR) if words in text} == advised


def test_a_gain_that_the_seeds_leave_open_is_called_so(tmp_path):
    for seed, percent in enumerate((42, 50, 58)):
        write_run(tmp_path / str(seed), {"lda_buffer": percent}, seed=seed)
    assert (
        "gained 10.0 ± 19.9 points of final accuracy, with no further old data, though the seeds "
        "can't settle that."
    ) in advise(only_group(tmp_path)).text


@pytest.mark.parametrize("feature_part", [42, 0], ids=["damaged", "poor"])
@pytest.mark.parametrize(
    ("probe", "values", "blames"),
    [
        ("paper", {"probe_converged": [1, 0, 1]}, False),
        ("paper", {"mean_norm_population": [9, 9, 0.01]}, False),
        ("authors", {"mean_norm_observed": [1, 9, 4]}, False),
        ("paper", {"mean_norm_population": [9, 9, 5], "probe_converged": 1}, True),
        ("converged", {"mean_norm_population": [9, 9, 0.01]}, True),
    ],
)
def test_features_that_may_only_have_shrunk_are_not_blamed(
    cli, tmp_path, feature_part, probe, values, blames
):
    write_run(
        tmp_path / "run", with_parts(feature_part, 5, 0, head_accuracy=59) | values, probe=probe
    )
    printed = cli("report", ".").out
    assert ("Protect the features" in printed or "never good enough" in printed) == blames
    assert ("also counts features that only shrank" in printed) == (feature_part > 0 and not blames)
    assert "--probe converged" not in printed


@pytest.mark.parametrize("about", [{}, {"own": {"seed": 1}}], ids=["built-in", "attached"])
@pytest.mark.parametrize(
    "first", [{}, {"snr": lambda step: 1}], ids=["fewer values", "more values"]
)
def test_a_rerun_that_rounds_differently_gives_its_own_gain(cli, tmp_path, about, first):
    write_run(tmp_path / "a", with_parts(3, 15, 30) | first, **about)
    again = with_parts(3, 15, 30, head_accuracy=42, corrected_accuracy=53)
    more = {"own": about["own"] | {"corrected_head": True}} if about else {"corrected_head": True}
    write_run(tmp_path / "b", again, **more)
    printed = cli("report", ".").out
    assert "the corrected head gained 11.0 points" in printed
    assert "Left out of the report" not in printed and "run again" not in printed
    assert len(only_group(tmp_path).trials) == 1


def test_each_of_several_reruns_adds_what_it_measured(tmp_path):
    frozen = {"model": "frozen", "n_iters": None}
    write_run(tmp_path / "a", {"snr": lambda step: 1}, **frozen)
    write_run(
        tmp_path / "b", {"head_accuracy": 41, "ridge_accuracy": 50}, readouts="ridge", **frozen
    )
    write_run(tmp_path / "c", {"head_accuracy": 39, "cka@body": 0.5}, layers="body", **frozen)
    group = only_group(tmp_path)
    assert [group.final(name).mean for name in ("head_accuracy", "cka@body")] == [40, 0.5]
    assert advise(group).text.startswith("Predicting by the classifier ridge gained 9.0 points")


def test_an_own_loop_with_far_other_results_is_not_taken_for_a_rerun(tmp_path):
    write_run(tmp_path / "a", own={"seed": 1})
    write_run(tmp_path / "b", {"head_accuracy": 46}, own={"seed": 1, "corrected_head": True})
    assert [note.run for note in Study.load(tmp_path).left_out] == ["b"]


def test_a_biased_head_that_is_level_with_the_probe_is_not_blamed_on_the_features(tmp_path):
    for seed in (2, 3):
        nc.analyze_tasks(
            planted(spread=3, bias=4, seed=seed), f"runs/{seed}", seed=seed, probe="paper"
        )
    group = only_group(tmp_path / "runs")
    assert group.final("probe_accuracy").mean - group.final("head_accuracy").mean < 3
    assert "an offset for each task's logits gained" in advise(group).text
    assert "never good enough" not in advise(group).text


@pytest.mark.parametrize(("deep", "warns"), [(45, True), (9, False)])
def test_without_the_parts_the_advice_admits_that_features_may_offer_more(tmp_path, deep, warns):
    write_run(tmp_path / "run", {"deep_forgetting": deep})
    text = advise(only_group(tmp_path)).text
    assert "(the probe) gained 20.0 points" in text
    assert ("The features may matter more: the probe loses 45.0" in text) == warns


def test_files_without_a_head_say_so(tmp_path):
    files = [{k: v for k, v in file.items() if not k.startswith("head")} for file in planted()]
    nc.analyze_tasks(files, "run")
    assert "undefined: the file has neither head" in Diagnosis.of(only_group(tmp_path)).sentence


def test_runs_of_an_earlier_release_take_nothing_from_the_line_of_the_others(tmp_path):
    write_run(tmp_path / "old-method", model="der")
    write_run(tmp_path / "old-seed", seed=1)
    resumed = write_run(tmp_path / "resumed", {"head_pooled_accuracy": [NAN, NAN, 40]}, seed=2)
    summary = json.loads((resumed / "summary.json").read_text())
    (resumed / "summary.json").write_text(json.dumps(summary | {"pooled": {"head": [80, 60, 40]}}))
    study = Study.load(tmp_path)
    (axes,) = accuracy.accuracy_by_classes(study, study.groups).axes
    assert {line.get_label(): line.get_xydata().tolist() for line in axes.lines} == {
        "er_nc": [[3, 80], [6, 60], [9, 40]],
        "der (not recorded)": [],
    }


def test_accuracy_is_drawn_against_the_classes_that_each_task_brought(tmp_path):
    pooled = {}
    for model, bias in (("fair", 0), ("biased", 3)):
        files = planted(classes=(6, 2, 2), spread=2, bias=bias)
        pooled[model] = nc.analyze_tasks(files, model, model=model).summary["pooled"]["head"]
    study = Study.load(tmp_path)
    (axes,) = accuracy.accuracy_by_classes(study, study.groups).axes
    assert {line.get_label(): list(line.get_ydata()) for line in axes.lines} == {
        model: approx(values) for model, values in pooled.items()
    }
    assert [list(line.get_xdata()) for line in axes.lines] == 2 * [[6, 8, 10]]
