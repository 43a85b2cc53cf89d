import copy

import numpy as np
import pytest
import torch
from helpers import blobs, quick, run, same_tensors, summary
from pytest import approx
from safetensors.torch import load_file

from nc_extension import CorrectedClassifier, InputError, attach, load_corrected_head, load_model
from nc_extension.classifiers.corrected import DOUBTFUL
from nc_extension.hosts.setup import Setup

pytestmark = pytest.mark.usefixtures("no_pictures")


def corrected_head_after(folder, corrupt, options):
    setup = Setup.load(quick(run_dir=str(folder), **options))
    with setup.trainer(setup.network()) as active:
        for task in range(setup.stream.n_tasks):
            corrupt(setup.stream, active.method.buffer.during(task), task)
            active.begin_task()
            while active.steps_left:
                active.take_step()
            active.end_task()
    return load_file(folder / "corrected_head.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {"corrected_head": True},
        {"model": "er_keep", "n_tasks": 3, "bottleneck_dim": 20},
        {"model": "er_keep", "n_tasks": 3, "bottleneck_dim": 20, "recipe": 2},
    ],
)
def test_it_never_sees_test_data_or_past_data_outside_the_buffer(tmp_path, options):
    def forbidden(stream, buffer, task):
        gone = stream.train.tasks < task
        gone[buffer] = False
        stream.train.store[stream.train.rows[gone]] = 255
        stream.test.store.random_(256)

    def allowed(stream, buffer, _task):
        stream.train.store[stream.train.rows[buffer[:1]]] = 255

    clean = corrected_head_after(tmp_path / "clean", lambda *_: None, options)
    assert same_tensors(clean, corrected_head_after(tmp_path / "forbidden", forbidden, options))
    assert not same_tensors(clean, corrected_head_after(tmp_path / "allowed", allowed, options))


@pytest.mark.parametrize(
    ("scenario", "percent", "gain"), [("cil", 0, 20), ("cil", 1, 10), ("til", 0, 3), ("dil", 1, 0)]
)
def test_it_wins_back_accuracy_and_predicts_from_python(tmp_path, scenario, percent, gain):
    options = {"scenario": scenario, "buffer_percent": percent, "n_iters": 200, "nc_every": 0}
    folder = run(tmp_path / "run", corrected_head=True, **options)
    accuracy = {name: rows[-1] for name, rows in summary(folder)["accuracy"].items()}
    assert np.mean(accuracy["corrected"]) > np.mean(accuracy["head"]) + gain
    test = Setup.load(quick(**options)).stream.test
    images = test.images(torch.arange(len(test)))
    hits = load_model(folder).predict_corrected(images, test.tasks) == test.labels
    assert [100 * hits[test.tasks == t].double().mean() for t in range(5)] == approx(
        accuracy["corrected"]
    )
    if scenario == "til":
        with pytest.raises(InputError, match="task"):
            load_corrected_head(folder).predict(torch.zeros(1, 128))


@pytest.mark.parametrize(
    ("width", "changes"),
    [
        (2, {}),
        (10, {}),
        (2, {"buffer_percent": 1}),
        (2, {"buffer_percent": 100}),
        (2, {"scenario": "dil"}),
        (2, {"scenario": "til", "buffer_percent": 0}),
    ],
    ids=str,
)
def test_narrow_features_do_not_put_it_below_the_trained_head(tmp_path, width, changes):
    options = {"bottleneck_dim": width, "n_iters": 200, "nc_every": 0} | changes
    accuracy = summary(run(tmp_path, corrected_head=True, **options))["accuracy"]
    assert np.mean(accuracy["corrected"][-1]) > np.mean(accuracy["head"][-1]) - 2


def test_er_keep_with_narrow_features_keeps_up_with_er_nc(tmp_path):
    def accuracy(model):
        folder = run(tmp_path / model, model=model, bottleneck_dim=10, n_iters=200, nc_every=0)
        return np.mean(summary(folder)["accuracy"]["head"][-1])

    assert accuracy("er_keep") > accuracy("er_nc")


@pytest.mark.parametrize(("scenario", "blends"), [("cil", False), ("til", True)])
def test_er_keep_blends_in_its_trained_head_only_outside_cil(
    tmp_path, monkeypatch, scenario, blends
):
    monkeypatch.setattr("nc_extension.classifiers.corrected.HANDOVER", (-2, -1))  # at any error
    options = {"model": "er_keep", "bottleneck_dim": 2, "n_tasks": 2, "measure": False}
    head = load_model(run(tmp_path, scenario=scenario, **options)).net.classifier
    assert torch.allclose(head.weight, head.predictor.trained_head()[0]) == blends


@pytest.mark.parametrize("options", [{"corrected_head": True}, {"model": "er_keep"}])
def test_a_resumed_run_remembers_that_its_drift_map_failed(tmp_path, options):
    options = options | {"bottleneck_dim": 2, "n_tasks": 3, "n_iters": 200, "nc_every": 0}
    setup = Setup.load(quick(run_dir=str(tmp_path / "broken"), **options))
    with setup.trainer(setup.network()) as active:
        for _ in range(2):
            active.begin_task()
            while active.steps_left:
                active.take_step()
            active.end_task()
    saved = load_file(tmp_path / "broken" / "checkpoint.safetensors")
    assert [value > DOUBTFUL for name, value in saved.items() if "drift_error" in name] == [True]
    broken, whole = (run(tmp_path / name, **options) for name in ("broken", "whole"))
    assert same_tensors(*(load_file(f / "checkpoint.safetensors") for f in (broken, whole)))


def attached(**settings):
    torch.manual_seed(0)
    arrays = blobs()
    train, test = (
        [torch.tensor(arrays[f"{split}_{key}"]) for key in ("features", "labels", "tasks")]
        for split in ("train", "test")
    )
    model = torch.nn.Sequential(torch.nn.Linear(12, 6), torch.nn.Linear(6, 9)).double()
    return model, test, attach(model, "1", tuple(train), tuple(test), "run", **settings)


def test_the_monitors_classifier_is_live_and_is_the_users_to_change():
    model, (x, y, tasks), monitor = attached(corrected_head=True)
    classifier = monitor.corrected
    with monitor:
        for task in range(3):
            model[0].weight.data += 0.05 * torch.randn(6, 12)
            measured = monitor.end_task()["corrected_pooled_accuracy", None]
            logits = classifier(model[0](x[tasks <= task]))
            assert logits.shape[1] == 3 * (task + 1)
            assert 100 * (logits.argmax(1) == y[tasks <= task]).double().mean() == approx(measured)
            assert measured > 70
            kept = copy.deepcopy(classifier.state_dict())
            classifier.half().means.zero_()
    assert monitor.corrected is classifier
    loaded = CorrectedClassifier(6)
    loaded.load_state_dict(kept)
    assert torch.equal(loaded.weight, load_corrected_head("run").weight)


def test_the_monitor_says_why_it_has_no_classifier():
    with pytest.raises(InputError, match="corrected_head=True"):
        _ = attached()[2].corrected
    with attached(corrected_head=True)[2] as monitor:
        monitor.end_task()
        monitor.end_task(buffer=None)
        with pytest.raises(InputError, match="buffer was given as unknown"):
            _ = monitor.corrected


def test_the_monitors_classifier_predicts_labels_that_start_again_in_each_task():
    arrays = blobs(scenario="dil")
    data = tuple(torch.tensor(arrays[f"train_{key}"]) for key in ("features", "labels", "tasks"))
    heads = torch.nn.ModuleList(torch.nn.Linear(12, 3) for _ in range(3)).double()
    model = torch.nn.ModuleDict({"heads": heads})
    options = {"logits": lambda _, x, tasks: heads[tasks[0]](x), "corrected_head": True}
    with attach(model, "heads", data, data, "run", scenario="til", **options) as monitor:
        measured = [monitor.end_task()["corrected_accuracy", None] for _ in range(3)][-1]
    x, y, tasks = data
    right = monitor.corrected(x, tasks).argmax(1) == y
    assert 100 * right.double().mean() == approx(measured) and measured > 90
