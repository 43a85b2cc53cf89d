"""python -m benchmarks.models [NAME ...]: print models.csv, by running each of Mammoth's models.

Each learns six digits in three short tasks, with measuring on and off. That shows whether it can be
measured, and says nothing of its accuracy. Nothing is downloaded, so a model that needs pretrained
weights is refused. `gem` and the casper models need `pip install xitorch quadprog`.

statistics            whether it is measured; "population only" means that no buffer was found
head                  the module whose input is taken as the features
past_images           the distinct samples of past tasks that it held during the last task
accuracy_is_mammoths  whether our head accuracy equals the one that Mammoth prints, after each task
weights_unchanged     whether the final weights are exactly the same with --measure off
"""

import argparse
import ast
import csv
import json
import multiprocessing
import os
import re
import runpy
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from safetensors.numpy import load_file

MAMMOTH = Path(__file__).resolve().parents[1] / "mammoth"
SHARED = (
    "--preset digits --n_classes 6 --n_tasks 3 --n_iters 10 --batch_size 16 --buffer_size 30 "
    "--lr 0.03 --nc_every 6 --device cpu --threads 1"
)
DER = "--alpha 0.3 --beta 0.5"
FLAGS = {
    r"derpp|xder": DER,
    r".*lider": "--alpha_lip_lambda 0.01 --beta_lip_lambda 0.01",
    r"bic": "--bic_epochs 2",
    r"ewc_on": "--e_lambda 1 --gamma 1",
    r"gdumb|lucir": "--fitting_epochs 2",
    r"mer": "--beta 0.5 --gamma 1",
    r"si$": "--c 0.5 --xi 1",
    r"twf": "--der_alpha 0.3 --der_beta 0.5 --lambda_fp 0.01",
}
"""The flags that models require or that keep them short, by the start of a model's name."""
CHECKS = ("accuracy_is_mammoths", "weights_unchanged")
PRELOAD = ["torch._dynamo", "timm", "kornia", "sklearn.datasets", "nc_extension.methods.trainer"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--scenario", default="cil", choices=("cil", "til", "dil"))
    options = parser.parse_args()
    files = sorted(path.stem for path in (MAMMOTH / "models").glob("[!_]*.py"))
    multiprocessing.set_forkserver_preload(PRELOAD)
    output = csv.writer(sys.stdout, lineterminator="\n")
    output.writerow(["model", "statistics", "head", "past_images", *CHECKS, "note"])
    for name in options.names or files:
        with tempfile.TemporaryDirectory() as scratch:
            output.writerow([name, *_row(name, options.scenario, Path(scratch))])
        sys.stdout.flush()


def _row(name: str, scenario: str, scratch: Path) -> list[str]:
    own = [flags for start, flags in FLAGS.items() if re.match(start, name)]
    words = f"--model {name} --scenario {scenario} {SHARED} {' '.join(own)}".split()
    status, log = _launch([*words, "--save_features=final"], scratch, "on")
    if status:
        line = log.splitlines()[-1].removeprefix("nc-extension: ")
        line = line.replace("<urlopen error it needs a download>", "it needs a download")
        line = re.split(r" by running| Please run|; (?:install|change|LOG_LEVEL)", line)[0]
        line = re.sub(r"\((Missing keys|An error happened while).*", _shortened, line)
        line += ")" if line.count("(") > line.count(")") else ""
        return ["traceback" if "Traceback" in log else "refused", "", "", "", "", line]
    summary = json.loads((scratch / "on" / "summary.json").read_text())
    column = {"cil": "Class-IL", "til": "Task-IL", "dil": "Domain-IL"}[scenario]
    theirs = re.findall(rf"Raw accuracy.*?{column} (\[.*?\])", log)
    ours = summary["accuracy"]["head"]
    agrees = np.allclose(np.concatenate(ours), np.concatenate([*map(ast.literal_eval, theirs)]))
    _launch(words, scratch, "off")
    on, off = (load_file(scratch / part / "checkpoint.safetensors") for part in ("on", "off"))
    same = all(np.array_equal(on[key], value, equal_nan=True) for key, value in off.items())
    notes = [
        f"No {what}: {reason}"
        for what, key in (
            ("buffer statistics", "nc1_ratio"),
            ("NC3", "nc3_cos"),
            ("forgetting", "shallow_forgetting"),
        )
        if (reason := summary["undefined"].get(key))
    ]
    head = re.findall(r"the input of (\S+)\. ", log)[0]
    statistics = "population only" if "nc1_ratio" in summary["undefined"] else "yes"
    checks = ["yes" if holds else "no" for holds in (agrees, same)]
    held = _past_images(scratch / "on" / "features.npz") if statistics == "yes" else ""
    return [statistics, head, held, *checks, ". ".join(notes[:1] + notes[2:])]


def _past_images(path: Path) -> str:
    """Count the past images that the model was found to hold during the last task."""
    with np.load(path) as saved:
        tasks = saved["train_tasks"]
        return str(saved["observed"][tasks < tasks.max()].sum())


def _shortened(match: re.Match[str]) -> str:
    return "(it needs a ViT)" if match[1] == "Missing keys" else "(it needs a download)"


def _launch(words: list[str], scratch: Path, measure: str) -> tuple[int, str]:
    words = [*words, f"--measure={measure}", f"--run_dir={scratch / measure}"]
    log = scratch / f"{measure}.log"
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_mammoth, args=([*words, f"--base_path={scratch}"], log))
    process.start()
    process.join()
    return process.exitcode or 0, log.read_text().replace(str(scratch), "DIR")


def _mammoth(words: list[str], log: Path) -> None:
    """Run Mammoth as `python main.py` would, with its error handler."""

    def offline(*_: Any, **__: Any) -> NoReturn:
        raise OSError("it needs a download")

    socket.getaddrinfo = offline
    os.environ["HF_HUB_OFFLINE"] = "1"
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = [str(MAMMOTH / "main.py"), *words]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    main()
