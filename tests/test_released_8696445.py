"""What commit 8696445 wrote still opens and resumes, and its examples still run."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, quick, run, same_run, summary
from safetensors.torch import load_file
from test_released import assert_holds, contents, values

import nc_extension as nc

RELEASED = Path(__file__).parent / "released" / "8696445"
FINISHED = Path("runs/er_keep-digits-cil-buf18-seed1000-b04c4890")
INTERRUPTED = Path("runs/er_keep-digits-dil-buf18-seed1000-a13620ff")
INTERRUPTED_READOUT = Path("runs/er_nc-digits-cil-buf18-seed1000-0a9e9444")
INTERRUPTED_NARROW = Path("runs/er_keep-digits-cil-buf18-seed1000-ed3758b3")
TYPED = [line.split() for line in (RELEASED / "commands.txt").read_text().splitlines()]
LINES = [[*w, "--probe=paper", *(["--recipe=1"] if "er_keep" in w else [])] for w in TYPED]
COMMANDS = dict(
    zip((FINISHED, INTERRUPTED, INTERRUPTED_READOUT, INTERRUPTED_NARROW), LINES, strict=True)
)


@pytest.fixture
def runs(tmp_path, no_pictures):
    return shutil.copytree(RELEASED / "runs", tmp_path / "runs")


def assert_same_head(found, released):
    """Compare the rows by direction, since another processor's rounding moves the fit a little."""
    rows = [load_file(path)["head.weight"] for path in (found, released)]
    assert torch.cosine_similarity(*rows).min() > 0.999


def test_the_finished_run_is_found_predicts_and_is_reported(runs, cli):
    before = contents(runs)
    assert "already complete" in cli(*COMMANDS[FINISHED]).err
    saved, model = np.load(RELEASED / "predictions.npz"), nc.load_model(FINISHED)
    features = model.features(saved["images"])
    np.testing.assert_allclose(features, saved["features"], atol=1e-5)
    np.testing.assert_array_equal(model.predict(saved["images"]), saved["labels"])
    probabilities = nc.load_corrected_head(FINISHED).probabilities(features)
    np.testing.assert_allclose(probabilities, saved["probabilities"], atol=1e-3)
    final = values(FINISHED / "metrics.csv")[60, "head_accuracy", None]
    assert nc.analyze(FINISHED / "features.npz")["head_accuracy", None] == pytest.approx(final)
    assert contents(runs) == before

    assert cli(*COMMANDS[FINISHED], "--seed", 1).status == 0
    result = cli("report", "runs")
    assert (result.status, "earlier release, which" in result.out) == (0, False)
    assert "1 1000" in (runs / "report" / "summary.csv").read_text()  # one group of two seeds


def test_the_same_command_begins_as_the_stored_run_did(cli):
    """Mostly early steps are compared, since another processor's rounding grows in training."""
    assert cli(*COMMANDS[FINISHED]).status == 0
    stored = values(RELEASED / FINISHED / "metrics.csv")
    early = {key: value for key, value in stored.items() if key[0] in (10, 30)}
    early[60, "head_accuracy", None] = stored[60, "head_accuracy", None]
    assert_holds(values(FINISHED / "metrics.csv"), early)


def test_the_same_command_gives_what_the_releases_code_gives_on_this_machine(cli, tmp_path):
    release = tmp_path / "release"
    archive = ["git", "-C", ROOT, "archive", "8696445", "nc_extension", "-o", f"{release}.tar"]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip("needs the repository's history, back to commit 8696445")
    shutil.unpack_archive(f"{release}.tar", release)
    subprocess.run([sys.executable, "-m", "nc_extension", *TYPED[0]], cwd=release, check=True)

    assert cli(*COMMANDS[FINISHED]).status == 0
    assert_holds(values(FINISHED / "metrics.csv"), values(release / FINISHED / "metrics.csv"))
    head = FINISHED / "corrected_head.safetensors"
    assert_same_head(head, release / head)


@pytest.mark.parametrize(
    "folder", [INTERRUPTED, INTERRUPTED_READOUT], ids=["er_keep", "corrected_head"]
)
def test_an_interrupted_run_resumes_to_the_releases_results(runs, cli, folder):
    result = cli(*COMMANDS[folder])
    assert (result.status, "from step 32" in result.err) == (0, True)
    resumed = RELEASED / "resumed" / folder.name
    assert_holds(values(folder / "metrics.csv"), values(resumed.with_suffix(".csv")))
    assert_same_head(folder / "corrected_head.safetensors", resumed.with_suffix(".safetensors"))


def test_an_ablated_run_with_narrow_features_resumes(runs, cli):
    result = cli(*COMMANDS[INTERRUPTED_NARROW])
    assert (result.status, "from step 32" in result.err) == (0, True)
    assert summary(INTERRUPTED_NARROW)["status"] == "complete"
    images = np.load(RELEASED / "predictions.npz")["images"]
    assert nc.load_model(INTERRUPTED_NARROW).features(images).shape == (40, 2)


def test_its_examples_run_unchanged(no_pictures):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (RELEASED / "api.md").read_text(), re.S):
        exec(example, names)
    assert summary(Path("saved/mine"))["status"] == names["run"].summary["status"] == "complete"
    assert names["run"].settings.corrected_head


def test_renamed_attributes_and_keywords_keep_their_released_spelling(example_run):
    from nc_extension.store.folder import RunFolder

    from nc_extension.monitor.subject import Subject
    from nc_extension.readouts.scoring import Scored
    from nc_extension.store.stored import Damaged

    net, batches = torch.nn.Sequential(torch.nn.Linear(2, 2)), [(torch.eye(2), torch.zeros(2))]
    subject = Subject(net, "0", torch.clone, rule=torch.neg)
    assert torch.equal(subject.read(batches, by_rule=True).logits, -torch.eye(2))
    subject.rule = None
    assert subject.own_classifier is None
    assert Scored({}, rules={"head": net}).rules == {"head": net}
    assert str(Damaged(Path("file"), "is empty", mend="delete it")) == "file is empty; delete it"

    folder = RunFolder(quick(run_dir="copy"))
    folder.path.mkdir()
    folder.save_rules(rules={"corrected": nc.load_corrected_head(example_run)})
    assert_same_head(*(path / "corrected_head.safetensors" for path in (folder.path, example_run)))


@pytest.mark.parametrize("model", ["er_nc", "er_keep"])
def test_the_released_trainer_and_learners_give_the_current_run(tmp_path, model):
    from nc_extension.train.setup import Setup
    from nc_extension.train.trainer import LEARNERS, Trainer

    options = {"model": model, "n_tasks": 2, "n_iters": 4, "measure": False}
    setup = Setup.load(quick(run_dir=str(tmp_path / "old"), checkpoint_every=0, **options))
    with Trainer(setup, setup.network()) as active:  # interrupted after a step
        active.begin_task()
        active.take_step()
    with Trainer(setup, setup.network()) as active:
        for _ in range(2):
            active.begin_task()
            while active.steps_left:
                active.take_step()
            active.end_task()
    assert same_run(tmp_path / "old", run(tmp_path / "new", **options))

    learner = LEARNERS[model](setup.network(), setup.preprocess, setup.stream, setup.settings)
    for task in range(2):
        learner.begin_task(task)
        while learner.steps_done < learner.steps_per_task:
            learner.step()
    assert torch.equal(learner.losses, active.learner.losses)


def test_the_released_class_statistics_still_fit_a_head():
    from nc_extension.readouts.memory import Drift, Memory
    from nc_extension.train.shapes import ShapedMemory

    from nc_extension.measure.samples import Samples
    from nc_extension.readouts.corrected import fit_head, fit_to_stand_ins

    torch.manual_seed(0)
    labels = torch.arange(80) % 4
    old = 5 * torch.eye(4)[labels] + 0.3 * torch.randn(80, 4)
    before, now = (Samples(x, labels, labels // 2) for x in (old, old + 9))
    drift, rng = Drift.fit(old, old + 9, labels < 2), torch.Generator()
    plain, shaped = (
        kind.of(before[labels < 2]).carried(drift).joined(kind.of(now[labels >= 2]))
        for kind in (Memory, ShapedMemory)
    )
    current = now[labels >= 2]
    for head in (
        fit_head(plain, current, rng, multi_head=False),
        fit_to_stand_ins(shaped.rest, shaped.stand_ins(current, rng), multi_head=False),
    ):
        assert torch.equal(head.predict(now.features), labels)
