"""Data as real loops have them give the tidy loop's numbers, or a refusal that names the cause."""

import itertools
import random

import numpy as np
import pytest
import torch
from helpers import config, noise
from loops import LABELS, STORED, TASKS, TEST, TRAIN, accuracy, datasets, fitted, measured, net
from pytest import approx
from timm.data.distributed_sampler import OrderedDistributedSampler
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import nc_extension as nc
from nc_extension import InputError, analyze, attach, metrics
from nc_extension.data.arrays import read_arrays
from nc_extension.data.embeddings import read_embeddings

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture(scope="module")
def tidy(tmp_path_factory):
    values = measured(head="2", run_dir=tmp_path_factory.mktemp("tidy"))
    return approx(values, abs=1e-4, nan_ok=True)


class OwnBatches(Sampler):
    """Shuffles with a generator of its own."""

    def __init__(self, rows):
        self.rows, self.generator = rows, torch.Generator().manual_seed(1)

    def __iter__(self):
        order = self.rows[torch.randperm(len(self.rows), generator=self.generator)]
        return (batch.tolist() for batch in order.split(7))


class EndlessRows(Sampler):
    def __iter__(self):
        return itertools.cycle(range(40))


class FixedShare(list):
    world_size, rank = 4, 1


class Streamed(IterableDataset):
    def __init__(self, items, shuffles=False):
        self.items, self.shuffles, self.epochs = list(items), shuffles, 0

    def __iter__(self):
        self.epochs += 1
        if self.shuffles:
            random.shuffle(self.items)
        return iter(self.items)


def on_the_whole(data, sampling):
    rows = [(task == TASKS).nonzero().flatten() for task in range(3)]
    return [DataLoader(TensorDataset(*data[:2]), **sampling(own)) for own in rows]


SAMPLING = {
    "list of batches": lambda rows: {"batch_sampler": [b.tolist() for b in rows.split(9)]},
    "torch's batch sampler": lambda rows: {
        "batch_sampler": BatchSampler(SubsetRandomSampler(rows), 7, drop_last=True)
    },
    "list of rows": lambda rows: {"sampler": rows.tolist()},
    "weights": lambda rows: {
        "sampler": WeightedRandomSampler(torch.isin(torch.arange(120), rows).float(), 500)
    },
}
FORMS = {
    name: lambda data, sampling=sampling: on_the_whole(data, sampling)
    for name, sampling in SAMPLING.items()
} | {
    "one rank's share": lambda data: [
        DataLoader(own, 8, sampler=DistributedSampler(own, 4, rank=1)) for own in datasets(data)
    ],
    "own batch sampler": lambda data: [
        DataLoader(own, batch_sampler=OwnBatches(torch.arange(40))) for own in datasets(data)
    ],
    "an endless sampler": lambda data: [
        DataLoader(own, 7, sampler=EndlessRows(), drop_last=True) for own in datasets(data)
    ],
    "a collate that sorts": lambda data: [
        DataLoader(
            own,
            8,
            collate_fn=lambda items: default_collate(sorted(items, key=lambda item: item[0][0])),
        )
        for own in datasets(data)
    ],
    "iterable": lambda data: [Streamed(own) for own in datasets(data)],
    "iterable's loader": lambda data: [DataLoader(Streamed(own), 7) for own in datasets(data)],
    "ready-made batches": lambda data: [
        DataLoader(list(DataLoader(own, 9)), batch_size=None) for own in datasets(data)
    ],
    "mappings": lambda data: [[{"input": x, "label": y} for x, y in own] for own in datasets(data)],
    "arrays by keyword": lambda data: ({"input": data[0]}, *data[1:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_tidy_numbers_and_no_warning(form, tidy, capsys):
    assert measured(train=FORMS[form](TRAIN), test=FORMS[form](TEST)) == tidy
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("sampling", "drawn"),
    [
        ({"batch_sampler": OwnBatches(torch.arange(30))}, 30),
        ({"sampler": OrderedDistributedSampler(range(40), 3, 2)}, 14),
        ({"sampler": FixedShare(range(1, 40, 4))}, 10),
    ],
)
def test_an_unknown_sampler_that_leaves_rows_out_is_refused(sampling, drawn):
    train = [DataLoader(own, **sampling) for own in datasets(TRAIN)]
    with pytest.raises(InputError, match=rf"train\[0\]'s sampler draws {drawn} of 40 .* Subset"):
        measured(train=train)


def test_samplers_and_iterables_are_left_as_they_were():
    train = FORMS["own batch sampler"](TRAIN)
    test = [Streamed(own, shuffles=True) for own in datasets(TEST)]
    state = train[0].batch_sampler.generator.get_state()
    measured(train=train, test=test)
    assert torch.equal(state, train[0].batch_sampler.generator.get_state())
    assert test[0].epochs == 0 and [int(y) for _, y in test[0].items] == LABELS[:40].tolist()


def test_an_iterable_that_shuffles_needs_the_stored_inputs(tidy, capsys):
    train, test = ([Streamed(own, shuffles=True) for own in datasets(d)] for d in (TRAIN, TEST))
    found = measured(train=train, test=test, buffer=TRAIN[0][STORED])
    for name in ("head_accuracy", "nc1_ratio", "mean_gap", "cka"):
        assert found[name, None] == approx(tidy.expected[name, None], rel=1e-5)
    assert "no fixed order" in measured(train=train, test=test)["mean_gap", None].reason
    assert "Give the stored inputs" in capsys.readouterr().err


def test_an_iterable_that_is_endless_or_runs_once_is_refused(monkeypatch):
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(datasets(TRAIN)[0])

    once = Streamed([])
    once.items = (item for item in datasets(TRAIN)[0])
    with pytest.raises(InputError, match=r"could use it up.*a list of its items"):
        measured(train=[ChainDataset([once])])
    assert len(list(once)) == 40
    monkeypatch.setattr("nc_extension.inputs.iterables.MAX_SAMPLES", 500)
    with pytest.raises(InputError, match="over 500 samples"):
        measured(train=[Endless()])


def test_items_with_an_index_first_are_read_with_batch(tidy):
    train, test = (
        [[(i, x, y) for i, (x, y) in enumerate(own)] for own in datasets(d)] for d in (TRAIN, TEST)
    )
    stored = [(0, TRAIN[0][row], LABELS[row]) for row in STORED]
    assert measured(train=train, test=test, buffer=stored, batch=lambda b: b[1:]) == tidy
    with pytest.raises(InputError, match=r"\(index, input, label\).*batch="):
        measured(train=train, test=test)
    with pytest.raises(InputError, match="check that batch="):
        measured(train=train, test=test, batch=lambda b: b)


@pytest.mark.parametrize(
    "order",
    [torch.randperm(40, generator=torch.Generator().manual_seed(0)), torch.arange(40) ^ 1],
    ids=["across classes", "within classes"],
)
@pytest.mark.parametrize("form", [datasets, lambda data: tuple(part.clone() for part in data)])
def test_data_that_are_reordered_later_are_refused(order, form):
    train = form(TRAIN)
    with attach(net(), "2", train, TEST, "run", nc_every=1) as monitor:
        monitor.end_task(), monitor.step()
        for part in train[0].tensors if form is datasets else train:
            part[:40] = part[order]
        for call in (monitor.step, monitor.end_task):
            with pytest.raises(InputError, match="their order changed"):
                call()


def test_two_swapped_samples_are_noticed_by_their_labels():
    train = datasets(TRAIN)
    with attach(net(), "2", train, TEST, "run") as monitor:
        for part in train[2].tensors:
            part[[1, 21]] = part[[21, 1]]
        with pytest.raises(InputError, match=r"train\[2\] or their order changed"):
            monitor.end_task()


def test_augmentation_is_neither_a_change_of_data_nor_a_fault_of_the_model(capsys):
    class Jittered(Dataset):
        def __init__(self, plain):
            self.plain, self.generator = plain, np.random.default_rng(0)

        def __len__(self):
            return len(self.plain)

        def __getitem__(self, index):
            return self.plain[index][0] + self.generator.normal(), self.plain[index][1]

    assert measured(train=[*map(Jittered, datasets(TRAIN))])["probe_accuracy", None] > 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "without augmentation" in line
    by_batch = net(nn.BatchNorm1d(8, track_running_stats=False))
    assert "batch" in measured(by_batch, [*map(Jittered, datasets(TRAIN))])["snr", None].reason


def with_ignored(data):
    """Put a sample that is to be ignored before every fourth."""
    rows = torch.arange(120).repeat_interleave(1 + (torch.arange(120) % 4 == 0))
    is_added = torch.cat([rows[:-1] == rows[1:], torch.tensor([False])])
    x, y, tasks = (part[rows] for part in data)
    return (x + 9 * is_added[:, None], y.masked_fill(is_added, -100), tasks), ~is_added


@pytest.mark.parametrize("form", [lambda data: data, datasets], ids=["arrays", "datasets"])
def test_ignored_labels_are_left_out_and_counted(form, tidy, capsys):
    (train, kept), (test, _) = with_ignored(TRAIN), with_ignored(TEST)
    stored = [0, *kept.nonzero().flatten()[STORED].tolist()]  # the first is ignored
    for buffer in (stored, train[0][stored]):
        assert measured(train=form(train), test=form(test), buffer=buffer) == tidy
        assert capsys.readouterr().err.count("30 of 150 samples") == 2


def test_ignored_labels_in_files_and_functions(tmp_path, capsys):
    def arrays(train, test):
        parts = zip(("features", "labels", "tasks") * 2, (*train, *test), strict=True)
        splits = ["train"] * 3 + ["test"] * 3
        return {f"{s}_{name}": v.numpy() for s, (name, v) in zip(splits, parts, strict=True)}

    (train, _), (test, _) = with_ignored(TRAIN), with_ignored(TEST)
    clean, marked = arrays(TRAIN, TEST), arrays(train, test)
    np.savez("marked.npz", **marked, observed=np.ones(150))
    assert analyze("marked.npz") == approx(analyze(**clean, observed=np.ones(120)), nan_ok=True)
    assert "30 of 150 samples in test_labels" in capsys.readouterr().err
    series = [[own | {"current_task": task} for task in range(3)] for own in (clean, marked)]
    first, second = (nc.analyze_tasks(own, f"run{i}").summary for i, own in enumerate(series))
    assert first == second
    assert metrics.nc1_ratio(*train[:2]) == metrics.nc1_ratio(*TRAIN[:2])
    assert read_embeddings(tmp_path / "marked.npz").class_names == list("012345")
    x, y = noise(3, 2, 2), np.array([0, -100, 1])
    np.savez("images.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert read_arrays(tmp_path / "images.npz").test_labels.tolist() == [0, 1]
    with pytest.raises(InputError, match="all -100"):
        analyze(train_features=[[1], [2]], train_labels=[-100, -100])


class Bag(nn.Module):
    """The mean of a sentence's embeddings, which padding changes unless it is masked."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 6)

    def forward(self, ids, mask=None):
        mask = torch.ones_like(ids) if mask is None else mask
        return self.head((self.embed(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def padded(items):
    ids = pad_sequence([sentence for sentence, _ in items], batch_first=True)
    return {"ids": ids, "mask": (ids > 0).long(), "labels": torch.stack([y for _, y in items])}


def sentences(seed):
    rng = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 14, (120,), generator=rng).tolist()
    words = (
        1 + 2 * y + torch.randint(7, (n,), generator=rng)
        for y, n in zip(LABELS, lengths, strict=True)
    )
    return list(zip(words, LABELS, strict=True))


def text_loaders(seed, collate=padded):
    return [
        DataLoader(sentences(seed)[40 * t : 40 * t + 40], 8, collate_fn=collate) for t in range(3)
    ]


def test_the_model_gets_every_key_or_argument(capsys):
    whole, model = padded(sentences(0)), Bag()
    fitted(model, whole["ids"], LABELS)
    alone = [(ids[None], y[None]) for ids, y in sentences(1)]
    stored = [sentences(0)[row] for row in STORED]
    found = measured(model, text_loaders(0), text_loaders(1), stored)
    assert found["head_accuracy", None] == approx(accuracy(model, alone))
    assert capsys.readouterr().err == ""

    as_tuples = [text_loaders(seed, lambda items: [*padded(items).values()]) for seed in (0, 1)]
    again = measured(model, *as_tuples, batch=lambda batch: (batch[:2], batch[2]))
    assert again == approx(found, abs=1e-4, nan_ok=True)


def test_padding_that_no_mask_hides_is_named(capsys):
    def without_mask(items):
        return [padded(items)[key] for key in ("ids", "labels")]

    model, test = Bag(), text_loaders(1, without_mask)
    found = measured(model, text_loaders(0, without_mask), test)
    assert "depends on the other" in capsys.readouterr().err
    assert found["head_accuracy", 2] == approx(accuracy(model, test[2]))


def test_text_is_tokenised_by_transform():
    def as_text(seed):
        items = [(" ".join(map(str, ids.tolist())), y) for ids, y in sentences(seed)]
        return [items[40 * task : 40 * task + 40] for task in range(3)]

    def tokenise(texts):
        batch = padded([(torch.tensor([*map(int, text.split())]), LABELS[0]) for text in texts])
        return {"ids": batch["ids"], "mask": batch["mask"]}

    expected = approx(measured(Bag(), text_loaders(0), text_loaders(1)), abs=1e-4, nan_ok=True)
    assert measured(Bag(), as_text(0), as_text(1), transform=tokenise) == expected


@pytest.mark.parametrize(
    "kind", [torch.Tensor.long, torch.Tensor.float, lambda m: m.byte()[:, None]]
)
def test_a_mask_of_numbers_is_a_mask(kind, tidy):
    mask = torch.isin(torch.arange(120), torch.tensor(STORED))
    assert measured(buffer=kind(mask)) == tidy
    with pytest.raises(InputError, match="could be either"):
        measured(buffer=kind(mask[:80]))


def blurred(data):
    """Every fifth sample comes one task later, and the last task's come first."""
    return data[0], LABELS, (TASKS + (torch.arange(120) % 5 == 0)) % 3


def test_classes_that_recur_have_accuracy_by_task_and_statistics_by_class(tmp_path, cli, capsys):
    model, train, test = net(), blurred(TRAIN), blurred(TEST)
    options = {"save_features": "all", "corrected_head": True, "readouts": "ncm"}
    found = measured(model, train, test, run_dir="run", **options)
    assert "blurry CIL" in capsys.readouterr().err
    for task in range(3):
        rows = test[2] == task
        assert found["head_accuracy", task] == approx(
            accuracy(model, [(test[0][rows], LABELS[rows])])
        )
        assert "classes recur" in found["nc1_ratio", task].reason
    features = model[:2](train[0]).detach()
    observed = (train[2] == 2) | torch.isin(torch.arange(120), torch.tensor(STORED))
    for name in ("nc1_ratio", "nc1_papyan", "nc2_cos_mean", "means_rank"):
        expected = getattr(metrics, name)(features[observed], LABELS[observed])
        assert found[name, None] == approx(expected, rel=1e-5)
    assert found["snr", None] == approx(metrics.snr(features[:40], LABELS[:40]), rel=1e-5)
    means = torch.stack([features[label == LABELS].mean(0) for label in range(6)])
    nearest = torch.cdist(model[:2](test[0]), means).argmin(1) == LABELS
    assert found["lda_population_means", None] == approx(100 * nearest.double().mean())
    assert min(found["corrected_accuracy", None], found["ncm_accuracy", None]) > 70

    assert config(tmp_path / "run")["classes_per_task"] == [4, 2, 0]
    files = ["run/features-task0.npz", "run/features-task1.npz", "run/features.npz"]
    again = analyze(files[-1])
    assert again == approx({key: found[key] for key in again}, nan_ok=True)
    assert (
        nc.analyze_tasks(files, "saved").summary["deep_forgetting"]
        == found["deep_forgetting", None]
    )
    assert cli("report", "run").status == 0


def test_a_class_that_recurs_counts_only_with_its_samples_so_far():
    model, train = net(), blurred(TRAIN)
    with attach(model, "2", train, blurred(TEST), "run", scenario="cil") as monitor:
        monitor.end_task()
        found = monitor.end_task()
    so_far = (train[2] == 0) & (LABELS > 3)  # the only classes that the second task lacks
    expected = metrics.snr(model[:2](train[0][so_far]).detach(), LABELS[so_far])
    assert found["snr", None] == approx(expected, rel=1e-5)


def test_tasks_with_the_same_mix_of_classes_need_their_scenario():
    train, test = ((x, y % 2, tasks) for x, y, tasks in (TRAIN, TEST))
    with pytest.raises(InputError, match=r"same mix of classes.*scenario='dil'"):
        measured(train=train, test=test)
    assert measured(train=train, test=test, scenario="dil")["means_rank", None] == 1
