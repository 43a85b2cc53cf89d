"""Whole jobs on a pretend device. None of this is a run on a GPU."""

import multiprocessing
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import MAIN, ROOT, blobs, config, flags, metrics, quick, run, same_run, use_classifier
from pretend import DeviceError, Pretend, is_on_device
from torch import nn

import nc_extension as nc
from nc_extension.hosts.setup import Setup
from nc_extension.methods.er_nc import ErNc
from nc_extension.metrics import snr as snr_of
from nc_extension.monitor.task_end import TaskEnd

SHORT = {"n_classes": 4, "n_tasks": 2, "n_iters": 6, "nc_every": 4, "fast_kernels": "off"}
EVERYTHING = SHORT | {
    "readouts": "knn,probe_all",
    "corrected_head": True,
    "layers": "auto",
    "track_population": True,
    "save_features": "final",
    "bottleneck_dim": 8,
}


@pytest.fixture(autouse=True)
def _quicker(monkeypatch):
    monkeypatch.setattr("nc_extension.store.board.Board.pictures", lambda *_: None)
    monkeypatch.setattr("nc_extension.store.board.Board.diagnose", lambda *_: None)
    monkeypatch.setattr("nc_extension.classifiers.fitting.ITERATIONS", 3)
    monkeypatch.setattr("nc_extension.classifiers.sampling.TOTAL_DRAWS", 0)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.exp()[1:].numpy(),
        lambda x: np.asarray(x),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.arange(3)[x > 0],
        lambda x: x.index_select(0, torch.arange(2)),
        lambda x: x.__setitem__(torch.arange(2), torch.ones(2)),
        lambda x: nn.Linear(3, 1)(x),
        lambda x: nn.Linear(3, 1).cuda()(x.cpu()),
        lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_it_raises_where_cuda_would(fault):
    with Pretend(), pytest.raises(DeviceError):
        fault(torch.ones(3, device="cuda"))


def test_it_refuses_a_forked_worker_and_float64_on_mps():
    with Pretend():
        worker = multiprocessing.get_context("fork").Process(target=torch.ones(1).cuda().neg)
        worker.start()
        worker.join()
    assert worker.exitcode == 1
    with Pretend("mps"), pytest.raises(DeviceError, match="float64"):
        torch.ones(3).to("mps").double()


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda x: (x * torch.tensor(2.0)).sum().sqrt(), 0),
        (lambda x: x[torch.arange(2).to("cuda", non_blocking=True)], 0),
        (lambda x: [float(value) for value in x], 3),
        (lambda x: x[x > 0], 1),
        (lambda x: x[torch.arange(2)], 1),
        (lambda x: x.unique().cpu().cuda(), 3),
    ],
)
def test_it_counts_the_waits(call, waits):
    with Pretend() as device:
        call(torch.ones(3, device="cuda"))
    assert len(device.waits) == waits


def test_it_finds_a_fault_planted_in_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("nc_extension.measure.collapse.send", lambda tensor, _device: tensor)
    with Pretend(), pytest.raises(DeviceError, match="two devices"):
        run(tmp_path / "run", device="cuda", **SHORT)


@pytest.fixture
def homes(monkeypatch):
    """For each task's end, whether its features were on the device."""
    found, measure = [], TaskEnd.measure

    def noting(end, *rest, **options):
        found.append(is_on_device(end.snapshot.train.features))
        return measure(end, *rest, **options)

    monkeypatch.setattr(TaskEnd, "measure", noting)
    return found


def assert_alike(a, b):
    """A device takes its batches and sums in other sizes, so the last bits may differ."""
    a, b = metrics(a), metrics(b)
    assert a.drop(columns="value").equals(b.drop(columns="value"))
    np.testing.assert_allclose(a.value, b.value, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("scenario", "probe", "kind", "free", "stays"),
    [
        ("cil", "converged", "cuda", 2**34, True),
        ("til", "paper", "cuda", 2**34, True),
        ("dil", "paper", "cuda", 1000, False),
        ("cil", "paper", "mps", 2**34, False),
    ],
)
def test_a_run_gives_the_cpus_numbers(tmp_path, homes, scenario, probe, kind, free, stays):
    options = EVERYTHING | {"scenario": scenario, "probe": probe}
    if probe == "converged":  # each of its many small calls is slow here
        options |= {"layers": None, "readouts": "knn"}
    images, tasks = torch.arange(256).byte().view(4, 8, 8, 1), torch.tensor([0, 0, 1, 1])
    with Pretend(kind, free):
        there = run(tmp_path / "there", device=kind, **options)
        predicted = nc.load_model(there, kind).predict_corrected(images.to(kind), tasks.to(kind))
    assert config(there)["device"].startswith(kind)
    assert homes == [stays, stays]
    here = run(tmp_path / "here", **options)
    assert_alike(there, here)
    assert torch.equal(predicted, nc.load_model(here).predict_corrected(images, tasks))


def test_resuming(tmp_path, monkeypatch):
    options = SHORT | {"device": "cuda", "corrected_head": True, "optimizer": "adam", "lr": 0.01}
    step, steps = ErNc.step, iter(range(100))

    def stopping(method, index):
        if next(steps) == 9:
            raise KeyboardInterrupt
        return step(method, index)

    with Pretend():
        whole = run(tmp_path / "whole", **options)
        monkeypatch.setattr(ErNc, "step", stopping)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path / "broken", checkpoint_every=0, **options)
        assert same_run(whole, run(tmp_path / "broken", **options))
    assert next(steps) == 12 + 1


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(12, 6), nn.ModuleList(nn.Linear(6, 3) for _ in range(2))

    def forward(self, inputs):
        features = self.body(inputs)
        return [head(features) for head in self.heads]


@pytest.mark.parametrize(("scenario", "data_on"), [("cil", "cpu"), ("til", "cuda")])
def test_attach(tmp_path, homes, scenario, data_on):
    arrays = blobs(n_tasks=2)

    def measured(device, data_on):
        torch.manual_seed(0)
        train, test = (
            (torch.tensor(x).float().to(data_on), *(torch.tensor(v).to(data_on) for v in rest))
            for x, *rest in (
                [arrays[f"{split}_{part}"] for part in ("features", "labels", "tasks")]
                for split in ("train", "test")
            )
        )
        options = {"scenario": scenario, "nc_every": 1, "corrected_head": True, "layers": "body"}
        model = TwoHeads().to(device)
        with nc.attach(model, "heads", train, test, tmp_path / device, **options) as monitor:
            for buffer in ((), train[0][:90:10].to(device)):
                monitor.step(buffer)
                monitor.step(buffer)
                monitor.end_task(buffer)
        return tmp_path / device

    with Pretend():
        there = measured("cuda", data_on)
    assert homes == [True, True]
    assert_alike(there, measured("cpu", "cpu"))


def test_analyze_and_the_functions_take_the_devices_tensors():
    arrays = {k: v for k, v in blobs(n_tasks=2).items() if k != "scenario"}
    with Pretend():
        there = {key: torch.tensor(value, device="cuda") for key, value in arrays.items()}
        values = nc.analyze(**there)
        snr = snr_of(there["train_features"], there["train_labels"])
    assert values == pytest.approx(nc.analyze(**arrays), nan_ok=True)
    assert snr == snr_of(arrays["train_features"], arrays["train_labels"])


def waits_in_the_last_task(folder, **changes):
    """Count the waits in a step, in the statistics during training, and at the task's end."""
    changes["probe"] = "paper"  # the converged one waits in each of its iterations
    settings = quick(device="cuda", run_dir=str(folder), track_population=True, **changes)
    with Pretend() as device:
        setup = Setup.load(settings)
        with setup.trainer(setup.network()) as trainer:
            record, counts = trainer.recorder, []
            record.task = settings.n_tasks - 1
            trainer.begin_task()
            stored = trainer.method.buffer.during(record.task)
            for call in (
                trainer.take_step,
                record._in_training,
                lambda: record._at_task_end(stored),
            ):
                device.waits.clear()
                call()
                counts.append(Counter(device.waits))
    return counts


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
def test_waits_do_not_grow_with_classes_tasks_or_batches(tmp_path, monkeypatch, scenario):
    monkeypatch.setattr("nc_extension.readouts.clustering.ROUNDS", 2)  # each round waits
    small = waits_in_the_last_task(tmp_path / "a", scenario=scenario, n_classes=4, n_tasks=2)
    monkeypatch.setattr("nc_extension.monitor.subject.Subject.batch_size", lambda *_: 100)
    step, often, at_end = waits_in_the_last_task(tmp_path / "b", scenario=scenario, n_tasks=5)
    assert not step
    assert often == small[1] and often.total() <= 15
    if scenario == "til":  # its readouts are fitted once for each head
        assert at_end.total() <= 25 + 5 * 30
    else:  # each further past task adds a refitted probe, which waits to be fitted and scored
        assert (at_end - small[2]).total() == 3 * 2
        assert not small[2] - at_end and at_end.total() <= 55 + 4 * 2


@pytest.mark.mammoth
@pytest.mark.parametrize(
    ("model", "scenario"), [("er_nc", "cil"), ("der", "til"), ("icarl", "cil"), ("joint", "cil")]
)
def test_under_mammoth(launch, tmp_path, model, scenario):
    options = SHORT | {"model": model, "scenario": scenario, "corrected_head": True}
    for device, script in (("cuda", [ROOT / "tests" / "pretend.py", MAIN]), ("cpu", [MAIN])):
        words = flags(device=device, run_dir=device, **options)
        result = launch(*script, *words, f"--base_path={tmp_path / 'base'}")
        assert result.status == 0, result.out
    assert config(tmp_path / "cuda")["device"] == "cuda:0"
    assert_alike(tmp_path / "cuda", tmp_path / "cpu")


@pytest.mark.parametrize(
    ("kind", "model", "classifier"),
    [("cuda", "frozen", "ranpac"), ("cuda", "er_nc", "gaussian"), ("mps", "frozen", "ridge")],
)
def test_the_closed_form_classifiers_give_the_cpus_numbers(
    tmp_path, monkeypatch, kind, model, classifier
):
    use_classifier(monkeypatch, "ranpac", lambda: nc.RandomProjectionClassifier(n_random=40))
    options = SHORT | {"model": model, "classifier": classifier, "scenario": "til"}
    options |= {"readouts": "ncm,ridge,ranpac,gaussian,quadratic"}
    images, tasks = torch.arange(256).byte().view(4, 8, 8, 1), torch.tensor([0, 0, 1, 1])
    with Pretend(kind):
        there = run(tmp_path / "there", device=kind, data_root="there's", **options)
        predicted = nc.load_model(there, kind).predict(images.to(kind), tasks.to(kind))
    here = run(tmp_path / "here", **options)
    assert_alike(there, here)
    assert torch.equal(predicted, nc.load_model(here).predict(images, tasks))
