"""Train Mammoth's models, follow the report's first advice, and write both gains to results.csv.

python -m benchmarks.advice [--data_root DIR]

It needs Mammoth and CIFAR-100, and takes 15 minutes on one core. The models are changed in a
copy of Mammoth, and the accuracies are those that Mammoth itself prints.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.advice.following import CHANGES
from benchmarks.advice.tables import RESULTS
from nc_extension.errors import RunError, report_errors
from nc_extension.report.findings.advice import advise
from nc_extension.report.runs.study import Study

ROOT = Path(__file__).parents[2]
MODELS = {
    "derpp": ("Derpp", "--alpha=0.1 --beta=0.5"),
    "er_ace": ("ErACE", ""),
    "agem": ("AGem", ""),
    "si": ("SI", "--c=0.5 --xi=1"),
    "lwf": ("Lwf", ""),
    "ewc_on": ("EwcOn", "--e_lambda=10 --gamma=1"),
}
"""Each model's class, and the flags for which it has no default."""
SETTINGS = "--preset=cifar100-cpu --n_classes=20 --n_tasks=4 --n_iters=400 --nc_every=0"
EDIT = "\nfrom benchmarks.advice.following import follow\nfollow({}, {!r})\n"


def final_accuracy(mammoth: Path, flags: list[str]) -> float:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, str(mammoth / "main.py"), *SETTINGS.split(), *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunError(f"{' '.join(flags)} failed: {done.stderr.strip().splitlines()[-1]}")
    return float(re.findall(r"\[Class-IL\]: ([\d.]+)", done.stdout + done.stderr)[-1])


def followed(model: str, mammoth: Path, shared: list[str]) -> dict[str, Any]:
    class_name, own_flags = MODELS[model]
    flags, runs = [f"--model={model}", *own_flags.split(), *shared], mammoth.parent / model
    before = final_accuracy(mammoth, [*flags, f"--run_dir={runs}"])
    (group,) = Study.load(runs).groups
    advice = advise(group)
    if advice.first is None or advice.first.metric not in CHANGES:
        raise RunError(f"the advice for {model} can't be followed here: {advice.text}")

    source = mammoth / "models" / f"{model}.py"
    source.write_text(source.read_text() + EDIT.format(class_name, advice.first.metric))
    after = final_accuracy(mammoth, [*flags, f"--run_dir={runs}-followed", "--measure=off"])
    gains = {"said": advice.first.gain.mean, "got": after - before}
    return {"model": model, "accuracy": before, "change": advice.first.metric} | gains


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.advice", description=__doc__)
    parser.add_argument("--data_root", type=Path)
    data_root = parser.parse_args().data_root
    shared = ["--device=cpu", "--threads=1"]
    shared += [f"--data_root={data_root.absolute()}"] if data_root else []
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        skipped = shutil.ignore_patterns(".git", "docs", "data", "checkpoints")
        mammoth = shutil.copytree(ROOT / "mammoth", Path(folder, "mammoth"), ignore=skipped)
        for model in MODELS:
            rows.append(followed(model, mammoth, shared))
            print(rows[-1], flush=True)
    pd.DataFrame(rows).round(2).to_csv(RESULTS, index=False)


if __name__ == "__main__":
    with report_errors():
        main()
