"""With no flag, the probe converges, and sees what the features hold at any scale."""

import numpy as np
import pytest
import torch
from helpers import blobs, config, flags, summary
from torch import nn

import nc_extension as nc
from nc_extension.readouts.probes import converged_probe


def shrinking(scales, scenario="cil"):
    """Return the same features after each task, multiplied by that task's scale."""
    arrays = blobs(scenario=scenario)
    files = []
    for task, scale in enumerate(scales):
        files.append({"scenario": scenario})
        for split in ("train", "test"):
            seen = arrays[f"{split}_tasks"] <= task
            for key in ("features", "labels", "tasks"):
                files[-1][f"{split}_{key}"] = arrays[f"{split}_{key}"][seen]
            files[-1][f"{split}_features"] *= scale
    return files


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
@pytest.mark.parametrize("scales", [(1, 0.03, 0.001), (1e-12, 1, 1e12)], ids=["shrink", "grow"])
def test_features_that_only_change_in_size_lose_nothing(scales, scenario, no_pictures):
    results = nc.analyze_tasks(shrinking(scales, scenario), "run").summary
    assert results["forgetting_features"] == 0
    assert all(results["probe_converged"] + results.get("refits_converged", []))


def test_one_file_gives_the_same_accuracy_at_any_scale():
    found = [nc.analyze(**shrinking((1, 1, scale))[-1]) for scale in (1, 0.001)]
    assert found[0]["probe_accuracy", None] == found[1]["probe_accuracy", None] > 90


def test_a_users_network_that_only_shrinks_loses_nothing(no_pictures):
    arrays = blobs()
    train, test = (
        (arrays[f"{s}_features"].astype(np.float32), arrays[f"{s}_labels"], arrays[f"{s}_tasks"])
        for s in ("train", "test")
    )
    model = nn.Sequential(nn.Linear(12, 12, bias=False), nn.Linear(12, 9))
    with nc.attach(model, "1", train, test, "run", buffer_size=0) as monitor:
        for _ in range(3):
            monitor.end_task()
            model[0].weight.data /= 32
    assert monitor.results["forgetting_features"] == 0


def test_an_ordinary_run_prints_only_its_progress(cli, tmp_path, no_pictures):
    result = cli("train", *flags(n_iters=200, nc_every=0, run_dir=tmp_path / "run"))
    assert config(tmp_path / "run")["settings"]["probe"] == "converged"
    assert all(summary(tmp_path / "run")["probe_converged"])
    assert [line[:8] for line in result.err.splitlines()] == [f"Task {i}/5" for i in range(1, 6)]


def test_features_wider_than_their_number_give_the_probe_of_their_span():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(60) % 3
    narrow = torch.randn(60, 8, generator=generator).double() + labels[:, None]
    axes = torch.linalg.qr(torch.randn(1500, 8, generator=generator).double()).Q.T
    expected, found = (converged_probe(x, labels) for x in (narrow, narrow @ axes + 3))
    assert found.converged
    torch.testing.assert_close(found.weight, expected.weight @ axes, atol=1e-4, rtol=0)
    logits = (narrow @ axes + 3) @ found.weight.T + found.bias
    torch.testing.assert_close(
        logits, narrow @ expected.weight.T + expected.bias, atol=1e-3, rtol=0
    )
