"""The methods that are compared. Each runs to its end, and returns the bytes that it stores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.rivals import adagauss, lwf
from nc_extension.config import resolve
from nc_extension.hosts.setup import Setup

SHARED = (
    *("preset", "seed", "holdout", "n_iters", "n_classes", "n_tasks", "data_root"),
    *("probe", "nc_every", "device", "threads"),
)
"""Every contender takes these from the comparison's own settings."""


def ours(setup: Setup, run_dir: Path, flags: dict[str, Any]) -> int:
    shared = {name: getattr(setup.settings, name) for name in SHARED}
    given = {"buffer_percent": 0, "run_dir": str(run_dir)} | shared | flags
    setup = replace(setup, settings=resolve(**given))
    with setup.trainer(setup.network()) as run:
        while run.task < setup.stream.n_tasks:
            run.begin_task()
            while run.steps_left:
                run.take_step()
            run.end_task()

    method = run.method
    beside_the_network = _bytes(method.net.state_dict().values())
    beside_the_network -= _bytes(setup.network().state_dict().values())
    n_images = len(method.buffer.during(setup.stream.n_tasks))
    # The optimiser is new in each task, so its state holds nothing of the past.
    kept = [
        v for k, v in (method.state() | method.memory).items() if not k.startswith("optimizer.")
    ]
    return beside_the_network + _bytes(kept) + n_images * setup.stream.train.store[0].nbytes


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@dataclass(frozen=True)
class Contender:
    title: str
    run: Callable[[Setup, Path, dict[str, Any]], int]
    flags: dict[str, Any] = field(default_factory=dict)

    def spelled(self) -> str:
        """Return the flags as results.csv has them."""
        return " ".join(f"{name}={value}" for name, value in self.flags.items())


MUON = {"optimizer": "muon", "lr": 0.03}
FROZEN = {"freeze_after": 1, "classifier": "gaussian"}

CONTENDERS = {
    "recipe-2": Contender("`er_keep`", ours, {"model": "er_keep", "recipe": 2}),
    "recipe-1": Contender("`er_keep --recipe 1`", ours, {"model": "er_keep", "recipe": 1}),
    "frozen": Contender("Frozen after one task", ours, FROZEN),
    "lwf": Contender("LwF", lwf.run, {"lamda": 10}),
    "adagauss": Contender(
        "AdaGauss", adagauss.run, {"batch_size": 64, "S": 32, "lamb": 1, "lr": 0.3}
    ),
    "replay-20": Contender("`er_nc` at 20%", ours, {"buffer_percent": 20}),
    "replay-100": Contender("`er_nc` at 100%", ours, {"buffer_percent": 100}),
    "frozen-muon": Contender("Frozen after one task, with Muon", ours, FROZEN | MUON),
    "replay-20-muon": Contender("`er_nc` at 20%, with Muon", ours, {"buffer_percent": 20} | MUON),
}
