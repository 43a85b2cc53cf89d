"""An old command leaves its stored run alone, and names the flags that lead back to it."""

import json
import re
from pathlib import Path

import pytest

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.config.flags import parse_known
from nc_extension.config.identity import identity, run_name
from nc_extension.errors import own_warnings
from nc_extension.hosts.place import locate

KEEP, TIMM = "--preset digits --model er_keep", "--backbone timm:resnet18"
FINETUNE = "--preset cifar100-finetune --model er_keep"
CASES = {
    "--preset digits": "--probe paper",
    f"{KEEP}": "--probe paper --recipe 1",
    f"{KEEP} --probe authors": "--recipe 1",
    f"{KEEP} --recovery_weight 1": "--probe paper --recipe 1",
    f"{KEEP} --lr 0.05": "--probe paper",
    f"{KEEP} --recipe 2": "--probe paper",
    f"{KEEP} --bottleneck_dim 4": "--probe paper",
    f"{KEEP} --optimizer muon": "--probe paper --recipe 1 --lr 0.1",
    f"{KEEP} {TIMM}": "--probe paper --recipe 1",
    f"{KEEP} {TIMM} --recipe 2": "--probe paper --lr 0.03",
    "--preset digits --optimizer muon": "--probe paper --lr 0.1",
    f"{FINETUNE}": "--probe paper --recipe 1",
    f"{FINETUNE} --recipe 2": "--probe paper --optimizer sgd",
    f"{FINETUNE} --recipe 2 --lr 0.01": "--probe paper --optimizer sgd",
}
"""Each command, with the flags that now make it the run that it was in release 0.2.0."""


def settings_of(command):
    given, rest = parse_known(command.split(), "train")
    assert not rest
    return resolve(**given)


def store(command, *, settings=None):
    """Write the config that an earlier release would have written for this run."""
    described = settings_of(command)
    folder = Path("runs", run_name(described))
    folder.mkdir(parents=True)
    content = {"format": 1, "settings": settings or {}, "identity": identity(described)}
    (folder / "config.json").write_text(json.dumps(content | {"data_digest": None}))
    return folder


def located(command, capsys):
    with own_warnings(set()):
        folder = locate(settings_of(command))
    return folder, re.findall(r"add (--.*) \(in Python", capsys.readouterr().err)


@pytest.mark.parametrize(("command", "flags"), CASES.items())
def test_the_flags_that_it_names_lead_to_the_stored_run(capsys, command, flags):
    stored = store(f"{command} {flags}")
    folder, named = located(command, capsys)
    assert (folder != stored, named) == (True, [flags])
    assert located(f"{command} {flags}", capsys) == (stored, [])
    with pytest.raises(InputError, match=f"add {flags} "):
        locate(settings_of(f"{command} --run_dir {stored}"))


@pytest.mark.parametrize("other", ["--n_iters 7", "--recipe 1 --lr 0.3", "--recipe 2 --lr 0.01"])
def test_a_run_of_another_command_is_not_named(capsys, other):
    store(f"{KEEP} --probe paper {other}")
    assert located(KEEP, capsys)[1] == []


def test_a_run_that_chose_the_papers_probe_itself_is_not_named(capsys):
    store("--preset digits --probe paper", settings={"method_settings": None, "model_code": None})
    assert located("--preset digits", capsys)[1] == []
