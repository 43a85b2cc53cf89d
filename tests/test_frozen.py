"""--model frozen, and --classifier and the classifier readouts on any run."""

import math
import shutil
from functools import partial

import numpy as np
import pytest
import reference
import torch
from helpers import config, metrics, quick, run, same_run, same_tensors, summary, use_classifier
from pytest import approx
from safetensors.torch import load_file, save_file
from test_reference import assert_same, logged

import nc_extension as nc
from nc_extension import InputError, seeds
from nc_extension.config import resolve
from nc_extension.config.identity import identity
from nc_extension.hosts.setup import Setup
from nc_extension.monitor.recorder import Recorder

SHORT = {"n_classes": 6, "n_tasks": 3}
CLOSED_FORM = ("ncm", "ridge", "ranpac", "gaussian")


@pytest.fixture(autouse=True)
def narrow_projection(monkeypatch):
    use_classifier(monkeypatch, "ranpac", partial(nc.RandomProjectionClassifier, n_random=150))


def loaded_accuracy(folder, **options):
    test = Setup.load(quick(**options)).stream.test
    predicted = nc.load_model(folder).predict(test.images(torch.arange(len(test))), test.tasks)
    return 100 * float((predicted == test.labels).double().mean())


def test_the_defaults():
    frozen = resolve(model="frozen")
    assert (frozen.classifier, frozen.replays, frozen.precision) == ("ncm", False, "auto")
    assert resolve(preset="cifar100-simplecil").classifier == "ncm"
    assert resolve(preset="cifar100-ranpac").model == "frozen"
    assert resolve(preset="cifar100-ranpac").classifier == "ranpac"
    assert resolve(preset="cifar100-ranpac", classifier="ridge").classifier == "ridge"
    assert resolve(preset="cifar100-ranpac", model="er").classifier is None
    assert resolve(preset="cifar100-ranpac", classifier=None).classifier == "ncm"
    for model, own in (("frozen", "ncm"), ("er_keep", "corrected")):
        assert identity(quick(model=model, classifier=own)) == identity(quick(model=model))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classifier": "svm"}, "choose from corrected, ncm, ridge, ranpac, gaussian"),
        ({"model": "der", "classifier": "ncm"}, "--readouts ncm"),
        ({"precision": "auto"}, "is for a frozen backbone"),
        ({"model": "frozen", "bottleneck_dim": 3}, "would stay random"),
        ({"model": "frozen", "readouts": "nmc"}, "--readouts nmc is unknown"),
        ({"model": "er_keep", "classifier": "ncm", "ablate": "shapes"}, "which --classifier ncm"),
    ],
)
def test_bad_settings_are_refused_before_any_feature_is_computed(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        run(tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_a_frozen_run_logs_the_reference_values(tmp_path, scenario):
    options = SHORT | {"model": "frozen", "scenario": scenario, "classifier": "ridge"}
    options |= {"backbone": "none", "buffer_size": 18, "save_features": "all"}
    folder = run(tmp_path / "run", readouts=",".join(CLOSED_FORM), **options)
    arrays, found = dict(np.load(folder / "features.npz")), logged(folder)[3]
    del arrays["test_predictions"]
    expected = reference.analyze(arrays)
    assert_same({key: found[key] for key in expected}, expected, tolerance=1e-5)
    assert (found["forgetting_features", None], found["cka", None]) == (0, approx(1))

    x, y, t = (arrays[f"train_{part}"] for part in ("features", "labels", "tasks"))
    tasks = [(x[t == task].astype(float), y[t == task]) for task in range(3)]
    saved = load_file(folder / "checkpoint.safetensors")
    for name in CLOSED_FORM:
        generator = seeds.torch_generator(1000, name, 2)
        order = [torch.randperm(len(tasks[2][1]), generator=generator).numpy()]
        more = {"ridge": order, "ranpac": [*order, saved["ranpac.projection"].T.double().numpy()]}
        scores_of = getattr(reference, f"{name}_scores")
        scores = scores_of(tasks, arrays["test_features"].astype(float), *more.get(name, []))
        if scenario == "til":
            scores[arrays["test_tasks"][:, None] != np.arange(6) // 2] = -np.inf
        accuracy = 100 * np.mean(scores.argmax(1) == arrays["test_labels"])
        in_float32 = 0.5 if name == "ranpac" else 0  # one sample
        assert found[f"{name}_pooled_accuracy", None] == approx(accuracy, abs=in_float32 + 1e-9)
    assert summary(folder)["accuracy"]["head"] == summary(folder)["accuracy"]["ridge"]


@pytest.mark.parametrize(
    ("model", "classifier", "scenario"),
    [
        ("frozen", "ncm", "til"),
        ("frozen", "ranpac", "cil"),
        ("frozen", "corrected", "dil"),
        ("er_nc", "ridge", "cil"),
        ("er_nc", "corrected", "til"),
        ("er_keep", "gaussian", "dil"),
    ],
)
def test_load_model_predicts_what_the_run_reported(tmp_path, model, classifier, scenario):
    options = SHORT | {"model": model, "classifier": classifier, "scenario": scenario}
    folder = run(tmp_path / "run", **options)
    shutil.rmtree("data", ignore_errors=True)  # the cache
    reported = summary(folder)["pooled"]["head"][-1]
    assert reported > 75 and loaded_accuracy(folder, **options) == approx(reported)
    is_linear = classifier in ("ncm", "ridge", "corrected") and scenario != "dil"
    assert ("nc3_cos" not in summary(folder)["undefined"]) == is_linear


def test_the_corrected_classifier_is_saved_as_the_corrected_head(tmp_path):
    model = nc.load_model(run(tmp_path / "run", model="frozen", classifier="corrected", **SHORT))
    images = Setup.load(quick(**SHORT)).stream.test.images(torch.arange(300))
    assert torch.equal(model.predict_corrected(images), model.predict(images))


@pytest.mark.parametrize(
    "changes",
    [
        {"buffer_percent": 2},
        {"buffer_percent": 0, "scenario": "til"},
        {"scenario": "dil", "bottleneck_dim": 2},  # it blends in the trained head
        {"model": "frozen"},
        {"model": "er_keep", "recipe": 1, "bottleneck_dim": 2},
    ],
    ids=str,
)
def test_both_flags_for_the_corrected_head_give_one_model(tmp_path, no_pictures, changes):
    predicting = run(tmp_path / "predicting", classifier="corrected", **SHORT | changes)
    beside = run(tmp_path / "beside", corrected_head=True, **SHORT | changes)
    assert summary(predicting)["accuracy"]["head"] == summary(beside)["accuracy"]["corrected"]
    heads = (load_file(folder / "corrected_head.safetensors") for folder in (predicting, beside))
    assert same_tensors(*heads)
    test = Setup.load(quick(**SHORT | changes)).stream.test
    images = test.images(torch.arange(len(test)))
    labels = nc.load_model(predicting).predict(images, test.tasks)
    assert torch.equal(labels, nc.load_model(beside).predict_corrected(images, test.tasks))


def test_the_corrected_readout_blends_in_the_trained_head_whatever_predicts(tmp_path):
    options = SHORT | {"bottleneck_dim": 2, "corrected_head": True, "n_iters": 100}
    plain, chosen = (run(tmp_path / str(c), classifier=c, **options) for c in (None, "ncm"))
    assert load_file(plain / "checkpoint.safetensors")["corrected.drift_error"] > 0.1  # it blends
    assert summary(plain)["accuracy"]["corrected"] == summary(chosen)["accuracy"]["corrected"]


def test_load_model_names_a_lost_backbone(tmp_path):
    folder = run(tmp_path / "run", model="frozen", measure=False)
    (folder / "backbone.safetensors").unlink()
    with pytest.raises(InputError, match=r"restore its backbone\.safetensors"):
        nc.load_model(folder)


@pytest.mark.parametrize("model", ["er_nc", "er_keep"])
def test_a_classifier_changes_only_the_prediction(tmp_path, model):
    options = SHORT | {"model": model, "head_init": "norm_matched", "backbone": "small-cnn"}
    plain = run(
        tmp_path / "plain", readouts="ncm,ridge", corrected_head=model == "er_nc", **options
    )
    chosen = run(tmp_path / "chosen", classifier="ridge", **options)
    bodies = [nc.load_model(folder).net.body.state_dict() for folder in (plain, chosen)]
    assert all(torch.equal(bodies[0][name], bodies[1][name]) for name in bodies[0])
    theirs, ours = summary(plain)["accuracy"], summary(chosen)["accuracy"]
    assert theirs["head"] != ours["head"] == theirs["ridge"]


def test_a_readout_follows_the_drift_of_anyones_model():
    """The features are reversed after the first task, so stale statistics would be wrong."""
    x, y = torch.eye(4).repeat(30, 1), torch.arange(4).repeat(30)
    x = x + 0.1 * torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4))
    data, options = (x, y, y // 2), {"readouts": CLOSED_FORM, "corrected_head": True}
    with nc.attach(model, "1", data, data, "run", **options) as monitor:
        for weight in (torch.eye(4), torch.eye(4).flip(0)):
            model[0].weight.data = weight
            found = monitor.end_task()
    assert all(found[f"{name}_accuracy", 0] > 95 for name in (*CLOSED_FORM, "corrected"))


def test_a_readout_without_the_network_is_undefined():
    x, y = np.eye(2), [0, 1]
    arrays = {"train_features": x, "train_labels": y, "test_features": x, "test_labels": y}
    value = nc.analyze(readouts="ncm", **arrays)["ncm_accuracy", None]
    assert math.isnan(value) and "needs the network" in value.reason


@pytest.mark.parametrize(
    ("model", "classifier", "stop_at"),
    [
        ("frozen", "ranpac", 1),
        ("frozen", "gaussian", 2),
        ("er_nc", "ridge", 14),
        ("er_nc", "ncm", 11),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, monkeypatch, model, classifier, stop_at):
    """It is stopped after a checkpoint: at a task's end, or within a task that has drifted."""
    options = SHORT | {"model": model, "classifier": classifier, "readouts": "gaussian"}
    options |= {"n_iters": 10, "checkpoint_every": 0}
    save, calls = Recorder.save_state, []

    def save_and_stop(recorder, parts):
        save(recorder, parts)
        calls.append(recorder.steps)
        if len(calls) == stop_at:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "save_state", save_and_stop)
        run(tmp_path / "broken", **options)
    assert same_run(run(tmp_path / "broken", **options), run(tmp_path / "whole", **options))


@pytest.mark.parametrize("layers", ["auto", "body.1,body"])
def test_cached_features_measure_as_the_network_itself_does(tmp_path, layers):
    """A learning rate of 0 leaves the same weights, which are run for every measurement."""
    options = SHORT | {"layers": layers, "buffer_size": 0, "probe": "converged"}
    frozen = logged(run(tmp_path / "frozen", model="frozen", **options))[3]
    real = logged(run(tmp_path / "real", lr=0, n_iters=1, **options))[3]
    of_steps = {key for key in real if key[0].startswith(("train_loss", "tracked"))}
    assert frozen.keys() - of_steps == real.keys() - of_steps
    at_layers = [key for key in real if "@" in key[0]]
    assert len(at_layers) > 10
    assert_same(*({key: values[key] for key in at_layers} for values in (frozen, real)), 1e-4)


def test_the_report_diagnoses_frozen_runs(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nc_extension.report.figures.saving.KINDS", ())
    for classifier in ("ncm", "gaussian"):
        run(tmp_path / "runs" / classifier, model="frozen", classifier=classifier, **SHORT)
    result = cli("report", "runs")
    assert result.status == 0 and result.out.count("Its features lose nothing.") == 2
    assert "--corrected_head" not in result.out and "longer training" not in result.out
    table = (tmp_path / "runs/report/paper-table.csv").read_text()
    assert "frozen, ncm classifier" in table and table.count("joint linear probe") == 1


# A features file as the data


def embeddings(**changes):
    rng = np.random.default_rng(0)
    means, arrays = rng.normal(size=(6, 10)), {}
    for split in ("train", "test"):
        classes = rng.permutation(np.arange(6).repeat(20))
        rows = 1e-3 * (means[classes] + rng.normal(size=(120, 10)))
        arrays[f"{split}_features"], arrays[f"{split}_labels"] = rows.astype("f4"), 10 * classes
    return {key: value for key, value in (arrays | changes).items() if value is not None}


ON_A_FILE = {"preset": None, "n_tasks": 3, "class_order": "natural"}


@pytest.mark.parametrize("name", ["text.npz", "text.pt", "text.safetensors"])
def test_a_features_file_is_learned_as_it_is(tmp_path, name):
    arrays = embeddings()
    tensors = {key: torch.tensor(value) for key, value in arrays.items()}
    np.savez("text.npz", **arrays), torch.save(tensors, "text.pt")
    save_file(tensors, "text.safetensors")
    folder = run(
        tmp_path / "run", model="frozen", data_path=name, save_features="final", **ON_A_FILE
    )
    in_order = arrays["train_features"][np.argsort(arrays["train_labels"], kind="stable")]
    assert np.array_equal(np.load(folder / "features.npz")["train_features"], in_order)

    task = [(arrays["train_features"], arrays["train_labels"] // 10)]
    expected = reference.ncm_scores(task, arrays["test_features"]).argmax(1)
    accuracy = 100 * np.mean(10 * expected == arrays["test_labels"])
    assert 60 < accuracy == approx(summary(folder)["pooled"]["head"][-1])
    model = nc.load_model(folder)
    assert model.predict(arrays["test_features"]).tolist() == expected.tolist()
    assert model.class_names == ["0", "10", "20", "30", "40", "50"]
    with pytest.raises(InputError, match=r"give \(n, 10\)"):
        model.predict(arrays["test_features"][:, :9])


@pytest.mark.parametrize(("model", "backbone"), [("er_nc", {}), ("er_keep", {"backbone": "mlp"})])
def test_a_method_that_trains_takes_a_features_file(tmp_path, model, backbone):
    arrays = embeddings()
    np.savez("f.npz", **{k: 1e3 * v if "features" in k else v for k, v in arrays.items()})
    options = ON_A_FILE | {"model": model, "data_path": "f.npz", "buffer_percent": 50}
    folder = run(tmp_path / "run", **options | backbone)
    assert summary(folder)["pooled"]["head"][-1] > 60
    assert config(folder)["settings"]["backbone"] == backbone.get("backbone", "none")


@pytest.mark.parametrize(
    "changes",
    [
        {"train_features": np.full((120, 10), np.nan)},
        {"test_features": np.ones((120, 9))},
        {"train_labels": np.arange(119)},
        {"test_labels": np.full(120, 7)},
        {"test_labels": None},
        {"train_labels": np.array([object()] * 120)},
        {"train_features": None, "train_labels": None, "embeddings": np.ones((3, 2))},
    ],
)
def test_a_bad_file_gets_the_message_of_analyze(cli, changes):
    np.savez("bad.npz", **embeddings(**changes))
    ours = cli("train", "--model", "frozen", "--data_path", "bad.npz")
    assert (ours.status, ours.err) == (2, cli("analyze", "bad.npz").err)


@pytest.mark.parametrize(
    ("changes", "words", "cause"),
    [
        ({"test_features": None, "test_labels": None}, [], "test_features is missing"),
        ({}, ["--resize_to", "9"], "--resize_to is for images"),
        ({}, ["--precision", "bf16"], "is for a backbone, and this run has none"),
        ({}, ["--backbone", "small-cnn"], "takes images, and --data_path holds features"),
        ({"train_features": np.full((120, 10), 1e20)}, [], "largest value is 1e+20"),
    ],
)
def test_what_a_run_needs_of_a_features_file(cli, changes, words, cause):
    np.savez("f.npz", **embeddings(**changes))
    result = cli("train", "--model", "frozen", "--data_path", "f.npz", *words)
    assert result.status == 2 and cause in result.err


def test_a_runs_own_features_file_gives_its_accuracy_again(tmp_path):
    first = run(tmp_path / "first", model="frozen", save_features="final", **SHORT)
    again = run(
        tmp_path / "again", model="frozen", data_path=str(first / "features.npz"), **ON_A_FILE
    )
    assert summary(first)["accuracy"] == summary(again)["accuracy"]
    assert len(metrics(first)) == len(metrics(again))
