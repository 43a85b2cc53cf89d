"""What a reader must know of the runs: which are left out of what, and why."""

import math

from nc_extension.classifiers.corrected import WIDE
from nc_extension.report.runs.groups import split
from nc_extension.report.runs.load import LeftOut
from nc_extension.report.runs.study import Study
from nc_extension.report.runs.trial import Trial
from nc_extension.store import corrected_file

_HEADLINES = ("head_accuracy", "probe_accuracy", "shallow_forgetting", "deep_forgetting")


def left_out_in_part(study: Study) -> list[LeftOut]:
    """The runs that are in the report, but not in all of it."""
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
            notes.append(LeftOut(run.name, reason, "the figures of collapse"))
    for groups in study.benchmarks.values():
        if len({group.buffer for group in groups}) > 1:
            unknown = [run for group in groups if not group.buffer.known for run in group.runs]
            where = "the figures against the buffer"
            notes += [LeftOut(run.name, "its buffer isn't given", where) for run in unknown]
    return notes


def in_words(left_out: list[LeftOut]) -> list[str]:
    """A line for each reason, with all of its runs."""
    return [
        f"Left out of {where}: {', '.join(note.run for note in notes)} ({reason})."
        for (where, reason), notes in split(left_out, lambda note: (note.of, note.reason)).items()
    ]


def summarised(study: Study) -> list[str]:
    runs = [run for group in study.groups for run in group.runs]
    count = sum(not run.IS_WHOLE for run in runs)
    if not count:
        return []
    return [
        f"{count} of {len(runs)} runs are read from their summaries. Their settings are in every "
        "table and verdict, but only in the figures that show final values."
    ]


def unconverged(study: Study) -> list[str]:
    trials = [trial for group in study.groups for trial in group.trials]
    stopped = [trial for trial in trials if _has_unconverged_probe(trial)]
    if not stopped:
        return []
    note = f"The probe ran out of iterations in {len(stopped)} of {len(trials)} runs"
    if any(trial.first.settings["probe"] == "paper" for trial in stopped):
        return [f"{note}, as the paper's usually does. --probe converged runs it to the end."]
    return [f"{note}."]


def short_buffers(study: Study) -> list[str]:
    """Name the settings whose model kept far fewer samples than its buffer's size suggests."""
    notes = []
    for group in study.groups:
        recorded = (run.summary.get("buffer_note") for run in group.runs)
        if note := next(filter(None, recorded), None):
            notes.append(f"The buffer of {study.describe(group)} is far from full: {note}.")
    return notes


def outdated_corrections(study: Study) -> list[str]:
    """Name the runs whose corrected head an earlier release fitted to narrow features."""
    names = [
        run.name
        for group in study.groups
        for run in group.runs
        if (group["bottleneck_dim"] or WIDE) < WIDE
        and "method_settings" not in run.config["settings"]  # no earlier release wrote this key
        and (run.path / corrected_file.FILE).exists()
    ]
    if not names:
        return []
    return [
        f"The corrected head of {', '.join(names)} is from an earlier release, which misplaced "
        "old classes in narrow features. To get today's, run again in a new folder."
    ]


def _has_unconverged_probe(trial: Trial) -> bool:
    refits = trial.first.summary.get("refits_converged", [])
    return bool((trial.curve("probe_converged") == 0).any()) or not all(refits)
