"""`er_keep` chooses the recipe that was the more accurate on held-out data, and records it."""

import pandas as pd
import pytest
import torch
from helpers import ROOT, config, run
from torch import nn

from benchmarks.keep_recipes import RESULTS, with_tall_factor
from nc_extension.config import resolve
from nc_extension.config.flags import parse_known
from nc_extension.config.presets import LAPTOP_PRESETS
from nc_extension.methods.muon import Muon

SCORED = pd.read_csv(RESULTS)


def chosen(flags):
    given, _ = parse_known(["--model=er_keep", *flags.split()], "train")
    return (resolve(**given).method_settings or {}).get("recipe", 1)


def test_the_choice_is_never_over_2_points_behind_the_other_recipe():
    runs = SCORED[~SCORED.tall_factor]
    paired = runs.pivot(index=["flags", "seed"], columns="recipe", values="accuracy").dropna()
    means = paired.groupby("flags").mean()
    behind = {flags: row.max() - row[chosen(flags)] for flags, row in means.iterrows()}
    assert {flags: points for flags, points in behind.items() if points > 2} == {}
    presets = {flags.split()[1] for flags in behind}
    assert set(LAPTOP_PRESETS) - presets == {"cifar100-long", "custom"}

    tested = pd.read_csv(ROOT / "benchmarks" / "rivals" / "results.csv")
    long = tested.query("preset == 'cifar100-long'").groupby("contender").accuracy.mean()
    assert long[f"recipe-{chosen('--preset cifar100-long')}"] > long["recipe-1"]


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [
        ("--lr 0.1", 1),
        ("--optimizer adamw", 1),
        ("--preset cifar100-vit", 1),
        ("--optimizer muon --lr 0.01", 2),
        ("--backbone timm:resnet18", 2),
        ("--preset digits --bottleneck_dim 2 --recipe 2", 2),
    ],
)
def test_the_choice_follows_the_optimiser_and_gives_way_to_the_flag(flags, recipe):
    assert chosen(flags) == recipe


@pytest.mark.parametrize(("changes", "recipe"), [({}, 2), ({"bottleneck_dim": 2}, 1)])
def test_a_run_records_its_recipe(tmp_path, changes, recipe):
    short = {"model": "er_keep", "n_classes": 4, "n_tasks": 2, "n_iters": 2, "measure": False}
    stored = config(run(tmp_path / "run", **short, **changes))["settings"]
    assert stored["method_settings"]["recipe"] == recipe
    assert stored["optimizer"] == {1: "sgd", 2: "muon"}[recipe]


def test_muon_leaves_out_the_factor_for_tall_matrices_since_it_gained_nothing():
    runs = SCORED[SCORED.recipe == 2]
    paired = runs.pivot(index=["flags", "seed"], columns="tall_factor", values="accuracy").dropna()
    assert (len(paired), (paired[True] - paired[False]).mean() < 0) == (8, True)

    weight = nn.Parameter(torch.zeros(16, 4))
    weight.grad = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    Muon([weight], lr=1).step()
    torch.testing.assert_close(-2 * weight.data, with_tall_factor(weight.grad), atol=1e-3, rtol=0)
