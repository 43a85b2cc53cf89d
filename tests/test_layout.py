"""What the import rules can't see: names, and what is passed from folder to folder."""

import ast
import re
from collections import Counter
from copy import copy
from dataclasses import asdict, fields
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest
from helpers import ROOT, config, quick

from nc_extension import InputError
from nc_extension.config import OUR_MODELS, Settings
from nc_extension.config.flags import FLAGS
from nc_extension.config.identity import RunIdentity, identity
from nc_extension.config.models import method_class
from nc_extension.config.options import Role
from nc_extension.report.runs import facts
from nc_extension.store.run_folder import RunFolder

PACKAGE = ROOT / "nc_extension"


def test_each_class_name_has_one_meaning():
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert names["Method"] == 1
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("model", OUR_MODELS)
def test_only_a_methods_file_names_its_class(model):
    name = method_class(model).__name__
    files = {
        path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if name in path.read_text()
    }
    naming = {path.stem for path in files}
    assert model in naming and naming <= set(OUR_MODELS)


def test_no_file_imports_itself_through_others():
    graph = grimp.build_graph("nc_extension", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "nc_extension.config.models" in imports["nc_extension.config.settings"]
    TopologicalSorter(imports).prepare()  # it raises CycleError, which lists the files


def test_only_one_module_speaks_of_earlier_releases():
    words = re.compile(r"(earlier|first|older|that) release|release \d|\b0\.\d\.0\b", re.I)
    folders = {path.parent for path in PACKAGE.rglob("*.py") if words.search(path.read_text())}
    assert folders == {PACKAGE / "store" / "releases"}


def test_the_store_needs_only_an_identity(tmp_path):
    def folder(**values):
        return RunFolder(
            RunIdentity(tmp_path / "run", values, asdict(Settings()), frozenset(["lr"]))
        )

    (first := folder(dataset="absent")).claim({})
    first.release()
    assert config(first.path)["identity"] == {"dataset": "absent"}
    assert config(first.path)["settings"]["lr"] is None
    with pytest.raises(InputError, match=r"other settings \(dataset\)"):
        folder(dataset="other")


def test_the_identity_and_the_reports_groups_follow_from_the_roles():
    hardware = {"data_root": "x", "run_dir": "y", "device": "mps", "threads": 3, "compile": True}
    hardware |= {"fast_kernels": "on", "grad_checkpointing": "on", "checkpoint_every": 1}
    hardware |= {"wandb_project": "z"}
    assert hardware.keys() == {k for k, f in FLAGS.items() if f.metadata["role"] is Role.HARDWARE}
    assert identity(quick(**hardware)) == identity(quick())
    benchmark = "dataset data images set n_classes n_tasks class_order holdout first_task_classes"
    assert " ".join(facts.BENCHMARK) == f"{benchmark} probe probe_classes"
    measuring = "measure nc_every nc_samples track_population track_accuracy save_features"
    assert " ".join(facts.MEASURING) == f"{measuring} corrected_head readouts layers"


def test_every_setting_but_the_hardwares_and_the_preset_makes_another_run():
    Path("file").touch()
    usual, without_effect = Settings(), set()
    for item in fields(Settings):
        changed, value = copy(usual), {"key": 1} if item.name == "method_settings" else "file"
        object.__setattr__(changed, item.name, value)
        if identity(changed) == identity(usual):
            without_effect.add(item.name)
    hardware = "data_root run_dir device threads compile fast_kernels grad_checkpointing"
    assert without_effect == {*hardware.split(), "checkpoint_every", "wandb_project", "preset"}


def test_the_help_lists_each_flag_under_its_role(cli):
    sections = cli("train", "--help").out.split("\n\n")
    for name, item in FLAGS.items():
        (section,) = (text for text in sections if f"\n  --{name} " in text)
        assert section.startswith(item.metadata["role"].value)
