import shutil

import pytest
from helpers import ROOT, flags

from nc_extension.config import PRESETS, Settings, resolve
from nc_extension.config.flags import FLAGS
from nc_extension.config.identity import identity, run_name


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("cifar100", (10, 200, 64, "sgd", 0.1, 1e-4, "scratch")),
        ("cifar100-vit", (10, 40, 256, "adamw", 1e-4, 1e-4, "pretrained")),
        ("cifar100-bottleneck", (4, 200, 64, "sgd", 0.1, 1e-4, "scratch")),
        ("tiny-imagenet", (10, 200, 64, "sgd", 0.1, 1e-4, "scratch")),
        ("cub200", (10, 80, 32, "sgd", 0.03, 1e-4, "pretrained")),
        ("cub200-scratch", (10, 80, 32, "sgd", 0.03, 1e-4, "scratch")),
    ],
)
def test_presets_match_the_papers_tables(preset, expected):
    s = resolve(preset=preset)
    assert (
        s.n_tasks,
        s.n_epochs,
        s.batch_size,
        s.optimizer,
        s.lr,
        s.optim_wd,
        s.weights,
    ) == expected


def test_a_flag_beats_the_preset_and_displaces_its_alternative():
    assert resolve(dataset="nc-digits") == resolve(preset="digits")
    changed = resolve(preset="digits", n_epochs=2, buffer_size=0, lr=0.5)
    assert (changed.n_iters, changed.buffer_percent, changed.lr) == (None, None, 0.5)
    assert resolve(buffer_size=2500).steps_per_task(5000) == 200 * 79


def test_run_names_never_change():
    """Stored runs are found by these names, which a changed default would alter."""
    settings = resolve(preset="digits", corrected_head=True, save_features="final", probe="paper")
    assert run_name(settings) == "er_nc-digits-cil-5pct-seed1000-da3da7f1"
    assert identity(Settings()) == {"probe": "converged"}


def test_identity_is_what_affects_results(tmp_path):
    plain = identity(resolve(preset="digits"))
    elsewhere = resolve(
        dataset="digits", device="cpu", data_root="x", run_dir="y", threads=3, buffer_percent=5
    )
    assert identity(elsewhere) == plain != identity(resolve(preset="digits", optim_wd=0))
    (tmp_path / "a").write_text("one")
    (tmp_path / "c").write_text("two")
    shutil.copy("a", "b")
    a, b, c = (identity(resolve(data_path=name)) for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"preset": "cifar"}, "--preset cifar is unknown"),
        ({"preset": None, "dataset": "mnist"}, "--dataset mnist is unknown"),
        ({"dataset": "mnist"}, "--dataset mnist is unknown"),
        ({"backbone": "vgg"}, "--backbone vgg is unknown"),
        ({"backbone": "timm:nothing"}, "timm:nothing is unknown"),
        ({"scenario": "x"}, "--scenario"),
        ({"buffer_size": 5000}, "larger than the 1257"),
        ({"buffer_percent": 101}, "larger than the data"),
        ({"buffer_size": 5, "buffer_percent": 5}, "not both"),
        ({"batch_size": 4}, "each of 5 tasks"),
        ({"lr": "nan"}, "--lr"),
        ({"n_iters": 0}, "--n_iters"),
        ({"n_iters": 10**12}, "over the limit of 100,000,000"),
        ({"n_iters": 10**7}, "over the limit of 500,000,000 per task"),
        ({"batch_size": 10**9}, "over the limit of 1,000,000"),
        ({"image_size": 100_000}, "over the limit of 4,096"),
        ({"image_size": 4096, "batch_size": 256}, "over the limit of 8 GiB"),
        ({"bottleneck_dim": 10**10}, "over the limit of 65,536"),
        ({"threads": 10**6}, "over the limit of 1,024"),
        ({"lr": 1e39}, "over the limit of 1e+30"),
        ({"backbone": "small-cnn", "batch_size": 1, "buffer_size": 0}, "leaves a BatchNorm"),
        ({"backbone": "small-cnn", "grad_checkpointing": "on"}, "without BatchNorm"),
        ({"n_tasks": 11}, "too few"),
        ({"n_classes": 11}, "--n_classes"),
        ({"n_tasks": 3, "scenario": "dil"}, "equal tasks"),
        ({"device": "cuda:99"}, "is not there"),
        ({"dataset": "custom"}, "needs --data_path"),
        ({"dataset": "custom", "data_path": "absent"}, "absent does not exist"),
        ({"weights": "pretrained"}, "no pretrained weights"),
        ({"model": "der"}, "mammoth/main.py"),
        ({"measure": False, "corrected_head": True}, "need --measure on"),
        ({"colour": "red"}, "--colour"),
    ],
)
def test_bad_settings_exit_2_with_one_line_and_write_nothing(cli, tmp_path, changes, cause):
    result = cli("train", *flags(**changes))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert cause in result.err
    assert not (tmp_path / "runs").exists()


def test_a_batch_of_one_trains_where_batch_norm_has_several_values(cli):
    small = {"backbone": "small-cnn", "image_size": 16, "n_iters": 2, "measure": False}
    assert cli("train", *flags(**small, batch_size=1, buffer_size=0)).status == 0


def test_every_flag_and_preset_is_documented():
    listed, explained = ((ROOT / "docs" / name).read_text() for name in ("flags.md", "settings.md"))
    assert [name for name in FLAGS if f"| `--{name}` |" not in listed] == []
    assert [name for name in PRESETS if f"`{name}`" not in explained] == []
