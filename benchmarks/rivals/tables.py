"""python -m benchmarks.rivals.tables: the tables of docs/rivals.md, from results.csv."""

from pathlib import Path

import pandas as pd

from benchmarks.markdown import table
from benchmarks.rivals.contenders import CONTENDERS
from nc_extension.measure.parts import PARTS
from nc_extension.report.runs.intervals import Estimate, number

RESULTS = Path(__file__).with_name("results.csv")
OURS = "recipe-2"


def tables(results: pd.DataFrame) -> list[str]:
    """Return each preset's comparison on the test set, and then the searches on held-out data."""
    results = results.fillna({"flags": ""})
    # A run that was repeated counts by its last row.
    results = results.drop_duplicates(
        ["preset", "contender", "flags", "holdout", "seed"], keep="last"
    )
    tested = results[results.holdout == 0].groupby("preset")
    return [*(_comparison(runs) for _, runs in tested), _searches(results[results.holdout > 0])]


def _comparison(runs: pd.DataFrame) -> str:
    by_seed = {
        name: runs[(runs.contender == name) & (runs["flags"] == entry.spelled())].set_index("seed")
        for name, entry in CONTENDERS.items()
    }
    header = ["Method", "Seeds", "Accuracy", "Recipe 2's lead", "Probe"]
    header += [*(part.capitalize() for part in PARTS), "Time", "Stored kB"]
    rows = [
        [
            CONTENDERS[name].title,
            str(len(own)),
            str(Estimate.of(own.accuracy)),
            "" if name == OURS else str(Estimate.of(by_seed[OURS].accuracy - own.accuracy)),
            *(number(own[column].mean(skipna=False)) for column in ("probe", *PARTS.values())),
            f"{(own.seconds / own.er_nc_seconds).median():.2f}",
            f"{own.stored_bytes.max() // 1000:,}",
        ]
        for name, own in by_seed.items()
        if len(own)
    ]
    return table(header, rows)


def _searches(runs: pd.DataFrame) -> str:
    rows = []
    for (name, preset, held, flags), own in runs.groupby(
        ["contender", "preset", "holdout", "flags"]
    ):
        entry = CONTENDERS[str(name)]
        shown = f"`{flags}`" if flags else "Its defaults"
        chosen = "Yes" if flags == entry.spelled() else ""
        data = f"`{preset}`, {held:g}%"
        rows.append([entry.title, data, shown, str(Estimate.of(own.accuracy)), chosen])
    return table(["Method", "Held out from", "Flags", "Accuracy", "Chosen"], rows)


if __name__ == "__main__":
    print(*tables(pd.read_csv(RESULTS)), sep="\n\n")
