"""Scores an earlier language model once, and sets any number of later ones against it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from nc_extension.comparison.language.adapters import LanguageModel
from nc_extension.comparison.language.corpus import Corpus, window_length
from nc_extension.comparison.language.decoder import Decoder
from nc_extension.comparison.language.pair import LanguagePair
from nc_extension.comparison.language.parts import LossParts, split_forgetting
from nc_extension.comparison.language.scoring import (
    Losses,
    by_document,
    mean_and_interval,
)
from nc_extension.comparison.language.tokens import Document
from nc_extension.comparison.options import CompareOptions
from nc_extension.comparison.progress import step
from nc_extension.errors import InputError
from nc_extension.measure.device import full_precision
from nc_extension.measure.values import Undefined
from nc_extension.seeds import random_streams_kept

DataSets = dict[str, dict[int, Document]]
"""Each data set's documents by their row."""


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
        model = Decoder(before.net, before.weights)
        if model.looks_ahead():
            raise InputError(
                "before sees the tokens that it predicts; give a causal language model"
            )
        with step("Scoring the earlier model"):
            on_old = Losses.of(model, "before", old)
        return cls(before, old, new, on_old, tokenizer, window, options)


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


def _check_vocabulary(corpus: Corpus | None, data: str, model: LanguageModel, name: str) -> None:
    n_tokens = len(model.net.get_output_embeddings().weight)
    if corpus is not None and corpus.largest_id >= n_tokens:
        raise InputError(
            f"the {data} data has the token {corpus.largest_id}, but {name} has only {n_tokens} "
            f"tokens; give it without the tokens that {name} lacks, and as plain text if they are "
            "those of a chat template"
        )
