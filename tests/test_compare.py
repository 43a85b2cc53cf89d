"""`nc.compare`, on modules and tensors."""

import json
import math
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fine_tuned import accuracy, after, before, new_task, planted, scored, task
from helpers import same_tensors
from pretend import Pretend, is_on_device
from pytest import approx
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import nc_extension as nc
from nc_extension.comparison import feature_map
from nc_extension.comparison.parts import PARTS
from nc_extension.report.runs.intervals import paired_interval

OLD = task(0)
HEADS = ("kept", "widened", "replaced")


@cache
def repaired(head):
    return nc.compare(before(), after(head), OLD, new_task(head))


def diagnosed(later, old=OLD, **options):
    return nc.compare(before(), later, old, repair=False, **options)


@pytest.mark.parametrize("fault", PARTS)
def test_a_planted_fault_gets_its_own_part(fault):
    summary = diagnosed(planted(fault)).summary
    assert summary["forgetting"] > 25
    parts = {part: summary[f"forgetting_{part}"] for part in PARTS}
    assert parts == approx(dict.fromkeys(PARTS, 0) | {fault: summary["forgetting"]}, abs=2)


@pytest.mark.parametrize(
    ("fault", "layer"), [("statistics", "norm"), ("drift", "last"), ("deep", "early")]
)
def test_the_loss_sets_in_at_the_planted_layer(fault, layer):
    result = diagnosed(planted(fault))
    assert result.summary["layer"] == layer
    layers = result.by_layer.set_index("layer")
    assert [*layers.index] == ["early", "norm", "middle", "last"]
    untouched = layers.iloc[: layers.index.get_loc(layer)]
    assert (untouched.forgetting == 0).all()
    assert [*untouched.cka] == approx([1] * len(untouched))


def test_a_probe_tells_deep_forgetting_from_shallow():
    rotated, erased = (diagnosed(planted(fault)).summary for fault in ("drift", "deep"))
    assert rotated["shallow_forgetting"] > 25
    assert rotated["deep_forgetting"] == approx(0, abs=2)
    assert erased["deep_forgetting"] > 50


def test_equal_models_get_0_and_no_repair(capsys):
    model = before()
    result = nc.compare(model, before(), OLD, new_task("kept"), out="out")
    assert {result.summary[f"forgetting_{part}"] for part in PARTS} == {0}
    assert (result.summary["forgetting"], result.summary["repair"]) == (0, "none")
    assert same_tensors(result.repaired.state_dict(), model.state_dict())
    assert not Path("out/repaired").exists()
    assert "nothing was forgotten" in capsys.readouterr().out


@pytest.mark.parametrize("head", HEADS)
def test_the_scores_are_those_of_a_plain_evaluation(head):
    result, new, on_old = repaired(head), new_task(head), after(head)
    if head == "replaced":
        on_old.head = before().head
    old_rows, new_rows = scored(result, "old"), scored(result, "new")
    expected = {
        "head": head,
        "old_before": accuracy(before(), OLD, old_rows),
        "old_after": accuracy(on_old, OLD, old_rows),
        "old_repaired": accuracy(result.for_old, OLD, old_rows),
        "new_after": accuracy(after(head), new, new_rows),
        "new_repaired": accuracy(result.repaired, new, new_rows),
    }
    assert {key: result.summary[key] for key in expected} == approx(expected)
    parts = sum(result.summary[f"forgetting_{part}"] for part in PARTS)
    assert parts == approx(expected["old_before"] - expected["old_after"])
    assert (result.for_old is result.repaired) == (head != "replaced")


@pytest.mark.parametrize("head", HEADS)
def test_the_repair_beats_interpolation_and_keeps_the_new_task(head):
    summary, repairs = repaired(head).summary, repaired(head).repairs
    assert summary["old_repaired"] > summary["old_before"] - summary["forgetting"] / 4
    assert summary["new_repaired"] > summary["new_after"] - 3
    assert [*repairs.allowed] == [*(repairs.new >= repairs.new[0] - 1)]
    (chosen,) = repairs[repairs.chosen].itertuples()
    assert (chosen.repair, chosen.kind) == (summary["repair"], "distillation")
    assert chosen.old == repairs[repairs.allowed].old.max()


def test_an_interpolation_is_the_mean_of_the_weights():
    result, mean = repaired("kept"), before()
    start, end = mean.state_dict(), after("kept").state_dict()
    mean.load_state_dict({name: (start[name] + end[name]) / 2 for name in start})
    rows = result.samples.query("data == 'old' and split == 'choose'").row.tolist()
    row = result.repairs.query("kind == 'interpolation' and share == 0.5")
    assert row.old.item() == approx(accuracy(mean, OLD, rows))


def test_the_scored_samples_play_no_part_in_the_repair(monkeypatch):
    # The splits follow a hash of the samples. Here it is of the one column that stays as it is.
    monkeypatch.setattr("nc_extension.comparison.examples.marks_of", lambda x: x[:, 0].numpy())
    old, new = deepcopy(OLD), new_task("kept")
    first = nc.compare(before(), after("kept"), old, new)
    old[0][scored(first, "old"), 1:] += 0.5
    new[0][scored(first, "new"), 1:] += 0.5
    second = nc.compare(before(), after("kept"), old, new)
    assert scored(second, "old") == scored(first, "old")
    assert same_tensors(second.repaired.state_dict(), first.repaired.state_dict())


def test_the_models_their_modes_and_the_random_streams_are_left_alone():
    models, new = (before().train(), after("kept").train()), new_task("kept")
    states, streams = [deepcopy(model.state_dict()) for model in models], torch.get_rng_state()
    with torch.inference_mode():
        result = nc.compare(*models, OLD, new)
    assert "distillation" in set(result.repairs.kind)
    for model, state in zip(models, states, strict=True):
        assert model.training
        assert same_tensors(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), streams)


def test_without_new_data_the_old_task_alone_is_repaired():
    result = nc.compare(before(), planted("drift"), OLD)
    assert result.summary["old_repaired"] == approx(result.summary["old_before"], abs=1)
    assert accuracy(result.for_old, OLD, scored(result, "old")) == result.summary["old_repaired"]
    assert math.isnan(result.summary["new_repaired"])
    assert result.summary["why_no_new_repaired"] == "no new data was given"
    assert "old task alone" in str(result)


def test_without_labels_the_earlier_answers_are_right():
    result = diagnosed(after("kept"), OLD[0])
    answers = OLD[0], before()(OLD[0]).argmax(1)
    assert result.summary["old_before"] == 100
    agreement = accuracy(after("kept"), answers, scored(result, "old"))
    assert result.summary["old_after"] == approx(agreement)
    assert result.summary["why_no_deep_forgetting"] == "the old data has no labels"


def test_the_classes_and_the_lost_samples():
    result = repaired("widened")
    first, second = (model(OLD[0]).argmax(1) for model in (before(), after("widened")))
    is_lost = (first == OLD[1]) & (second != OLD[1])
    assert [*result.lost.row] == is_lost.nonzero().flatten().tolist()
    assert [*result.lost.after] == second[is_lost].tolist()
    for row in result.by_class.itertuples():
        rows = OLD[1] == row.label
        fall = accuracy(before(), OLD, rows) - accuracy(after("widened"), OLD, rows)
        assert row.forgetting == approx(fall)
        assert row.mistaken_for == str(int(second[is_lost & rows].mode().values))
    assert result.by_class.forgetting.is_monotonic_decreasing


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(*OLD, strict=True)


FORMS = {
    "arrays": lambda: ((OLD[0].double().numpy(), OLD[1].tolist()), {}),
    "dataset": lambda: (TensorDataset(*OLD), {}),
    "shuffled loader": lambda: (DataLoader(TensorDataset(*OLD), 7, shuffle=True), {}),
    "stream": lambda: (Streamed(), {}),
    "batch": lambda: (TensorDataset(*OLD[::-1]), {"batch": lambda batch: batch[::-1]}),
    "named head": lambda: (OLD, {"head": "head"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_the_same_result(form):
    old, options = FORMS[form]()
    result, usual = diagnosed(after("kept"), old, **options), repaired("kept")
    for key in ("old_after", "forgetting_drift", "layer"):
        assert result.summary[key] == usual.summary[key]


def test_a_repeated_sample_is_in_one_split_and_an_ignored_one_in_none():
    inputs, labels = (torch.cat([part[:100]] * 3) for part in OLD)
    labels[::100] = -100
    samples = diagnosed(planted("head"), (inputs, labels)).samples
    assert samples.groupby(samples.row % 100).split.nunique().tolist() == [1] * 99
    assert samples.split.value_counts(normalize=True).fit == approx(0.4, abs=0.01)


def test_a_model_that_ends_in_a_softmax_is_repaired_too():
    models = [nn.Sequential(*model, nn.Softmax(1)) for model in (before(), after("kept"))]
    summary = nc.compare(*models, OLD, new_task("kept")).summary
    assert summary["old_repaired"] == approx(repaired("kept").summary["old_repaired"], abs=3)


def test_distillation_in_bfloat16_repairs_as_well(monkeypatch):
    exact = repaired("kept")
    monkeypatch.setattr("nc_extension.comparison.repairs.tracing.FEWEST_FOR_BFLOAT16", 0)
    monkeypatch.setattr("nc_extension.comparison.repairs.tracing.has_bfloat16", lambda _: True)
    rounded = nc.compare(before(), after("kept"), OLD, new_task("kept"))
    assert not same_tensors(rounded.repaired.state_dict(), exact.repaired.state_dict())
    assert rounded.summary["old_repaired"] == approx(exact.summary["old_repaired"], abs=3)


@pytest.mark.parametrize("new", [None, new_task("replaced")[0]], ids=["no data", "no labels"])
def test_an_unrelated_head_is_not_guessed_at(new):
    with pytest.raises(nc.InputError, match="for other labels or be the old head, damaged"):
        diagnosed(after("replaced"), new=new)
    as_replaced = diagnosed(after("replaced"), new=new, same_labels=False).summary
    assert as_replaced["old_after"] == repaired("replaced").summary["old_after"]
    as_kept = diagnosed(after("replaced"), new=new, same_labels=True)
    plainly = accuracy(after("replaced"), OLD, scored(as_kept, "old"))
    assert as_kept.summary["old_after"] == approx(plainly)


def test_a_scrambled_head_on_the_same_backbone_is_all_head():
    later = before()
    later.head.weight.data = later.head.weight.data.roll(1, 0)
    summary = diagnosed(later).summary
    assert summary["forgetting_head"] == summary["forgetting"] > 50


@pytest.mark.parametrize("head", ["widened", "replaced"])
def test_a_pretend_device_gives_the_same_result(head, monkeypatch):
    monkeypatch.setattr("nc_extension.comparison.repairs.distillation.MOST_STEPS", 3)
    on_cpu = nc.compare(before(), after(head), OLD, new_task(head))
    models = before(), after(head)
    with Pretend():
        result = nc.compare(*(model.cuda() for model in models), OLD, new_task(head))
        assert is_on_device(result.repaired.head.weight)
    assert "distillation" in set(result.repairs.kind)
    assert str(result) == str(on_cpu)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.first, self.second = nn.Linear(16, 8), nn.Linear(8, 20), nn.Linear(8, 20)

    def forward(self, inputs):
        features = self.body(inputs)
        return self.first(features) + self.second(features)


class Noisy(TensorDataset):
    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs + torch.randn_like(inputs), label


def with_layer(**layers):
    model = before()
    for name, layer in layers.items():
        setattr(model, name, layer)
    return model


def diverged():
    model = before()
    model.middle.weight.data[0, 0] = math.nan
    return model


REFUSED = {
    "different backbones.*other shapes for 'middle": lambda: diagnosed(
        with_layer(middle=nn.Linear(48, 9), last=nn.Linear(9, 12))
    ),
    "29 different samples.*too few": lambda: diagnosed(before(), task(0, 29)),
    "label 7, but before has only 4": lambda: diagnosed(before(), task(0, first_label=4)),
    "without random augmentation": lambda: diagnosed(before(), Noisy(*OLD)),
    "of after are NaN": lambda: diagnosed(diverged()),
    "ranks the classes differently": lambda: nc.compare(TwoHeads(), TwoHeads(), OLD, head="first"),
    "tolerance is -1": lambda: diagnosed(before(), tolerance=-1),
    "no module named 'haed'": lambda: diagnosed(before(), head="haed"),
    "nc-extension compare. reads files": lambda: diagnosed(before(), "images/"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(message):
    with pytest.raises(nc.InputError, match=message):
        REFUSED[message]()


def test_the_folder_holds_the_results_and_is_replaced_only_if_it_is_ours(capsys):
    result = nc.compare(before(), planted("head"), OLD, out="out")
    stored = json.loads(Path("out/summary.json").read_text())
    assert (stored["forgetting"], stored["new_after"]) == (result.summary["forgetting"], None)
    assert [*pd.read_csv("out/by_class.csv").lost] == [*result.by_class.lost]
    assert same_tensors(load_file("out/repaired/model.safetensors"), result.repaired.state_dict())
    assert 'load_file("out/repaired/model.safetensors")' in capsys.readouterr().out

    diagnosed(planted("head"), out="out")
    assert not Path("out/repaired").exists()
    Path("out/summary.json").write_text('{"mine": 1}')
    with pytest.raises(nc.InputError, match="give another folder"):
        diagnosed(planted("head"), out="out")
    assert Path("out/summary.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize("n", [5, 40])
def test_the_map_is_ridge_regression_of_the_change(n, monkeypatch):
    monkeypatch.setattr(feature_map, "PENALTIES", (0.3,))
    x, y, unseen = torch.randn(3, n, 8, generator=torch.Generator().manual_seed(n))
    ridge = Ridge(0.3 * n * float(x.var(0, correction=0).mean())).fit(x, y - x)
    mapped = feature_map.FeatureMap.fit((x, y), (x, y))(unseen)
    assert mapped.numpy() == approx(unseen.numpy() + ridge.predict(unseen), abs=1e-4)


@pytest.mark.parametrize(("n", "lost", "gained"), [(10, 0.3, 0), (50, 0.1, 0.05), (500, 0.4, 0.1)])
def test_the_paired_interval_covers_the_truth(n, lost, gained):
    counts = np.random.default_rng(0).multinomial(n, [lost, gained, 1 - lost - gained], 4000)
    low, high = paired_interval(counts[:, 0], counts[:, 1], n)
    truth = 100 * (lost - gained)
    assert 0.93 < np.mean((low <= truth) & (truth <= high)) < 0.99
