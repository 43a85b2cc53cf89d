"""Runs on one dataset are averaged, and runs on two are never averaged or compared."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up import write_run
from planted import planted
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import nc_extension as nc
from nc_extension.report.runs.study import Study

pytestmark = pytest.mark.usefixtures("no_pictures")


def points(seed=0, per_class=30):
    """Return the inputs and classes of a dataset of four classes."""
    classes = torch.arange(4).repeat(per_class)
    noise = torch.randn(len(classes), 4, generator=torch.Generator().manual_seed(seed))
    return 4 * torch.eye(4)[classes] + noise, classes


def in_tasks(inputs, classes, seed=0, labels=4, kept=1.0):
    """Let the seed renumber the classes, and order and split the rows."""
    generator = torch.Generator().manual_seed(seed)
    place = torch.randperm(4, generator=generator)[classes]
    rows = torch.randperm(len(classes), generator=generator)
    test, train = rows[: len(rows) // 4], rows[len(rows) // 4 : int(kept * len(rows))]
    return [(inputs[own], place[own] % labels, place[own] // 2) for own in (train, test)]


def as_datasets(split, kind=TensorDataset):
    inputs, labels, tasks = split
    return [kind(inputs[tasks == task], labels[tasks == task]) for task in range(2)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)

    def forward(self, inputs, attention_mask=None):
        return self.head(inputs[:, :4].float())


def recorded(folder, splits, seed, **settings):
    """Write a made-up run whose config is the one that attach writes for these data."""
    opened = Path("opened", folder.name)
    with (
        pytest.raises(KeyboardInterrupt),
        nc.attach(Net(), "head", *splits, opened, seed=seed, **settings),
    ):
        raise KeyboardInterrupt
    config = json.loads((opened / "config.json").read_text())
    return write_run(folder, config=config, n_tasks=2, n_classes=4)


@pytest.fixture
def seeds_of(tmp_path):
    """Count the seeds in each benchmark, for one run on each of the given data."""

    def count(*several, **settings):
        for seed, splits in enumerate(several):
            recorded(tmp_path / "runs" / str(seed), splits, seed, **settings)
        return seeds_in(tmp_path / "runs")

    return count


def seeds_in(folder):
    benchmarks = Study.load(folder).benchmarks.values()
    return sorted(sum(len(group.trials) for group in groups) for groups in benchmarks)


def test_attached_runs_on_other_inputs_with_the_same_sizes_are_two_benchmarks(cli, tmp_path):
    for seed in (0, 1):
        with nc.attach(Net(), "head", *in_tasks(*points(seed)), f"runs/{seed}", seed=seed) as run:
            run.end_task(buffer=[])
            run.end_task(buffer=[])
    assert seeds_in(tmp_path / "runs") == [1, 1]
    printed = cli("report", "runs").out
    assert "±" not in printed.partition("head, probe:")[0]
    assert "set 1 has '0'; set 2 has '1'" in printed
    assert "±" in cli("report", "runs", "--one_dataset").out.partition("head, probe:")[0]


def other_test_set(splits):
    train, (inputs, *rest) = splits
    return train, (inputs + 1, *rest)


def other_second_task(splits):
    return [(x + (tasks == 1)[:, None], labels, tasks) for x, labels, tasks in splits]


@pytest.mark.parametrize(
    "other",
    [
        in_tasks(*(part[:80] for part in points())),
        in_tasks(points()[0], points()[1].sort().values),
        in_tasks(points()[0].flip(1), points()[1]),
        other_test_set(in_tasks(*points())),
        other_second_task(in_tasks(*points())),
    ],
    ids=["a subset", "other labels", "other columns", "another test set", "another task"],
)
def test_data_that_differ_in_part_are_another_benchmark(seeds_of, other):
    assert seeds_of(in_tasks(*points()), other, in_tasks(*points(), seed=2)) == [1, 2]


@pytest.mark.parametrize(
    ("options", "scenario"),
    [({}, "cil"), ({"labels": 2}, "dil"), ({"kept": 0.85}, "cil")],
    ids=["cil", "dil", "a validation set is held out"],
)
def test_seeds_that_renumber_shuffle_and_split_are_averaged(seeds_of, options, scenario):
    each = [in_tasks(*points(0, 400), seed, **options) for seed in (1, 2, 3)]
    each[1] = [as_datasets(split) for split in each[1]]
    other = in_tasks(*points(1, 400), **options)
    assert seeds_of(*each, other, scenario=scenario) == [1, 3]


def test_seeds_that_draw_their_data_are_averaged_under_a_name(seeds_of):
    assert seeds_of(in_tasks(*points(0)), in_tasks(*points(1)), dataset="blobs") == [2]


class Texts(Dataset):
    def __init__(self, inputs, labels):
        self.items = list(zip(inputs, labels, strict=True))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        inputs, label = self.items[row]
        tokens = (1000 * inputs).abs().long() + 2
        return torch.cat([tokens, torch.full((int(tokens[0] % 7),), 5)]), label


def padded(items):
    tokens, labels = zip(*items, strict=True)
    tokens = nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=1)
    return {"inputs": tokens, "attention_mask": tokens != 1, "labels": torch.stack(labels)}


def test_padding_does_not_hide_which_texts_a_run_has(seeds_of):
    def loaders(splits):
        each = (as_datasets(split, Texts) for split in splits)
        return [[DataLoader(own, 8, collate_fn=padded) for own in split] for split in each]

    each = in_tasks(*points(), 1), in_tasks(*points(), 2), in_tasks(*points(1))
    assert seeds_of(*map(loaders, each)) == [1, 2]


class Noisy(TensorDataset):
    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs + torch.rand(4), label


@pytest.mark.filterwarnings("ignore:A dataset returns different")
def test_augmented_seeds_are_averaged(seeds_of):
    each = [[as_datasets(split, Noisy) for split in in_tasks(*points(), s)] for s in (1, 2)]
    assert seeds_of(*each) == [2]


def test_recording_reads_few_items_of_a_lazy_dataset_again(seeds_of):
    reads = []

    class Counted(TensorDataset):
        def __getitem__(self, row):
            reads.append(row)
            return super().__getitem__(row)

    seeds_of([as_datasets(split, Counted) for split in in_tasks(*points(0, 500))])
    assert 4000 <= len(reads) < 4400  # once for the labels, and once for the initial features


def renamed(files):
    return [file | {k: file[k] + 10 for k in ("train_labels", "test_labels")} for file in files]


def without_head(files):
    return [{k: v for k, v in file.items() if not k.startswith("head")} for file in files]


def uneven(files):
    """Give one row of the first class to the second, in both splits."""
    for file in files:
        for key in ("train_labels", "test_labels"):
            file[key] = file[key].copy()
            file[key][np.flatnonzero(file[key] == 0)[0]] = 1
    return files


@pytest.mark.parametrize(
    ("other", "seeds"),
    [
        (lambda: planted(classes=(2, 2), seed=2), [2]),
        (lambda: planted(classes=(2, 3), seed=2), [1, 1]),
        (lambda: planted(classes=(3, 1), seed=2), [1, 1]),
        (lambda: renamed(planted(classes=(2, 2), seed=2)), [1, 1]),
        (lambda: uneven(planted(classes=(2, 2), seed=2)), [1, 1]),
        (lambda: planted(classes=(2, 2), seed=2, spread=1), [1, 1]),
    ],
    ids=["a seed", "more classes", "other tasks", "other names", "other sizes", "other results"],
)
def test_saved_features_are_averaged_only_if_all_that_is_known_agrees(tmp_path, other, seeds):
    nc.analyze_tasks(without_head(planted(classes=(2, 2), seed=1)), "runs/a", seed=1)
    nc.analyze_tasks(without_head(other()), "runs/b", seed=2)
    assert seeds_in(tmp_path / "runs") == seeds


@pytest.mark.parametrize(("seeded", "seeds"), [(True, [2]), (False, [1, 1])])
def test_saved_features_that_are_split_otherwise_are_seeds_if_they_say_so(tmp_path, seeded, seeds):
    inputs, classes = points()
    inputs -= 2 * torch.eye(4)[classes]  # so that the accuracy depends on the split
    for seed in (1, 2):
        splits = zip(("train", "test"), in_tasks(inputs, classes, seed), strict=True)
        arrays = {}
        for name, (features, labels, _) in splits:
            arrays |= {f"{name}_features": features, f"{name}_labels": labels}
        nc.analyze_tasks([arrays], f"runs/{seed}", **({"seed": seed} if seeded else {}))
    assert seeds_in(tmp_path / "runs") == seeds


@pytest.mark.parametrize(
    ("config", "values", "seeds"),
    [
        ({"class_names": [8, 7, 6, 5, 4, 3, 2, 1, 0]}, {"probe_accuracy": 70}, [2]),
        ({"n_train": 900}, {}, [1, 1]),
        ({"class_names": list("abcdefghi")}, {}, [1, 1]),
        ({}, {"probe_accuracy": 90}, [1, 1]),
    ],
)
def test_runs_that_recorded_only_sizes_and_names(cli, tmp_path, config, values, seeds):
    write_run(tmp_path / "a", own={"seed": 1})
    write_run(tmp_path / "b", values, own={"seed": 2}, config=config)
    assert seeds_in(tmp_path) == seeds
    assert ("can't be told" in cli("report", ".").out) == (not config)


def test_a_run_without_inputs_joins_a_dataset_only_if_no_other_fits(tmp_path):
    runs = tmp_path / "runs"
    recorded(runs / "a", in_tasks(*points(0)), 1)
    path = recorded(runs / "old", in_tasks(*points(0)), 2) / "config.json"
    config = json.loads(path.read_text())
    config.pop("data_record", None)
    path.write_text(json.dumps(config))
    assert seeds_in(runs) == [2]
    recorded(runs / "b", in_tasks(*points(1)), 3)
    assert seeds_in(runs) == [1, 1, 1]


def test_presets_with_other_networks_are_never_averaged_and_their_names_say_so(tmp_path):
    shared = {"n_classes": 20, "n_tasks": 4}
    write_run(tmp_path / "a", preset="cifar100-collapse", seed=1, **shared)
    write_run(tmp_path / "b", preset="cifar100-collapse", seed=1, model="der", **shared)
    write_run(tmp_path / "c", preset="cifar100-finetune", seed=2, **shared)
    study = Study.load(tmp_path)
    assert [len(group.trials) for group in study.groups] == [1, 1, 1]
    for group in study.groups:
        assert group["backbone"] in study.method(group).name
