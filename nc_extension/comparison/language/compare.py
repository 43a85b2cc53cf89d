"""Compares two causal language models that are given from Python."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from nc_extension.comparison.language.adapters import both_models
from nc_extension.comparison.language.conclusion import concluded
from nc_extension.comparison.language.examination import Baseline, DataSets, Examination, measuring
from nc_extension.comparison.language.tokens import documents_of
from nc_extension.comparison.options import CompareOptions
from nc_extension.comparison.result import Comparison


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
