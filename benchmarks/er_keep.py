"""python -m benchmarks.er_keep [PRESET ...]: er_keep's step against er_nc's, and its extra bytes.

It reads each preset's own dataset. Steps are those of the second task, with a 1% buffer.
"""

import sys
import time
from dataclasses import replace

import torch

from benchmarks import ratio
from nc_extension.config import resolve
from nc_extension.hosts.setup import Setup
from nc_extension.methods.base import Method
from nc_extension.methods.er_keep import ErKeep

ROUNDS, STEPS = 9, 20
SHARED = {"buffer_percent": 1, "n_iters": (ROUNDS + 1) * STEPS, "device": "cpu"}


def main(presets: list[str]) -> None:
    print("| Preset | Recipe | Step, er_keep / er_nc | Extra kB | Of that, the copy | In images |")
    print("|---|---|---|---|---|---|")
    for preset in presets:
        setup = Setup.load(resolve(preset=preset, **SHARED))
        for recipe in (1, 2):
            print(f"| `{preset}` | {recipe} | {_costs(setup, recipe)} |")


def _costs(setup: Setup, recipe: int) -> str:
    settings = resolve(preset=setup.settings.preset, model="er_keep", recipe=recipe, **SHARED)
    keeper = replace(setup, settings=settings).method(setup.network())
    plain = setup.method(setup.network())
    assert isinstance(keeper, ErKeep)
    keeper.begin_task(1)
    plain.begin_task(1)
    rounds = [(_seconds(keeper, turn), _seconds(plain, turn)) for turn in range(ROUNDS + 1)]
    step = ratio(*zip(*rounds[1:], strict=True))  # the first round warms up
    copy = sum(tensor.nbytes for tensor in keeper.previous.state_dict().values())
    extra = copy + keeper.recovery.projection.nbytes + _classifiers_bytes(keeper)
    images = extra // setup.stream.train.store[0].nbytes
    return f"{step} | {extra // 1000:,} | {copy // 1000:,} | {images:,}"


def _classifiers_bytes(keeper: ErKeep) -> int:
    """Count what the head's predictor holds once it has learned every class."""
    head, predictor = keeper.net.classifier, keeper.predictor
    assert predictor is not None
    labels = torch.arange(head.out_features).repeat(2)
    predictor.classifier.update(torch.randn(len(labels), head.in_features), labels)
    predictor.take_over(head)
    return sum(tensor.nbytes for tensor in predictor.state_dict().values())


def _seconds(method: Method, turn: int) -> float:
    start = time.process_time()
    for index in range(turn * STEPS, (turn + 1) * STEPS):
        method.step(index)
    return time.process_time() - start


if __name__ == "__main__":
    main(sys.argv[1:] or ["cifar100-cpu", "fashion-mnist"])
