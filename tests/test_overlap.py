"""The probe's fits in helper processes, beside the statistics and the next task's training."""

import pickle
import subprocess
import threading

import numpy as np
import pytest
import torch
from helpers import metrics, quick, run, same_run, same_tensors, summary, weights
from pretend import Pretend

from nc_extension.errors import Interrupted, RunError
from nc_extension.hosts.setup import Setup
from nc_extension.methods.er_nc import ErNc
from nc_extension.monitor import overlap
from nc_extension.readouts import helpers, probes
from nc_extension.store.checkpoint import Checkpoint

SHORT = {"n_classes": 6, "n_tasks": 3, "n_iters": 12, "nc_every": 5, "probe": "paper"}


@pytest.fixture(scope="module")
def helper():
    """One process for all of these tests, since its imports take seconds."""
    pool = helpers.Helpers(1)
    yield pool
    pool.close()


class Held:
    """The real helper, whose fits seem to go on until the run waits for them."""

    count = 1

    def __init__(self, pool):
        self.pool, self.n_fits = pool, 0

    def submit(self, *request):
        self.n_fits += 1
        fit = self.pool.submit(*request)
        fit.done = lambda: False
        return fit

    def close(self):
        pass


@pytest.fixture
def with_helper(helper, monkeypatch):
    """Call it, and every later run has a helper on a second core."""

    def switch_on(only_there=True):
        held = Held(helper)
        monkeypatch.setattr(overlap, "WORTHWHILE", 0)
        monkeypatch.setattr(overlap, "available_cores", lambda: 2)
        monkeypatch.setattr(overlap, "Helpers", lambda _count: held)
        if only_there:
            monkeypatch.setattr(probes, "_fitted", lambda *_: pytest.fail("fitted in the run"))
        return held

    return switch_on


def checkpoint_of(folder):
    saved = Checkpoint.load(folder / "checkpoint.safetensors")
    tensors = {(owner, k): v for owner, part in saved.parts.items() for k, v in part.items()}
    return saved.notes, tensors


@pytest.mark.parametrize(
    ("options", "n_fits"),
    [
        ({"corrected_head": True}, 5),
        ({"scenario": "til", "probe": "authors"}, 6),
        ({"scenario": "dil", "checkpoint_every": 0}, 5),
        ({"probe_classes": "all"}, 3),
        ({"n_classes": 3}, 3),  # the first task has one class, and so no probe
    ],
)
def test_every_file_is_the_same_with_a_helper(tmp_path, with_helper, options, n_fits):
    alone = run(tmp_path / "alone", **SHORT | options)
    held = with_helper()
    helped = run(tmp_path / "helped", **SHORT | options)
    assert held.n_fits == n_fits
    assert same_run(alone, helped) and summary(alone) == summary(helped)
    for path in alone.glob("pictures-*.npz"):
        np.testing.assert_equal(dict(np.load(path)), dict(np.load(helped / path.name)))


def test_on_a_device_the_helper_is_given_a_copy_of_the_features(tmp_path, with_helper):
    with Pretend():
        alone = run(tmp_path / "alone", device="cuda", **SHORT)
        with_helper()
        assert same_run(alone, run(tmp_path / "helped", device="cuda", **SHORT))


def test_the_next_task_trains_while_the_probe_is_fitted(with_helper):
    with_helper()
    setup, recorded = Setup.load(quick(**SHORT)), []
    with setup.trainer(setup.network()) as trainer:
        for wait in (False, True, False):
            trainer.begin_task()
            while trainer.steps_left:
                trainer.take_step()
            recorded.append(len(trainer.recorder.results.accuracy["probe"]))
            trainer.end_task(wait=wait)
        recorded.append(len(trainer.recorder.results.accuracy["probe"]))
    assert recorded == [0, 0, 2, 3]


def test_without_a_free_core_training_keeps_its_threads_and_its_bits(
    tmp_path, with_helper, monkeypatch
):
    alone = run(tmp_path / "alone", threads=2, **SHORT)
    with_helper()
    seen, step = set(), ErNc.step

    def noting(method, index):
        seen.add((torch.get_num_threads(), len(summary(tmp_path / "helped")["probe_converged"])))
        return step(method, index)

    monkeypatch.setattr(ErNc, "step", noting)
    helped = run(tmp_path / "helped", threads=2, **SHORT)
    assert seen == {(2, 0), (2, 1), (2, 2)} and same_tensors(weights(alone), weights(helped))
    np.testing.assert_allclose(metrics(helped).value, metrics(alone).value, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("stop", "tasks_kept"), [(RunError("diverged"), 2), (Interrupted(2), 1)])
def test_a_run_that_stops_during_a_fit_resumes_to_the_same_end(
    tmp_path, with_helper, monkeypatch, stop, tasks_kept
):
    def stopped_run(name):
        step, steps = ErNc.step, iter(range(100))

        def stopping(method, index):
            if next(steps) == 2 * SHORT["n_iters"] + 7:
                raise stop
            return step(method, index)

        with monkeypatch.context() as patch, pytest.raises(type(stop)):
            patch.setattr(ErNc, "step", stopping)
            run(tmp_path / name, **SHORT)
        return checkpoint_of(tmp_path / name)

    notes_alone, tensors_alone = stopped_run("alone")
    alone = run(tmp_path / "alone", **SHORT)
    with_helper()
    notes, tensors = stopped_run("helped")
    assert (notes["task"], summary(tmp_path / "helped")["status"]) == (tasks_kept, "failed")
    if tasks_kept == 2:
        assert notes == notes_alone and same_tensors(tensors, tensors_alone)
    assert same_run(alone, run(tmp_path / "helped", **SHORT))


def test_the_run_fits_the_probe_itself_if_its_helpers_die(tmp_path, monkeypatch):
    alone, started = run(tmp_path / "alone", **SHORT), []

    def dying():
        started.append(subprocess.Popen("true", stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return started[-1]

    monkeypatch.setattr(overlap, "WORTHWHILE", 0)
    monkeypatch.setattr(overlap, "available_cores", lambda: 2)
    monkeypatch.setattr(helpers, "_start", dying)
    threads = threading.active_count()
    assert same_run(alone, run(tmp_path / "helped", **SHORT))
    assert started and all(process.returncode is not None for process in started)
    assert threading.active_count() <= threads


def test_a_helper_answers_and_ends_when_its_run_has_gone():
    request = np.eye(4), np.array([3, 3, 7, 7]), probes.OPTIONS["paper"]
    with helpers._start() as process:
        answer, _ = process.communicate(pickle.dumps(request), timeout=120)
    *_, labels, converged = pickle.loads(answer)
    assert (labels.tolist(), converged, process.returncode) == ([3, 7], True, 0)


@pytest.mark.parametrize("reason", ["switch", "one core", "small", "converged"])
def test_no_helper_starts_where_it_would_gain_nothing(tmp_path, with_helper, monkeypatch, reason):
    held = with_helper(only_there=False)
    if reason == "switch":
        monkeypatch.setenv(overlap.SWITCH, "0")
    elif reason == "one core":
        monkeypatch.setattr(overlap, "available_cores", lambda: 1)
    elif reason == "small":
        monkeypatch.setattr(overlap, "WORTHWHILE", 10**6)
    probe = "converged" if reason == "converged" else "paper"
    folder = run(tmp_path / "run", n_classes=2, n_tasks=1, n_iters=1, probe=probe)
    assert held.n_fits == 0 and summary(folder)["probe_converged"]
