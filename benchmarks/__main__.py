"""python -m benchmarks [SECTION ...]: prints a Markdown table. Nothing is downloaded."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks import (
    Clock,
    classifier,
    growth,
    monitor,
    precision,
    prediction,
    probe,
    ranpac,
    run,
    scaling,
    self_check,
    steps,
    synthetic,
    whole_runs,
)
from nc_extension.nets.device import available_cores, choose_device

SECTIONS = (
    "mlp",
    "resnet18",
    "precision",
    "probe",
    "monitor",
    "scaling",
    "classifier",
    "ranpac",
    "run",
    "self_check",
    "prediction",
    "growth",
    "small",
)
IF_NAMED = ("large", "imagenet")
"""These sections take minutes and an hour."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS + IF_NAMED)
    )
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument(
        "--rounds", type=int, default=3, help="rounds per timing; step timings take 3 times as many"
    )
    parser.add_argument(
        "--features", type=Path, help="a features.npz for the probe (default: synthetic)"
    )
    parser.add_argument(
        "--preset", help="preset of the section run (default: cifar100, or fashion-mnist on a CPU)"
    )
    parser.add_argument(
        "--data_root", type=Path, help="real data for the runs (default: random pixels)"
    )
    parser.add_argument("--whole", action="store_true", help="don't shorten the section run")
    parser.add_argument(
        "--cpu_time", action="store_true", help="time one thread's CPU time, on a busy machine"
    )
    parser.add_argument(
        "--against", type=Path, help="another checkout, to time in small, large and imagenet too"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - {*SECTIONS, *IF_NAMED}:
        parser.error(f"{min(unknown)} is not a section; see --help")
    device, rounds = choose_device(options.device), options.rounds
    if device.type == "mps":  # the probe and the statistics need float64
        device = torch.device("cpu")
    if options.cpu_time and device.type != "cpu":
        parser.error("--cpu_time works only on the CPU; add --device cpu")
    clock = Clock(device, options.cpu_time)
    preset = options.preset or ("fashion-mnist" if device.type == "cpu" else "cifar100")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"torch {torch.__version__}, {available_cores()} cores, {name}\n")
    print("| Comparison | Result | Raw |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(clock.threads):
        root = Path(scratch)
        synthetic.write_datasets(root)
        data_root = options.data_root or root
        sections = {
            "mlp": lambda: steps.compare("mlp", root, clock, 3 * rounds),
            "resnet18": lambda: steps.compare("resnet18", root, clock, 3 * rounds),
            "precision": lambda: precision.compare(options.data_root, clock, rounds),
            "probe": lambda: probe.compare(options.features, clock, rounds),
            "monitor": lambda: monitor.compare(root, clock, rounds),
            "scaling": lambda: scaling.compare(clock),
            "classifier": lambda: classifier.compare(clock),
            "ranpac": lambda: ranpac.compare(clock),
            "self_check": lambda: self_check.compare(root, clock, rounds),
            "run": lambda: run.compare(preset, data_root, clock, shortened=not options.whole),
            "prediction": lambda: prediction.compare(clock),
            "growth": lambda: growth.compare(clock),
        }
        for name in whole_runs.JOBS:
            sections[name] = partial(
                whole_runs.compare, name, data_root.absolute(), options.against
            )
        for section in options.sections or SECTIONS:
            for row in sections[section]():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
