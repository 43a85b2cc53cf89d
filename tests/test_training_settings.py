"""The settings that any of our methods can train with, and the two presets that use them."""

import numpy as np
import pytest
import torch
from helpers import MAIN, flags, printed, quick, run, same_run, same_tensors, summary, weights
from PIL import Image, ImageEnhance
from pytest import approx
from torch.nn.functional import cross_entropy

from nc_extension import InputError, RecoveryLoss, load_model
from nc_extension.config import resolve
from nc_extension.config.flags import parse_known
from nc_extension.config.presets import PRESETS
from nc_extension.data.preprocess import jittered
from nc_extension.hosts.setup import Setup
from nc_extension.methods.rotations import draw_turns, turned

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture(autouse=True)
def few_synthetic_features(monkeypatch, request):
    if not request.node.get_closest_marker("mammoth"):
        monkeypatch.setattr("nc_extension.classifiers.sampling.TOTAL_DRAWS", 0)
        monkeypatch.setattr("nc_extension.classifiers.fitting.ITERATIONS", 3)


SMALL = {"n_classes": 6, "n_tasks": 3, "n_iters": 4, "batch_size": 16, "nc_every": 0}


def begun(task=1, **options):
    setup = Setup.load(quick(**SMALL | options))
    method = setup.method(setup.network())
    method.begin_task(task)
    return method


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_the_rate_follows_its_schedule_in_every_group(schedule, shares):
    options = {"model": "er_keep", "optimizer": "sgd", "lr": 0.2, "recovery_rate": 0.5}
    method = begun(lr_schedule=schedule, **options)
    for index, share in enumerate(shares):
        method.step(index)
        rates = [group["lr"] for group in method.optimizer.param_groups]
        assert rates == approx([0.2 * share, 0.1 * share], rel=1e-3)


@pytest.mark.parametrize(("scenario", "competing"), [("cil", slice(0, 4)), ("til", slice(2, 4))])
def test_smoothing_is_torchs_over_the_classes_that_compete(scenario, competing):
    method, labels = begun(label_smoothing=0.3, scenario=scenario), torch.tensor([2, 3, 3])
    logits = torch.randn(3, 6, generator=torch.Generator().manual_seed(0)).requires_grad_()
    expected = cross_entropy(logits[:, competing], labels - competing.start, label_smoothing=0.3)
    found = method.cross_entropy(logits, labels)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (found, expected)))


def test_jitter_is_pillows_contrast_and_brightness():
    pixels = np.random.default_rng(0).integers(60, 200, (2, 9, 7, 1), dtype=np.uint8)
    factors = torch.tensor([[1.5, 0.8], [0.6, 1.3]])
    found = jittered(torch.from_numpy(pixels), factors)
    for image, (brightness, contrast), ours in zip(pixels, factors.tolist(), found, strict=True):
        theirs = ImageEnhance.Contrast(Image.fromarray(image[..., 0])).enhance(contrast)
        theirs = ImageEnhance.Brightness(theirs).enhance(brightness)
        np.testing.assert_allclose(ours[..., 0], theirs, atol=3)


def test_each_image_gets_its_own_turn_and_the_share_is_kept():
    images, turns = torch.arange(5 * 2 * 9.0).view(5, 2, 3, 3), torch.tensor([2, 0, 3, 1, 2])
    expected = [np.rot90(x, q, (1, 2)) for x, q in zip(images.numpy(), turns.tolist(), strict=True)]
    np.testing.assert_array_equal(turned(images, turns), expected)
    drawn = draw_turns(np.random.default_rng(0), (100, 100), 0.6).flatten()
    assert (drawn.bincount() / len(drawn)).tolist() == approx([0.4, 0.2, 0.2, 0.2], abs=0.02)


def test_turned_classes_are_learned_and_never_predicted():
    method = begun(
        0, rotation_share=0.5, n_iters=150, optimizer="adam", lr=0.003, class_order="4,7,0,1,2,3"
    )
    for index in range(150):
        method.step(index)
    train = method.stream.train
    inputs, labels = (
        method.preprocess(train.images(train.of_task(0))),
        train.labels[train.of_task(0)],
    )
    for quarters in range(4):
        predicted = method.net(inputs.rot90(quarters, (2, 3))).argmax(1)
        assert (predicted == labels + 6 * quarters).float().mean() > 0.7
    assert method.net.eval()(inputs).shape == (len(inputs), 6)


def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_scales(tmp_path):
    options = SMALL | {"backbone": "small-cnn", "nc_every": 2}
    found = weights(run(tmp_path, freeze_batch_norm=True, **options))
    assert not found["net.body.0.1.running_mean"].any()
    assert (found["net.body.0.1.weight"] != 1).all()


def test_mirrored_views_change_the_prediction_and_not_the_training(tmp_path):
    options = SMALL | {"classifier": "quadratic", "readouts": "quadratic", "n_iters": 20}
    folder, plain = run(tmp_path / "on", mirror=True, **options), run(tmp_path / "off", **options)
    model, test = load_model(folder), Setup.load(quick(**options)).stream.test
    assert same_tensors(model.net.body.state_dict(), load_model(plain).net.body.state_dict())

    images, classifier = test.images(torch.arange(len(test))), model.net.classifier
    alone, of_mirror = (classifier(model.features(x)) for x in (images, images.flip(2)))
    assert torch.equal(model.features(images), load_model(plain).features(images))
    assert torch.equal(model.predict(images), (alone + of_mirror).argmax(1))
    for readout, scores in {"head": alone + of_mirror, "quadratic": alone}.items():
        hits = (scores.argmax(1) == test.labels).double()
        assert summary(folder)["pooled"][readout][-1] == approx(100 * hits.mean())
    assert (of_mirror.argmax(1) == test.labels).double().mean() > 0.9  # it learned those too


@pytest.mark.parametrize("strength", [0, 0.5, 3])
def test_whitening_weighs_each_direction_by_its_variance(strength):
    rng = np.random.default_rng(0)
    previous = rng.normal(size=(50, 4)) @ rng.normal(size=(4, 4)) + 7
    error = rng.normal(size=(50, 4))
    variances, axes = np.linalg.eigh(np.cov(previous.T, bias=True))
    each = 1 / (1 + strength * variances / variances.mean())
    missed = each @ (error @ axes).var(0) / (each @ variances)
    loss = RecoveryLoss(4, weight=2).double()
    loss.whiten(torch.tensor(previous), strength)
    assert loss(torch.tensor(previous + error), torch.tensor(previous)).item() == approx(
        2 * np.log1p(missed)
    )
    assert loss.state_dict().keys() == {"projection"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "frozen", "mirror": True}, "--mirror is for er_nc and er_keep, not frozen"),
        ({"model": "der", "lr_schedule": "linear"}, "--lr_schedule is for er_nc and er_keep"),
        ({"rotation_share": 0.9}, "over the limit of 0.75"),
        ({"data_path": "wide.npz", "rotation_share": 0.5}, "needs square inputs"),
        ({"data_path": "features.npz", "mirror": True}, "--mirror is for images"),
    ],
)
def test_what_cannot_be_followed_is_refused(options, cause):
    labels = np.arange(24) % 6
    images, rows = np.arange(24 * 12, dtype=np.uint8).reshape(24, 3, 4), np.eye(24)
    np.savez("wide.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    np.savez(
        "features.npz",
        train_features=rows,
        train_labels=labels,
        test_features=rows,
        test_labels=labels,
    )
    with pytest.raises(InputError, match=cause):
        begun(**options)


BOTH = pytest.mark.parametrize("preset", ["cifar100-cold", "cifar100-adapt"])


def shrunk(preset, **changes):
    """Return a preset on the digits. Its network is cut down to a size that a test can afford."""
    options = {"preset": preset, "dataset": "digits", "measure": False} | SMALL
    if PRESETS[preset]["backbone"].startswith("timm:"):
        return (
            options
            | {"backbone": "small-cnn", "image_size": 12, "freeze_batch_norm": True}
            | changes
        )
    return options | {"bottleneck_dim": 24} | changes


def trained(folder, options, corrupt=lambda *_: None, stop=None):
    setup = Setup.load(quick(run_dir=str(folder), **options))
    with setup.trainer(setup.network()) as active:
        while active.task < setup.stream.n_tasks:
            corrupt(setup.stream, active.task)
            active.begin_task()
            while active.steps_left:
                active.take_step()
                if active.recorder.steps == stop:
                    return None
            active.end_task()
    return weights(folder)


@BOTH
def test_a_preset_sees_nothing_but_the_current_tasks_training_data(tmp_path, preset):
    originals = {}

    def forbidden(stream, task):
        train = stream.train
        train.store.copy_(originals.setdefault("train", train.store.clone()))
        others = train.rows[train.tasks != task]
        train.store[others] = torch.randint_like(train.store[others], 256)
        stream.test.store.random_(256)

    def allowed(stream, task):
        stream.train.store[stream.train.rows[stream.train.of_task(task)[0]]] = 255

    clean = trained(tmp_path / "clean", shrunk(preset))
    assert any("predictor.classifier.axes" in name for name in clean)
    assert same_tensors(clean, trained(tmp_path / "forbidden", shrunk(preset), forbidden))
    assert not same_tensors(clean, trained(tmp_path / "allowed", shrunk(preset), allowed))


@BOTH
def test_a_preset_resumes_exactly_within_a_task(tmp_path, preset):
    trained(tmp_path / "broken", shrunk(preset, checkpoint_every=0), stop=6)
    assert same_run(*(run(tmp_path / name, **shrunk(preset)) for name in ("broken", "whole")))


@BOTH
def test_a_preset_names_its_method_and_leaves_others_what_they_can_follow(preset):
    given, rest = parse_known(["--preset", preset, "--recovery_weight", "2"], "test")
    own = resolve(**given)
    assert (own.model, own.replays, own.method_settings["recovery_weight"]) == ("er_keep", False, 2)
    assert not rest

    assert own.freeze_batch_norm == (preset == "cifar100-adapt")
    assert not resolve(preset=preset, backbone="small-cnn").freeze_batch_norm

    plain = resolve(preset=preset, model="er_nc")
    assert (plain.lr_schedule, plain.classifier, plain.method_settings) == ("linear", None, None)
    for model in ("frozen", "lwf"):
        other = resolve(preset=preset, model=model)
        assert (other.lr_schedule, other.optimizer, other.lr) == ("constant", "sgd", 0.1)


@pytest.mark.mammoth
@BOTH
def test_a_preset_gives_the_same_run_under_mammoth(launch, tmp_path, preset):
    options, folder = shrunk(preset, measure=True), tmp_path / "run"
    result = launch(MAIN, *flags(run_dir=folder, **options), f"--base_path={tmp_path / 'base'}")
    assert result.status == 0, result.out
    assert same_run(folder, run(tmp_path / "builtin", **options))
    assert summary(folder)["accuracy"]["head"] == printed(result.out, "cil")


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_head_rate_scales_the_heads_step_alone(optimizer):
    steps = []
    for rate in (1.0, 4.0):
        method = begun(head_rate=rate, optimizer=optimizer, lr=0.01)
        before = [weight.detach().clone() for weight in method.net.parameters()]
        method.step(0)
        steps.append([new - old for new, old in zip(method.net.parameters(), before, strict=True)])
    (*body, weight, bias), (*same_body, fast_weight, fast_bias) = steps
    torch.testing.assert_close([*body, 4 * weight, 4 * bias], [*same_body, fast_weight, fast_bias])
    assert weight.abs().max() > 1e-4


def test_a_presets_rate_for_muon_is_kept_but_not_passed_to_another_optimiser():
    assert resolve(preset="cifar100-adapt").lr == PRESETS["cifar100-adapt"]["lr"]
    assert resolve(preset="cifar100-adapt", lr=0.5).lr == 0.5
    assert resolve(preset="cifar100-adapt", model="lwf").lr == resolve(model="lwf").lr
