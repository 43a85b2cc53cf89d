"""--weights loads every tensor of the backbone, or is refused with what is missing."""

import argparse
import json
from functools import cache

import numpy as np
import pytest
import timm
import torch
from helpers import flags, quick, same_tensors
from safetensors.torch import save_file

from nc_extension import InputError
from nc_extension.data.preprocess import Recipe
from nc_extension.nets.bodies import BODIES
from nc_extension.nets.network import build_network, fit_recipe

BACKBONES = ["small-cnn", "timm:test_resnet", "timm:test_vit"]


@cache
def saved(backbone, seed=0, **options):
    """Make a state dict with values that no initialisation gives, BatchNorm's included."""
    if backbone in BODIES:
        source = BODIES[backbone]((1, 8, 8))
    else:
        source = timm.create_model(backbone.removeprefix("timm:"), num_classes=0, **options)
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (1 + torch.rand(value.shape, generator=generator)).to(value.dtype)
        for name, value in source.state_dict().items()
    }


def loaded(backbone, content, file="w.pt", **changes):
    (save_file if file.endswith("safetensors") else torch.save)(content, file)
    settings = quick(backbone=backbone, weights=file, **changes)
    recipe = fit_recipe(Recipe((0.0,), (1.0,), (8, 8)), settings)
    return build_network(settings, recipe, 10).body.state_dict()


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("seed", range(6))
def test_any_wrapping_loads_the_same_tensors(backbone, seed):
    rng, content = np.random.default_rng(seed), saved(backbone)
    content = content | {"classifier.weight": torch.ones(3, 3)}
    for prefix in rng.choice(["module.", "_orig_mod.", "net.", "student.", "0."], seed % 3):
        content = prefixed(prefix, content)
    for key in rng.choice(["model", "state_dict", "teacher", "weights"], seed // 2):
        clutter = {"epoch": 3, "best": np.float64(0.5), "args": argparse.Namespace(lr=0.1)}
        content = clutter | {str(key): content, "optimizer": {"state": {0: {"m": torch.ones(2)}}}}
    file = "w.safetensors" if seed < 2 else "w.pth.tar"
    assert same_tensors(loaded(backbone, content, file), saved(backbone))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_missing_tensor_is_named(backbone):
    *kept, (lost, _) = (item for item in saved(backbone).items() if item[1].ndim)
    with pytest.raises(InputError, match=f"lacks 1 of .*'{lost}'"):
        loaded(backbone, {"model": dict(kept)})


@pytest.mark.parametrize(
    ("backbone", "content", "cause"),
    [
        ("timm:test_resnet", lambda: saved("timm:test_vit"), "'conv1.0.weight'.*It has 'cls_token"),
        ("timm:test_vit", lambda: saved("timm:test_vit", depth=7), "larger network.*'blocks.6"),
        ("timm:test_vit", lambda: saved("timm:test_vit", embed_dim=32), "size mismatch"),
        ("mlp", lambda: saved("small-cnn"), "lacks 4 of"),
        ("timm:test_vit", lambda: {"epoch": 3}, "no named tensors"),
        ("mlp", lambda: BODIES["mlp"]((1, 8, 8)), r"model\.state_dict\(\)"),
        ("mlp", lambda: saved("mlp") | {"1.bias": torch.full([128], torch.nan)}, "NaN.*'1.bias'"),
        ("mlp", lambda: {"q": saved("mlp"), "k": saved("mlp", 1)}, "several networks.*'q.', 'k.'"),
    ],
)
def test_weights_of_something_else_are_refused(backbone, content, cause):
    with pytest.raises(InputError, match=cause):
        loaded(backbone, content())


@pytest.mark.parametrize(
    ("backbone", "key"),
    [
        ("timm:test_vit", "blocks.0.attn.qkv.lora_A"),
        ("timm:test_vit", "blocks.1.attn.gate"),
        ("timm:test_vit", "register_tokens"),
        ("timm:test_vit", "dist_token"),
        ("timm:test_vit", "norm_pre.weight"),
        ("timm:test_vit", "fc_norm.weight"),
        ("timm:test_vit", "prompt_proj.weight"),
        ("timm:test_resnet", "layer5.0.conv1.weight"),
        ("timm:test_resnet", "channel_gain"),
        ("small-cnn", "1.0.lora_B"),
    ],
)
def test_a_tensor_of_the_backbone_that_has_no_place_is_named(backbone, key):
    content = {"model": prefixed("module.", saved(backbone) | {key: torch.ones(4, 64)})}
    with pytest.raises(InputError, match=f"with '{key}', for which"):
        loaded(backbone, content)


@pytest.mark.parametrize(
    ("options", "key"), [({"reg_tokens": 4}, "reg_token"), ({"qk_norm": True}, "attn.q_norm")]
)
def test_what_a_variant_of_the_network_adds_is_named(options, key):
    with pytest.raises(InputError, match=key):
        loaded("timm:test_vit", saved("timm:test_vit", **options))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_heads_and_records_of_training_are_left_out_without_a_word(backbone, capsys):
    state = saved(backbone)
    last = [key for key in state if key.endswith(".bias")][-1]
    spare = {"mine.weight": torch.ones(3, len(state[last])), "temperature": torch.tensor(0.1)}
    spare[last.replace("bias", "position_ids")] = torch.arange(3)
    names = ["mine.bias", "head.weight", "fc.bias", "head_dist.bias", "projector.0.weight"]
    names += ["decoder_embed.bias", "criterion.weight", "optimizer.state.0.exp_avg"]
    names += [last.replace("bias", "attn_mask"), last.replace("bias", "total_ops")]
    spare |= {name: torch.ones(3) for name in names}
    assert same_tensors(loaded(backbone, state | spare), state)
    assert capsys.readouterr().err == ""


def test_the_trained_network_is_taken_over_its_average_and_that_is_said(capsys):
    content = {"model_ema": saved("mlp", 1), "model": prefixed("module.", saved("mlp"))}
    assert same_tensors(loaded("mlp", content), saved("mlp"))
    assert "taking 'model.'" in capsys.readouterr().err


def test_a_vit_still_takes_weights_of_another_image_size():
    source = saved("timm:test_vit")
    state = loaded("timm:test_vit", prefixed("module.", source), image_size=32)
    assert state["pos_embed"].shape[1] == 5
    assert torch.equal(state["norm.weight"], source["norm.weight"])


def test_a_refusal_is_one_line_and_leaves_no_run(cli, tmp_path, caplog):
    torch.save({"model": saved("timm:test_vit")}, "w.pt")
    result = cli("train", *flags(backbone="timm:test_resnet", weights="w.pt"))
    assert (result.status, result.err.count("\n"), caplog.text) == (2, 1, "")
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Mock the hub with a folder that holds one model, whose input is 24 pixels."""
    record = {"input_size": [3, 24, 24], "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.5, 0.5]}
    record |= {"first_conv": "conv1.0", "classifier": "fc"}
    about = {"architecture": "test_resnet", "num_classes": 0, "pretrained_cfg": record}
    (tmp_path / "config.json").write_text(json.dumps(about))
    save_file(saved("timm:test_resnet", 1), tmp_path / "model.safetensors")
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: filename)
    return "timm:hf-hub:lab/net"


def test_a_hubs_model_brings_its_own_input_and_weights(hub):
    settings = quick(backbone=hub)
    recipe = fit_recipe(Recipe((0.0,), (1.0,), (8, 8)), settings)
    assert (recipe.mean, recipe.input_shape) == ((0.1, 0.2, 0.3), (3, 24, 24))
    body = build_network(settings, recipe, 10).body
    assert same_tensors(body.state_dict(), saved("timm:test_resnet", 1))


def test_a_file_of_weights_wins_over_the_hubs(hub):
    assert same_tensors(loaded(hub, saved("timm:test_resnet")), saved("timm:test_resnet"))


@pytest.mark.filterwarnings("ignore:Mapping deprecated")
def test_an_old_alias_gives_the_network_that_it_stands_for():
    def built(name):
        settings = quick(backbone=f"timm:{name}", weights="scratch")
        recipe = fit_recipe(Recipe((0.0,), (1.0,), (8, 8)), settings)
        return recipe, build_network(settings, recipe, 10).state_dict()

    old, new = (
        built("mobilenetv3_large_100_miil"),
        built("mobilenetv3_large_100.miil_in21k_ft_in1k"),
    )
    assert old[0] == new[0] and same_tensors(old[1], new[1])
