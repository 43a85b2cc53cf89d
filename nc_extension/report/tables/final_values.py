"""The tables of final values, and of their differences from a baseline."""

from collections.abc import Iterable

import pandas as pd

from nc_extension.measure.parts import PARTS
from nc_extension.readouts.table import FORGETTING
from nc_extension.report.runs.baseline import Pair
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate
from nc_extension.report.runs.record import TAG
from nc_extension.report.runs.study import Study

Columns = dict[str, tuple[str, str]]
"""For each metric, the heading over its block of columns, and the heading of its own column."""

PARTS_HEADING = "Parts of shallow forgetting"

MAIN_COLUMNS = {
    *(("Accuracy", name) for name in ("head", "probe", "corrected")),
    *(("Forgetting", name) for name in ("shallow", "deep")),
    *((PARTS_HEADING, part) for part in PARTS),
}
"""The columns that fit a laptop's screen. The page gives the others a table of their own."""
FURTHER_COLUMNS = {
    "learning_accuracy": ("Accuracy", "learning"),
    "anytime_accuracy": ("Accuracy", "anytime"),
    "debiased_accuracy": ("Accuracy", "debiased"),
    "initial_probe_accuracy": ("Accuracy", "initial probe"),
    "stability_gap": ("Stability gap", "head"),
    "stability_gap_features": ("Stability gap", "features"),
}

_ALWAYS = ("model", "dataset", "scenario")


def headline_columns(groups: list[Group]) -> Columns:
    columns = {f"{name}_accuracy": ("Accuracy", name.replace("_", " ")) for name in FORGETTING}
    del columns["probe_all_accuracy"]  # after the last task it is the probe's
    columns |= {
        metric: ("Forgetting", metric.removesuffix("_forgetting").replace("_", " "))
        for metric in FORGETTING.values()
    }
    columns |= {metric: (PARTS_HEADING, part) for part, metric in PARTS.items()}
    return {k: v for k, v in columns.items() if any(k in group.metrics for group in groups)}


def cell(estimate: Estimate, n_seeds: int) -> str:
    """Format an estimate, with its number of seeds if that is below the row's."""
    return f"{estimate} (n = {estimate.n})" if 0 < estimate.n < n_seeds else str(estimate)


def _row_names(study: Study, group: Group) -> dict[tuple[str, str], str]:
    return {
        ("", "Method"): study.method(group).name,
        ("", "Scenario"): group.scenario,
        ("", "Buffer"): group.buffer.label,
    }


def headline_table(study: Study, groups: list[Group]) -> pd.DataFrame:
    """Build the table of final accuracy and forgetting, as text under two rows of headings."""
    return _values(study, groups, headline_columns(groups))


def further_table(study: Study, groups: list[Group]) -> pd.DataFrame:
    """Build the table of the measures of learning and stability that any of the groups has."""
    columns = {k: v for k, v in FURTHER_COLUMNS.items() if any(group.has(k) for group in groups)}
    return _values(study, groups, columns)


def for_a_screen(*tables: pd.DataFrame) -> list[pd.DataFrame]:
    """Split the first table into its main columns and the rest. Drop any with no values."""
    first, *others = tables
    is_name = first.columns.get_level_values(0) == ""
    is_main = first.columns.isin(MAIN_COLUMNS)
    parts = [first.loc[:, is_name | is_main], first.loc[:, is_name | ~is_main], *others]
    return [part for part in parts if any(part.columns.get_level_values(0))]


def _values(study: Study, groups: list[Group], columns: Columns) -> pd.DataFrame:
    return _table(
        _row_names(study, group)
        | {("", "Seeds"): str(len(group.trials))}
        | {
            heading: cell(group.final(metric), len(group.trials)) if metric in group.metrics else ""
            for metric, heading in columns.items()
        }
        for group in groups
    )


def difference_table(study: Study, pairs: list[Pair]) -> pd.DataFrame:
    columns = headline_columns([pair.group for pair in pairs])
    return _table(
        _row_names(study, pair.group)
        | {("", "Baseline"): study.describe(pair.baseline, [pair.group, pair.baseline])}
        | {("", "Seeds"): str(pair.n_seeds)}
        | {
            heading: cell(found, pair.n_seeds) if (found := pair.difference(metric)).n else ""
            for metric, heading in columns.items()
        }
        for pair in pairs
    )


def _table(rows: Iterable[dict[tuple[str, str], str]]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table.columns = pd.MultiIndex.from_tuples(table.columns)
    return table.loc[:, (table != "").any()]


def full_table(study: Study) -> pd.DataFrame:
    """Build summary.csv: a row per group, with its settings and each final value over the seeds."""
    stored = {key for group in study.groups for run in group.runs for key in run.config["identity"]}
    tags = {key for group in study.groups for key in group.facts if key.startswith(TAG)}
    keys = dict.fromkeys([*_ALWAYS, *sorted((stored | tags) - {"seed", "tags"})])
    rows = []
    for group in study.groups:
        known = group.first.config["identity"] | group.first.settings
        row = {key: known.get(key) for key in keys}
        row["n_seeds"] = len(group.trials)
        row["seeds"] = " ".join("?" if t.seed is None else str(t.seed) for t in group.trials)
        row |= {"benchmark": study.title(group), "method": study.method(group).name}
        for metric in group.metrics:
            row |= _statistics(metric, group.final(metric))
        rows.append(row)
    return pd.DataFrame(rows)


def full_differences(study: Study, pairs: list[Pair]) -> pd.DataFrame:
    """Build differences.csv, which has a row for each pair and metric."""
    return pd.DataFrame(
        {
            "benchmark": study.title(pair.group),
            "setting": study.describe(pair.group),
            "baseline": study.describe(pair.baseline),
            "metric": metric,
            "difference": found.mean,
            "low": found.low,
            "high": found.high,
            "n_seeds": found.n,
        }
        for pair in pairs
        for metric in pair.group.metrics
        if (found := pair.difference(metric)).n
    )


def _statistics(metric: str, found: Estimate) -> dict[str, float]:
    parts = {"mean": found.mean, "std": found.std, "low": found.low, "high": found.high}
    return {f"{metric}_{name}": value for name, value in parts.items()}


def as_csv(table: pd.DataFrame) -> str:
    return table.astype(object).map(_inert).to_csv(index=False, lineterminator="\n")


def _inert(value: object) -> object:
    """Quote text that starts like a formula, since a spreadsheet would run it."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
