"""Repairs a language model that has been examined, and gathers the result."""

import math
from typing import Any

import pandas as pd
from torch import Tensor

from nc_extension.comparison.depth import onset
from nc_extension.comparison.language import depth, tables
from nc_extension.comparison.language.adapters import fits_adapter
from nc_extension.comparison.language.corpus import Corpus
from nc_extension.comparison.language.decoder import Decoder
from nc_extension.comparison.language.examination import Examination
from nc_extension.comparison.language.scoring import (
    by_document,
    mean_and_interval,
    perplexity,
)
from nc_extension.comparison.language.search import LossSearch
from nc_extension.comparison.language.weights import ModelWeights
from nc_extension.comparison.progress import step
from nc_extension.comparison.repairs.attempts import Attempts
from nc_extension.comparison.result import NO_NEW_DATA, Comparison, with_reasons
from nc_extension.measure.values import Undefined

UNKNOWN_TOKENS = Undefined("the new data has tokens that were added in fine-tuning")


def concluded(examination: Examination, limit: float) -> Comparison:
    """Find the layer, make the best repair whose new loss is within `limit`, and score it."""
    baseline, pair = examination.baseline, examination.pair
    old, new, options = baseline.old, baseline.new, baseline.options
    with step("Finding the layer"):
        layers = depth.by_layer(pair, old)
    tried = Attempts(
        examination.parts.after.choosing, examination.new_choosing, limit, are_losses=True
    )
    search = LossSearch(pair, old, new, tried)
    if options.repair:
        search.run(baseline.on_old.choosing, examination.parts, int(options.seed))
    with step("Scoring the repair"):
        best = pair.settled(search.make_best())
        repaired = Decoder(pair.after.net, best) if search.tried.has_repair else None
        on_old = {"before": baseline.on_old.on_score, "after": examination.parts.after.on_score}
        on_old["repaired"] = repaired.losses(old.score) if repaired else on_old["after"]
        scored = {"old": by_document(old, on_old)}
        if new is not None:
            scored["new"] = by_document(new, _new_losses(examination, new, repaired))

    corpora = {"old": old} if new is None else {"old": old, "new": new}
    samples = [tables.document_table(own, data, scored[data]) for data, own in corpora.items()]
    model = pair.model_of(best) if repaired else pair.after.given
    return Comparison(
        summary=_summary(examination, onset(layers), _repair(search, scored), best),
        by_class=tables.by_data_set(scored),
        by_layer=layers,
        repairs=search.tried.table(),
        samples=pd.concat(samples, ignore_index=True),
        lost=tables.worst_passages(old, on_old, baseline.tokenizer),
        repaired=model,
        for_old=model,
    )


def _summary(
    examination: Examination, layer: str | Undefined, repair: dict[str, Any], best: ModelWeights
) -> dict[str, Any]:
    pair, options = examination.pair, examination.baseline.options
    n_before, n_after = pair.n_tokens
    summary = {
        "score": "loss",
        "head": "widened" if n_after > n_before else "kept",
        **examination.forgetting(),
        "layer": layer,
        **repair,
        "is_adapter": fits_adapter(pair.after, best),
        "is_untied": pair.is_untied(best.tensors),
        "window": examination.baseline.window,
        "tolerance": options.allowed_loss,
        "seed": int(options.seed),
    }
    losses = [f"{data}_{model}" for data in ("old", "new") for model in tables.MODELS]
    return with_reasons(summary | {f"{key}_perplexity": perplexity(summary[key]) for key in losses})


def _new_losses(
    examination: Examination, new: Corpus, repaired: Decoder | None
) -> dict[str, Tensor]:
    assert examination.on_new is not None
    pair, after = examination.pair, examination.on_new.on_score
    can_read = new.largest_id < pair.n_tokens[0]
    return {
        "before": pair.earlier.losses(new.score) if can_read else after * math.nan,
        "after": after,
        "repaired": repaired.losses(new.score) if repaired else after,
    }


def _repair(search: LossSearch, scored: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Return the summary's values for the chosen repair, which are of the scored split."""
    old = scored["old"]
    values: dict[str, Any] = {"repair": search.tried.best.repair}
    values["old_repaired"] = float(old.repaired.sum(skipna=False) / old.tokens.sum())
    if not search.tried.has_repair:
        values["why_no_repair"] = search.why_none
    if (new := scored.get("new")) is None:
        unknown = [f"new_{key}" for key in (*tables.MODELS, "lost_low", "lost_high", "limit")]
        return values | {"new_samples": 0, "new_tokens": 0} | dict.fromkeys(unknown, NO_NEW_DATA)
    before, after, repaired = (mean_and_interval(new, new[model])[0] for model in tables.MODELS)
    _, low, high = mean_and_interval(new, new.repaired - new.after)
    return values | {
        "new_samples": len(new),
        "new_tokens": int(new.tokens.sum()),
        "new_before": UNKNOWN_TOKENS if math.isnan(before) else before,
        "new_after": after,
        "new_repaired": repaired,
        "new_lost_low": low,
        "new_lost_high": high,
        "new_limit": search.tried.limit,
    }
