"""Seeded tests of `inputs/`: every accepted form equals the plain one, and others are refused."""

import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset

from nc_extension.errors import InputError
from nc_extension.inputs.buffers import BufferReader
from nc_extension.inputs.features_file import read_features, with_given
from nc_extension.inputs.from_arrays import to_snapshot
from nc_extension.inputs.tasks import stream_of

SEEDS = range(40)
WIDTH = 5


def plain(seed):
    """Make arrays for two to four tasks. Features are eighths, which are exact in any float."""
    rng = np.random.default_rng(seed)
    n_tasks, per_task = rng.integers(2, 5), rng.integers(2, 4)
    arrays = {}
    for split, count in (("train", 4), ("test", 2)):
        labels = rng.permutation(np.arange(n_tasks * per_task).repeat(count))
        features = rng.integers(-64, 64, (len(labels), WIDTH)).astype(np.float32) / 8
        parts = {"features": features, "labels": labels, "tasks": labels // per_task}
        arrays |= {f"{split}_{name}": value for name, value in parts.items()}
    return arrays | {
        "observed": (arrays["train_tasks"] > 0) | (rng.random(4 * n_tasks * per_task) < 0.5)
    }


def strided(array):
    return array[::-1].copy()[::-1]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


CONTAINERS = (np.asarray, torch.tensor, np.ndarray.tolist, strided, read_only, big_endian)
MATRICES = (
    *CONTAINERS,
    np.asfortranarray,
    pd.DataFrame,
    lambda x: x.astype(np.float64),
    lambda x: list(torch.tensor(x)),
    lambda x: torch.tensor(x, requires_grad=True),
)
POOLED = (lambda x: x[:, :, None, None], lambda x: torch.tensor(x).bfloat16(), np.float16)
NUMBERS = (
    *CONTAINERS,
    pd.Series,
    np.uint8,
    np.float32,
    lambda y: y[:, None],
    lambda y: list(torch.tensor(y)),
    lambda y: np.eye(y.max() + 1)[y],
    lambda y: y.astype(str),
    lambda y: y.astype(bytes),
    lambda y: pd.Series(y, dtype="category"),
    lambda y: pd.Series(y, dtype="Int64"),
    lambda y: [f" {value}.0" for value in y],
)
RENAMED = (
    lambda y: y + 1,
    lambda y: 7 * y - 20,
    lambda y: np.array([f"é {value:02}" for value in y]),
    lambda y: pd.Series([f"name{value:02}" for value in y]),
)
"""These keep the order, and have to be the same in both splits."""
MASKS = (*CONTAINERS, pd.Series, np.int64, np.float32, lambda mask: mask[:, None])


def respelled(arrays, rng):
    given = {"observed": rng.choice(MASKS)(arrays["observed"])}
    for split in ("train", "test"):
        given[f"{split}_features"] = rng.choice(MATRICES + POOLED)(arrays[f"{split}_features"])
    for part in ("labels", "tasks"):
        renaming = rng.choice(RENAMED) if rng.random() < 0.3 else None
        for key in (f"train_{part}", f"test_{part}"):
            given[key] = (renaming or rng.choice(NUMBERS))(arrays[key])
    return given


def content(arrays):
    snapshot = to_snapshot(arrays)
    parts = [(s.features, s.labels, s.tasks) for s in (snapshot.train, snapshot.test)]
    return [tensor.tolist() for tensor in (*parts[0], *parts[1], snapshot.observed)]


def expected(arrays):
    return [array.tolist() for array in arrays.values()]


@pytest.mark.parametrize("seed", SEEDS)
def test_features_in_any_accepted_form_are_the_plain_ones(seed):
    arrays, rng = plain(seed), random.Random(seed)
    for _ in range(5):
        assert content(with_given({}, respelled(arrays, rng))) == expected(arrays)


SAVERS = {
    "plain.npz": lambda arrays, path: np.savez(path, **arrays),
    "small.npz": lambda arrays, path: np.savez_compressed(path, **arrays),
    "arrays.pt": torch.save,
    "tensors.PTH": lambda arrays, path: torch.save(as_tensors(arrays), path),
    "tensors.safetensors": lambda arrays, path: save_file(as_tensors(arrays), path),
}


def as_tensors(arrays):
    return {key: torch.tensor(value) for key, value in arrays.items()}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_is_read_whole_and_a_truncated_one_is_refused(tmp_path, name):
    arrays, path, rng = plain(0), tmp_path / name, random.Random(name)
    SAVERS[name](arrays, path)
    assert content(read_features(path)) == expected(arrays)
    whole = path.read_bytes()
    for length in (0, *rng.sample(range(len(whole)), 30)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=name):
            read_features(path)


@pytest.mark.parametrize("name", ["plain.npz", "small.npz"])
def test_a_changed_byte_of_an_npz_is_refused_or_changes_nothing(tmp_path, name):
    arrays, path, rng = plain(0), tmp_path / name, random.Random(name)
    del arrays["observed"]
    SAVERS[name](arrays, path)
    whole, outcomes = path.read_bytes(), Counter()
    for place in rng.sample(range(len(whole)), 300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x21]) + whole[place + 1 :])
        try:
            found = read_features(path)
        except InputError:
            outcomes["refused"] += 1
        else:  # a key whose name has changed is ignored, with a warning
            assert all(np.array_equal(found[key], arrays[key]) for key in found)
    assert outcomes["refused"] > 150


def with_one(array, value, rng, dtype=float):
    changed = array.astype(dtype)
    changed.flat[rng.randrange(array.size)] = value
    return changed


BROKEN = (
    lambda a, rng: a[:-1],
    lambda a, rng: a[:0],
    lambda a, rng: np.stack([a, a], axis=1),
    lambda a, rng: with_one(a, rng.choice([np.nan, np.inf, -np.inf]), rng),
    lambda a, rng: with_one(a, None, rng, object),
    lambda a, rng: with_one(a, "?", rng, object),
    lambda a, rng: a.astype(complex) + 1j,
    lambda a, rng: a.astype(int).astype("datetime64[s]"),
    lambda a, rng: [*a[1:].tolist(), [0] * (WIDTH + 1)],
    lambda a, rng: {"values": a},
    lambda a, rng: iter(a),
    lambda a, rng: rng.choice([3, "text", object()]),
)


@pytest.mark.parametrize("broken", range(len(BROKEN)))
def test_any_other_form_of_features_is_an_input_error(broken):
    arrays, rng = plain(broken), random.Random(broken)
    for key, array in arrays.items():
        with pytest.raises(InputError):
            content(with_given({}, arrays | {key: BROKEN[broken](array, rng)}))


def triple(arrays, split):
    return tuple(arrays[f"{split}_{part}"] for part in ("features", "labels", "tasks"))


def by_task(features, labels, tasks, rng):
    """Make one dataset per task, in one of the forms that a user's loop may have."""
    kind = rng.choice(
        (
            lambda dataset: dataset,
            list,
            lambda dataset: [(x.numpy(), int(y)) for x, y in dataset],
            lambda dataset: DataLoader(dataset, rng.randint(1, 9)),
            lambda dataset: DataLoader(dataset, rng.randint(1, 9), shuffle=True),
        )
    )
    rows = (tasks == task for task in np.unique(tasks))
    return [kind(TensorDataset(*map(torch.tensor, (features[r], labels[r])))) for r in rows]


def samples_of(split):
    everything = torch.arange(len(split))
    rows = (split.tasks.tolist(), split.labels.tolist(), split.images(everything).tolist())
    return sorted(zip(*rows, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_loops_data_in_any_accepted_form_is_the_plain_data(seed):
    arrays, rng, given = plain(seed), random.Random(seed), []
    for split in ("train", "test"):
        features, labels, tasks = triple(arrays, split)
        forms = rng.choice(MATRICES), rng.choice(NUMBERS), rng.choice(NUMBERS)
        as_arrays = tuple(form(a) for form, a in zip(forms, (features, labels, tasks), strict=True))
        given.append(as_arrays if rng.random() < 0.7 else by_task(features, labels, tasks, rng))
    stream = stream_of(*given, "cil")
    for split, name in ((stream.train, "train"), (stream.test, "test")):
        columns = (array.tolist() for array in reversed(triple(arrays, name)))
        assert samples_of(split) == sorted(zip(*columns, strict=True))


@pytest.mark.parametrize("broken", range(len(BROKEN)))
def test_any_other_form_of_a_loops_labels_or_tasks_is_an_input_error(broken):
    arrays, rng = plain(broken), random.Random(broken)
    for key in ("train_labels", "train_tasks", "test_labels", "test_tasks"):
        given = arrays | {key: BROKEN[broken](arrays[key], rng)}
        with pytest.raises(InputError):
            stream_of(triple(given, "train"), triple(given, "test"), "cil")


def buffer_reader(arrays):
    return BufferReader(stream_of(triple(arrays, "train"), triple(arrays, "test"), "cil").train)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_buffer_in_any_accepted_form_names_the_same_samples(seed):
    arrays, rng = plain(seed), random.Random(seed)
    features, labels, tasks = triple(arrays, "train")
    rows = np.array(rng.sample(np.flatnonzero(tasks == 0).tolist(), 4))
    mask = np.isin(np.arange(len(tasks)), rows)
    forms = (
        rng.choice((*CONTAINERS, pd.Series, np.uint8, np.float32, set, tuple))(rows),
        rng.choice(MASKS)(mask),
        rng.choice(MATRICES)(features[rows]),
        by_task(features[rows], labels[rows], tasks[rows], rng)[0],
    )
    for form in forms:
        assert sorted(buffer_reader(arrays).read(form, task=1).tolist()) == sorted(rows)


@pytest.mark.parametrize("broken", range(2, len(BROKEN) - 1))  # a shorter buffer is a buffer too
def test_any_other_form_of_a_buffer_is_an_input_error(broken):
    given = BROKEN[broken](np.array([2, 3, 5, 7]), random.Random(broken))
    with pytest.raises(InputError):
        buffer_reader(plain(0)).read(given, task=1)
