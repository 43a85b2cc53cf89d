"""Runs a language model in two halves, so that the logits of only a few tokens exist at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from nc_extension.comparison.language.corpus import Window
from nc_extension.comparison.language.tokens import Tokens
from nc_extension.comparison.language.weights import LowRank, ModelWeights, assembled

BATCH_TOKENS = {"cpu": 1024, "gpu": 4096}
"""A batch has this many tokens, padding included, or one window if that is longer."""
LOGIT_TOKENS = {"cpu": 256, "gpu": 1024}
"""The logits of this many tokens are held at once."""


class Decoder:
    """A model's architecture with the given weights. The model itself is not touched."""

    def __init__(self, net: Any, weights: ModelWeights) -> None:
        self.net = assembled(net, weights.tensors)
        for name, update in weights.updates.items():
            self.net.get_submodule(name).register_forward_hook(partial(_add_update, update))
        self.head = self.net.get_output_embeddings()
        embedding = self.net.get_input_embeddings()
        hook = getattr(embedding, "_hf_hook", None)
        is_away = embedding.weight.is_meta and hook is not None
        self.device = torch.device(hook.execution_device if is_away else embedding.weight.device)  # type: ignore[union-attr]
        self._kind = "cpu" if self.device.type == "cpu" else "gpu"
        self._one_token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self._backbone_output: Any = None

    @property
    def logit_tokens(self) -> int:
        return LOGIT_TOKENS[self._kind]

    def features(self, batch: list[Window]) -> Tensor:
        """Return the head's input for each scored token, as (tokens, d), window after window.

        The padding is on the right, where a causal model can't see it, so it needs no mask.
        """
        ids = pad_sequence([window.tokens.ids[:-1] for window in batch], batch_first=True)
        taken = []

        def take(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:1, :1]

        with self.head.register_forward_pre_hook(take):
            self.net(input_ids=ids.to(self.device), use_cache=False)
        return at_scored(taken[0], batch)

    def looks_ahead(self) -> bool:
        """Tell whether a token's features depend on a later token, as in an encoder."""
        scored = torch.tensor([False, True, False, False])
        pair = [Window(Tokens(torch.tensor([3, 2, last, 2]), scored), 0) for last in (2, 3)]
        first, second = self.features(pair)
        rounding = 10 * torch.finfo(first.dtype).eps + 1e-5
        return bool((first - second).float().norm() > rounding * first.float().norm())

    def logits(self, features: Tensor) -> Tensor:
        """Apply the head, and whatever the model does after it, such as capping the logits."""
        given = features.to(self.head.weight.dtype)[None]

        def give(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return given.to(inputs[0].device)

        with self.head.register_forward_pre_hook(give), self._backbone_skipped():
            return self.net(input_ids=self._one_token, use_cache=False).logits[0].float()

    def losses_from(self, features: Tensor, batch: list[Window]) -> Tensor:
        """Return each scored token's loss under this head."""
        targets = torch.cat([window.tokens.targets for window in batch])
        losses = []
        for start in range(0, len(targets), self.logit_tokens):
            part = slice(start, start + self.logit_tokens)
            logits = self.logits(features[part])
            losses.append(cross_entropy(logits, targets[part].to(logits.device), reduction="none"))
        return torch.cat(losses).cpu()

    def losses(self, windows: list[Window]) -> Tensor:
        """Return each scored token's loss, window after window."""
        return self.per_token(windows, lambda batch: self.losses_from(self.features(batch), batch))

    def per_token(self, windows: list[Window], measure: Callable[[list[Window]], Tensor]) -> Tensor:
        """Measure the windows in batches, and put the tokens' values back in the given order."""
        values: dict[int, Tensor] = {}
        for batch in self.batches(windows):
            each = measure(batch).split([window.n_scored for window in batch])
            values |= zip(map(id, batch), each, strict=True)
        return torch.cat([values[id(window)] for window in windows]).double()

    def batches(self, windows: list[Window]) -> Iterator[list[Window]]:
        """Yield windows of like length together, and show progress if that takes long."""
        by_length = sorted(windows, key=lambda window: -len(window.tokens))
        with tqdm(total=len(windows), unit=" windows", delay=2, leave=False, disable=None) as bar:
            for batch in batched(by_length, BATCH_TOKENS[self._kind]):
                yield batch
                bar.update(len(batch))

    @contextmanager
    def _backbone_skipped(self) -> Iterator[None]:
        """Let the backbone repeat one output, since the head is about to get another input."""
        backbone = self.net.base_model
        if backbone is self.net:
            yield
            return
        if self._backbone_output is None:
            with torch.no_grad():
                self._backbone_output = backbone(input_ids=self._one_token, use_cache=False)
        own = vars(backbone).get("forward")
        backbone.forward = lambda *_args, **_kwargs: self._backbone_output
        try:
            yield
        finally:
            del backbone.forward
            if own is not None:
                backbone.forward = own


def batched(windows: Iterable[Window], n_tokens: int) -> Iterator[list[Window]]:
    """Join consecutive windows while they have at most this many tokens, once they are padded."""
    batch: list[Window] = []
    longest = 0
    for window in windows:
        longest = max(longest, len(window.tokens))
        if batch and (len(batch) + 1) * longest > n_tokens:
            yield batch
            batch, longest = [], len(window.tokens)
        batch.append(window)
    if batch:
        yield batch


def at_scored(states: Tensor, batch: list[Window]) -> Tensor:
    """Keep those of a batch's (windows, positions, d) states that predict a scored token."""
    predicts = pad_sequence([window.tokens.scored[1:] for window in batch], batch_first=True)
    return states[predicts.to(states.device)]


def _add_update(update: LowRank, _layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    down, up = update.down.to(output.device), update.up.to(output.device)
    return (output + linear(linear(inputs[0].to(down), down), up)).to(output.dtype)
