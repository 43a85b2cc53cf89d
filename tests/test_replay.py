import numpy as np
import pytest
import torch
from helpers import noise, quick
from pytest import approx
from torchvision.transforms import functional as TF

from nc_extension.data.preprocess import Preprocess, Recipe
from nc_extension.hosts.setup import Setup
from nc_extension.inputs.matching import InputIndex
from nc_extension.methods.buffer import Buffer, quotas
from nc_extension.methods.sampler import plan_batches
from nc_extension.nets.heads import TaskMask, start_head


def method_for(**changes):
    setup = Setup.load(quick(**changes))
    return setup.method(setup.network())


def test_class_order_follows_the_seed_and_first_tasks_get_the_extra_class():
    a, b, c = (Setup.load(quick(seed=seed, n_tasks=3)).stream for seed in (1, 1, 2))
    assert a.class_order == b.class_order != c.class_order
    assert [a.outputs_of(task) for task in range(3)] == [slice(0, 4), slice(4, 7), slice(7, 10)]
    dil = Setup.load(quick(scenario="dil", n_classes=6, n_tasks=2)).stream
    assert (dil.n_outputs, len(dil.class_order)) == (3, 6)


def test_holdout_is_training_data_that_is_never_trained_on():
    whole, stream = Setup.load(quick()).stream, Setup.load(quick(holdout=20)).stream
    assert sorted(stream.train.rows.tolist() + stream.test.rows.tolist()) == sorted(
        whole.train.rows.tolist()
    )
    assert torch.equal(stream.test.store, whole.train.store)
    assert len(stream.test) == approx(0.2 * len(whole.train), abs=5)


def test_quotas():
    assert quotas([100, 500, 30], quick(buffer_percent=7)) == [7, 35, 3]
    assert sorted(quotas([50] * 4, quick(buffer_size=10))) == [2, 2, 3, 3]
    assert quotas([50, 2], quick(buffer_size=20)) == [10, 2]
    assert quotas([5, 6], quick(buffer_size=0)) == [0, 0]
    assert quotas([5, 6], quick(buffer_percent=100)) == [5, 6]


@pytest.mark.parametrize("scenario", ["cil", "dil"])
def test_buffer_is_offline_balanced_and_never_changes(scenario):
    setup = Setup.load(quick(buffer_size=50, scenario=scenario))
    train, buffer = setup.stream.train, Buffer(setup.stream.train, setup.settings)
    assert len(buffer.during(0)) == 0
    assert torch.equal(buffer.during(4)[:20], buffer.during(2))
    cells = (10 * train.tasks + train.labels)[buffer.during(4).unique()]
    assert cells.unique(return_counts=True)[1].tolist() == [5] * 8


@pytest.mark.parametrize("seed", range(5))
def test_batches_are_balanced(seed):
    rng = np.random.default_rng(seed)
    n_tasks, batch_size = rng.integers(2, 7), rng.integers(7, 40)
    labels = np.repeat(np.arange(3 * n_tasks), rng.integers(1, 50, 3 * n_tasks))
    plan = plan_batches(labels // 3, labels, 12 * n_tasks, batch_size, rng)
    assert all(np.ptp(np.bincount(labels[batch] // 3, minlength=n_tasks)) <= 1 for batch in plan)
    assert np.ptp(np.bincount(labels[plan.ravel()])) == 0
    uses = np.bincount(plan.ravel(), minlength=len(labels))
    assert all(np.ptp(uses[labels == c]) <= 1 for c in np.unique(labels))


@pytest.mark.parametrize(("scenario", "touched"), [("til", [4, 5]), ("cil", [0, 1, 2, 3, 4, 5])])
def test_which_head_rows_get_a_gradient(scenario, touched):
    method = method_for(scenario=scenario, buffer_size=0)
    method.begin_task(2)
    method.step(0)
    head = method.net.classifier
    assert head.weight.grad.any(1).nonzero().flatten().tolist() == touched
    assert head.bias.grad.nonzero().flatten().tolist() == touched


def test_new_heads_are_redrawn_and_norm_matched():
    head = torch.nn.Linear(16, 6)
    head.weight.data *= 30
    old = head.weight[:3].clone()
    start_head(head, slice(3, 6), 0, norm_matched=False)
    drawn = head.weight[3:].clone()
    assert drawn.abs().max() <= 0.25
    start_head(head, slice(3, 6), 0, norm_matched=True)
    assert torch.allclose(head.weight[3:].norm(dim=1), old.norm(dim=1).mean())
    assert torch.allclose(torch.cosine_similarity(head.weight[3:], drawn), torch.ones(3))
    assert torch.equal(head.weight[:3], old)


def test_dil_keeps_its_head():
    method = method_for(scenario="dil", head_init="norm_matched")
    before = method.net.classifier.weight.clone()
    method.begin_task(1)
    assert torch.equal(method.net.classifier.weight, before)


def test_steps_equal_a_plain_loop():
    """Against unfused SGD on sliced logits, with no channels-last."""
    method, plain = (
        method_for(backbone="small-cnn"),
        method_for(backbone="small-cnn", fast_kernels="off"),
    )
    for each in (method, plain):
        each.begin_task(1)
    optimizer = torch.optim.SGD(plain.net.parameters(), lr=0.1, weight_decay=1e-4)
    for step in range(3):
        method.step(step)
        inputs = plain.stream.train.store[plain._rows[step]].permute(0, 3, 1, 2) / 255
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain.net(inputs)[:, :4], plain._labels[step]).backward()
        optimizer.step()
    torch.testing.assert_close(method.net.state_dict(), plain.net.state_dict(), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("crop", "padding"), [((9, 12), 2), ((6, 7), 0)])
def test_crop_and_flip_equal_torchvisions(crop, padding):
    recipe = Recipe((0.4, 0.5, 0.6), (0.2, 0.3, 0.4), crop, padding)
    images = torch.from_numpy(noise(200, 9, 12, 3))
    views = recipe.draw_views(np.random.default_rng(0), (200,), (9, 12))
    assert views.amax(0).tolist() == [9 + 2 * padding - crop[0], 12 + 2 * padding - crop[1], 1]
    for image, (top, left, flipped), found in zip(
        images, views.tolist(), Preprocess(recipe)(images, views), strict=True
    ):
        window = TF.crop(TF.pad(image.permute(2, 0, 1) / 255, padding), top, left, *crop)
        expected = TF.normalize(TF.hflip(window) if flipped else window, recipe.mean, recipe.std)
        assert torch.allclose(found, expected, atol=1e-5)


def test_task_mask_knows_the_announced_rows_in_any_order():
    net = torch.nn.Sequential(torch.nn.Linear(3, 4))
    mask, inputs = TaskMask(torch.tensor([0, 0, 1, 1])), torch.eye(3)
    mask.follow(net, [net[0]])

    def masked(rows):
        return (net(inputs[rows]) == mask.FILL).int().tolist()

    with mask.active(default=None):
        mask.announce(inputs[:1], torch.tensor([1]))
        mask.announce(inputs[1:2], torch.tensor([0]))
        assert masked([1, 0]) == [[0, 0, 1, 1], [1, 1, 0, 0]]
        assert not mask.missed()
        assert masked([2]) == [[0, 0, 0, 0]]
        assert mask.missed()
    assert masked([0]) == [[0, 0, 0, 0]]
    with mask.active(default=1):
        assert masked([2]) == [[1, 1, 0, 0]]


def test_buffer_slots_are_matched_by_their_pixels():
    train = Setup.load(quick()).stream.train
    index, images = InputIndex(train), train.images(torch.tensor([7, 3, 7, len(train) - 1]))
    assert index.find([images[:3], 0 * images[:1]], 0).tolist() == [3, 7]
    assert index.find([images], 0) is None
    assert len(index.find([images], 4)) == 3
