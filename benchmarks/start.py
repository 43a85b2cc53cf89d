"""How long the command and the package take to start."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Row
from benchmarks.release import BASELINE, Race, row


def compare(race: Race, data_root: Path) -> Iterator[Row]:
    asking = [race.times("command('--help')")["process"] for _ in range(race.rounds)]
    yield "start: --help", f"{statistics.median(asking):.2f} s", f"{max(asking):.2f} s at most"

    torch, attach = [], []
    for _ in range(race.rounds):
        torch.append(race.times("import torch; mark('import')")["import"])
        attach.append(race.times("from nc_extension import attach; mark('import')")["import"])
    yield row("start: importing attach / importing torch", attach, torch)

    words = ["train", "--preset=fashion-mnist", f"--data_root={data_root}", "--n_iters=1"]
    words += [
        "--n_tasks=1",
        "--measure=off",
        "--probe=paper",
        f"--run_dir={race.scratch / 'finished'}",
    ]
    script = f"command(*{words!r})"
    race.times(script, race.baseline)  # both open what the earlier one has written
    race.times(script)
    then, today = race.run(script)
    what = f"start: recognising a finished run, {BASELINE} / today"
    yield row(what, then["process"], today["process"])
