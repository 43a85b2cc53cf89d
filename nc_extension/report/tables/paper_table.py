"""The table for a paper: Last, Avg and forgetting, with the best of each in bold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.errors import InputError
from nc_extension.readouts.table import FORGETTING, READOUTS
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate
from nc_extension.report.runs.study import Study
from nc_extension.report.tables.final_values import cell
from nc_extension.report.tables.joint import joint_bounds

HEADINGS = {"last": "Last ↑", "avg": "Avg ↑", "forgetting": "Forgetting ↓"}
NOT_RECORDED, NOT_APPLICABLE = "not recorded", "n/a"
FURTHER_ROWS = {readout.name: readout.label for readout in READOUTS if readout.forgetting}
del FURTHER_ROWS["head"]


@dataclass(frozen=True, eq=False)
class Entry:
    """One method at one buffer size, predicting by its own head or by a further classifier."""

    group: Group
    name: str
    values: dict[str, Estimate]
    """The values by column. A column that the runs did not log is absent."""
    is_bound: bool = False
    """True for a joint upper bound, which has only a Last and is never marked as the best."""
    competes: bool = True
    """False for a readout that sees all the old data, which is never marked as the best."""

    @property
    def buffer(self) -> str:
        return NOT_APPLICABLE if self.is_bound else self.group.buffer.label

    def texts(self, column: str) -> tuple[str, str]:
        """Return a cell as its mean and what follows it, since only the mean may be bold."""
        if column not in self.values:
            return NOT_APPLICABLE if self.is_bound else NOT_RECORDED, ""
        mean, space, rest = cell(self.values[column], len(self.group.trials)).partition(" ")
        return mean, space + rest


@dataclass(frozen=True)
class PaperTable:
    benchmark: str
    scenario: str
    entries: list[Entry]

    @property
    def blocks(self) -> list[list[Entry]]:
        """The entries that compete: those of one buffer size, or all if no two share a size."""
        rivals = [entry for entry in self.entries if not entry.is_bound]
        by_buffer = list(split(rivals, lambda entry: entry.group.buffer).values())
        is_shared = any(len({entry.group for entry in block}) > 1 for block in by_buffer)
        return by_buffer if is_shared else [rivals]

    @property
    def sections(self) -> list[list[Entry]]:
        """The blocks, and under them the joint upper bounds."""
        bounds = [entry for entry in self.entries if entry.is_bound]
        return [*self.blocks, bounds] if bounds else self.blocks

    @property
    def shows_buffer(self) -> bool:
        return any(entry.group.buffer.known for entry in self.entries)

    @property
    def caption(self) -> str:
        sentences = [
            f"Results on {self.benchmark} in {self.scenario}.",
            "Last is the accuracy (%) on all test samples after the last task, and Avg is the "
            "mean of that accuracy after each task.",
            "Forgetting is the mean fall in a past task's accuracy since that task was learned.",
            "Values are means over seeds",
        ]
        has_interval = any(len(entry.group.trials) > 1 for entry in self.entries)
        sentences[-1] += " ± half the width of Student's 95% interval." if has_interval else "."
        if sum(map(len, self.blocks)) > 1:
            where = " at each buffer size" if len(self.blocks) > 1 else ""
            sentences.append(f"The best mean{where} is in bold.")
        if not all(entry.competes for entry in self.entries):
            sentences.append(
                "Probes and nearest neighbours see all the old data, so do not compete."
            )
        if any(entry.is_bound for entry in self.entries):
            sentences.append(
                "A joint row learns all tasks at once. It is the usual upper bound, but another "
                "kind of classifier may exceed it."
            )
        return " ".join(sentences)

    def is_best(self, entry: Entry, column: str) -> bool:
        """Say whether an entry has the best mean of its block in this column.

        Means that are printed alike are both the best. An entry with no rival is never the best.
        """
        if entry.is_bound or not entry.competes:
            return False
        block = next(block for block in self.blocks if entry in block)
        block = [rival for rival in block if rival.competes]
        if any(column not in rival.values for rival in block):  # that rival may be the best
            return False
        scores = [_score(rival, column) for rival in block]
        known = [score for score in scores if score is not None]
        return len(known) > 1 and _score(entry, column) == max(known)


def _score(entry: Entry, column: str) -> float | None:
    """Return the rounded mean with a sign that makes higher better, or None if it is missing."""
    value = entry.values.get(column)
    if value is None or not value.n:
        return None
    return round(-value.mean if column == "forgetting" else value.mean, 1)


def paper_tables(study: Study, readouts: Sequence[str] = ()) -> list[PaperTable]:
    """Make one table for each benchmark and scenario, with further rows for these readouts."""
    measured = [n for n in FURTHER_ROWS if any(g.has(f"{n}_accuracy") for g in study.groups)]
    if lacking := [name for name in readouts if name not in measured]:
        raise InputError(
            f"--rows {lacking[0]} has no accuracy after each task in these runs; choose from "
            f"{', '.join(measured) or 'none'}, or measure another readout with --readouts"
        )
    tables = []
    for title, groups in study.benchmarks.items():
        for scenario, members in split(groups, lambda group: group.scenario).items():
            entries = [entry for group in members for entry in _entries(study, group, readouts)]
            for name, group, metric in joint_bounds(study, members):
                entries.append(Entry(group, name, {"last": group.final(metric)}, is_bound=True))
            tables.append(PaperTable(title, scenario, entries))
    return tables


def _entries(study: Study, group: Group, readouts: Sequence[str]) -> Iterator[Entry]:
    names = {"head": study.method(group).name}
    for readout in readouts:
        if group.has(f"{readout}_accuracy"):
            names[readout] = f"{names['head']} + {FURTHER_ROWS[readout]}"
    for readout, name in names.items():
        metrics = {
            "last": f"{readout}_pooled_accuracy",
            "avg": f"{readout}_pooled_incremental_accuracy",
            "forgetting": FORGETTING[readout],
        }
        recorded = {column: metric for column, metric in metrics.items() if metric in group.metrics}
        values = {column: group.final(metric) for column, metric in recorded.items()}
        yield Entry(group, name, values, competes=readout == "head" or readout in CLASSIFIERS)


def as_frame(tables: list[PaperTable]) -> pd.DataFrame:
    """Build paper-table.csv, which has the entries as unrounded numbers and marks the best."""
    rows = []
    for table in tables:
        for entry in table.entries:
            row: dict[str, object] = {"benchmark": table.benchmark, "scenario": table.scenario}
            row |= {"method": entry.name, "buffer": entry.buffer}
            row["n_seeds"] = len(entry.group.trials)
            for column in HEADINGS:
                value = entry.values.get(column, Estimate.of([]))
                row |= {f"{column}_mean": value.mean, f"{column}_low": value.low}
                row |= {f"{column}_high": value.high, f"{column}_n_seeds": value.n}
                row[f"{column}_best"] = table.is_best(entry, column)
            rows.append(row)
    return pd.DataFrame(rows)
