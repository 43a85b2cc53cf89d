"""The report's notes: which runs were left out of what and why, and other warnings."""

import math

from nc_extension.errors import some
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.load import LeftOut
from nc_extension.report.runs.study import Study
from nc_extension.store.releases.configs import caveat

_HEADLINES = ("head_accuracy", "probe_accuracy", "shallow_forgetting", "deep_forgetting")


def left_out_in_part(study: Study) -> list[LeftOut]:
    """List the runs that are in the report, but missing from some of its means or figures."""
    notes = []
    for run in (run for group in study.groups for run in group.runs):
        reasons = run.summary.get("undefined") or {}
        if run.broken_pictures:
            files = ", ".join(run.broken_pictures)
            notes.append(LeftOut(run.name, f"{files} can't be read", "the pictures"))
        for metric in _HEADLINES:
            if math.isnan(run.final.get(metric, math.nan)):
                reason = reasons.get(metric, "it is undefined")
                notes.append(LeftOut(run.name, reason, f"the means of {metric}"))
        if math.isnan(run.final.get("nc1_within", math.nan)):
            reason = reasons.get("nc1_within", "it has no such statistics")
            notes.append(LeftOut(run.name, reason, "the figures of Neural Collapse"))
    for groups in study.benchmarks.values():
        if len({group.buffer for group in groups}) > 1:
            unknown = [run for group in groups if not group.buffer.known for run in group.runs]
            where = "the figures against the buffer's size"
            notes += [LeftOut(run.name, "its buffer size is unknown", where) for run in unknown]
    return notes


def in_words(left_out: list[LeftOut]) -> list[str]:
    """Return one line per reason, which names all the runs that were left out for it."""
    return [
        f"Left out of {where}: {', '.join(note.run for note in notes)} ({reason})."
        for (where, reason), notes in split(left_out, lambda note: (note.of, note.reason)).items()
    ]


def summarised(study: Study) -> list[str]:
    """Say how many runs were read from their summaries, if any were."""
    runs = [run for group in study.groups for run in group.runs]
    count = sum(not run.IS_WHOLE for run in runs)
    if not count:
        return []
    return [
        f"{count} of {len(runs)} runs are read from their summaries. They count in every table "
        "and verdict, but appear only in the figures that show final values."
    ]


def unconverged(study: Study) -> list[str]:
    """Say in how many runs the probe did not converge, if there are any."""
    trials = [trial for group in study.groups for trial in group.trials]
    count = sum(not trial.probe_converged for trial in trials)
    return [f"The probe ran out of iterations in {count} of {len(trials)} runs."] if count else []


def stored_warnings(group: Group) -> list[str]:
    """Give each warning of a group's runs once, after the runs that have it."""
    found = [(text, run.name) for run in group.runs for text in run.warnings]
    return [
        f"Warning from {some([name for _, name in own])}: {text}"
        for text, own in split(found, lambda pair: pair[0]).items()
    ]


def other_datasets(study: Study) -> list[str]:
    """Say which runs are on which dataset, where only what they recorded tells them apart."""
    notes, numbers = [], study.datasets.numbers
    for runs in split(numbers, lambda run: run.settings["dataset"]).values():
        sets = [
            f"set {number} has {some([run.name for run in own])}"
            for number, own in split(runs, numbers.get).items()
        ]
        notes.append(f"These runs are treated as different benchmarks: {'; '.join(sets)}.")
    if doubtful := [run.name for run in study.datasets.doubtful]:
        notes.append(
            f"It can't be told whether {some(doubtful)} are on one dataset: they record no inputs, "
            "and either have no seed or end further apart than seeds usually do."
        )
    if notes:
        notes[-1] += " If only their inputs differ, --one_dataset averages and compares them."
    return notes


def short_buffers(study: Study) -> list[str]:
    """Name the settings whose model kept far fewer samples than its buffer's size suggests."""
    notes = []
    for group in study.groups:
        recorded = (run.summary.get("buffer_note") for run in group.runs)
        if note := next(filter(None, recorded), None):
            notes.append(f"The buffer of {study.describe(group)} is far from full: {note}.")
    return notes


def of_stored_runs(study: Study) -> list[str]:
    """Give each caveat that the store has about some runs once, with the names of those runs."""
    runs = [run for group in study.groups for run in group.runs]
    return [
        text.format(", ".join(run.name for run in own))
        for text, own in split(runs, lambda run: caveat(run.config)).items()
        if text
    ]
