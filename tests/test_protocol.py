"""Small promises of the docs that a run could break and still look right."""

import shutil

import numpy as np
import pytest
import torch
from helpers import LEARN, learned, metrics, run, weights
from pytest import approx
from torchvision.transforms.functional import center_crop

import nc_extension as nc
from nc_extension.data.preprocess import Preprocess, Recipe
from nc_extension.report.runs.groups import group_by_seed
from nc_extension.report.runs.load import find_runs

TINY = {"n_classes": 4, "n_tasks": 2, "measure": False}


@pytest.mark.parametrize("lr", [0, 0.1])
def test_the_check_of_the_gpu_tests_needs_training(tmp_path, lr):
    assert learned(run(tmp_path / "run", lr=lr, batch_size=16, **LEARN)) == (lr > 0)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_weight_without_a_gradient_decays_by_lr_times_weight_decay(tmp_path, optimizer):
    """The first pixel of every digit is 0, so nothing else moves the weights that read it."""
    options = TINY | {"optimizer": optimizer, "lr": 0.02, "n_iters": 5}
    still, decayed = (
        weights(run(tmp_path / str(decay), optim_wd=decay, **options))["net.body.1.weight"][:, 0]
        for decay in (0, 0.5)
    )
    assert (decayed / still).numpy() == approx((1 - 0.02 * 0.5) ** 10, rel=1e-5)


def test_replayed_samples_get_fresh_augmentation():
    """With one image per class, only crops and flips can tell one step's batch from another's."""
    images, labels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 1)), np.arange(4)
    np.savez("four.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    batches = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Flatten):
            batches.append(inputs[0].flatten(1))

    options = TINY | {"dataset": "custom", "data_path": "four.npz", "batch_size": 2}
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run("run", augment=True, buffer_size=4, **options)
    replayed = torch.stack([batch[0] for batch in batches[-30:]])
    assert len(replayed.unique(dim=0)) > 10  # of 2 images in 18 views


def test_nc_samples_is_the_number_of_each_class(tmp_path):
    """Any n distinct one-hot samples have a variance of 1 − 1/n."""
    data = torch.eye(20), torch.arange(20) % 2, torch.zeros(20).long()
    model = torch.nn.Sequential(torch.nn.Linear(20, 2))
    with nc.attach(model, "0", data, data, "run", nc_every=1, nc_samples=4) as monitor:
        monitor.step()
        monitor.step()
        monitor.step()
        monitor.end_task()
    rows = metrics(tmp_path / "run")
    within = rows[(rows.metric == "nc1_within") & rows.task.isna()].value.tolist()
    assert (within[0], within[-1]) == approx((1 - 1 / 4, 1 - 1 / 10))


def test_without_augmentation_the_window_is_central():
    images = torch.arange(10 * 12, dtype=torch.uint8).view(1, 10, 12, 1)
    expected = center_crop(images.permute(0, 3, 1, 2) / 255, [6, 4])
    torch.testing.assert_close(Preprocess(Recipe((0.0,), (1.0,), (6, 4)))(images), expected)


def test_a_curve_is_the_mean_and_interval_over_distinct_seeds(tmp_path):
    folders = [run(tmp_path / str(seed), seed=seed, n_iters=2, **TINY) for seed in (1, 2, 3)]
    shutil.copytree(folders[0], tmp_path / "a copy")
    (group,), _ = group_by_seed(find_runs(tmp_path))
    losses, curve = [metrics(folder).value for folder in folders], group.curve("train_loss")
    assert curve["mean"].tolist() == approx(np.mean(losses, 0))
    assert curve["margin"].tolist() == approx(4.3026527 * np.std(losses, 0, ddof=1) / 3**0.5)
