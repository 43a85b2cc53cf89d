"""What the tests and the docstrings' examples share."""

import gc
import os
from functools import cache

# Before NumPy and torch read it. Idle threads spin, and would slow the other test processes.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from nc_extension.config import resolve
from nc_extension.hosts.builtin import train
from nc_extension.monitor import provenance


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that has been imported


@pytest.fixture(scope="session", autouse=True)
def _provenance_read_once():
    """Versions and commits are the same for each of the tests' many runs."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_versions", "_commit"):
            patch.setattr(provenance, name, cache(getattr(provenance, name)))
        yield


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test stands in an empty folder, and sees no real data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NC_DATA_ROOT", raising=False)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def example_run(tmp_path_factory):
    short = {"n_classes": 4, "n_tasks": 2, "n_iters": 5, "device": "cpu", "threads": 1}
    folder = str(tmp_path_factory.mktemp("example"))
    return train(resolve(preset="digits", corrected_head=True, run_dir=folder, **short)).path


@pytest.fixture(autouse=True)
def _names_for_examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["example_run"] = request.getfixturevalue("example_run")
