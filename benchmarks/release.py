"""Timing a script under today's code and under an earlier commit's, in turns."""

import compileall
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks import Row, ratio

ROOT = Path(__file__).parents[1]
BASELINE = "8696445"
"""The last release before measuring was tuned."""

_PRELUDE = """
from time import perf_counter as now
import os, sys
started = now()

def mark(name, since=started):
    os.write(1, f"\\nSECONDS {name} {now() - since}\\n".encode())  # at once, since threads mark too

def timed(owner, name):
    function = getattr(owner, name)
    def call(*arguments, **options):
        start = now()
        result = function(*arguments, **options)
        mark(name, start)
        return result
    setattr(owner, name, call)

def command(*words):
    from nc_extension.cli import main
    sys.argv = ["nc-extension", *words]
    main()

"""


@dataclass(frozen=True)
class Race:
    """Times scripts under both versions. It uses wall time, since today's has several processes.

    A script reports seconds with `mark` and `timed`, and runs nc-extension with `command`.
    """

    rounds: int
    scratch: Path

    @cached_property
    def baseline(self) -> Path:
        """The folder of the earlier package. Unpacking it needs the repository's history."""
        archive, folder = self.scratch / f"{BASELINE}.tar", self.scratch / BASELINE
        command = ["git", "archive", f"--output={archive}", BASELINE, "nc_extension"]
        subprocess.run(command, cwd=ROOT, check=True)
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
        compileall.compile_dir(folder, quiet=1)
        return folder

    def times(self, script: str, code: Path = ROOT) -> dict[str, float]:
        """Run the script in a new process and an empty folder. "process" is its total time."""
        variables = os.environ | {"PYTHONPATH": str(code)}
        command = [sys.executable, "-c", _PRELUDE + script]
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            done = subprocess.run(
                command, cwd=folder, env=variables, capture_output=True, text=True
            )
            seconds = {"process": time.perf_counter() - start}
        if done.returncode:
            raise RuntimeError(f"the script failed under {code}:\n{done.stderr[-3000:]}")
        marks = (line.split() for line in done.stdout.splitlines() if line.startswith("SECONDS"))
        for _, name, value in marks:
            seconds[name] = seconds.get(name, 0) + float(value)
        return seconds

    def run(self, script: str) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
        """Return each mark's seconds in every round: the baseline's, and then today's."""
        then: dict[str, list[float]] = {}
        today: dict[str, list[float]] = {}
        for _ in range(self.rounds):
            for code, seconds in ((self.baseline, then), (ROOT, today)):
                for name, value in self.times(script, code).items():
                    seconds.setdefault(name, []).append(value)
        return then, today


def row(what: str, slow: list[float], fast: list[float]) -> Row:
    return (
        what,
        ratio(slow, fast),
        f"{statistics.median(slow):.2f} s / {statistics.median(fast):.2f} s",
    )
