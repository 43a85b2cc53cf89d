"""The comparison of two causal language models, from their documents to the result."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from nc_extension.comparison.depth import onset
from nc_extension.comparison.language import depth, tables
from nc_extension.comparison.language.adapters import LanguageModel, both_models, fits_adapter
from nc_extension.comparison.language.corpus import Corpus, window_length
from nc_extension.comparison.language.decoder import Decoder
from nc_extension.comparison.language.pair import LanguagePair
from nc_extension.comparison.language.parts import LossParts, split_forgetting
from nc_extension.comparison.language.scoring import (
    Losses,
    by_document,
    mean_and_interval,
    perplexity,
)
from nc_extension.comparison.language.search import LossSearch
from nc_extension.comparison.language.tokens import Document, documents_of
from nc_extension.comparison.options import CompareOptions
from nc_extension.comparison.progress import step
from nc_extension.comparison.repairs.attempts import Attempts
from nc_extension.comparison.result import NO_NEW_DATA, Comparison, with_reasons
from nc_extension.errors import InputError
from nc_extension.measure.device import full_precision
from nc_extension.measure.values import Undefined
from nc_extension.seeds import random_streams_kept

DataSets = dict[str, dict[int, Document]]
"""Each data set's documents by their row."""
UNKNOWN_TOKENS = Undefined("the new data has tokens that were added in fine-tuning")


@dataclass(frozen=True)
class Baseline:
    """The earlier model and the documents, against which any number of later models are set."""

    before: LanguageModel
    old: Corpus
    new: Corpus | None
    on_old: Losses
    tokenizer: Any
    window: int
    options: CompareOptions

    @classmethod
    def of(
        cls,
        before: LanguageModel,
        data: tuple[DataSets, DataSets | None],
        tokenizer: Any,
        options: CompareOptions,
    ) -> "Baseline":
        """Split the old and the new data, and score the earlier model on the old."""
        config = before.net.config.get_text_config()
        window = window_length(config, options.window)
        opening = getattr(config, "bos_token_id", None)
        old = Corpus.of(data[0], window, opening, options.seed)
        new = None if data[1] is None else Corpus.of(data[1], window, opening, options.seed)
        _check_vocabulary(old, "old", before, "before")
        model = Decoder(before.net, before.variant)
        if model.looks_ahead():
            raise InputError(
                "before sees the tokens that it predicts; give a causal language model"
            )
        with step("Scoring the earlier model"):
            return cls(
                before, old, new, Losses.of(model, "before", old), tokenizer, window, options
            )


@dataclass(frozen=True)
class Examination:
    """One later model's losses, and the parts of its forgetting."""

    baseline: Baseline
    pair: LanguagePair
    parts: LossParts
    on_new: Losses | None

    @classmethod
    def of(cls, baseline: Baseline, after: LanguageModel) -> "Examination":
        pair, old, new = LanguagePair(baseline.before, after), baseline.old, baseline.new
        _check_vocabulary(old, "old", after, "after")
        _check_vocabulary(new, "new", after, "after")
        with step("Scoring the later model"):
            on_new = None if new is None else Losses.of(pair.later, "after", new)
        with step("Splitting the forgetting into its parts"):
            return cls(baseline, pair, split_forgetting(pair, old, baseline.on_old), on_new)

    def forgetting(self) -> dict[str, Any]:
        """Return the summary's values on the old text."""
        before, after, parts = self.baseline.on_old, self.parts.after, self.parts.parts
        scored = by_document(self.baseline.old, {"rise": after.on_score - before.on_score})
        _, low, high = mean_and_interval(scored, scored.rise)
        forgetting = after.scored - before.scored
        recoverable: float = Undefined("the forgetting can't be told from 0")
        if low > 0 and forgetting > 0:
            recoverable = (parts["head"] + parts["drift"]) / forgetting
        return {
            "old_samples": len(scored),
            "old_tokens": len(after.on_score),
            "old_before": before.scored,
            "old_after": after.scored,
            "forgetting": forgetting,
            "forgetting_low": low,
            "forgetting_high": high,
            **{f"forgetting_{part}": nats for part, nats in parts.items()},
            "recoverable": recoverable,
        }

    @property
    def new_choosing(self) -> float:
        return math.nan if self.on_new is None else self.on_new.choosing

    @property
    def limit(self) -> float:
        """The highest loss on the new text's choosing split that is within the tolerance."""
        return self.new_choosing * (1 + self.baseline.options.allowed_loss / 100)


def compare_language_models(
    before: nn.Module,
    after: nn.Module,
    data: tuple[Any, Any],
    tokenizer: Any,
    options: CompareOptions,
) -> Comparison:
    """Compare two modules on the old and the new data, as they are given to `compare`."""
    with measuring():
        earlier, later = both_models(before, after)
        padding = _padding_token(tokenizer, later.net.config.get_text_config())
        old = _data_sets(data[0], "old", tokenizer, padding)
        new = None if data[1] is None else _data_sets(data[1], "new", tokenizer, padding)
        baseline = Baseline.of(earlier, (old, new), tokenizer, options)
        examination = Examination.of(baseline, later)
        return concluded(examination, examination.limit)


@contextmanager
def measuring() -> Iterator[None]:
    """Run each model in its own precision, and leave the user's random streams as they were."""
    with (
        random_streams_kept(),
        torch.no_grad(),
        full_precision(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
    ):
        yield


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

    n_before, n_after = pair.n_tokens
    summary: dict[str, Any] = {"score": "loss", "head": "widened" if n_after > n_before else "kept"}
    summary |= examination.forgetting() | {"layer": onset(layers)}
    summary |= _repair(search, scored)
    summary |= {
        "is_adapter": fits_adapter(pair.after, best),
        "is_untied": pair.is_untied(best.tensors),
    }
    summary |= {
        "window": baseline.window,
        "tolerance": options.allowed_loss,
        "seed": int(options.seed),
    }
    for key in (f"{data}_{model}" for data in ("old", "new") for model in tables.MODELS):
        summary[f"{key}_perplexity"] = perplexity(summary[key])

    corpora = {"old": old} if new is None else {"old": old, "new": new}
    samples = [tables.document_table(own, data, scored[data]) for data, own in corpora.items()]
    model = pair.model_of(best) if repaired else pair.after.given
    return Comparison(
        summary=with_reasons(summary),
        by_class=tables.by_data_set(scored),
        by_layer=layers,
        repairs=search.tried.table(),
        samples=pd.concat(samples, ignore_index=True),
        lost=tables.worst_passages(old, on_old, baseline.tokenizer),
        repaired=model,
        for_old=model,
    )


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
    old, values = scored["old"], dict[str, Any](repair=search.tried.best.repair)
    values["old_repaired"] = float(old.repaired.sum(skipna=False) / old.tokens.sum())
    if not search.tried.has_repair:
        values["why_no_repair"] = search.why_none
    if (new := scored.get("new")) is None:
        unknown = (
            "new_before",
            "new_after",
            "new_repaired",
            "new_lost_low",
            "new_lost_high",
            "new_limit",
        )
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


def _data_sets(given: Any, name: str, tokenizer: Any, padding: int | None) -> DataSets:
    """A mapping holds several data sets by name, unless it is one batch of token ids."""
    is_several = isinstance(given, Mapping) and "input_ids" not in given
    named = given if is_several and given else {name: given}
    return {
        str(key): dict(enumerate(documents_of(own, str(key), tokenizer, padding)))
        for key, own in named.items()
    }


def _padding_token(tokenizer: Any, config: Any) -> int | None:
    """A model without a padding token, like GPT-2, is usually padded with its closing token."""
    names = ("pad_token_id", "eos_token_id")
    ids = (getattr(owner, name, None) for name in names for owner in (tokenizer, config))
    return next((own for own in ids if isinstance(own, int)), None)


def _check_vocabulary(corpus: Corpus | None, data: str, model: LanguageModel, name: str) -> None:
    n_tokens = len(model.net.get_output_embeddings().weight)
    if corpus is not None and corpus.largest_id >= n_tokens:
        raise InputError(
            f"the {data} data has the token {corpus.largest_id}, but {name} has only {n_tokens} "
            f"tokens; give it without the tokens that {name} lacks, and as plain text if they are "
            "those of a chat template"
        )
