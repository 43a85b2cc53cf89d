"""Readouts that learn task by task follow a model whose structure or attributes change."""

import copy
from functools import cache

import pytest
import torch
from helpers import summary
from loops import LABELS, TASKS, TEST, TRAIN, no_probe, plain
from pytest import approx
from torch import nn

from nc_extension import attach
from nc_extension.methods.er_nc import ErNc

pytestmark = pytest.mark.usefixtures(no_probe.__name__)
NAMES = ("corrected_accuracy", "ncm_accuracy", "ridge_accuracy")
OPTIONS = {"corrected_head": True, "readouts": "ncm,ridge", "buffer_size": 0}
UPDATES = 2 * torch.randn(3, 5, 5, generator=torch.Generator().manual_seed(1))


class Adapted(nn.Module):
    """Its features are the inputs plus the outputs of its first `n_active` adapters."""

    def __init__(self, *updates):
        super().__init__()
        self.adapters, self.head, self.n_active = nn.ParameterList(updates), nn.Linear(5, 6), 3

    def forward(self, x, task=None):
        active = [*self.adapters][: self.n_active] if task is None else [self.adapters[task]]
        return self.head(x + sum(x @ adapter for adapter in active))


def all_from_the_start(model, task):
    model = model or Adapted(*torch.zeros(3, 5, 5))
    model.adapters[task].data = UPDATES[task]
    return model


def one_more_adapter(model, task):
    model = model or Adapted()
    model.adapters.append(UPDATES[task])
    return model


def a_counter(model, task):
    model = model or Adapted(*UPDATES)
    model.n_active = task + 1
    return model


def merged_in_a_new_model(model, task):
    """It has fewer parameters after each task."""
    return Adapted(*[UPDATES[: task + 1].sum(0) / (3 - task)] * (3 - task))


def accuracies(change, folder, tasks=range(3), data=TRAIN, **options):
    model = None
    for task in range(tasks[0]):
        model = change(model, task)
    options = OPTIONS | {"start_task": tasks[0]} | options
    with attach(model or Adapted(), "head", data, TEST, folder, **options) as monitor:
        for task in tasks:
            model = change(model, task)
            monitor.replace_model(model)
            found = monitor.end_task()
    return [found[name, None] for name in NAMES]


@cache
def expected():
    found = accuracies(all_from_the_start, "expected")
    assert found[0] > 75
    return approx(found, abs=1)


@pytest.mark.parametrize("change", [one_more_adapter, a_counter, merged_in_a_new_model])
def test_the_same_function_gives_the_same_accuracy(change):
    assert accuracies(change, "run") == expected()


def test_resuming_remembers_the_earlier_features():
    accuracies(one_more_adapter, "run", range(2))
    assert accuracies(one_more_adapter, "run", range(2, 3)) == expected()


def test_resuming_with_reordered_samples_gives_no_number():
    accuracies(one_more_adapter, "run", range(1))
    swapped = tuple(part[torch.arange(120) ^ 1] for part in TRAIN)
    for value in accuracies(one_more_adapter, "run", range(1, 2), swapped):
        assert "can't be rebuilt" in value.reason


def test_an_adapter_that_the_task_selects():
    def logits(model, inputs, tasks):
        return model(inputs, int(tasks[0]))

    def all_trained(model, task):
        return model or Adapted(*UPDATES)

    def all_drifting(model, task):
        return Adapted(*(task + 1) * UPDATES)

    til = {"scenario": "til", "logits": logits}
    found = accuracies(one_more_adapter, "a", **til)
    assert found == accuracies(all_trained, "b", **til) and min(found) > 85
    assert "depend on the task" in accuracies(all_drifting, "c", range(2), **til)[0].reason


def test_augmented_samples_are_paired_with_themselves():
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn(5), y

    data = [Noisy(TRAIN[0][task == TASKS], LABELS[task == TASKS]) for task in range(3)]
    with attach(plain(), "2", data, TEST, "run", **OPTIONS) as monitor:
        monitor.end_task()
        before = copy.deepcopy(monitor.corrected.means)
        torch.rand(7)
        monitor.end_task()
    torch.testing.assert_close(monitor.corrected.means[:2], before, atol=1e-3, rtol=0)


def test_a_method_whose_weights_do_not_rebuild_its_network(monkeypatch, tmp_path, cli):
    def begin_task(self, task):
        original(self, task)
        self.net.body.register_forward_hook(lambda _, __, features: features.flip(1))

    original = ErNc.begin_task
    monkeypatch.setattr(ErNc, "begin_task", begin_task)
    flags = "--model er_nc --preset digits --n_tasks 2 --n_classes 4 --n_epochs 1 --readouts ncm"
    assert cli("train", *flags.split(), "--run_dir", "run").status == 0
    assert "can't be rebuilt" in summary(tmp_path / "run")["undefined"]["ncm_accuracy"]
