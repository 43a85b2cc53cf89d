"""A report of 100 settings with three seeds each, against an earlier release."""

import json
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks import Row
from benchmarks.release import BASELINE, Race, row
from nc_extension.config import resolve
from nc_extension.hosts.builtin import train

SCENARIOS, SEEDS = ("cil", "til"), (1, 2, 3)
BUFFERS, RATES, DECAYS = (0, 1, 5, 10, 100), (0.01, 0.02, 0.05, 0.2, 0.3), (1e-3, 1e-2)

REPORT = """
import time
from pathlib import Path
Path("runs").symlink_to({runs!r})  # the report goes into this process's own folder

def written(*names):
    seconds_ago = time.time() - max(Path("report", name).stat().st_mtime for name in names)
    return started + seconds_ago

command("report", ".")
mark("all")
mark("page", written("index.html"))
mark("tables", written("summary.csv", "claims.md"))
"""
AGAIN = """
import os
os.chdir({folder!r})
command("report", ".")
"""


def compare(race: Race) -> Iterator[Row]:
    grid = write_grid(race.scratch)
    then, today = race.run(REPORT.format(runs=str(grid)))
    yield row(f"report: until the tables, {BASELINE} / today", then["tables"], today["tables"])
    yield row(f"report: until the whole page, {BASELINE} / today", then["page"], today["page"])
    yield row(f"report: with the PDFs, {BASELINE} / today", then["all"], today["all"])
    script = AGAIN.format(folder=str(grid))
    _, *again = (race.times(script)["process"] for _ in range(1 + race.rounds))
    yield row("report: the first time / again, with nothing changed", today["process"], again)


def write_grid(root: Path) -> Path:
    """Train 30 short runs on the digits, and copy each under ten learning rates and decays."""
    for scenario, percent, seed in product(SCENARIOS, BUFFERS, SEEDS):
        chosen = {"scenario": scenario, "buffer_percent": percent, "seed": seed}
        source = root / "sources" / f"{scenario}-{percent}-{seed}"
        train(resolve(preset="digits", probe="paper", device="cpu", run_dir=str(source), **chosen))
        unread = shutil.ignore_patterns("tensorboard", "checkpoint.safetensors")
        for lr, decay in product(RATES, DECAYS):
            copy = root / "grid" / f"{source.name}-{lr}-{decay}"
            shutil.copytree(source, copy, ignore=unread)
            config = json.loads((copy / "config.json").read_text())
            for key in ("settings", "identity"):
                config[key] |= {"lr": lr, "optim_wd": decay}
            (copy / "config.json").write_text(json.dumps(config))
    return root / "grid"
