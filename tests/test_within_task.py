"""The accuracy between the steps of a task: anytime accuracy and the stability gap."""

import math
from statistics import fmean

import loops
import pytest
import torch
from helpers import metrics, quick, run, same_run, same_tensors, summary, weights
from loops import LABELS, TASKS, TEST, TRAIN
from pytest import approx
from torch import nn

import nc_extension as nc
from nc_extension.hosts.builtin import train
from nc_extension.methods.trainer import Trainer
from nc_extension.report.figures import over_training
from nc_extension.report.findings.diagnosis import Diagnosis
from nc_extension.report.runs.study import Study

pytestmark = pytest.mark.usefixtures("no_pictures")
STEPS, EVERY = 21, 6
UNEVEN = torch.arange(120) % 40 < 40 - 12 * TASKS
UNEVEN_TEST = tuple(part[UNEVEN] for part in TEST)


def own_accuracies(model, task):
    """A plain loop's own evaluation: each seen task's accuracy, and that of all their samples."""
    x, y, tasks = (part[UNEVEN_TEST[2] <= task] for part in UNEVEN_TEST)
    with torch.no_grad():
        hits = 100.0 * (model(x)[:, : 2 * task + 2].argmax(1) == y).double()
    return [float(hits[tasks == j].mean()) for j in range(task + 1)], float(hits.mean())


def replay_loop(folder, stop_at=None, **options):
    """Return the last metrics, the model, and its own accuracies after every step."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.8)
    first, curves, values = options.get("start_task", 0), [], None

    def learn(task, after_step):
        rows = (task == TASKS) | ((task > TASKS) & (torch.arange(120) % 5 == 0))
        for _ in range(STEPS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(TRAIN[0][rows]), LABELS[rows]).backward()
            optimizer.step()
            curves.append(own_accuracies(model, task))
            after_step(rows & (task > TASKS))
        return rows & (task > TASKS)

    for task in range(first):
        learn(task, lambda _: None)
    with nc.attach(model, "2", TRAIN, UNEVEN_TEST, folder, nc_every=EVERY, **options) as monitor:
        for task in range(first, stop_at or 3):
            values = monitor.end_task(learn(task, monitor.step))
    return values, model, curves


def test_the_gap_and_anytime_accuracy_equal_a_plain_loops_own_evaluation():
    values, _, curves = replay_loop("run", track_accuracy=True)
    gaps = []
    for task in (1, 2):
        measured = [
            fmean(curves[task * STEPS + step - 1][0][:task])
            for step in range(1, STEPS + 1)
            if step in (1, 2, 4, 8, 16, STEPS) or (task * STEPS + step) % EVERY == 0
        ]
        gaps.append(measured[-1] - min(measured))
    assert min(gaps) > 3
    assert [values["stability_gap", task] for task in (None, 1, 2)] == approx([fmean(gaps), *gaps])
    assert values["anytime_accuracy", None] == approx(fmean(a for _, a in curves[5::EVERY]))
    assert values["learning_accuracy", None] == approx(fmean(a[-1] for a, _ in curves[20::STEPS]))


def test_by_default_there_is_anytime_accuracy_and_no_gap_and_the_training_is_the_same():
    tracked, model, _ = replay_loop("tracked", track_accuracy=True)
    values, untracked_model, _ = replay_loop("plain")
    _, unmeasured_model, _ = replay_loop("unmeasured", measure=False)
    assert values["anytime_accuracy", None] == tracked["anytime_accuracy", None]
    assert "--track_accuracy on" in values["stability_gap", None].reason
    for other in (untracked_model, unmeasured_model):
        assert same_tensors(model.state_dict(), other.state_dict())


@pytest.mark.parametrize("where", ["head", "features"])
def test_a_planted_dip_is_found_where_it_was_planted(tmp_path, where):
    model = loops.plain()
    layer = model[-1] if where == "head" else model[0]
    kept = layer.weight.detach().clone()
    with nc.attach(model, None, TRAIN, TEST, "run", track_accuracy=True) as monitor:
        for _ in range(3):
            for step in range(1, 7):
                layer.weight.data = kept * (torch.arange(kept.shape[1]) < 1) if step == 2 else kept
                monitor.step()
            values = monitor.end_task()
    gap, in_features = values["stability_gap", None], values["stability_gap_features", None]
    assert gap > 15
    assert in_features == 0 if where == "head" else in_features > 15
    study = Study.load(tmp_path)
    assert f"Its stability gap is {gap:.1f} points" in Diagnosis.of(study.groups[0]).sentence
    _, past = over_training.stability(study, study.groups).axes
    head, lda = past.lines[1:3]
    assert list(head.get_xdata()) == list(lda.get_xdata()) == [7, 8, 10, 12, 13, 14, 16, 18]


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_without_replay_the_past_tasks_are_still_scored(tmp_path, scenario):
    given = {"scenario": scenario, "buffer_percent": 0, "n_classes": 6, "n_tasks": 3}
    folders = (run(tmp_path / str(on), track_accuracy=on, **given) for on in (False, True))
    default, tracked = (nc.load_runs(folder).anytime_accuracy.item() for folder in folders)
    assert default == tracked


def test_a_loop_that_reports_no_steps_has_neither():
    values = loops.measured(track_accuracy=True)
    for name in ("stability_gap", "stability_gap_features", "anytime_accuracy"):
        assert "not measured between the steps" in values[name, None].reason


def test_anytime_accuracy_is_undefined_if_some_of_its_steps_are_missing():
    with nc.attach(loops.plain(), None, TRAIN, TEST, "run", nc_every=2) as monitor:
        for _ in range(3):
            for _ in range(3):
                monitor.step()  # with no buffer, only the first task is measured
            values = monitor.end_task()
    assert "unknown at some of the steps" in values["anytime_accuracy", None].reason


def test_logits_that_are_not_the_users_prediction_are_not_tracked():
    with nc.attach(loops.plain(), None, TRAIN, TEST, "run", track_accuracy=True) as monitor:
        for task in range(3):
            for _ in range(3):
                monitor.step()
            values = monitor.end_task(accuracy=[10] * (task + 1))
    for name in ("stability_gap", "anytime_accuracy", "debiased_accuracy"):
        assert "your own evaluation" in values[name, None].reason
    assert values["stability_gap_features", None] == 0


def test_a_classifier_that_is_made_at_the_end_has_only_the_feature_part(tmp_path):
    folder = run(tmp_path / "run", model="er_keep", n_tasks=2, track_accuracy=True)
    reasons = summary(folder)["undefined"]
    assert "as a task ends" in reasons["stability_gap"] == reasons["anytime_accuracy"]
    assert not math.isnan(nc.load_runs(folder).stability_gap_features.item())


def test_a_task_whose_end_is_taken_back_keeps_the_accuracy_of_that_step():
    with nc.attach(loops.plain(), None, TRAIN, TEST, "run", nc_every=2, buffer_size=0) as monitor:
        for stage in range(4):
            monitor.step(), monitor.step()
            bookmark, values = monitor._recorder.bookmark(), monitor.end_task()
            if stage == 1:
                monitor._recorder.go_back_to(bookmark)
                monitor.__enter__()
    first, second, last = monitor.results["pooled"]["head"]
    assert values["anytime_accuracy", None] == approx(fmean([first, second, second, last]))


def test_an_own_loop_resumes_to_the_same_values(tmp_path):
    replay_loop("whole", track_accuracy=True)
    replay_loop("broken", stop_at=2, track_accuracy=True)
    replay_loop("broken", start_task=2, track_accuracy=True)
    assert metrics(tmp_path / "broken").equals(metrics(tmp_path / "whole"))


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_a_run_resumes_within_a_task_and_trains_as_without(tmp_path, monkeypatch, scenario):
    given = {"scenario": scenario, "n_classes": 6, "n_tasks": 3, "track_accuracy": True}
    whole, take_step = run(tmp_path / "whole", **given), Trainer.take_step

    def interrupted(trainer):
        if trainer.recorder.steps == 63:
            raise KeyboardInterrupt
        take_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "take_step", interrupted)
        train(quick(run_dir=str(tmp_path / "broken"), **given, checkpoint_every=0))
    assert same_run(whole, run(tmp_path / "broken", **given))
    rows = metrics(whole).query("metric == 'tracked_accuracy_past' and trained_task == 2")
    assert rows.step.tolist() == [61, 62, 64, 68, 76, 80, 90]
    unmeasured = run(tmp_path / "bare", **given | {"track_accuracy": False, "measure": False})
    assert same_tensors(weights(whole), weights(unmeasured))
