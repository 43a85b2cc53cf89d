import numpy as np
import pytest
import torch
from helpers import quick
from pytest import approx
from torch import nn

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.config.models import method_options
from nc_extension.hosts.mammoth.command import read_command
from nc_extension.hosts.setup import Setup
from nc_extension.methods.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(6, 40), (40, 6), (16, 16), (128, 576)])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_orthogonalising_applies_the_polynomial_to_the_singular_values(shape, scale):
    rng = np.random.default_rng(0)
    u, _, vt = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    values = np.geomspace(1, 1e-4, min(shape))
    values[-2:] = 0
    matrix = torch.tensor(scale * u * values @ vt).float()
    values /= np.linalg.norm(values)
    large = values > 0.006
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert orthogonalised(matrix).numpy() == approx(u * values @ vt, abs=3e-3)
    assert values[large].min() > 0.68
    assert values.max() < 1.21
    assert not orthogonalised(0 * matrix).any()


@pytest.mark.parametrize("fused", [None, True])
def test_muon_steps_as_torchs_muon_and_adamw_do(fused):
    torch.manual_seed(0)
    starts = [torch.randn(8, 4, 3, 3), torch.randn(8), torch.randn(5, 8), torch.randn(1, 3, 8)]
    ours = [nn.Parameter(start.clone()) for start in starts]
    ours[0].data = ours[0].data.contiguous(memory_format=torch.channels_last)
    theirs = [nn.Parameter(start.clone()) for start in (starts[0].flatten(1), *starts[1:])]
    groups = [{"params": [*ours[:2], ours[3]]}, {"params": [ours[2]], "hidden": False}]
    optimizers = [
        Muon(groups, lr=0.1, weight_decay=0.2, fused=fused),
        torch.optim.Muon(theirs[:1], lr=0.1, weight_decay=0.2, ns_steps=4),
        torch.optim.AdamW(theirs[1:], lr=0.01, weight_decay=0.2),
    ]
    for _ in range(5):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    moved = theirs[0] - starts[0].flatten(1) * 0.98**5
    assert (ours[0].flatten(1) - theirs[0]).norm() < 0.03 * moved.norm()  # theirs is in bfloat16
    for own, other in zip(ours[1:], theirs[1:], strict=True):
        torch.testing.assert_close(own, other)


def test_a_run_with_muon_leaves_the_head_to_adamw():
    setup = Setup.load(quick(optimizer="muon", lr=0.02, optim_wd=0))
    method = setup.method(net := setup.network())
    method.begin_task(0)
    hidden, head = net.body[1].weight, net.classifier.weight
    hidden_before, head_before = hidden.detach().clone(), head.detach().clone()
    method.step(0)
    step = 0.02 * orthogonalised(hidden.grad)
    torch.testing.assert_close(hidden.detach(), hidden_before - step, rtol=0, atol=1e-5)
    step = 0.002 * head.grad / (head.grad.abs() + 1e-8)  # Adam's first step is of one size
    torch.testing.assert_close(head.detach(), head_before - step, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("muon", 0.03)),
        ({"recipe": 1}, ("sgd", 0.1)),
        ({"lr": 0.01}, ("muon", 0.01)),
        ({"optimizer": "sgd"}, ("sgd", 0.1)),
        ({"preset": "cifar100-vit"}, ("adamw", 1e-4)),
        ({"preset": "cifar100-vit", "optimizer": "muon"}, ("muon", 0.003)),
        ({"preset": "cub200"}, ("muon", 0.003)),
        ({"preset": "cub200-scratch"}, ("muon", 0.03)),
        ({"preset": "cub200", "optimizer": "sgd"}, ("sgd", 0.03)),
        ({"backbone": "timm:resnet18"}, ("muon", 0.003)),
        ({"backbone": "timm:resnet18", "weights": "scratch"}, ("muon", 0.03)),
        ({"backbone": "timm:resnet18", "recipe": 1, "optimizer": "muon"}, ("muon", 0.003)),
        ({"backbone": "small-cnn", "weights": "trained.safetensors"}, ("muon", 0.003)),
        ({"backbone": "resnet50_pt"}, ("muon", 0.003)),
    ],
)
def test_recipe_2_sets_defaults_that_a_flag_or_a_preset_beats(given, expected):
    found = resolve(**{"model": "er_keep", "recipe": 2} | given)
    assert (found.optimizer, found.lr) == expected


def test_recipe_2_doubles_the_recovery_weight_unless_one_is_given():
    def weight(**given):
        settings = resolve(model="er_keep", **given)
        return method_options("er_keep", settings.method_settings).recovery_weight

    assert (weight(recipe=1), weight(), weight(recipe=2, recovery_weight=3)) == (3, 6, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model er --optimizer muon", "--optimizer muon is for er_nc and er_keep, not er"),
        ("--model er_nc --recipe 2", "--recipe is for er_keep, not er_nc"),
        ("--model er_keep --recipe 3", "invalid choice"),
    ],
)
def test_what_a_model_would_ignore_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        read_command(f"--preset digits {flags}".split(), lambda _: True)
