"""Anyone's loop: every way of handing over the same model and data gives the same numbers."""

import copy
import random
import weakref
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from helpers import config, metrics
from pytest import approx
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

from nc_extension import InputError, analyze, attach
from nc_extension.metrics import nc1_ratio
from nc_extension.store.integrity import is_complete

RNG = torch.Generator().manual_seed(0)
LABELS = torch.arange(6).repeat_interleave(12)
TASKS = LABELS // 3
MEANS = torch.randn(6, 5, generator=RNG)
TRAIN, TEST = ((MEANS[LABELS] + torch.randn(72, 5, generator=RNG), LABELS, TASKS) for _ in "ab")
STORED = [0, 1, 12, 13, 24, 25]
FOLDERS = (f"run{number}" for number in count())


class Net(nn.Module):
    def __init__(self, head=None, finish=lambda logits, features: logits):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(5, 8), nn.Tanh())
        self.head, self.finish = head or nn.Linear(8, 6), finish

    def forward(self, x):
        features = self.body(x)
        return self.finish(self.head(features), features)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        lengths = torch.arange(1.0, 7)[:, None] ** 2
        self.rows = nn.Parameter(torch.randn(6, 8, generator=RNG) * lengths)

    def forward(self, x):
        return 10 * F.normalize(x) @ F.normalize(self.rows).T


def measured(model=None, head="head", train=TRAIN, test=TEST, buffer=STORED, **options):
    options.setdefault("run_dir", next(FOLDERS))
    with attach(Net() if model is None else model, head, train, test, **options) as monitor:
        monitor.end_task()
        return monitor.end_task(buffer)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return approx(measured(run_dir=tmp_path_factory.mktemp("plain")), abs=1e-4, nan_ok=True)


def datasets(data):
    return [TensorDataset(data[0][t == TASKS], data[1][t == TASKS]) for t in range(2)]


def sampled(data):
    whole = TensorDataset(*data)
    rows = [(t == TASKS).nonzero().flatten() for t in range(2)]
    return [DataLoader(whole, 5, sampler=SubsetRandomSampler(own)) for own in rows]


@pytest.mark.parametrize(
    "form",
    [
        datasets,
        lambda data: [DataLoader(d, 7, shuffle=True, drop_last=True) for d in datasets(data)],
        lambda data: [list(d) for d in datasets(data)],
        sampled,
    ],
    ids=["datasets", "shuffling loaders", "lists", "subset samplers"],
)
def test_data_in_any_form(form, plain):
    assert measured(train=form(TRAIN), test=form(TEST), buffer=TRAIN[0][STORED]) == plain


@pytest.mark.parametrize(
    "buffer", [set(STORED), torch.isin(torch.arange(72), torch.tensor(STORED)), [*TRAIN[0][STORED]]]
)
def test_the_buffer_in_any_form(buffer, plain):
    assert measured(buffer=buffer) == plain


@pytest.mark.parametrize(
    "model",
    [
        lambda: torch.compile(Net(), backend="eager"),
        lambda: nn.DataParallel(Net(), device_ids=[]) if not torch.cuda.is_available() else Net(),
        lambda: Net(finish=lambda logits, features: (features, logits)),
        lambda: Net(finish=lambda logits, features: {"logits": logits, "features": features}),
        lambda: Net(finish=lambda logits, _: logits.softmax(1)),
    ],
    ids=["compiled", "parallel", "tuple", "dictionary", "softmax"],
)
def test_the_model_in_any_form(model, plain):
    assert measured(model()) == plain


def test_inputs_are_not_kept():
    class Counting(Dataset):
        alive, most = weakref.WeakSet(), 0

        def __init__(self, task):
            self.task = task

        def __len__(self):
            return 100

        def __getitem__(self, index):
            item = torch.full((2**16,), float(index % 7))
            self.alive.add(item)
            Counting.most = max(Counting.most, len(self.alive))
            return item, 2 * self.task + index % 2

    data = [Counting(0), Counting(1)]
    measured(nn.Sequential(nn.Linear(2**16, 3), nn.Linear(3, 4)), "1", data, data, ())
    assert Counting.most <= 64


def test_a_cosine_head_is_scored_by_the_models_own_output(tmp_path):
    model = Net(Cosine())
    found = measured(model, run_dir="run", save_features="final")
    right = model(TEST[0]).argmax(1) == LABELS
    assert found["head_accuracy", None] == approx(100 * right.double().mean())
    assert (right != ((model.body(TEST[0]) @ model.head.rows.T).argmax(1) == LABELS)).any()
    saved = dict(np.load(tmp_path / "run" / "features.npz"))
    assert saved["head_weight"] == approx(F.normalize(model.head.rows).detach().numpy())
    entropy = torch.distributions.Categorical(logits=model(TRAIN[0][:36])).entropy() / np.log(6)
    assert found["entropy_past", None] == approx(entropy.mean().item(), rel=1e-5)
    again = analyze(tmp_path / "run" / "features.npz")
    assert again == approx({key: found[key] for key in again}, nan_ok=True)


@pytest.mark.parametrize(
    "finish",
    [lambda x, _: x / 7, lambda x, _: x.sigmoid(), lambda x, f: x / f.norm(dim=1)[:, None]],
)
def test_a_temperature_or_a_sigmoid_leaves_nc3_as_it_is(finish, plain):
    assert measured(Net(finish=finish))["nc3_cos", None] == approx(plain.expected["nc3_cos", None])


def test_nc3_is_undefined_where_the_head_is_not_the_last_step():
    found = measured(Net(finish=lambda x, _: x.flip(1)), run_dir="run", save_features="final")
    for values in (found, analyze("run/features.npz")):
        assert "not a linear or cosine function" in values["nc3_cos", None].reason
        assert values["nc1_ratio", None] > 0


@pytest.mark.parametrize("buffer", [None, TRAIN[0][STORED] + 0.1], ids=["none", "altered inputs"])
def test_an_unknown_buffer_is_neither_empty_nor_full(buffer):
    found = measured(buffer=buffer, run_dir="run", save_features="final", corrected_head=True)
    assert "buffer" in found["corrected_accuracy", None].reason
    for values in (found, analyze("run/features.npz")):
        for name in ("mean_gap", "nc1_ratio", "lda_buffer", "projection_norm"):
            assert "buffer" in values[name, None].reason
        assert values["snr", None] == approx(measured()["snr", None])


def test_scaled_inputs_are_not_taken_for_empty_slots():
    train, test = ((x.sigmoid().mul(200).byte(), y, t) for x, y, t in (TRAIN, TEST))
    options = {"train": train, "test": test, "transform": lambda x: x / 255}
    assert measured(buffer=train[0][STORED].float(), **options)["mean_gap", None] > 0
    assert "buffer" in measured(buffer=train[0][STORED] / 255, **options)["mean_gap", None].reason


def test_a_loaders_workers_are_started_in_its_own_way():
    def start(_worker):
        raise OSError("started")

    data = TensorDataset(torch.ones(70, 5), torch.zeros(70).long())
    with pytest.raises(InputError, match="can't read train"):
        measured(train=[DataLoader(data, num_workers=1, worker_init_fn=start)], test=[data])


@pytest.mark.parametrize("finish", [lambda x, _: x, lambda x, _: x.softmax(1)])
def test_a_model_in_half_precision(finish, plain):
    found = measured(Net(finish=finish).bfloat16(), transform=torch.Tensor.bfloat16)
    for name in ("nc3_cos", "entropy_past"):
        assert found[name, None] == approx(plain.expected[name, None], abs=2e-3)
    flipped = Net(finish=lambda x, _: x.flip(1)).bfloat16()
    assert measured(flipped, transform=torch.Tensor.bfloat16)["nc3_cos", None].reason


@pytest.mark.parametrize(
    ("layer", "shape", "positions"),
    [(nn.LayerNorm(8), (2, 2, 8), (1, 2)), (nn.Conv1d(4, 4, 1), (4, 8), 2)],
    ids=["channels last", "one dimension"],
)
def test_a_layer_is_averaged_over_positions_and_not_channels(layer, shape, positions):
    torch.manual_seed(0)
    steps = nn.Linear(5, 32), nn.Unflatten(1, shape), layer, nn.Flatten(), nn.Linear(32, 6)
    model = nn.Sequential(*steps)
    found = measured(model, "4", buffer=range(36), layers="2")
    expected = nc1_ratio(model[:3](TRAIN[0]).mean(positions).detach(), LABELS)
    assert found["nc1_ratio@2", None] == approx(expected, rel=1e-4)


def test_a_list_of_heads_equals_one_head_in_til():
    single = Net()

    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.heads = single.body, nn.ModuleList(nn.Linear(8, 3) for _ in range(2))
            for task, head in enumerate(self.heads):
                rows = slice(3 * task, 3 * task + 3)
                head.load_state_dict({k: v[rows] for k, v in single.head.state_dict().items()})

        def forward(self, x, task=None):
            features = self.body(x)
            return [h(features) for h in self.heads] if task is None else self.heads[task](features)

    expected = approx(measured(single, scenario="til"), abs=1e-4, nan_ok=True)
    assert measured(Heads(), "heads", scenario="til") == expected
    local = [(x, y % 3, t) for x, y, t in (TRAIN, TEST)]
    by_task = {"logits": lambda model, x, tasks: model(x, int(tasks[0])), "scenario": "til"}
    assert measured(Heads(), "heads", *local, **by_task) == expected
    with pytest.raises(InputError, match="gives 3 logits"):  # or CIL would be told the task
        measured(Heads(), "heads", logits=by_task["logits"])


def test_a_growing_head_with_the_corrected_head():
    model, wide = Net(), Net()
    model.head = None
    with attach(model, "head", TRAIN, TEST, "run", corrected_head=True, layers="auto") as monitor:
        model.head = nn.Linear(8, 3)
        monitor.end_task()
        model.head = wide.head
        found = monitor.end_task(STORED)
    expected = measured(wide, corrected_head=True)
    for name in ("head_accuracy", "corrected_accuracy", "nc3_cos"):
        assert found[name, None] == approx(expected[name, None])


def test_layers_equal_the_reference_on_their_pooled_outputs():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Unflatten(1, (1, 5, 1)),
        nn.Conv2d(1, 4, (2, 1)),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(16, 8),
        nn.Linear(8, 6),
    )
    cases, probe = [], []
    with attach(model, model[5], TRAIN, TEST, "run", layers="auto") as monitor:
        for task in range(2):
            nn.init.normal_(model[1].weight)
            found = monitor.end_task(STORED)
            arrays = {"head_weight": np.ones((6, 4)), "current_task": task}
            arrays["observed"] = np.isin(np.arange(72), STORED) | (task == TASKS.numpy())
            for split, (x, _, _) in (("train", TRAIN), ("test", TEST)):
                arrays[f"{split}_features"] = model[:2](x).mean((2, 3)).detach().numpy()
                arrays |= {f"{split}_labels": LABELS.numpy(), f"{split}_tasks": TASKS.numpy()}
            cases.append(reference.Case(arrays))
            probe.append(reference.accuracy(cases[-1], 0, reference.probe_accuracy))
    assert [name for name, task in found if task is None and "cka" in name] == [
        "cka",
        "cka@1",
        "cka@4",
    ]
    assert found["probe_accuracy@1", 0] == approx(probe[1])
    assert found["deep_forgetting@1", None] == approx(probe[0] - probe[1])
    assert found["cka@1", None] == approx(reference.cka(cases)[None], rel=1e-5)
    nc1 = reference.nc1_ratio(cases[1], cases[1].observed([0, 1]))
    assert found["nc1_ratio@1", None] == approx(nc1, rel=1e-5)


def test_measuring_changes_no_mode_weight_or_random_stream():
    class Folding(nn.Linear):
        """As a LoRA layer, it folds an adapter into its weight in eval mode."""

        folded = False

        def train(self, mode=True):
            if mode == self.folded:
                self.weight.data += -1000 if mode else 1000
                self.folded = not mode
            return super().train(mode)

    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(()) + random.random() + np.random.rand()

    def draws():
        return torch.rand(()), random.random(), np.random.rand()

    def reseed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    model = nn.Sequential(
        nn.BatchNorm1d(5), nn.Dropout().eval(), Folding(5, 5), Noisy(), nn.Linear(5, 6)
    )
    before = copy.deepcopy(model)
    reseed()
    measured(model, "4", sampled(TRAIN), sampled(TEST), TRAIN[0][STORED])
    after = draws()
    reseed()
    assert after == draws()
    assert not model[2].folded
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_only_what_was_given_is_recorded(tmp_path):
    measured(run_dir="run", lr=0.5, tags={"alpha": np.float32(0.5), "sizes": (1, 2)})
    found = config(tmp_path / "run")
    settings = found["settings"]
    assert [settings[k] for k in ("lr", "seed", "optimizer", "buffer_size")] == [0.5, *[None] * 3]
    assert found["identity"]["tags"] == {"alpha": 0.5, "sizes": [1, 2]}
    assert metrics(tmp_path / "run").step.unique().tolist() == [1, 2]  # no step() was called


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": print}, "model is a"),
        ({"model": torch.jit.ScriptModule()}, "TorchScript"),
        ({"head": nn.Linear(1, 1)}, "module of the model"),
        ({"head": "haed"}, "has 'head'"),
        ({"train": TRAIN[:2]}, "train has 2 parts"),
        ({"train": datasets(TRAIN)[0]}, "one dataset per task"),
        ({"train": [iter([1]), iter([2])]}, r"train\[0\] must be a Dataset"),
        ({"test": [[(torch.ones(5), 0), (torch.ones(2), 0)]] * 2}, r"can't read test\[0\]"),
        ({"test": (TEST[0], LABELS + 1, TASKS)}, "test has label 3 in task 0"),
        ({"train": (TRAIN[0], ["a"] * 72, TASKS)}, "train's labels"),
        ({"train": (TRAIN[0][:, :3], LABELS, TASKS)}, "the model failed"),
        ({"model": Net(nn.Linear(8, 4))}, "gives 4 logits"),
        ({"model": Net(finish=lambda x, _: x.sum())}, "can't tell"),
        ({"transform": lambda x: x.view(7)}, "transform failed"),
        ({"layers": ["boddy"]}, "no module named 'boddy'"),
        ({"readouts": ["svm"]}, "svm is unknown"),
        ({"tags": {"f": print}}, "tags must"),
        ({"buffer": [0.5]}, "buffer must"),
        ({"buffer": "all"}, "buffer must"),
        ({"buffer": torch.ones(2, 3)}, "buffer must"),
    ],
)
def test_a_bad_argument_is_named(changes, cause):
    with pytest.raises(InputError, match=cause):
        measured(**changes)


def test_the_pictures_of_huge_features_are_drawn(tmp_path):
    model = Net()
    model.body[1] = nn.Identity()
    train, test = ((1e10 * x, y, t) for x, y, t in (TRAIN, TEST))
    measured(model, train=train, test=test, run_dir="run")
    assert np.abs(np.load(tmp_path / "run" / "pictures-task1.npz")["plane_points"]).max() > 1e9


def test_a_buffer_that_is_left_out_is_not_taken_to_be_empty():
    def without_buffer(**options):
        with attach(Net(), "head", TRAIN, TEST, next(FOLDERS), **options) as monitor:
            monitor.end_task()
            return monitor.end_task(), monitor

    empty = measured(buffer=(), corrected_head=True, readouts="ncm")
    for options in ({}, {"buffer_size": 6}):
        found, monitor = without_buffer(corrected_head=True, readouts="ncm", **options)
        for name in ("nc1_ratio", "nc3_cos", "nc4_agreement", "projection_norm"):
            assert "pass the replayed samples as buffer" in found[name, None].reason
        for name in ("corrected_accuracy", "ncm_accuracy", "deep_forgetting"):
            assert found[name, None] == empty[name, None]
        assert monitor.corrected.n_labels == 6
    for options in ({"buffer_size": 0}, {"buffer_percent": 0}):
        assert without_buffer(**options)[0]["nc1_ratio", None] == empty["nc1_ratio", None]


@pytest.mark.parametrize(
    ("options", "steps"), [({}, [1, 2, 4]), ({"buffer_size": 0}, [1, 2, 3, 4])]
)
def test_a_step_without_its_buffer_logs_no_statistics(options, steps, tmp_path, capsys):
    with attach(Net(), "head", TRAIN, TEST, "run", nc_every=1, **options) as monitor:
        for _ in range(2):
            monitor.step()
            monitor.step()
            monitor.end_task(())
    rows = metrics(tmp_path / "run").query("metric == 'nc1_ratio'").dropna(subset="value")
    assert rows.step.unique().tolist() == steps
    assert ("buffer_size=0" in capsys.readouterr().err) == (not options)


def test_a_run_that_measures_nothing_is_complete_and_not_damaged():
    data = torch.eye(4), [0, 1, 2, 3], [0, 0, 1, 1]
    with attach(nn.Sequential(nn.Linear(4, 4)), "0", data, data, "run", measure=False) as own:
        own.end_task(), own.end_task()
    assert is_complete(Path("run"))
