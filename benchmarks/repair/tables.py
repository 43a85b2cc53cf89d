"""The table of the repairs, from results.csv."""

from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.markdown import table
from nc_extension.report.runs.intervals import number

RESULTS = Path(__file__).with_name("results.csv")
HEADER = (
    *("Fine-tuning", "Head", "Old: before, after, repaired", "New: after, repaired"),
    *("Best interpolation", "Our lead (95% interval)", "Forgetting left"),
)


def tables() -> dict[str, str]:
    results = pd.read_csv(RESULTS).to_dict("records")
    return {"repairs": table(HEADER, map(_cells, results))}


def share_left(row: dict[Any, Any]) -> float:
    """Return the forgetting that our repair leaves, over what the best interpolation leaves."""
    ours, theirs = (row["old_before"] - row[key] for key in ("old_repaired", "old_interpolated"))
    return max(ours, 0) / theirs if theirs > 0 else float("nan")


def _cells(row: dict[Any, Any]) -> list[str]:
    def listed(*keys: str) -> str:
        return ", ".join(number(row[key]) for key in keys)

    lead, left = row["old_repaired"] - row["old_interpolated"], share_left(row)
    return [
        f"`{row['case']}`{'' if row['tuned_on'] else ' (unseen)'}",
        row["head"],
        listed("old_before", "old_after", "old_repaired"),
        listed("new_after", "new_repaired"),
        listed("old_interpolated"),
        f"{number(lead)} ({number(row['lead_low'])} to {number(row['lead_high'])})",
        "undefined" if pd.isna(left) else f"{left:.0%}",
    ]
