"""Any of Mammoth's models, and a user's own, against the real Mammoth."""

import re
import shutil

import numpy as np
import pytest
from helpers import (
    MAIN,
    ROOT,
    config,
    flags,
    metrics,
    printed,
    same_tensors,
    summary,
    weights,
    write_idx,
)
from pytest import approx

from nc_extension import analyze, load_runs
from nc_extension.report.runs.study import Study

pytestmark = pytest.mark.mammoth
SHORT = {"n_classes": 6, "n_tasks": 3, "n_iters": 12, "nc_every": 5, "batch_size": 16}
DER = {"alpha": 0.3, "beta": 0.5}
LISTS = """
import torch
from models.utils.continual_model import ContinualModel

class Lists(ContinualModel):
    NAME, COMPATIBILITY = "lists", ["class-il"]

    @staticmethod
    def get_parser(parser):
        parser.add_argument("--buffer_size", type=int)
        parser.add_argument("--keeps", default="images")
        return parser

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kept, self.mine = {}, torch.nn.Linear(128, self.N_CLASSES)

    def get_parameters(self):
        return self.parameters()

    def forward(self, x):
        return self.mine(self.net(x, returnt="features"))

    def observe(self, inputs, labels, not_aug_inputs):
        assert self.args.keeps != "trouble", "not today"
        if self.args.keeps != "nothing":
            images = not_aug_inputs if self.args.keeps == "images" else 1 - not_aug_inputs
            self.kept.setdefault(self.current_task, [image.clone() for image in images[:3]])
        self.opt.zero_grad()
        (loss := self.loss(self(inputs), labels)).backward()
        self.opt.step()
        return loss.item()
"""
HOLDER = """
from types import SimpleNamespace
import torch
from models.utils.continual_model import ContinualModel

class Holder(ContinualModel):
    NAME, COMPATIBILITY = "holder", ["class-il"]

    def __init__(self, net, *arguments):
        own = {name: getattr(net, name) for name in ("to", "train", "eval", "parameters")}
        super().__init__(SimpleNamespace(inner=net, training=True, **own), *arguments)

    def begin_task(self, dataset):
        self.net.inner.classifier = torch.nn.Linear(128, self.n_seen_classes)
        self.opt = self.get_optimizer()

    def forward(self, x):
        return self.net.inner(x)

    def observe(self, inputs, labels, not_aug_inputs):
        self.opt.zero_grad()
        (loss := self.loss(self(inputs), labels)).backward()
        self.opt.step()
        return loss.item()
"""
MORE = """
import os

import torch
from torch.nn.functional import cross_entropy

from models import er
from utils.buffer import Buffer

GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")

class Shelf:
    def __init__(self):
        self.items, self.num_seen_examples = [], 0

    def add_data(self, examples, labels):
        self.items += zip(examples, labels)
        self.num_seen_examples += len(examples)

class More(er.Er):
    # It keeps three images of each task in its buffer, and two more where --keeps says.
    NAME = "more"

    @staticmethod
    def get_parser(parser):
        parser.add_argument("--keeps")
        return er.Er.get_parser(parser)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        print("GPUs at import:", repr(GPUS))
        self.other = Buffer(10) if self.args.keeps == "buffer" else Shelf()
        self.count, self.blurred = torch.tensor(0), torch.rand(4, 1, 8, 8)

    def observe(self, inputs, labels, not_aug_inputs):
        if self.task_iteration == 0 and self.args.keeps != "nothing":
            self.buffer.add_data(not_aug_inputs[:3], labels[:3])
            self.other.add_data(not_aug_inputs[3:5], labels[3:5])
        self.opt.zero_grad()
        (loss := cross_entropy(self.net(inputs), labels)).backward()
        self.opt.step()
        return loss.item()
"""
UNASKED = """
import torch
from torch.nn.functional import cross_entropy

from models import sgd

class Unasked(sgd.Sgd):
    # It takes no --buffer_size, and replays two images of each task beside a copy of its weights.
    NAME = "unasked"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kept = []
        self.anchor = {name: p.detach().clone() for name, p in self.net.named_parameters()}

    def observe(self, inputs, labels, not_aug_inputs):
        if self.task_iteration == 0:
            self.kept.append((not_aug_inputs[:2], labels[:2]))
        for images, own in self.kept[:-1]:
            inputs, labels = torch.cat([inputs, self.transform(images)]), torch.cat([labels, own])
        self.opt.zero_grad()
        (loss := cross_entropy(self.net(inputs), labels)).backward()
        self.opt.step()
        return loss.item()
"""
TEMPERED = """
from models import sgd

class Tempered(sgd.Sgd):
    # Its predictions depend on an optional flag.
    NAME = "tempered"

    @staticmethod
    def get_parser(parser):
        parser.add_argument("--temperature", type=float, default=1.0)
        parser.add_argument("--mode", default="a")
        parser.add_argument("--untouched", default="a")
        return parser

    def forward(self, x):
        return self.net(x) / self.args.temperature
"""
COUNTING = """
from models import er

class Counting(er.Er):
    # It prints the size of each batch, and how many distinct images the batch and the task had.
    NAME = "counting"

    def begin_task(self, dataset):
        self.seen = set()

    def observe(self, inputs, labels, not_aug_inputs):
        images = {image.numpy().tobytes() for image in not_aug_inputs}
        self.seen |= images
        print("Batch:", len(inputs), len(labels), len(images))
        return super().observe(inputs, labels, not_aug_inputs)

    def end_task(self, dataset):
        once = sum(len(batch[0]) for batch in dataset.train_loader)
        print("Task:", len(self.seen), once, len(dataset.train_loader.dataset))
"""
BY_HAND = """
import torch
from torch.nn import functional as F

from models import der

class ByHand(der.Der):
    # It is DER, with a loss that counts each sample's own logits itself.
    NAME = "by_hand"

    def observe(self, inputs, labels, not_aug_inputs):
        self.opt.zero_grad()
        outputs = self.net(inputs)
        loss = self.loss(outputs, labels)
        if not self.buffer.is_empty():
            images, old = self.buffer.get_data(len(inputs), self.transform, device=self.device)
            new, counts = self.net(images), (old > -1000).sum(1)
            squared = (((new - old) ** 2).sum(1) / counts).mean()
            loss = loss + self.args.alpha * squared
            self.compare(new, old, counts, squared)
        loss.backward()
        self.opt.step()
        self.buffer.add_data(examples=not_aug_inputs, logits=outputs.data)
        return loss.item()

    def compare(self, new, old, counts, squared):
        seen, errors = self.n_seen_classes, (new - old).pow(2)
        for name, found, wanted in [
            ("module", torch.nn.MSELoss()(new, old), squared),
            ("unreduced", F.mse_loss(new, old, reduction="none").mean(), squared),
            ("written out", torch.mean(errors), squared),
            ("by row", errors.mean(dim=1).mean(), squared),
            ("seen classes", F.mse_loss(new[:, :seen], old[:, :seen]), squared),
            ("absolute", F.l1_loss(new, old), ((new - old).abs().sum(1) / counts).mean()),
            ("sum", F.mse_loss(new, old, reduction="sum"), errors.sum()),
            ("by column", errors.mean(0).sum(), errors.sum() / len(errors)),
            ("no logits", (errors + 1).mean(), errors.sum() / errors.numel() + 1),
        ]:
            assert torch.allclose(found, wanted), name
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A copy of Mammoth with some users' models in it."""
    copy = tmp_path_factory.mktemp("own") / "mammoth"
    shutil.copytree(ROOT / "mammoth", copy, ignore=shutil.ignore_patterns(".git", "docs", "data"))
    source = (copy / "models" / "er.py").read_text()
    renamed = source.replace("'er'", "'mine'").replace("self.buffer", "self.store")
    assert "'mine'" in renamed
    (copy / "models" / "mine.py").write_text(renamed)
    icarl = (copy / "models" / "icarl.py").read_text()
    (copy / "models" / "my_icarl.py").write_text(icarl.replace("'icarl'", "'my_icarl'"))
    sources = {"lists": LISTS, "holder": HOLDER, "more": MORE, "unasked": UNASKED}
    sources |= {"tempered": TEMPERED, "counting": COUNTING, "by_hand": BY_HAND}
    for name, text in sources.items():
        (copy / "models" / f"{name}.py").write_text(text)
    shutil.copy(ROOT / "examples" / "er_weighted.py", copy / "models")
    return copy


@pytest.fixture
def start(launch, tmp_path):
    def call(run_dir, main=MAIN, status=0, **options):
        words = flags(run_dir=run_dir, base_path=tmp_path / "base", **SHORT | options)
        result = launch(main, *words)
        assert result.status == status, result.out
        assert "Traceback" not in result.out
        return result.out

    return call


def n_stored(folder):
    saved = np.load(folder / "features.npz")
    return saved["observed"][saved["train_tasks"] < 2].sum()


def final(folder):
    rows = metrics(folder)
    rows = rows[(rows.step == rows.step.max()) & rows.task.isna()]
    return dict(zip(rows.metric, rows.value, strict=True))


@pytest.mark.parametrize("scenario", ["cil", "til"])
def test_a_renamed_er_gives_ers_numbers(start, own, tmp_path, scenario):
    options = {"scenario": scenario, "backbone": "small-cnn", "augment": True}
    start("er", model="er", **options)
    start("mine", own / "main.py", model="mine", **options)
    assert (tmp_path / "er/metrics.csv").read_bytes() == (
        tmp_path / "mine/metrics.csv"
    ).read_bytes()


@pytest.mark.parametrize(
    ("model", "options", "has_nc3"),
    [
        ("er_ace", {}, True),
        ("lucir", {"fitting_epochs": 1}, True),
        ("rpc", {}, False),
        ("xder", DER | {"n_iters": 4}, True),
        ("gss", {"n_iters": 3}, True),
        ("hal", {}, True),
        ("mer", {"beta": 0.5, "gamma": 1}, True),
        ("icarl_lider", {"alpha_lip_lambda": 0.01, "backbone": "small-cnn", "augment": True}, True),
        ("lwf", {"scenario": "til"}, True),
        ("derpp", DER | {"scenario": "til"}, True),
    ],
)
def test_models_are_measured_and_not_disturbed(start, tmp_path, model, options, has_nc3):
    output = start("on", model=model, **options)
    start("off", model=model, measure=False, **options)
    assert same_tensors(weights(tmp_path / "on"), weights(tmp_path / "off"))
    on = tmp_path / "on"
    assert summary(on)["accuracy"]["head"] == printed(output, options.get("scenario", "cil"))
    assert final(on)["nc1_ratio"] > 0
    assert np.isnan(final(on)["nc3_cos"]) != has_nc3
    assert ("Leaving out NC3" in output) != has_nc3
    assert (final(on)["mean_gap"] > 0) == (model != "lwf")


def test_a_model_with_no_buffer_observes_the_current_task(start, tmp_path):
    output = start("run", model="sgd", buffer_percent=5, save_features="final")
    assert "takes no buffer" in output
    saved = np.load(tmp_path / "run" / "features.npz")
    assert (saved["observed"] == (saved["train_tasks"] == 2)).all()
    assert config(tmp_path / "run")["settings"]["buffer_size"] == 0


@pytest.mark.parametrize("model", ["sgd", "lwf_mc", "derpp"])
def test_til_leaves_the_heads_of_future_tasks_alone(start, tmp_path, model):
    options = DER if model == "derpp" else {}
    start("run", model=model, scenario="til", optim_wd=0, save_features="all", **options)
    first, second = (np.load(tmp_path / f"run/features-task{t}.npz")["head_weight"] for t in (0, 1))
    changed = (first != second).any(1).tolist()
    assert changed == [model == "derpp"] * 2 + [True] * 2 + [False] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 60, "n_iters": None, "n_epochs": 2},
        {"batch_size": 240, "n_iters": 3, "scenario": "til"},
        {"batch_size": 13, "n_iters": None, "n_epochs": 2, "dataset": "seq-mnist"},
    ],
)
def test_every_step_has_a_full_batch(start, own, tmp_path, options):
    if "dataset" in options:
        for reader in ("MNIST", "MyMNIST"):
            write_idx(tmp_path / "base" / "MNIST" / reader / "raw", n=200)
        options = options | {"n_classes": None, "n_tasks": None, "num_workers": 0}
    output = start("run", own / "main.py", model="counting", measure=False, **options)
    size = options["batch_size"]
    assert set(re.findall("Batch: (.*)", output)) == {f"{size} {size} {size}"}
    tasks = re.findall(r"Task: (\d+) (\d+) (\d+)", output)
    assert tasks and all(seen == once == held for seen, once, held in tasks)
    assert any(int(held) % size for _, _, held in tasks)


def test_in_til_a_regression_on_logits_averages_over_the_own_tasks(start, own, tmp_path):
    options = {"scenario": "til", "n_classes": 8, "first_task_classes": 4, "measure": False}
    options |= {"alpha": 0.3, "lr": 0.03, "optim_wd": 0}
    start("der", model="der", **options)
    start("by_hand", own / "main.py", model="by_hand", **options)
    found, wanted = weights(tmp_path / "der"), weights(tmp_path / "by_hand")
    for name in wanted:
        assert found[name].numpy() == approx(wanted[name].numpy(), abs=1e-5)


def test_images_in_lists_and_a_head_of_its_own(start, own, tmp_path):
    options = {"model": "lists", "save_features": "final"}
    output = start("run", own / "main.py", **options)
    assert "Features are the input of mine." in output
    assert summary(tmp_path / "run")["accuracy"]["head"] == printed(output, "cil")
    assert n_stored(tmp_path / "run") == 6
    named = {"head_module": "mine", "buffer_attr": "kept"}
    start("named", own / "main.py", **options, **named)
    assert final(tmp_path / "named") == approx(final(tmp_path / "run"), nan_ok=True)


@pytest.mark.parametrize(
    ("keeps", "cause"), [("nothing", "--buffer_attr"), ("others", "unaltered")]
)
def test_a_buffer_that_is_not_found_is_not_empty(start, own, tmp_path, keeps, cause):
    options = {"keeps": keeps, "save_features": "final", "corrected_head": True}
    output = start("run", own / "main.py", model="lists", **options)
    assert output.count("Leaving out the metrics that need the buffer") == 1
    assert cause in summary(tmp_path / "run")["undefined"]["corrected_accuracy"]
    assert cause in analyze(tmp_path / "run" / "features.npz")["mean_gap", None].reason
    assert final(tmp_path / "run")["snr"] > 0


def test_a_net_that_is_no_module_and_a_head_made_for_each_task(start, own, tmp_path):
    """SLCA and RanPAC are built in this way."""
    output = start("run", own / "main.py", model="holder")
    assert "Features are the input of net.inner.classifier." in output
    assert summary(tmp_path / "run")["accuracy"]["head"] == printed(output, "cil")
    assert final(tmp_path / "run")["nc3_cos"] > 0


@pytest.mark.parametrize("keeps", ["buffer", "shelf"])
def test_images_beside_the_buffer_count(start, own, tmp_path, keeps):
    saving = {"model": "more", "keeps": keeps, "savecheck": "task", "checkpoint_path": tmp_path}
    output = start("run", own / "main.py", save_features="final", **saving)
    assert n_stored(tmp_path / "run") == 10
    assert "GPUs at import: ''" in output  # under --device cpu
    start("after", own / "main.py", from_checkpoints=".", **saving)
    assert "aren't saved" in summary(tmp_path / "after")["undefined"]["mean_gap"]


def test_the_whole_dataset_beside_a_buffer_is_not_taken_for_replay(start, own, tmp_path):
    """iCaRL holds every past image, and trains on its exemplars alone."""
    options = {"model": "my_icarl", "buffer_size": 30, "save_features": "final"}
    start("unsure", own / "main.py", **options)
    assert "every past image" in summary(tmp_path / "unsure")["undefined"]["mean_gap"]
    start("named", own / "main.py", buffer_attr="buffer", **options)
    assert 20 < n_stored(tmp_path / "named") <= 30


@pytest.mark.parametrize("options", [{"keeps": "nothing"}, {"buffer_attr": "count"}])
def test_an_unused_buffer_or_a_counter_is_no_empty_buffer(start, own, options):
    assert "Leaving out the metrics that need the buffer" in start(
        "run", own / "main.py", model="more", **options
    )


def test_a_memory_that_no_flag_sizes(start, own, tmp_path):
    main = own / "main.py"
    saving = {"model": "unasked", "savecheck": "task", "checkpoint_path": tmp_path}
    start("run", main, backbone="small-cnn", save_features="final", **saving)
    assert n_stored(tmp_path / "run") == 4  # its copies of the kernels are no images
    start("after", main, backbone="small-cnn", from_checkpoints=".", **saving)
    assert "aren't saved" in summary(tmp_path / "after")["undefined"]["mean_gap"]
    assert "task can't be known" in start("til", main, model="unasked", scenario="til", status=2)


def test_til_is_refused_where_a_loss_bypasses_the_mask(start):
    assert "head doesn't return" in start("run", model="lucir", scenario="til", status=2)


def test_til_does_not_mask_a_head_that_is_not_the_last_step(start, tmp_path):
    start("run", model="rpc", scenario="til", n_iters=1)
    rows = metrics(tmp_path / "run")
    assert rows[rows.metric == "train_loss"].value.max() < 5


def test_a_failure_in_a_models_own_code_names_its_place(start, own):
    output = start("run", own / "main.py", model="lists", keeps="trouble", status=1)
    assert "lists fails at models/lists.py:25 (AssertionError: not today)" in output


@pytest.mark.parametrize(("model", "options"), [("joint", {}), ("gdumb", {"fitting_epochs": 99})])
def test_a_model_that_trains_at_the_very_end(start, tmp_path, model, options):
    start("run", model=model, n_iters=100, nc_every=0, **options)
    found = summary(tmp_path / "run")
    assert np.mean(found["accuracy"]["head"][-1]) > (93 if model == "joint" else 40)
    assert (found["shallow_forgetting"], found["deep_forgetting"]) == (None, None)
    assert "untrained" in found["undefined"]["shallow_forgetting"]
    assert "untrained" in found["undefined"]["forgetting_features"]


@pytest.mark.parametrize("model", ["er", "icarl", "er_nc", "lucir", "sgd"])
def test_checkpoints_give_the_live_runs_numbers(start, tmp_path, model):
    saving = {"model": model, "savecheck": "task", "checkpoint_path": tmp_path / "saved"}
    start("live", **saving)
    start("after", from_checkpoints="saved", **saving)
    live, after = final(tmp_path / "live"), final(tmp_path / "after")
    del live["train_loss"]
    for name in ("anytime_accuracy", "initial_probe_accuracy"):  # no checkpoint shows them
        live[name] = float("nan")
    assert after == approx(live, nan_ok=True)
    assert np.isfinite([after["forgetting_features"], after["forgetting_head"]]).all()
    assert len([*(tmp_path / "saved").iterdir()]) == 3
    wrong = {
        "er": [
            ({"lr": 0.5}, "have lr 0.1, not 0.5"),
            ({"seed": 1}, "another model, dataset or seed"),
            ({"class_order": "natural"}, "points off"),
            ({"scenario": "til"}, "have scenario cil, not til"),
        ],
        "er_nc": [({"buffer_percent": 10}, "have buffer_percent 5")],
    }
    for change, cause in wrong.get(model, ()):
        output = start(next(iter(change)), from_checkpoints="saved", status=2, **saving | change)
        assert cause in output


def test_two_seeds_measured_from_checkpoints_are_two_seeds(start, tmp_path):
    for seed in (1, 2):
        saving = {"model": "er", "seed": seed, "checkpoint_path": tmp_path / "saved"}
        start(f"live/{seed}", savecheck="task", measure=False, **saving)
        start(None, from_checkpoints="saved", **saving)
    (group,) = Study.load(tmp_path / "runs").groups
    assert [trial.seed for trial in group.trials] == [1, 2]
    assert group["model_code"] == config(tmp_path / "live/1")["identity"]["model_code"]


def test_checkpoints_of_unseeded_runs_without_the_extension(launch, tmp_path):
    for reader in ("MNIST", "MyMNIST"):
        write_idx(tmp_path / "MNIST" / reader / "raw", n=200)
    shared = ["--dataset=seq-mnist", "--lr=0.1", "--num_workers=0", f"--base_path={tmp_path}"]
    saving = ["--savecheck=task", f"--checkpoint_path={tmp_path / 'saved'}"]
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "der_0.pt").write_text("truncated")
    for model, scenario, own in (("joint", "cil", []), ("er_ace", "til", ["--buffer_size=30"])):
        words = [MAIN, f"--model={model}", *shared, *own]
        plain = launch(*words, *saving)
        after = launch(
            *words, "--from_checkpoints=saved", f"--scenario={scenario}", f"--run_dir={model}"
        )
        assert (plain.status, after.status) == (0, 0), plain.out + after.out
        assert summary(tmp_path / model)["accuracy"]["head"] == printed(plain.out, scenario)
    assert "untrained" in summary(tmp_path / "joint")["undefined"]["shallow_forgetting"]
    assert "a CIL run that is scored" in after.out
    assert final(tmp_path / "er_ace")["mean_gap"] > 0


def test_the_example_method_beside_the_baselines(cli, own, tmp_path):
    grid = ["--grid", "model=er_weighted,er,der,sgd"]
    host = ["--host", "mammoth", "--mammoth", own]
    result = cli("sweep", "--out", "out", *host, *flags(**SHORT), *grid)
    assert result.status == 0, result.err
    runs = load_runs("out").set_index("model")
    assert runs.buffer_percent.fillna(0).to_dict() == {
        "er_weighted": 5,
        "er": 5,
        "der": 5,
        "sgd": 0,
    }
    assert runs.mean_gap["er_weighted"] > 0
    assert "er_weighted" in cli("report", "out").out


def test_checkpoints_bring_the_optional_flags_that_they_were_trained_with(start, own, tmp_path):
    saving = {"model": "tempered", "main": own / "main.py", "checkpoint_path": tmp_path / "saved"}
    start("live", **saving, savecheck="task", temperature=-1, mode="b")
    start("after", **saving, from_checkpoints="saved")
    assert summary(tmp_path / "after")["accuracy"] == summary(tmp_path / "live")["accuracy"]
    recorded = config(tmp_path / "after")["settings"]["mammoth_flags"]
    assert recorded[:-1] == ["--mode=b", "--temperature=-1.0"]


@pytest.mark.parametrize(("model", "count"), [("agem", 1), ("er", 0), ("icarl", 0)])
def test_a_buffer_that_stays_far_from_full_is_named(cli, start, no_pictures, model, count):
    output = start("out/run", model=model, buffer_size=150, buffer_percent=None)
    assert output.count("far from full: it holds 16 samples of past tasks") == count
    assert output.count("far from full") == count
    assert cli("report", "out").out.count("far from full: it holds 32 samples") == count
