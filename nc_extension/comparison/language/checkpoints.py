"""Compares every checkpoint of a training run, and chooses the one to repair."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from nc_extension.comparison.language.adapters import LanguageModel
from nc_extension.comparison.language.compare import Baseline, Examination, concluded
from nc_extension.comparison.progress import step
from nc_extension.comparison.result import Comparison, with_reasons
from nc_extension.errors import InputError, one_line, warn


@dataclass(frozen=True)
class Checkpoint:
    """A model that is loaded only while it is needed, so that one is in memory at a time."""

    name: str
    step: int
    load: Callable[[], LanguageModel]


def compare_checkpoints(baseline: Baseline, checkpoints: list[Checkpoint]) -> Comparison:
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
    allowed = [
        own for own, is_allowed in zip(checkpoints, table.allowed, strict=True) if is_allowed
    ]
    chosen = allowed[-1]
    if baseline.new is not None and len(allowed) > 1:
        chosen = min(allowed, key=lambda own: _promise(baseline, own, limit))
    result = concluded(Examination.of(baseline, chosen.load()), limit)
    table["chosen"] = table.checkpoint == chosen.name
    summary = result.summary | {"checkpoint": chosen.name, "checkpoints": len(checkpoints)}
    return replace(result, summary=summary, by_checkpoint=table)


def _row(examination: Examination) -> dict[str, Any]:
    values, on_new = examination.forgetting(), examination.on_new
    del values["old_samples"], values["old_tokens"], values["forgetting_statistics"]
    return with_reasons(values) | {
        "new_after": math.nan if on_new is None else on_new.scored,
        "new_choosing": math.nan if on_new is None else on_new.choosing,
        "limit": examination.limit,
    }


def _promise(baseline: Baseline, checkpoint: Checkpoint, limit: float) -> float:
    """Return the old loss that the cheapest repair leaves. The others start from that one."""
    with step(f"Trying a repair of {checkpoint.name}"):
        search = Examination.of(baseline, checkpoint.load()).search(limit)
        if baseline.options.repair:
            search.interpolate()
        return search.tried.best.old
