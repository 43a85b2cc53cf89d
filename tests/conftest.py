import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from nc_extension.cli import main


def pytest_runtest_setup(item):
    if (
        item.get_closest_marker("mammoth")
        and not (ROOT / "mammoth/datasets/nc_register.py").exists()
    ):
        pytest.skip("needs Mammoth: git submodule update --init --checkout, then ./run.sh setup")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes most of a short run's time."""
    monkeypatch.setattr("nc_extension.store.board.Board.pictures", lambda *_: None)
    monkeypatch.setattr("nc_extension.store.board.Board.diagnose", lambda *_: None)
    monkeypatch.setattr("nc_extension.report.build.plan_figures", lambda *_: [])


@dataclass
class Result:
    status: int
    out: str
    err: str = ""


@pytest.fixture
def cli(capsys):
    """`nc-extension`, in this process."""

    def call(*argv):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        capsys.readouterr()
        try:
            main([str(word) for word in argv])
            status = 0
        except SystemExit as stop:
            status = stop.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return Result(status, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def _launcher():
    command = [sys.executable, str(ROOT / "tests" / "launcher.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield server


@pytest.fixture
def launch(_launcher, tmp_path):
    """A script or module in a process of its own. `meanwhile` is called with its pid."""

    def call(*argv, meanwhile=None):
        log = tmp_path / "launch.log"
        request = {"argv": [str(word) for word in argv], "cwd": str(Path.cwd()), "log": str(log)}
        print(json.dumps(request), file=_launcher.stdin, flush=True)
        pid = int(_launcher.stdout.readline())
        try:
            if meanwhile:
                meanwhile(pid)
        finally:
            status = int(_launcher.stdout.readline())
        return Result(status, log.read_text())

    return call
