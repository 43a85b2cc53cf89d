"""The tables of the language models' repairs and of their memory."""

from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.markdown import table
from nc_extension.comparison.language.words import nats

RESULTS, MEMORY = (Path(__file__).with_name(name) for name in ("results.csv", "memory.csv"))
HEADER = (
    *("Fine-tuning", "Old: before, after, repaired", "New: after, repaired", "Recoverable"),
    *("Best interpolation", "Our lead (95% interval)", "Forgetting left"),
)


def tables() -> dict[str, str]:
    memory = [
        [f"{row['tokens']:,}", f"{row['weights_gb']:.2f} GB", f"{row['peak_gb']:.2f} GB"]
        for row in pd.read_csv(MEMORY).to_dict("records")
    ]
    return {
        "language-repairs": table(HEADER, map(_cells, pd.read_csv(RESULTS).to_dict("records"))),
        "language-memory": table(("Old tokens", "Both models' weights", "Peak"), memory),
    }


def _cells(row: dict[Any, Any]) -> list[str]:
    def listed(*keys: str) -> str:
        return ", ".join(nats(row[key]) for key in keys)

    ours, theirs = (row[key] - row["old_before"] for key in ("old_repaired", "old_interpolated"))
    return [
        f"`{row['case']}`{'' if row['tuned_on'] else ' (unseen)'}",
        listed("old_before", "old_after", "old_repaired"),
        listed("new_after", "new_repaired"),
        f"{row['recoverable']:.0%}",
        listed("old_interpolated"),
        f"{nats(theirs - ours)} ({nats(row['lead_low'])} to {nats(row['lead_high'])})",
        f"{max(ours, 0) / theirs:.0%}" if theirs > 0 else "undefined",
    ]
