"""The table of results.csv for the manual."""

from pathlib import Path

import pandas as pd

from benchmarks.markdown import table
from nc_extension.report.runs.intervals import number

RESULTS = Path(__file__).with_name("results.csv")
HEADER = ["Model", "Accuracy", "First advice", "Gain in the report", "Gain once followed"]


def tables() -> dict[str, str]:
    rows = [
        [
            f"`{row.model}`",
            number(row.accuracy),
            f"`{row.change}`",
            *map(number, (row.said, row.got)),
        ]
        for row in pd.read_csv(RESULTS).itertuples()
    ]
    return {"followed-advice": table(HEADER, rows)}
