"""`CorrectedClassifier` and `RecoveryLoss`, as they are used in a user's own loop."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from helpers import same_tensors
from pytest import approx
from safetensors.torch import load_file, save_file
from sklearn.metrics import r2_score
from torch import nn

from nc_extension import CorrectedClassifier, InputError, RecoveryLoss
from nc_extension.classifiers import sampling
from nc_extension.classifiers.corrected import WIDE
from nc_extension.nets.bodies import BODIES

D = 8
MEANS = 4 * torch.eye(D)


@pytest.fixture(autouse=True)
def seeded_and_quick(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(sampling, "TOTAL_DRAWS", 0)
    monkeypatch.setattr("nc_extension.errors._warned", set())


def classes(*labels, n=50):
    y = torch.tensor(labels).repeat(n)
    return MEANS[y] + 0.5 * torch.randn(len(y), D), y


def accuracy(classifier, x, y, *tasks):
    return 100 * (classifier(x, *tasks).argmax(1) == y).double().mean()


def after(*tasks, **options):
    classifier = CorrectedClassifier(D, **options)
    for labels in tasks:
        classifier.update(*classes(*labels))
    return classifier


def test_it_follows_a_drift_that_would_otherwise_lose_the_old_classes():
    told, untold = after((0, 1)), after((0, 1))
    rotation = torch.linalg.qr(torch.randn(D, D)).Q
    (x, y), (old_x, old_y) = classes(2, 3), classes(0, 1)
    told.update(x @ rotation + 9, y, previous=x)
    untold.update(x @ rotation + 9, y)
    assert accuracy(told, old_x @ rotation + 9, old_y) == 100
    assert accuracy(untold, old_x @ rotation + 9, old_y) < 60


def test_logits_reach_the_largest_label_in_any_order_and_with_gaps():
    classifier, (x, y) = after((5, 2), (0,)), classes(0, 2, 5)
    logits = classifier(x)
    assert (logits.shape, logits.dtype) == ((150, 6), torch.float32)
    assert torch.equal(logits.argmax(1), y)
    assert logits.isfinite().all() and not logits.softmax(1)[:, [1, 3, 4]].any()
    assert classifier(x[:0]).shape == (0, 6)


def test_rows_with_an_earlier_label_are_stored_samples():
    inferred = after((0, 1))
    told, (x, y) = copy.deepcopy(inferred), classes(1, 2, 0, 3)
    inferred.update(x, y, x)
    told.update(x, y, x, tasks=y // 2)
    assert same_tensors(inferred.state_dict(), told.state_dict())
    assert inferred.labels.tolist() == [0, 1, 2, 3]


def test_tasks_that_share_labels_have_their_probabilities_summed_or_kept_apart():
    classifier, (x, y) = after((0, 1)), classes(2, 3)
    with pytest.raises(InputError, match="stored samples or a new domain"):
        classifier.update(x, y % 2)
    classifier.update(x, y % 2, tasks=torch.ones_like(y))
    x, y = classes(0, 1, 2, 3)
    assert accuracy(classifier, x, y % 2) == 100
    x = torch.randn(len(y), D)
    for tasks in (None, y // 2):
        head = classifier.as_head(multi_head=tasks is not None)
        expected = head.probabilities(x, tasks)
        torch.testing.assert_close(classifier(x, tasks).softmax(1), expected)
    with pytest.raises(InputError, match="share their labels"):
        classifier.update(*classes(4, 5))
    with pytest.raises(InputError, match="from 0 to 1"):
        classifier(x, y)


@pytest.mark.parametrize("options", [{}, {"rank": 0, "equal_shares": True}, {"rank": 20}], ids=str)
def test_a_new_classifier_loads_the_state_and_continues_identically(tmp_path, options):
    whole = nn.Sequential(nn.Identity(), after((0, 1), (2, 3, 4), **options))
    torch.save(whole.state_dict(), tmp_path / "state.pt")
    save_file(whole.state_dict(), tmp_path / "state.safetensors")
    loaded = []
    for state in (torch.load(tmp_path / "state.pt"), load_file(tmp_path / "state.safetensors")):
        for classifier in (CorrectedClassifier(D), CorrectedClassifier(), after((7, 6))):
            nn.Sequential(nn.Identity(), classifier).load_state_dict(state)
            loaded.append(classifier)
    x, y = classes(5, 6)
    assert all(torch.equal(each(x), whole(x)) for each in loaded)
    for each in (whole[1], *loaded):
        each.update(2 * x, y, x)
    assert all(same_tensors(each.state_dict(), whole[1].state_dict()) for each in loaded)


def test_a_loaded_classifier_can_be_differentiated_and_exported():
    classifier, x = CorrectedClassifier(D), torch.randn(5, D, requires_grad=True)
    with torch.inference_mode():
        classifier.load_state_dict(after((0, 1), (3,)).state_dict())
    classifier(x)[:, 0].sum().backward()
    assert x.grad.any()
    assert torch.equal(torch.export.export(classifier, (x.detach(),)).module()(x), classifier(x))


def test_it_works_where_float64_is_the_default():
    torch.set_default_dtype(torch.float64)
    try:
        classifier, (x, y) = CorrectedClassifier(D), classes(0, 1)
        classifier.update(x, y, device="cpu")
        assert accuracy(classifier, x, y) == 100
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_state_of_another_width_is_refused():
    with pytest.raises(InputError, match="has 8 features and this one 3"):
        CorrectedClassifier(3).load_state_dict(after((0, 1)).state_dict())


def test_an_update_leaves_the_loop_as_it_was():
    x, y = classes(0, 1)
    plain, wrapped = CorrectedClassifier(D, recipe=1), CorrectedClassifier(D, recipe=1)
    before, stream = x.clone(), torch.get_rng_state()
    plain.update(x.requires_grad_(), y)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        wrapped.update(x * 1, y.int())
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), stream)
    assert same_tensors(plain.state_dict(), wrapped.state_dict())
    assert not [*plain.parameters()] and not any(b.requires_grad for b in plain.buffers())
    (gradient,) = torch.autograd.grad(wrapped(x)[:, 1].sum(), x)
    torch.testing.assert_close(gradient, wrapped.weight[1].expand_as(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_it_takes_features_of_any_precision(dtype):
    classifier, (x, y) = CorrectedClassifier(D), classes(0, 1, 2)
    classifier.update(x.to(dtype), y)
    assert accuracy(classifier, x.to(dtype), y) == 100


X, Y = torch.eye(D)[:4], torch.tensor([2, 2, 3, 3])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"features": X.numpy()}, "features is a ndarray"),
        ({"features": X[:, :3]}, r"features has shape \(4, 3\); give \(n, 8\)"),
        ({"features": X[:0], "labels": Y[:0]}, r"features has shape \(0, 8\)"),
        ({"features": X / 0}, "features holds NaN"),
        ({"labels": Y[:3]}, "an integer for each of 4 rows"),
        ({"labels": Y / 2}, "labels holds torch.float32"),
        ({"labels": Y - 102}, "labels holds -100"),
        ({"labels": Y * 10**9}, "below 1,000,000"),
        ({"previous": X[:3]}, "previous has 3 rows"),
        ({"previous": X[:, :3]}, "previous has shape"),
        ({"previous": X.log()}, "previous holds NaN"),
        ({"tasks": Y}, "this update is for task 1"),
        ({"tasks": Y - 2}, "task 0 had no label 2"),
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(changes, cause):
    classifier = after((0, 1))
    before = copy.deepcopy(classifier.state_dict())
    with pytest.raises(InputError, match=cause):
        classifier.update(**{"features": X, "labels": Y, "previous": X} | changes)
    assert same_tensors(before, classifier.state_dict())


def test_other_mistakes_are_named():
    for call, cause in [
        (lambda: CorrectedClassifier(D)(X), "call update first"),
        (lambda: after((0, 1))(X[:, :3]), r"give \(n, 8\)"),
        (lambda: CorrectedClassifier(0), "n_features must be"),
        (lambda: CorrectedClassifier(D, rank=-1), "rank must be"),
        (lambda: CorrectedClassifier(D, rank=None), "rank must be"),
        (lambda: after((0, 1))(X.numpy()), "features is a ndarray"),
        (lambda: after((0, 5)).blend_with(X, None, knows_old_classes=True), "each of 6 labels"),
        (lambda: after((0, 1)).blend_with(X, Y[:1], knows_old_classes=True), r"give \(4,\) or"),
        (lambda: RecoveryLoss(D)(X, None), "previous is a NoneType"),
        (lambda: RecoveryLoss(D)(X, X[:1]), r"give both as \(n, 8\)"),
        (lambda: RecoveryLoss(3)(X, X), r"give both as \(n, 3\)"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


@pytest.mark.parametrize("n_classes", [2, 250])
@pytest.mark.parametrize("options", [{}, {"rank": 0, "equal_shares": True}], ids=str)
def test_dead_features_give_even_odds(n_classes, options):
    classifier, dead = CorrectedClassifier(3, **options), torch.zeros(n_classes, 3)
    classifier.update(dead, torch.arange(n_classes))
    classifier.update(dead, n_classes + torch.arange(n_classes), dead)
    assert classifier(dead).softmax(1).numpy() == approx(0.5 / n_classes, rel=1e-4)


def test_many_classes_are_fitted_without_drawing_features_for_each(monkeypatch):
    monkeypatch.delattr(sampling.Mixture, "sample")
    means, classifier = 3 * torch.randn(600, 32), CorrectedClassifier(32)
    for task, y in enumerate(torch.arange(600).repeat_interleave(10).chunk(2)):
        x = means[y] + torch.randn(len(y), 32)
        classifier.update(x + 5 * task, y, x)
    assert accuracy(classifier, means + torch.randn(600, 32) + 5, torch.arange(600)) > 99


def bent(x):
    """Apply a drift of two features that no affine map can follow."""
    return torch.column_stack([x[:, 0].abs(), x[:, 1] + 3 * x[:, 0].mul(4).sin()])


def narrow_classes(*labels, n=100):
    y = torch.tensor(labels).repeat(n)
    centres = torch.tensor([[-9.0, 0], [-15, 0], [2, 0], [2, 2]])
    return centres[y] + 0.3 * torch.randn(len(y), 2), y


def test_stored_samples_correct_the_means_that_a_narrow_map_misplaces(capsys):
    classifier = CorrectedClassifier(2)
    classifier.update(*narrow_classes(0, 1))
    x, y = map(torch.cat, zip(narrow_classes(0, 1, n=5), narrow_classes(2, 3), strict=True))
    classifier.update(bent(x), y, x)
    assert classifier.means[:2, 0].tolist() == approx([9, 15], abs=0.5)
    x, y = narrow_classes(0, 1)
    assert accuracy(classifier, bent(x), y) > 95
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("missed", "knows_old_classes", "share"),
    [(0.07, True, 0), (0.2, True, 1 / 3), (0.42, True, 1), (0.42, False, 0), (0.5, False, 1)],
)
def test_a_trained_head_takes_over_as_the_drift_map_fails(capsys, missed, knows_old_classes, share):
    classifier, (x, y) = after((1, 0)), classes(3, 2, n=2000)
    noise = (x.var(0).mean() * missed / (1 - missed)).sqrt() * torch.randn_like(x)
    classifier.update(x + noise, y, x)
    assert classifier.drift_error == approx(missed, abs=0.01)
    assert ("Store a few samples" in capsys.readouterr().err) == (missed > 0.25)
    trained, own = nn.Linear(D, 4), classifier(x)
    classifier.drift_error.fill_(missed)
    classifier.blend_with(trained.weight, trained.bias, knows_old_classes=knows_old_classes)
    torch.testing.assert_close(classifier(x), own.lerp(trained(x), share))
    assert ("takes the trained head's rows" in capsys.readouterr().err) == (share == 1)


def test_the_largest_drift_error_is_remembered():
    classifier, errors = after((0, 1)), []
    for labels, noise in (((2, 3), 0.3), ((4, 5), 1), ((6, 7), 0)):
        x, y = classes(*labels)
        classifier.update(x + noise * torch.randn_like(x), y, x)
        errors.append(float(classifier.drift_error))
    assert 0 < errors[0] < errors[1] == errors[2]


def test_our_backbones_are_wide_enough_for_the_drift_map_to_be_trusted():
    for name in BODIES:
        assert BODIES[name]((3, 32, 32)).eval()(torch.zeros(1, 3, 32, 32)).shape[1] >= WIDE
    classifier, labels = CorrectedClassifier(WIDE), torch.arange(400) % 2
    classifier.update(torch.randn(400, WIDE), labels)
    classifier.update(torch.randn(400, WIDE), labels + 2, torch.randn(400, WIDE))
    assert classifier.drift_error == 0


def test_the_recovery_loss_is_its_weight_times_the_log_of_two_minus_r_squared():
    new, old = torch.randn(30, 4) + 5, torch.randn(30, 4) - 2
    for recovery, weight in ((RecoveryLoss(4), 3), (RecoveryLoss(4, weight=0.5), 0.5)):
        guess = new @ nn.init.normal_(recovery.projection).detach()
        r2 = r2_score(old, guess - guess.mean(0) + old.mean(0), multioutput="variance_weighted")
        assert recovery(new, old).item() == approx(weight * math.log(2 - r2), rel=1e-5)
        assert recovery(new, torch.ones(30, 4)) == recovery(new[:1], old[:1]) == 0


def test_the_recovery_loss_trains_its_map_and_the_features_but_not_the_previous_network():
    recovery, old = RecoveryLoss(4), torch.randn(100, 4, requires_grad=True)
    new = old.detach().flip(1).requires_grad_()
    optimizer = torch.optim.SGD(recovery.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        recovery(new, old).backward()
        optimizer.step()
    torch.testing.assert_close(recovery.projection.data, torch.eye(4).flip(1), atol=1e-2, rtol=0)
    assert new.grad.any() and old.grad is None


def test_the_recovery_loss_keeps_full_precision_under_autocast():
    recovery, new, old = RecoveryLoss(4), 200 * torch.randn(64, 4).half(), torch.randn(64, 4).half()
    with torch.autocast("cpu", torch.bfloat16):
        inside = recovery(new, old)
    assert inside == recovery(new.float(), old.float()) == recovery.half()(new, old)


def test_both_parts_load_without_the_rest_of_the_package():
    code = "import sys; from nc_extension import CorrectedClassifier, RecoveryLoss"
    code += "; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    folders = {name.split(".")[1] for name in loaded if name.startswith("nc_extension.")}
    assert folders == {"classifiers", "measure", "errors"}
    assert not {"sklearn", "matplotlib", "pandas", "tensorboard"} & set(loaded)
