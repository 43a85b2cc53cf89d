"""The real toolboxes on a small subset of CIFAR-100, each run with the monitor and without it.

They are never imitated: without them, these skip. To run them:

- Put the checkouts, at the commits that docs/integrations.md gives, into toolboxes/ or
  $NC_TOOLBOXES, as PyCIL, LAMDA-PILOT and FACIL. test_rivals.py also takes AdaGauss there.
- Install timm 0.6.13, POT, torchmetrics and lightning-utilities into that folder's packages/,
  with `pip install --no-deps --target`.
- Put CIFAR-100, as image folders, into $NC_DATA_ROOT/cifar100.
- For Avalanche, install the extra `avalanche`.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, summary
from pytest import approx

from nc_extension import InputError, load_runs
from nc_extension.errors import one_line
from nc_extension.integrations.toolbox_run import ToolboxRun, folder_for

TOOLBOXES = Path(os.environ.get("NC_TOOLBOXES", ROOT / "toolboxes")).absolute()
CIFAR = Path(os.environ.get("NC_DATA_ROOT", ROOT / "data")).absolute() / "cifar100"
PRINTED = re.compile(r"CNN top1 curve: .*|>>> Test on .*|Top1_Acc_Exp.* = .*|Random stream: .*")


def launch_in(toolbox, method, runs, *settings):
    is_there = find_spec("avalanche") if toolbox == "avalanche" else (TOOLBOXES / toolbox).is_dir()
    if not is_there or not (CIFAR / "train").is_dir():
        pytest.skip(f"needs {toolbox} and CIFAR-100's image folders: see the top of this file")
    script = [sys.executable, ROOT / "tests" / "toolbox_script.py", TOOLBOXES / toolbox, CIFAR]
    environment = os.environ | {"PYTHONPATH": str(TOOLBOXES / "packages")}  # PILOT's old timm
    done = subprocess.run(
        [*script, method, runs, *settings], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return PRINTED.findall(done.stdout), done.stderr


def both(toolbox, method, *settings):
    """Return what the toolbox printed, which measuring must not change, and our run folder."""
    printed, said = launch_in(toolbox, method, "runs", *settings)
    assert len(printed) > 3 and printed == launch_in(toolbox, method, "-", *settings)[0]
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["status"] == "complete"
    return printed, folder, said


def recomputed(folder):
    """Return the final accuracy from the saved features and head, and not from any prediction."""
    saved = np.load(folder / "features.npz")
    scores = saved["test_features"] @ saved["head_weight"].T + saved.get("head_bias", 0)
    assert len(set(scores.argmax(1))) > 1  # a constant prediction would prove nothing
    return 100 * np.mean(scores.argmax(1) == saved["test_labels"])


def curve(printed):
    return [float(value) for value in re.findall(r"\d+\.\d+", printed[-2])]


@pytest.mark.parametrize(
    ("toolbox", "method", "buffer_size"),
    [
        ("PyCIL", "icarl", 30),
        ("PyCIL", "lwf", 0),
        ("PyCIL", "der", 30),
        ("LAMDA-PILOT", "simplecil", 0),
        ("LAMDA-PILOT", "l2p", 0),
    ],
)
def test_pycil_and_pilot(toolbox, method, buffer_size):
    printed, folder, said = both(toolbox, method, '{"batchwise_prompt": false}')  # for L2P
    results, run = summary(folder), load_runs(folder).iloc[0]
    assert results["pooled"]["head"] == approx(curve(printed), abs=0.005)
    assert recomputed(folder) == approx(curve(printed)[-1], abs=0.005)
    assert "Your own evaluation" not in said and "The model" not in said
    assert (run.model, run.seed, run.buffer_size) == (method, 1993, buffer_size)
    assert run.cov_rank_observed == 2 if buffer_size else np.isnan(run.mean_gap)  # three per class
    assert toolbox != "PyCIL" or run["tags.epochs"] == 4  # a constant in the method's file
    assert np.isnan(run.corrected_accuracy) == (method == "der")  # its features grow


def test_prompts_that_are_chosen_for_a_whole_batch():
    printed, folder, said = both("LAMDA-PILOT", "l2p")
    assert summary(folder)["pooled"]["head"] == approx(curve(printed), abs=0.005)
    assert "depends on the other samples" in said and summary(folder)["deep_forgetting"] is None


@pytest.mark.parametrize(("method", "settings"), [("lwf", []), ("icarl", ["--num-exemplars=30"])])
def test_facil(method, settings):
    printed, folder, said = both("FACIL", method, *settings)
    own = [float(re.search(r"TAg acc= *([\d.]+)", line)[1]) for line in printed[:-1]]
    assert [x for row in summary(folder)["accuracy"]["head"] for x in row] == approx(own, abs=0.05)
    if method == "lwf":
        assert recomputed(folder) == approx(np.mean(own[-3:]), abs=0.05)
    else:  # it predicts by the nearest mean of its exemplars
        assert "Your own evaluation" in said and load_runs(folder).cov_rank_observed[0] == 2


def test_avalanches_replay():
    printed, folder, _ = both("avalanche", "Replay")
    own = [100 * float(line.rpartition("=")[2]) for line in printed[:-1]]
    assert [x for row in summary(folder)["accuracy"]["head"] for x in row] == approx(own, abs=0.005)
    assert load_runs(folder).cov_rank_observed[0] > 0


def test_a_method_that_cannot_be_read_is_named_and_trains_on(capsys):
    class Prototypes(torch.nn.Module):
        def forward(self, x):
            return -torch.cdist(x, torch.eye(4))

    data, run = (torch.eye(4), range(4), [0, 0, 1, 1]), ToolboxRun("run", {})
    run.open(Prototypes(), data, data)
    for _ in range(2):
        run.end_task(Prototypes(), ())
    assert capsys.readouterr().err.count("can't measure this run: can't find the model's") == 1
    assert summary(Path("run"))["status"] == "failed"


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize(
    ("error", "where"),
    [
        (MemoryError(), "monitor.recorder.Recorder._log"),
        (KeyError("a bug"), "monitor.recorder.Recorder._log"),
        (OSError("no space"), "store.run_folder.RunFolder.close"),
    ],
)
def test_any_error_in_measuring_spares_the_training(error, where, monkeypatch, capsys):
    def fail(*_):
        raise error

    monkeypatch.setattr(f"nc_extension.{where}", fail)
    data, run = (torch.eye(4), range(4), [0, 0, 1, 1]), ToolboxRun("run", {})
    run.open(model := torch.nn.Sequential(torch.nn.Linear(4, 4)), data, data)
    for _ in range(2):
        run.step(model, ()), run.end_task(model, ())
    assert capsys.readouterr().err.count("can't measure this run") == 1
    if where.endswith("_log"):
        assert summary(Path("run"))["error"] == one_line(error)


@pytest.mark.usefixtures("no_pictures")
def test_a_run_that_cannot_begin_is_marked_as_failed_and_can_be_tried_again(cli):
    class TooLarge(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            raise MemoryError

    model, tensors = torch.nn.Sequential(torch.nn.Linear(4, 4)), (torch.eye(4), torch.arange(4))
    for kind, status in ((TooLarge, "failed"), (torch.utils.data.TensorDataset, "complete")):
        run = ToolboxRun("runs/a", {"seed": 1})
        with run.failing_alone(before_training=True):
            run.open(model, [kind(*tensors)], [kind(*tensors)], name="mine", tags={"a": 1})
        run.end_task(model, ())
        assert load_runs("runs").status.tolist() == [status]
        assert status == "complete" or "out of memory" in cli("report", "runs").err


@pytest.mark.parametrize(("toolbox", "method"), [("PyCIL", "lwf"), ("FACIL", "lwf")])
def test_a_toolbox_trains_on_if_measuring_cannot_begin(toolbox, method, monkeypatch):
    monkeypatch.setenv("MEASURING_FAILS", "1")
    briefly = ["--nepochs=1"] if toolbox == "FACIL" else []
    printed, said = launch_in(toolbox, method, "runs", *briefly)
    (folder,) = Path("runs").iterdir()
    assert len(printed) > 3 and said.count("can't measure this run") == 1
    assert "out of memory" in summary(folder)["error"]


def test_mistakes_are_refused_before_any_training(example_run):
    with pytest.raises(InputError, match="nc_evry is not a setting; did you mean nc_every"):
        ToolboxRun("run", {"nc_evry": 1})
    with pytest.raises(InputError, match="complete run"):
        ToolboxRun(example_run, {})


def test_runs_that_differ_get_other_folders():
    about = {"name": "a/b", "dataset": "x", "seed": 1, "tags": {"lr": 0.1}}
    first = folder_for("runs", about, {})
    assert re.fullmatch(r"a_b-x-seed1-\w{8}", first.name)
    assert first == folder_for("runs", about, {"on_metrics": print, "start_task": 2})
    others = (about | {"tags": {"lr": 0.2}}, {}), (about, {"probe": "paper"})
    assert len({first, *(folder_for("runs", *other) for other in others)}) == 3
