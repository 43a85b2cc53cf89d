"""Labels and tasks that are written in any accepted way give the same result as plain ones."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import noise, quick
from pytest import approx

from nc_extension import InputError, metrics
from nc_extension.data.arrays import read_arrays
from nc_extension.data.stream import split_into_tasks
from nc_extension.inputs import labels as rules
from nc_extension.inputs.tasks import stream_of

SAME_NUMBERS = [
    lambda y: y,
    lambda y: y.tolist(),
    lambda y: y[:, None].astype(np.uint8),
    lambda y: y[None].astype(">i4"),
    lambda y: y.astype(np.float16),
    lambda y: torch.tensor(y).bfloat16(),
    lambda y: list(torch.tensor(y)),
    lambda y: pd.Series(y, dtype="Int64"),
    lambda y: pd.Series(y, dtype=object),
    lambda y: np.eye(y.max() + 1, dtype=bool)[y],
    lambda y: torch.eye(y.max() + 1)[y],
]
AS_TEXT = [
    lambda y: y.astype(str),
    lambda y: y.astype("S"),
    lambda y: pd.Series(y.astype(str), dtype="category"),
    lambda y: [f"{n:03}" for n in y],
    lambda y: [f" {n}.0" for n in y],
]
SAME_ORDER = [
    lambda y: y + 1,
    lambda y: 7 * y - 30,
    lambda y: (7 * y - 30).astype(str),
    lambda y: [f"é {n:02}" for n in y],
]


def drawn(seed):
    """Return shuffled labels, and a function that picks a form at random.

    There are 11 to 30 classes, so that the labels sort differently as text.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(rng.integers(11, 31)), 3))
    return labels, lambda forms: forms[rng.integers(len(forms))]


def read(values, n):
    return rules.column(rules.as_array(values, "key"), "key", n)


@pytest.mark.parametrize("form", SAME_NUMBERS + AS_TEXT + SAME_ORDER)
def test_the_metrics_take_labels_in_any_form(form):
    for seed in range(3):
        (y, _), rng = drawn(seed), np.random.default_rng(seed)
        x, head = rng.normal(size=(len(y), 5)), rng.normal(size=(y.max() + 1, 5))
        expected = approx(metrics.nc3_cos(x, y, head))
        assert metrics.nc3_cos(x[:, :, None, None], form(y), head) == expected


@pytest.mark.parametrize("seed", range(20))
def test_two_splits_may_spell_numbers_differently(seed):
    y, pick = drawn(seed)
    train, test = (read(pick(SAME_NUMBERS + AS_TEXT)(y), len(y)) for _ in range(2))
    for distinct in (rules.distinct_labels, rules.distinct_tasks):
        assert rules.encode(test, distinct(train, "train"), "test", "train").tolist() == y.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_attach_reads_any_form(seed):
    y, pick = drawn(seed)
    x, tasks = torch.zeros(len(y), 1), y // 2
    named = pick([*SAME_NUMBERS, *AS_TEXT, *SAME_ORDER, lambda t: [f"task{n}" for n in t]])
    splits = [(x, pick(SAME_NUMBERS + AS_TEXT)(y), named(tasks)) for _ in range(2)]
    stream = stream_of(*splits, "cil")
    for split in (stream.train, stream.test):
        assert (split.labels.tolist(), split.tasks.tolist()) == (y.tolist(), tasks.tolist())


@pytest.mark.parametrize("form", [SAME_NUMBERS[2], SAME_NUMBERS[-1], *AS_TEXT[:2], *SAME_ORDER[:2]])
def test_a_dataset_in_natural_order_reads_any_form(form, tmp_path):
    y, _ = drawn(0)
    x = noise(len(y), 2, 2)
    np.savez("set.npz", x_train=x, y_train=form(y), x_test=x, y_test=form(y))
    stream = split_into_tasks(read_arrays(tmp_path / "set.npz"), quick(class_order="natural"))
    assert stream.test.labels.tolist() == y[stream.test.rows].tolist()


def test_a_datasets_ids_stay_as_released(tmp_path):
    """A seed permutes the ids, so in another order a stored run's name would mean other tasks."""
    x, y = noise(3, 2, 2), np.array(["9", "10", "2"])
    np.savez("set.npz", x_train=x, y_train=y, x_test=x, y_test=y.astype(int))
    images = read_arrays(tmp_path / "set.npz")
    assert (images.class_names, images.test_labels.tolist()) == (["10", "2", "9"], [2, 0, 1])


def test_spellings_that_would_merge_stay_apart():
    assert rules.distinct_labels(np.array(["1", "01", "1"]), "key").tolist() == ["01", "1"]
    assert len(rules.distinct_labels(read([b"\xe9", b"\xe8"], 2), "key")) == 2


def test_a_refusal_lists_both_sides():
    with pytest.raises(InputError, match=r"test holds 'Cat', .* it has 'cat', 'dog'"):
        rules.encode(np.array(["Cat", "dog"]), np.array(["cat", "dog"]), "test", "train")
    with pytest.raises(InputError, match="hold 'cat'; they index the logits"):
        rules.indices(np.array(["cat"]), "labels", 1)
