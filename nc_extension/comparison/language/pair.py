"""The two language models, and the weights that lie between theirs."""

import gc
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from nc_extension.comparison.language.adapters import LanguageModel, fits_adapter, with_adapter
from nc_extension.comparison.language.decoder import Decoder
from nc_extension.comparison.language.weights import (
    LowRank,
    ModelWeights,
    Updates,
    are_tied,
    assembled,
    copies,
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
        def without_tokens(model: LanguageModel) -> Weights:
            tensors = model.weights.tensors
            return tensors | {name: tensors[name][:0] for name in self.by_token & tensors.keys()}

        earlier, later = without_tokens(self.before), without_tokens(self.after)
        if faults := mismatches(earlier, later, "before", "after"):
            raise InputError(
                f"the two models have different architectures: {faults}; give a model and a "
                "fine-tuned copy of it"
            )

    @cached_property
    def earlier(self) -> Decoder:
        return Decoder(self.before.net, self.before.weights)

    @cached_property
    def later(self) -> Decoder:
        return Decoder(self.after.net, self.after.weights)

    @cached_property
    def head(self) -> tuple[str, str]:
        """The names of the head's weight and of its bias, which it may lack."""
        _, weight = embedding_names(self.after.net)
        return weight, f"{weight.removesuffix('weight')}bias"

    @cached_property
    def by_token(self) -> set[str]:
        """The tensors that have a row for each token."""
        return {*embedding_names(self.after.net), *self.head}

    @property
    def n_tokens(self) -> tuple[int, int]:
        """The sizes of the two vocabularies."""
        weight, _ = self.head
        return len(self.before.weights.tensors[weight]), len(self.after.weights.tensors[weight])

    def start_of(self, name: str) -> Tensor:
        """Return an earlier tensor in the later one's form. Added tokens keep their later rows."""
        start, end = self.before.weights.tensors[name], self.after.weights.tensors[name]
        start = start.to(end)
        if name in self.by_token and len(start) != len(end):
            start = torch.cat([start[: len(end)], end[len(start) :]])
        if layer_update := self._update_of(name, self.before.weights.updates):
            start = self.updated(name, start, layer_update)
        return start

    @cached_property
    def changed(self) -> set[str]:
        """The tensors that differ, leaving aside the later model's adapter."""
        later = self.after.weights.tensors
        return {name for name in later if not torch.equal(self.start_of(name), later[name])}

    def mixed(self, share: float, updates: Updates | None = None) -> ModelWeights:
        """Return (1 − share) · before + share · after, with `updates` in place of after's.

        The updates are added into the weights, unless the adapter can hold it all.
        """
        if updates is None:
            own = self.after.weights.updates
            updates = {name: LowRank(u.down, share * u.up) for name, u in own.items()}
        weights = ModelWeights(self.with_mixed(self.changed, share), updates)
        if fits_adapter(self.after, weights):
            return weights
        self._merge(weights.tensors, updates)  # in place, so that there is one copy at a time
        return ModelWeights(weights.tensors)

    def with_mixed(self, names: set[str], share: float) -> Weights:
        """Return the later tensors, with those of these names interpolated."""
        if getattr(self.after.net, "hf_device_map", None):
            gc.collect()  # its hooks form cycles, which would keep the previous mixture alive
        earlier, later = self.before.weights.tensors, self.after.weights.tensors
        tensors = dict(later)
        made: dict[tuple[int, int], Tensor] = {}
        for name in names:
            sources = id(earlier[name]), id(later[name])  # tied tensors stay tied
            if sources not in made:
                made[sources] = torch.lerp(self.start_of(name), later[name], share)
            tensors[name] = made[sources]
        return tensors

    def settled(self, weights: ModelWeights) -> ModelWeights:
        """Return the weights as they would be saved: merged, unless the adapter can hold them."""
        if fits_adapter(self.after, weights):
            return weights
        tensors = dict(weights.tensors)
        self._merge(tensors, weights.updates)
        return ModelWeights(tensors)

    def _merge(self, tensors: Weights, updates: Updates) -> None:
        for layer, update in updates.items():
            name = f"{layer}.weight"
            tensors[name] = self.updated(name, tensors[name], update)

    def updated(self, name: str, weight: Tensor, update: LowRank) -> Tensor:
        """Add an update to the weight of this name."""
        change = update.up.to(weight.device).float() @ update.down.to(weight.device).float()
        layer = self.after.net.get_submodule(name.removesuffix(".weight"))
        return (weight + (change.T if is_transposed(layer) else change)).to(weight.dtype)

    def end_of(self, name: str) -> Tensor:
        """Return a later tensor, with the adapter's update of it."""
        end = self.after.weights.tensors[name]
        update = self._update_of(name, self.after.weights.updates)
        return self.updated(name, end, update) if update else end

    def is_untied(self, tensors: Weights) -> bool:
        """Tell whether these weights have two embeddings, where either model has one."""
        was_tied = self.before.is_tied or self.after.is_tied
        return was_tied and not are_tied(self.after.net, tensors)

    def model_of(self, weights: ModelWeights) -> nn.Module:
        """Return a model to keep, from weights that are `settled`.

        A whole model shares nothing with the user's, so it can be trained further.
        """
        if fits_adapter(self.after, weights):
            return with_adapter(self.after, weights)
        later = self.after.weights.tensors
        shared = {name: tensor for name, tensor in weights.tensors.items() if tensor is later[name]}
        model = assembled(self.after.net, weights.tensors | copies(shared))
        if not are_tied(model, weights.tensors):
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
        return model.requires_grad_()

    @staticmethod
    def _update_of(name: str, updates: Updates) -> LowRank | None:
        return updates.get(name.removesuffix(".weight"))
