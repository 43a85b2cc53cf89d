"""The head's accuracy is that of the model's own answers, and logits that are NaN give none."""

import math

import numpy as np
import pytest
import torch
from helpers import summary
from loops import LABELS, TASKS, TEST, TRAIN, datasets, measured, no_probe, plain
from pytest import approx
from torch import nn

from nc_extension import InputError, analyze, analyze_tasks, attach
from nc_extension.errors import RunError

pytestmark = pytest.mark.usefixtures(no_probe.__name__)
DOMAINS = {"scenario": "dil", "train": (TRAIN[0], LABELS % 2, TASKS)}
DOMAINS["test"] = (TEST[0], LABELS % 2, TASKS)


def widened(bias):
    """The trained model, with four more outputs that have this bias and small weights."""
    model, wide = plain(), nn.Linear(8, 10)
    wide.weight.data[:6], wide.bias.data[:6] = model[2].weight.data, model[2].bias.data
    wide.bias.data[6:], model[2] = bias, wide
    return model


def within_tasks(model):
    """The accuracy when only the classes of a sample's own task compete."""
    logits = model(TEST[0]).masked_fill(TASKS[:, None] != torch.arange(6) // 2, -torch.inf)
    return 100 * float((logits.argmax(1) == LABELS).double().mean())


def entropy(logits):
    each = torch.distributions.Categorical(logits=logits.detach()).entropy()
    return float(each.mean()) / math.log(logits.shape[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        DOMAINS,
        {"logits": lambda model, inputs, tasks: model(inputs)},
        {"train": (TRAIN[0], LABELS + 4, TASKS), "test": (TEST[0], LABELS + 4, TASKS)},
    ],
    ids=["cil", "dil", "logits function", "labels from 4"],
)
def test_an_answer_that_belongs_to_no_task_is_wrong(options):
    model = widened(0)
    model[2].bias.data[3 if options.keys() == {"train", "test"} else 9] = 100
    found = measured(model, **options)
    assert found["head_accuracy", None] == found["nc4_agreement", None] == 0
    assert found["entropy_current", None] == approx(0, abs=1e-9)


def test_only_the_classes_of_later_tasks_are_masked():
    model = widened(4)
    model[2].bias.data[5] = 100
    with attach(model, "2", TRAIN, TEST, "run") as monitor:
        found = monitor.end_task()
    competing = [0, 1, 6, 7, 8, 9]
    right = model(TEST[0][:40])[:, competing].argmax(1) == LABELS[:40]
    assert found["head_accuracy", None] == approx(100 * right.double().mean())
    assert 0 < found["head_accuracy", None] < 90
    assert found["entropy_current", None] == approx(entropy(model(TRAIN[0][:40])[:, competing]))


@pytest.mark.parametrize(
    "hide",
    [
        lambda logits: logits[:, :6],
        lambda logits: logits.index_fill(1, torch.arange(6, 10), -torch.inf),
        lambda logits: logits.index_fill(1, torch.arange(6, 10), -100),
    ],
    ids=["cut off", "-inf", "-100"],
)
def test_outputs_that_the_model_hides_change_nothing(hide):
    model = widened(100)
    model.register_forward_hook(lambda _, __, logits: hide(logits))
    with attach(model, "2", TRAIN, TEST, "run") as monitor:
        found = monitor.end_task()
    assert found["head_accuracy", None] > 80 and found["nc3_cos", None] > 0
    assert found["entropy_current", None] == approx(entropy(model(TRAIN[0][:40])[:, :2]), rel=1e-5)


@pytest.mark.parametrize("has_state", [True, False])
def test_a_resumed_run_scores_all_its_tasks_alike(has_state, tmp_path):
    """A run whose state does not say that such outputs compete was begun with them masked."""
    with attach(plain(), "2", TRAIN, TEST, "run") as monitor:
        monitor.end_task()
    if not has_state:
        (tmp_path / "run/resume-task0.safetensors").unlink()
    with attach(widened(100), "2", TRAIN, TEST, "run", start_task=1) as monitor:
        assert (monitor.end_task()["head_accuracy", None] == 0) == has_state


def test_in_til_the_task_selects_the_classes():
    found = measured(widened(100), scenario="til")
    assert found["head_accuracy", None] == approx(within_tasks(plain()))


def test_a_sample_whose_logits_are_all_masked_has_no_answer():
    model = plain()
    model[2].bias.data[:2] = -torch.inf
    with attach(model, "2", TRAIN, TEST, "run") as monitor:
        assert monitor.end_task()["head_accuracy", None] == 0


class HeadPerTask(nn.Module):
    def __init__(self, width):
        super().__init__()
        model = plain()
        self.body, self.heads = model[:2], nn.ModuleList(nn.Linear(8, width) for _ in range(3))
        for task, head in enumerate(self.heads):
            head.weight.data[:2] = model[2].weight.data[2 * task : 2 * task + 2]
            head.bias.data[:2], head.bias.data[2:] = model[2].bias.data[2 * task :][:2], -20

    def forward(self, x, task=None):
        outputs = [
            head(self.body(x)) for head in (self.heads if task is None else [self.heads[task]])
        ]
        return outputs if task is None else outputs[0]


def by_task(model, inputs, tasks):
    return model(inputs, int(tasks[0]))


@pytest.mark.parametrize(
    ("scenario", "width", "options"),
    [
        ("dil", 2, {"head": "heads"}),
        ("dil", 2, {"logits": by_task}),
        ("til", 4, {"head": "heads"}),
        ("til", 6, {"head": "heads", "logits": by_task}),
    ],
    ids=["list", "found head", "wide list", "wide"],
)
def test_labels_that_start_again_index_their_own_head(scenario, width, options, capsys):
    found = measured(HeadPerTask(width), **DOMAINS | {"scenario": scenario} | options)
    assert found["head_accuracy", None] == approx(within_tasks(plain()))
    if scenario == "dil":
        assert "each domain has its own head" in found["nc3_cos", None].reason
        assert capsys.readouterr().err == ""


def saved(model, n_tasks):
    arrays = {"head_weight": model[2].weight.detach(), "head_bias": model[2].bias.detach()}
    for split, (x, y, tasks) in (("train", TRAIN), ("test", TEST)):
        rows = tasks < n_tasks
        arrays[f"{split}_features"] = model[:2](x[rows]).detach()
        arrays |= {f"{split}_labels": y[rows], f"{split}_tasks": tasks[rows]}
    return arrays


def test_saved_features_with_a_wider_head():
    model = widened(4)
    model[2].bias.data[5] = 8
    measured(model, run_dir="live")
    folder = analyze_tasks([saved(model, n) for n in (1, 2, 3)], "saved")
    expected = summary(folder.path.parent / "live")["accuracy"]["head"]
    assert folder.summary["accuracy"]["head"] == expected
    assert analyze(**saved(widened(100), 3))["head_accuracy", None] == 0


@pytest.mark.parametrize("bias", [4, 100])
def test_saved_features_of_a_run_give_its_values(bias):
    found = measured(widened(bias), run_dir="run", save_features="final")
    again = analyze("run/features.npz")
    assert again == approx({key: found[key] for key in again}, nan_ok=True)
    assert again["head_accuracy", None] < 80


@pytest.mark.parametrize(
    ("name", "value", "head"),
    [
        ("weight", np.nan, "2"),
        ("weight", np.inf, None),
        ("bias", np.nan, None),
        ("bias", np.inf, "2"),
    ],
)
def test_logits_that_are_not_numbers_fail_the_run(name, value, head, tmp_path, capsys):
    model = plain()
    with (
        pytest.raises(RunError, match="the logits are NaN or infinite") as failure,
        attach(model, head, TRAIN, TEST, "run") as monitor,
    ):
        monitor.end_task()
        getattr(model[2], name).data.view(-1)[5] = value
        monitor.end_task()
    assert "--lr" not in str(failure.value) and capsys.readouterr().err == ""
    assert summary(tmp_path / "run")["error"] == str(failure.value)


def test_a_weight_of_minus_infinity_is_no_mask():
    model = nn.Sequential(nn.Linear(5, 8), nn.Sigmoid(), nn.Linear(8, 6))
    model[2].weight.data[1, 0] = -torch.inf
    with pytest.raises(RunError, match="logits are NaN or infinite"):
        measured(model)


@pytest.mark.parametrize(
    ("split", "row", "form"), [("train", 0, tuple), ("train", 93, datasets), ("test", 13, tuple)]
)
def test_an_input_that_is_not_a_number_is_named(split, row, form):
    inputs = TRAIN[0].clone()
    inputs[row, 1] = torch.nan
    cause = f"in task {row // 40} of {split}, the input of sample {row % 40} holds NaN"
    with pytest.raises(InputError, match=cause):
        measured(**{split: form((inputs, LABELS, TASKS))})


def test_a_transform_that_gives_nan_is_named_and_a_model_may_fill_in_nan():
    with pytest.raises(InputError, match="transform turns an input into NaN"):
        measured(transform=torch.log)
    gappy = (TRAIN[0].where(TRAIN[0] < 3, torch.nan), LABELS, TASKS)
    assert measured(train=gappy, transform=torch.nan_to_num)["head_accuracy", None] > 70
