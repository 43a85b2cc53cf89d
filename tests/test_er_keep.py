import numpy as np
import pytest
import torch
from helpers import (
    MAIN,
    flags,
    metrics,
    printed,
    quick,
    run,
    same_run,
    same_tensors,
    summary,
    weights,
)
from pretend import Pretend
from pytest import approx

from nc_extension import InputError, RecoveryLoss, load_corrected_head, load_model
from nc_extension.data.official import digits
from nc_extension.hosts.setup import Setup
from nc_extension.methods.er_keep import replay_slots

KEEP = {"model": "er_keep", "n_classes": 6, "n_tasks": 3, "bottleneck_dim": 20, "nc_every": 0}


@pytest.fixture(autouse=True)
def few_synthetic_features(monkeypatch, request):
    if not request.node.get_closest_marker("mammoth"):
        monkeypatch.setattr("nc_extension.classifiers.sampling.TOTAL_DRAWS", 0)
        monkeypatch.setattr("nc_extension.classifiers.fitting.ITERATIONS", 8)
        monkeypatch.setattr("nc_extension.store.board.Board.pictures", lambda *_: None)
        monkeypatch.setattr("nc_extension.store.board.Board.diagnose", lambda *_: None)


def defined(folder):
    rows = metrics(folder).dropna(subset="value")
    return set(zip(rows.step, rows.metric, strict=True))


@pytest.mark.parametrize(
    ("scenario", "percent", "gain"), [("cil", 0, 30), ("til", 100, -2), ("dil", 1, 0)]
)
def test_it_beats_er_nc_gets_its_statistics_and_predicts(tmp_path, scenario, percent, gain):
    options = KEEP | {"scenario": scenario, "buffer_percent": percent, "n_iters": 80}
    options |= {"nc_every": 120}
    kept = run(tmp_path / "keep", **options)
    plain = run(tmp_path / "nc", **options | {"model": "er_nc"})
    accuracy = {folder: summary(folder)["accuracy"]["head"][-1] for folder in (kept, plain)}
    assert np.mean(accuracy[kept]) > np.mean(accuracy[plain]) + gain
    # In DIL the corrected head sums over several rows for each label, so it is not linear.
    unaligned = {key for key in defined(plain) if scenario == "dil" and key[0] in (160, 240)}
    untracked = {key for key in defined(plain) if key[1].startswith(("tracked", "anytime"))}
    assert defined(kept) == defined(plain) - untracked - {k for k in unaligned if "nc3" in k[1]}

    test = Setup.load(quick(**options)).stream.test
    images = test.images(torch.arange(len(test)))
    for folder, expected in accuracy.items():
        hits = load_model(folder).predict(images, test.tasks) == test.labels
        assert [100 * hits[test.tasks == t].double().mean() for t in range(3)] == approx(expected)
    model = load_model(kept)
    by_file = load_corrected_head(kept).predict(model.features(images), test.tasks)
    assert torch.equal(model.predict(images, test.tasks), by_file)
    if scenario == "til":
        for tasks in (None, test.tasks[1:], test.tasks + 1):
            with pytest.raises(InputError, match="task"):
                model.predict(images, tasks)


@pytest.mark.parametrize(("scenario", "percent"), [("cil", 0), ("til", 100), ("dil", 5)])
def test_recipe_2_learns_and_its_files_predict_as_the_run_did(tmp_path, scenario, percent):
    options = KEEP | {"recipe": 2, "scenario": scenario, "buffer_percent": percent}
    expected = summary(run(tmp_path, **options))["accuracy"]["head"][-1]
    assert min(expected) > 75

    test, model = Setup.load(quick(**options)).stream.test, load_model(tmp_path)
    images, head = test.images(torch.arange(len(test))), load_corrected_head(tmp_path)
    predicted = model.predict(images, test.tasks)
    hits = (predicted == test.labels).double()
    assert [100 * hits[test.tasks == task].mean() for task in range(3)] == approx(expected)
    assert torch.equal(predicted, head.predict(model.features(images), test.tasks))
    assert head.squares.any()
    if scenario != "til":
        by_network = model.net.classifier(features := model.features(images)).softmax(1)
        torch.testing.assert_close(by_network, head.probabilities(features), atol=1e-3, rtol=0)

    rows = metrics(tmp_path)
    alignment = rows[rows.metric == "nc3_cos"]
    assert len(alignment)
    assert alignment.value.isna().all()  # a quadratic head has no rows to align


@pytest.mark.parametrize(
    ("options", "competing"),
    [
        ({"recipe": 2, "buffer_percent": 0}, [2, 3]),
        ({"recipe": 2, "buffer_percent": 5}, [0, 1, 2, 3]),
        ({"recipe": 2, "buffer_percent": 0, "ablate": "masking"}, [0, 1, 2, 3]),
        ({"recipe": 1, "buffer_percent": 0}, [0, 1, 2, 3]),
    ],
)
def test_in_recipe_2_only_classes_with_samples_compete(options, competing):
    setup = Setup.load(quick(**KEEP | options))
    method = setup.method(setup.network())
    method.begin_task(1)
    method.step(0)
    assert method.net.classifier.bias.grad.nonzero().flatten().tolist() == competing


def test_recipe_1_has_no_masking_to_leave_out_and_a_sweep_says_so_before_it_starts(cli, tmp_path):
    words = "--preset digits --model er_keep --grid recipe=2,1 ablate=masking"
    result = cli("sweep", "--out", tmp_path / "sweep", *words.split())
    assert result.status != 0
    assert "a part of --recipe 2" in result.err
    assert not (tmp_path / "sweep").exists()


def test_recipe_2_sums_what_its_maps_miss_over_the_tasks(tmp_path):
    setup = Setup.load(quick(run_dir=str(tmp_path), measure=False, recipe=2, **KEEP))
    with setup.trainer(setup.network()) as active:
        for _ in range(3):
            active.begin_task()
            active.take_step()
            active.end_task()
    first, second, third = active.method.predictor.classifier.missed[::2]
    assert first > second > third == 0


@pytest.mark.parametrize("stop", [20, 27])
@pytest.mark.parametrize("training", [{"optimizer": "adamw", "lr": 0.01}, {"recipe": 2}])
def test_it_resumes_exactly_between_and_within_tasks(tmp_path, stop, training):
    options = KEEP | {"backbone": "small-cnn", "augment": True} | training
    options |= {"n_iters": 10, "batch_size": 16, "measure": False}
    setup = Setup.load(quick(run_dir=str(tmp_path / "broken"), checkpoint_every=0, **options))
    with setup.trainer(setup.network()) as active:
        for step in range(stop):
            if step % 10 == 0:
                active.begin_task()
            active.take_step()
            if not active.steps_left:
                active.end_task()
    assert same_run(run(tmp_path / "broken", **options), run(tmp_path / "whole", **options))


def test_every_part_changes_the_head_and_measuring_does_not(tmp_path):
    def head(name, **changes):
        options = KEEP | {"n_iters": 5, "measure": False} | changes
        return load_corrected_head(run(tmp_path / name, **options)).weight

    whole = head("whole")
    assert torch.equal(whole, head("measured", measure=True, nc_every=3))
    for part in ("less_replay", "recovery", "shapes"):
        assert not torch.equal(whole, head(part, ablate=part))
    for name, value in {"replay_power": 0.1, "recovery_weight": 1, "shape_rank": 18}.items():
        assert not torch.equal(whole, head(name, **{name: value}))
        assert load_model(tmp_path / name).net.classifier.predictor.has_taken_over
    with pytest.raises(InputError, match="--ablate is for er_keep"):
        quick(ablate="shapes")


def test_the_correction_leaves_the_trained_rows_for_the_next_task(tmp_path):
    setup = Setup.load(quick(run_dir=str(tmp_path), measure=False, **KEEP))
    with setup.trainer(net := setup.network()) as active:
        active.begin_task()
        active.take_step()
        trained = net.classifier.weight[:2].clone()
        active.end_task()
        assert not torch.equal(net.classifier.weight[:2], trained)
        active.begin_task()
        assert torch.equal(net.classifier.weight[:2], trained)


@pytest.mark.parametrize(
    ("kind", "scenario", "recipe"), [("cuda", "dil", 1), ("mps", "til", 1), ("cuda", "cil", 2)]
)
def test_on_a_pretend_device_no_step_waits_and_the_head_is_the_cpus(
    tmp_path, kind, scenario, recipe
):
    options = KEEP | {"scenario": scenario, "n_iters": 4, "measure": False, "fast_kernels": "off"}
    options |= {"recipe": recipe}
    with Pretend(kind) as device:
        setup = Setup.load(quick(run_dir=str(tmp_path / "there"), device=kind, **options))
        with setup.trainer(setup.network()) as active:
            while active.task < 3:
                active.begin_task()
                device.waits.clear()
                while active.steps_left:
                    active.take_step()
                assert not device.waits
                active.end_task()
    here, there = weights(run(tmp_path / "here", **options)), weights(tmp_path / "there")
    for name, expected in here.items():  # a device reads features in batches of another size
        assert (
            there[name].float() - expected.float()
        ).norm() <= 0.01 * expected.float().norm() + 0.02


def test_the_recovery_map_is_trained_and_starts_again_in_each_task():
    setup = Setup.load(quick(**KEEP))
    method, identity = setup.method(setup.network()), torch.eye(20)
    method.begin_task(1)
    frozen = {name: value.clone() for name, value in method.previous.state_dict().items()}
    for index in range(3):
        method.step(index)
    moved = (method.recovery.projection - identity).fill_diagonal_(0)  # decay moves the diagonal
    assert moved.abs().max() > 1e-3
    assert same_tensors(frozen, method.previous.state_dict())
    assert not same_tensors(frozen, method.extractor.state_dict())
    method.begin_task(2)
    assert torch.equal(method.recovery.projection, identity)
    assert same_tensors(method.previous.state_dict(), method.extractor.state_dict())


def test_it_reads_its_features_without_the_monitor(tmp_path, monkeypatch):
    monkeypatch.delattr("nc_extension.monitor.subject.Subject.read")
    assert summary(run(tmp_path, measure=False, n_iters=2, **KEEP))["status"] == "complete"


def test_replay_grows_with_the_buffer_up_to_an_equal_share():
    assert replay_slots(60, 4, n_stored=4000, n_new=1000) == 48
    assert replay_slots(60, 2, n_stored=250, n_new=1000) == 20  # each weighs (1/8)^⅔ = 1/4
    assert replay_slots(60, 2, n_stored=250, n_new=1000, power=1) == 12
    assert replay_slots(60, 1, n_stored=1, n_new=10**6) == 1
    assert replay_slots(60, 1, n_stored=10**6, n_new=1) == 59


@pytest.mark.mammoth
@pytest.mark.parametrize(("scenario", "recipe"), [("cil", 1), ("til", 1), ("dil", 1), ("cil", 2)])
def test_mammoth_prints_the_corrected_accuracy(launch, tmp_path, scenario, recipe):
    options = KEEP | {"backbone": "small-cnn", "augment": True, "scenario": scenario}
    options |= {"recipe": recipe}
    folder = tmp_path / "run"
    result = launch(MAIN, *flags(run_dir=folder, **options), f"--base_path={tmp_path / 'base'}")
    assert result.status == 0, result.out
    assert same_run(folder, run(tmp_path / "builtin", **options))
    assert summary(folder)["accuracy"]["head"] == printed(result.out, scenario)


@pytest.mark.parametrize("method", [{}, {"model": "er_nc", "classifier": "corrected"}])
def test_the_corrected_readout_leaves_the_methods_own_head_in_its_file(tmp_path, method):
    alone, beside = (
        run(tmp_path / str(on), **KEEP | method, corrected_head=on) for on in (False, True)
    )
    assert torch.equal(load_corrected_head(alone).weight, load_corrected_head(beside).weight)
    model, images = load_model(beside), digits().test_images
    assert torch.equal(model.predict_corrected(images), model.predict(images))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, None),
        ({"n_tasks": 4}, "only one class"),
        ({"data_path": "rare.npz", "dataset": "custom"}, "only one training sample"),
        ({"lr": 1, "n_tasks": 5, "n_classes": 10, "n_iters": 200, "seed": 2}, "too high an --lr"),
    ],
)
def test_it_warns_where_it_may_do_worse_than_er_nc(cli, options, cause):
    data = digits()
    kept = data.train_labels != 3
    kept[kept.argmin()] = True
    arrays = {"x_train": data.train_images[kept], "y_train": data.train_labels[kept]}
    np.savez("rare.npz", **arrays, x_test=data.test_images, y_test=data.test_labels)
    usual = {"model": "er_keep", "n_classes": 4, "n_tasks": 2, "class_order": "natural"}
    said = cli("train", *flags(**usual | options, measure=False)).err
    assert cause in said if cause else "er_nc" not in said


def test_a_batch_of_one_repeated_sample_gives_the_recovery_loss_no_gradient():
    rows = torch.rand(2, 1, 16, generator=torch.Generator().manual_seed(0)).repeat(1, 61, 1)
    features, previous = rows[0].requires_grad_(), rows[1]
    assert (previous != previous.mean(0)).any()  # rounding leaves the rows a trace of variance
    RecoveryLoss(16)(features, previous).backward()
    assert not features.grad.any()
