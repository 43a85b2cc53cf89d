"""The two language models, and the weights that lie between theirs."""

import gc
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.comparison.language.adapters import LanguageModel, fits_adapter, with_adapter
from nc_extension.comparison.language.decoder import Decoder
from nc_extension.comparison.language.weights import (
    LowRank,
    Updates,
    Variant,
    assembled,
    embedding_names,
    is_transposed,
)
from nc_extension.comparison.matching import mismatches
from nc_extension.errors import InputError
from nc_extension.readouts.base import Weights


@dataclass(frozen=True)
class LanguagePair:
    """A model before and after fine-tuning. They differ at most in the size of their vocabulary."""

    before: LanguageModel
    after: LanguageModel

    def __post_init__(self) -> None:
        shapes = (
            {k: v[:0] if k in self.by_token else v for k, v in own.variant.tensors.items()}
            for own in (self.before, self.after)
        )
        if faults := mismatches(next(shapes), next(shapes), "before", "after"):
            raise InputError(
                f"the two models have different architectures: {faults}; give a model and a "
                "fine-tuned copy of it"
            )

    @cached_property
    def earlier(self) -> Decoder:
        return Decoder(self.before.net, self.before.variant)

    @cached_property
    def later(self) -> Decoder:
        return Decoder(self.after.net, self.after.variant)

    @cached_property
    def by_token(self) -> tuple[str, str, str]:
        """The tensors with a row for each token: the embedding, and the head's weight and bias."""
        embedding, head = embedding_names(self.after.net)
        return embedding, head, f"{head.removesuffix('weight')}bias"

    @property
    def n_tokens(self) -> tuple[int, int]:
        """The sizes of the two vocabularies."""
        head = self.by_token[1]
        return len(self.before.variant.tensors[head]), len(self.after.variant.tensors[head])

    def start_of(self, name: str) -> Tensor:
        """Return an earlier tensor in the later one's form. Added tokens keep their later rows."""
        start, end = self.before.variant.tensors[name], self.after.variant.tensors[name]
        start = start.to(end)
        if name in self.by_token and len(start) != len(end):
            start = torch.cat([start[: len(end)], end[len(start) :]])
        if layer_update := self._update_of(name, self.before.variant.updates):
            start = self.updated(name, start, layer_update)
        return start

    @cached_property
    def changed(self) -> set[str]:
        """The tensors that differ, leaving aside the later model's adapter."""
        later = self.after.variant.tensors
        return {name for name in later if not torch.equal(self.start_of(name), later[name])}

    def mixed(self, share: float, updates: Updates | None = None, *, merge: bool) -> Variant:
        """Return (1 − share) · before + share · after, with `updates` in place of after's.

        With `merge`, the updates are added into the weights, unless the adapter can hold it all.
        """
        if getattr(self.after.net, "hf_device_map", None):
            gc.collect()  # its hooks form cycles, which would keep the previous mixture alive
        earlier, later = self.before.variant.tensors, self.after.variant.tensors
        if updates is None:
            own = self.after.variant.updates
            updates = {name: LowRank(u.down, share * u.up) for name, u in own.items()}
        tensors, made = dict(later), dict[tuple[int, int], Tensor]()
        for name in self.changed:
            sources = id(earlier[name]), id(later[name])  # tied tensors stay tied
            if sources not in made:
                made[sources] = torch.lerp(self.start_of(name), later[name], share)
            tensors[name] = made[sources]
        made.clear()
        return self.settled(Variant(tensors, updates)) if merge else Variant(tensors, updates)

    def settled(self, variant: Variant) -> Variant:
        """Return the weights as they would be saved. This uses up the variant's dictionary."""
        if fits_adapter(self.after, variant):
            return variant
        tensors = variant.tensors
        for layer, update in variant.updates.items():
            name = f"{layer}.weight"
            tensors[name] = self.updated(name, tensors[name], update)
        return Variant(tensors)

    def updated(self, name: str, weight: Tensor, update: LowRank) -> Tensor:
        """Add an update to the weight of this name."""
        change = update.up.to(weight.device).float() @ update.down.to(weight.device).float()
        layer = self.after.net.get_submodule(name.removesuffix(".weight"))
        return (weight + (change.T if is_transposed(layer) else change)).to(weight.dtype)

    def end_of(self, name: str) -> Tensor:
        """Return a later tensor, with the adapter's update of it."""
        end, update = (
            self.after.variant.tensors[name],
            self._update_of(name, self.after.variant.updates),
        )
        return self.updated(name, end, update) if update else end

    def is_untied(self, tensors: Weights) -> bool:
        """Tell whether these weights have two embeddings, where the later model should have one."""
        embedding, head, _ = self.by_token
        config = self.after.net.config.get_text_config()
        is_meant = getattr(config, "tie_word_embeddings", False)
        return is_meant and tensors[embedding] is not tensors[head]

    def model_of(self, variant: Variant) -> nn.Module:
        """Return a model to keep, from weights that are `settled`."""
        if fits_adapter(self.after, variant):
            return with_adapter(self.after, variant)
        model: Any = assembled(self.after.net, variant.tensors)
        if self.is_untied(variant.tensors):
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
        return model

    @staticmethod
    def _update_of(name: str, updates: Updates) -> LowRank | None:
        return updates.get(name.removesuffix(".weight"))
