"""A frozen backbone's features: computed once, kept when killed, and never stale."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import Timeout
from helpers import config, noise, quick, run, same_run, summary
from pytest import approx

import nc_extension as nc
from nc_extension.data import feature_cache
from nc_extension.errors import own_warnings
from nc_extension.files import file_lock
from nc_extension.hosts import extraction
from nc_extension.hosts.setup import Setup
from nc_extension.inputs.stream import Split
from nc_extension.monitor.recorder import Recorder

OWN = {"preset": None, "model": "frozen", "data_path": "own.npz", "weights": "net.pt"}
OWN |= {"backbone": "mlp", "n_tasks": 2, "class_order": "natural"}


def write_images(edit=False):
    train = noise(40, 8, 8, 3)
    if edit:  # two pixels change places, so the data's mean and spread stay the same
        train[0, 0, :2] = train[0, 0, 1::-1].copy()
    labels = np.arange(40) % 4
    np.savez(
        "own.npz",
        x_train=train,
        y_train=labels,
        x_test=noise(8, 8, 8, 3, seed=1),
        y_test=labels[:8],
    )


def write_weights(seed):
    torch.save(
        Setup.load(quick(**OWN | {"weights": "scratch", "seed": seed})).network().state_dict(),
        "net.pt",
    )


@pytest.fixture(autouse=True)
def extracted(monkeypatch):
    """Record the number of images in each shard that goes through the backbone."""
    write_images(), write_weights(0)
    sizes, real = [], feature_cache.cached_features
    monkeypatch.setattr(feature_cache, "SHARD", 16)

    def counting(folder, splits, extract):
        return real(folder, splits, lambda images: sizes.append(len(images)) or extract(images))

    monkeypatch.setattr(extraction, "cached_features", counting)
    return sizes


def features(**changes):
    """Return the features that a run gets, after checking that its backbone gives the same."""
    setup = Setup.load(quick(**OWN | changes))
    net, train = setup.network(), setup.stream.train
    given = setup.trainer(net).method.stream.train.store.flatten(1)
    with torch.no_grad():
        direct = net.eval().features(setup.preprocess(train.images(torch.arange(len(train)))))
    assert torch.allclose(given, direct, atol=1e-5)
    return given


def test_only_the_classes_in_use_are_extracted_and_only_once(extracted, capsys):
    features(n_classes=2, n_tasks=1)
    assert sum(extracted) == 24 and "24/24" in capsys.readouterr().err
    features()
    assert sum(extracted) == 48
    features(seed=7, class_order="3,1,0,2", classifier="ridge", scenario="til")
    features(holdout=20, first_task_classes=3)
    assert sum(extracted) == 48


@pytest.mark.parametrize(
    "change",
    [
        {"normalize": False},
        {"resize_to": 12},
        {"resize_to": 10, "interpolation": "bicubic"},
        {"weights": "scratch"},
    ],
)
def test_another_setting_gets_features_of_its_own(extracted, change):
    features(resize_to=10)
    features(**change)
    assert sum(extracted) == 96


def test_a_changed_weights_file_or_image_is_never_served_old_features(extracted):
    first = features(normalize=False)
    write_images(edit=True)
    assert (features(normalize=False) != first).any(1).sum() == 1 and sum(extracted) == 49
    write_weights(1)
    features(normalize=False)
    assert sum(extracted) == 97


def test_a_stopped_extraction_resumes_where_it_stopped(extracted, monkeypatch):
    write = feature_cache._write

    def stop_at_the_third(*arguments):
        if len(extracted) == 3:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(feature_cache, "_write", stop_at_the_third)
        features()
    extracted.clear()
    features()
    assert sum(extracted) == 48 - 32


@pytest.mark.parametrize("damage", ["truncated", "emptied", "flipped"])
def test_a_damaged_shard_is_computed_again(extracted, capsys, monkeypatch, damage):
    monkeypatch.setattr("nc_extension.errors._warned", set())
    features()
    shard = max(Path("data/.cache").glob("features-*/*/*.npz"), key=lambda p: p.stat().st_size)
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 0xFF
    shard.write_bytes({"truncated": content[:99], "emptied": b"", "flipped": content}[damage])
    features()
    assert sum(extracted) == 48 + 16 and f"{shard} is damaged" in capsys.readouterr().err
    features()
    assert sum(extracted) == 48 + 16


def split_of(images):
    rows = torch.arange(len(images))
    return Split(torch.from_numpy(images), rows, rows * 0, rows * 0)


def through_the_cache(images, calls, meanwhile=lambda: None):
    """Cache each image's pixels as its features, and check what comes back."""

    def extract(batch):
        calls.append(len(batch))
        meanwhile()
        return batch.flatten(1).float()

    (found,) = feature_cache.cached_features(Path("cache/fp32"), [split_of(images)], extract)
    assert np.array_equal(found, images.reshape(len(images), -1))


def test_no_damaged_byte_of_a_shards_directory_or_headers_gives_an_error_or_other_features():
    images = noise(2, 40, 40, 1)  # more than zipfile reads ahead, so its checksum can be skipped
    through_the_cache(images, [])
    (shard,) = Path("cache/fp32").glob("*.npz")
    whole = shard.read_bytes()
    damaged = [whole.replace(b"(2, 1600)", b"(2, 1000)")]
    for place in range(whole.index(b"PK\x01\x02"), len(whole)):
        damaged.append(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
    for content in damaged:
        shard.write_bytes(content)
        through_the_cache(images, [])


def test_a_cache_that_is_deleted_during_extraction_is_begun_again():
    calls, images = [], noise(40, 2, 2, 1)
    through_the_cache(images, calls, lambda: len(calls) == 2 and shutil.rmtree("cache"))
    through_the_cache(images, calls)
    assert calls == [16, 16, 8, 16]


def test_what_another_run_adds_while_this_one_waits_is_not_computed_again(monkeypatch):
    calls, images, locked = [], noise(20, 2, 2, 1), feature_cache.locked

    @contextmanager
    def after_another_run(*arguments):
        monkeypatch.setattr(feature_cache, "locked", locked)
        through_the_cache(images[:15], [])
        with locked(*arguments):
            yield

    monkeypatch.setattr(feature_cache, "locked", after_another_run)
    through_the_cache(images, calls)
    assert calls == [5]


def test_the_lock_is_held_while_features_are_computed_and_not_needed_to_read_them():
    lock, images = file_lock(Path("cache/fp32/.lock"), timeout=0), noise(4, 2, 2, 1)

    def try_the_lock():
        with pytest.raises(Timeout):
            lock.acquire()

    through_the_cache(images, [], try_the_lock)
    Path("cache/fp32/.lock").unlink(missing_ok=True)
    Path("cache/fp32/.lock").mkdir()
    with own_warnings() as said:
        through_the_cache(images, calls := [])
    assert (calls, said) == ([], set())


def test_an_image_that_recurs_within_or_across_splits_is_computed_once():
    calls, images = [], noise(3, 2, 2, 1)
    splits = [split_of(images[[0, 1, 0]]), split_of(images[[1, 2]])]
    found = feature_cache.cached_features(
        Path("cache"), splits, lambda batch: calls.append(len(batch)) or batch.flatten(1)
    )
    assert calls == [2, 1]
    assert np.array_equal(torch.cat(found), images[[0, 1, 0, 1, 2]].reshape(5, -1))


def test_a_data_folder_that_cannot_be_written_only_costs_the_cache(capsys):
    Path("blocked").write_text("")
    features(data_root="blocked")
    assert "Can't cache features" in capsys.readouterr().err


@pytest.fixture
def fast_processor(monkeypatch):
    monkeypatch.setattr(extraction, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(extraction, "SMALL_BACKBONE", 0)


@pytest.mark.parametrize(
    ("patch", "options", "expected"),
    [
        ({}, {}, "bf16"),
        ({}, {"precision": "fp32"}, "fp32"),
        ({"TOLERANCE": 1e-4}, {}, "fp32"),
        ({"SMALL_BACKBONE": 10**6}, {}, "fp32"),
        ({"has_bfloat16": lambda device: False}, {}, "fp32"),
        ({"has_bfloat16": lambda device: False}, {"precision": "bf16"}, "bf16"),
    ],
)
def test_when_bfloat16_is_used(fast_processor, monkeypatch, tmp_path, patch, options, expected):
    for name, value in patch.items():
        monkeypatch.setattr(extraction, name, value)
    folder = run(tmp_path / "run", save_features="final", **OWN | options)
    assert config(folder)["feature_precision"] == expected
    saved = torch.tensor(np.load(folder / "features.npz")["test_features"])
    assert torch.equal(saved, saved.bfloat16().float()) == (expected == "bf16")
    test = Setup.load(quick(**OWN)).stream.test
    again = nc.load_model(folder).features(test.images(torch.arange(8)))
    assert again.numpy() == approx(saved.numpy(), abs=1e-5)


@pytest.mark.parametrize("content", ["", "{}", '{"error": null}'])
def test_a_damaged_trial_of_bfloat16_is_repeated(fast_processor, content):
    def trainer():
        setup = Setup.load(quick(**OWN))
        return setup.trainer(setup.network())

    trainer()
    (trial,) = Path("data/.cache").glob("features-*/*.json")
    whole = trial.read_text()
    trial.write_text(content)
    trainer()
    assert trial.read_text() == whole


def test_a_run_resumes_in_the_precision_it_began_in(fast_processor, monkeypatch, tmp_path):
    whole, save = run(tmp_path / "whole", **OWN), Recorder.save_state

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "save_state", save_and_stop)
        run(tmp_path / "broken", **OWN)
    monkeypatch.setattr(extraction, "has_bfloat16", lambda device: False)
    assert same_run(whole, run(tmp_path / "broken", **OWN))
    assert summary(whole) == summary(tmp_path / "broken")
