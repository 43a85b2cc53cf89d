"""Starting up avoids slow imports and needless reading. The benchmarks time it."""

import subprocess
import sys

import numpy as np

from nc_extension.config import resolve
from nc_extension.data import catalog
from nc_extension.hosts.builtin import train


def test_attach_loads_no_library_that_only_a_tasks_end_needs():
    code = "import sys; from nc_extension import attach; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "matplotlib", "pandas"} & set(loaded)


FIRST_TASK_END = """
import random, torch
from nc_extension import attach
data = (torch.randn(8, 3), [0, 1] * 4, [0] * 8)
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2))
with attach(model, "1", data, data, "run", scenario="cil") as monitor:
    before = random.getstate()
    monitor.end_task()
    print(random.getstate() == before)
"""


def test_what_the_first_tasks_end_imports_leaves_pythons_random_stream_alone():
    said = subprocess.check_output([sys.executable, "-c", FIRST_TASK_END], text=True)
    assert said.split()[-1] == "True"


FIRST_FIT = """
import random, torch
from nc_extension.readouts.probes import paper_probe
before = random.getstate()
paper_probe(torch.eye(4), torch.tensor([0, 0, 1, 1]))
print(random.getstate() == before)
"""


def test_a_probe_that_is_fitted_directly_leaves_it_alone_too():
    said = subprocess.check_output([sys.executable, "-c", FIRST_FIT], text=True)
    assert said.split()[-1] == "True"


def test_a_finished_run_is_recognised_without_reading_its_features(tmp_path, monkeypatch):
    features, labels = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 4
    path = tmp_path / "features.npz"
    splits = {"train_features": features, "test_features": features + 0.1}
    np.savez(path, train_labels=labels, test_labels=labels, **splits)
    settings = resolve(model="frozen", data_path=str(path), n_tasks=2, device="cpu")
    first = train(settings)
    monkeypatch.delattr(catalog, "read_embeddings")
    again = train(settings)
    assert again.complete and again.path == first.path
