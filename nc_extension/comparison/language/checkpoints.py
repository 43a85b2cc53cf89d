"""Compares every checkpoint of a training run, and chooses the one to repair."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from nc_extension.comparison.language.adapters import LanguageModel
from nc_extension.comparison.language.conclusion import concluded
from nc_extension.comparison.language.examination import Baseline, Examination
from nc_extension.comparison.language.pair import LanguagePair
from nc_extension.comparison.language.search import LossSearch
from nc_extension.comparison.progress import step
from nc_extension.comparison.repairs.attempts import Attempts
from nc_extension.comparison.result import Comparison, with_reasons
from nc_extension.errors import InputError, one_line, warn


@dataclass(frozen=True)
class SavedStep:
    """A model that is loaded only while it is needed, so that one is in memory at a time."""

    name: str
    step: int
    load: Callable[[], LanguageModel]


def compare_checkpoints(baseline: Baseline, checkpoints: list[SavedStep]) -> Comparison:
    """Return the comparison of the checkpoint to take, with a table of them all."""
    rows, errors = [], []
    for checkpoint in checkpoints:
        row: dict[str, Any] = {"checkpoint": checkpoint.name, "step": checkpoint.step}
        try:
            with step(f"Comparing {checkpoint.name}"):
                row |= _row(Examination.of(baseline, checkpoint.load()))
        except InputError as error:  # a run that diverged or was killed still has sound ones
            warn(f"Leaving out {checkpoint.name}: {one_line(error)}.")
            row["why_no_scores"] = one_line(error)
            errors.append(error)
        rows.append(row)
    if len(errors) == len(checkpoints):
        raise errors[0]

    table = pd.DataFrame(rows)
    limit = float(table.pop("limit").min())
    table["allowed"] = table.forgetting.notna() & ~(table.new_choosing > limit)
    allowed = table.index[table.allowed]
    chosen = checkpoints[allowed[-1]]
    if baseline.new is not None and len(allowed) > 1:
        left = {
            n: _left_by_interpolation(baseline, checkpoints[n], rows[n], limit) for n in allowed
        }
        chosen = checkpoints[min(left, key=left.__getitem__)]
    result = concluded(Examination.of(baseline, chosen.load()), limit)
    table["chosen"] = table.checkpoint == chosen.name
    summary = result.summary | {"checkpoint": chosen.name, "checkpoints": len(checkpoints)}
    return replace(result, summary=summary, by_checkpoint=table)


def _row(examination: Examination) -> dict[str, Any]:
    values, on_new = examination.forgetting(), examination.on_new
    del values["old_samples"], values["old_tokens"], values["forgetting_statistics"]
    return with_reasons(values) | {
        "new_after": math.nan if on_new is None else on_new.scored,
        "old_choosing": examination.parts.after.choosing,
        "new_choosing": examination.new_choosing,
        "limit": examination.limit,
    }


def _left_by_interpolation(
    baseline: Baseline, checkpoint: SavedStep, row: dict[str, Any], limit: float
) -> float:
    """Return the old loss after the cheapest repair. Distilling every checkpoint takes too long."""
    tried = Attempts(row["old_choosing"], row["new_choosing"], limit, are_losses=True)
    if baseline.options.repair:
        pair = LanguagePair(baseline.before, checkpoint.load())
        LossSearch(pair, baseline.old, baseline.new, tried).interpolate()
    return tried.best.old
