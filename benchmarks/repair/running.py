"""The command line of a benchmark of repairs, which keeps a row for each case."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch

Measure = Callable[[str, Path, Path], dict[str, Any]]
"""Returns a case's row, given its name, the folder of the data and a folder for the models."""


def run_cases(about: str, cases: list[str], measure: Measure, results: Path, digits: int) -> None:
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(cases)}")
    parser.add_argument("--data_root", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/repair"), help="for the models")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(cases)}")
    torch.set_num_threads(1)
    for name in options.cases or cases:
        row = measure(name, options.data_root, options.work)
        stored = pd.read_csv(results).to_dict("records") if results.exists() else []
        rows = {own["case"]: own for own in (*stored, row)}
        table = pd.DataFrame([rows[case] for case in cases if case in rows])
        table.round(digits).to_csv(results, index=False)


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    value = function()
    return time.process_time() - started, value
