"""Flags as people type them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import config, flags, quick

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.config.flags import normalise, parse_known
from nc_extension.data.images import Images
from nc_extension.data.stream import split_into_tasks
from nc_extension.sweep.plan import parse_grid, plan

SPELLINGS = {
    "buffer_percent": (5, ["5%", "5.0", "5 %"]),
    "scenario": ("til", ["TIL", "Task-IL"]),
    "preset": ("cifar100-cpu", ["CIFAR100_CPU", "cifar-100-cpu"]),
    "dataset": ("tiny-imagenet", ["TinyImageNet", "NC-Tiny_ImageNet"]),
    "backbone": ("resnet18", ["ResNet-18"]),
    "model": ("er_nc", ["ER-NC"]),
    "optimizer": ("adamw", ["AdamW"]),
    "head_init": ("norm_matched", ["norm-matched"]),
    "n_iters": (1000, ["1e3", "1000.0", "1_000"]),
    "corrected_head": (True, ["ON", "True", "yes", "1"]),
    "augment": (False, ["Off", "false", "no", "0"]),
    "bottleneck_dim": (None, ["None"]),
    "device": ("cuda:1", ["CUDA:1", "gpu:1"]),
    "class_order": ("2,0,1", ["[2, 0, 1]", "2 0 1", "2;0;1", "[2 0\n 1]", "2\r\n0\r\n1\r\n"]),
}


def settings_of(*argv):
    given, rest = parse_known(list(argv), "test")
    assert rest == []
    return resolve(**given)


@pytest.mark.parametrize("seed", range(20))
def test_any_spelling_gives_the_clean_settings(seed):
    rng, argv = np.random.default_rng(seed), []
    for name in rng.permutation(list(SPELLINGS)):
        flag = rng.choice(["--", "–"]) + rng.choice([name, name.replace("_", "-"), name.upper()])
        value = str(rng.choice(SPELLINGS[name][1]))
        argv += [f"{flag}={value}"] if rng.integers(2) else [flag, value]
    assert settings_of(*argv) == resolve(**{name: v for name, (v, _) in SPELLINGS.items()})


def test_a_bare_switch_is_on_and_a_list_needs_no_quotes():
    settings = settings_of("--corrected-head", "--class_order", "[2,", "0,", "1]", "--compile")
    assert settings == resolve(corrected_head=True, class_order=[2, 0, 1], compile=True)
    assert settings_of("--readouts", "kNN,", "probe-all") == resolve(readouts="knn,probe_all")


def test_words_that_are_not_ours_are_untouched():
    theirs = ["--Their-Flag", "A_b", "-O", "2", "--backbone", "ViT", "--lr", "-1", "--notes=5%"]
    assert normalise(theirs) == theirs


@pytest.mark.parametrize(
    "words",
    [
        ["--buffer_size", "1,000"],
        ["--buffer_size", "1.000"],
        ["--buffer_size", "5%"],
        ["--n_iters", "2.5"],
        ["--n_iters", "1e999999"],
        ["--lr", "0,1"],
        ["--augment", "maybe"],
        ["--class_order", "3"],
    ],
)
def test_what_is_ambiguous_is_refused_by_its_flag(words):
    with pytest.raises(InputError, match=words[0]):
        settings_of(*words)


def test_a_tilde_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    assert cli("train", *flags(n_iters=1, measure=False), "--run-dir=~/r").status == 0
    listed = cli("sweep", "--out=~/out", *flags(), "--dry-run")
    assert (listed.status, config(home / "r")["settings"]["run_dir"]) == (0, str(home / "r"))
    assert f"{home}/none holds no run" in cli("report", "~/none").err
    assert not Path("~").exists()
    settings = resolve(data_path="~/a", data_root="~/b", weights="~/c")
    assert [settings.data_path, settings.data_root, settings.weights] == [
        f"{home}/{x}" for x in "abc"
    ]


@pytest.mark.parametrize("mammoth", [None, Path("m")])
def test_a_grid_takes_the_same_spellings(mammoth):
    def folders(argv, grid):
        return [job.folder for job in plan(argv, parse_grid(grid), Path("out"), mammoth)[0]]

    typed = ["Buffer-Percent=1%,", "5%", "scenario=CIL, DIL", "n_iters=1,2"]
    clean = folders(["--n_iters=9"], ["buffer_percent=1,5", "scenario=cil,dil"])
    assert (folders(["--n-iters", "9"], typed), len(clean)) == (clean, 4)


def order_of(names, **changes):
    labels = np.arange(len(names))
    pixels = np.zeros((len(names), 1, 1, 1), np.uint8)
    stream = split_into_tasks(
        Images(pixels, labels, pixels, labels, names), quick(n_tasks=2, **changes)
    )
    assert stream.train.rows.tolist() == stream.class_order
    return stream.class_names


def test_class_order_by_id_or_name_whatever_the_seed():
    names = ["ant", "sea lion", "cat", "dog"]
    expected = ["dog", "ant", "cat", "sea lion"]
    assert order_of(names, class_order="3,0,2,1", seed=1) == expected
    assert order_of(names, class_order="dog, ant, cat, sea lion", seed=2) == expected
    assert order_of(names, class_order="3,0,2", n_classes=2) == expected[:2]
    assert order_of(names, class_order="Natural") == names
    assert order_of(["1", "2", "3", "4"], class_order="3,1,2", n_classes=3) == ["3", "1", "2"]


@pytest.mark.parametrize(
    ("order", "cause"),
    [("0,1,2,4", "has '4'"), ("0,1,1,2", "repeats '1'"), ("0,1,2", "3 of 4"), ("a,b,c,x", "'x'")],
)
def test_a_wrong_class_order_is_refused(order, cause):
    with pytest.raises(InputError, match=cause):
        order_of(list("abcd"), class_order=order)
