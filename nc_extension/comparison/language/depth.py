"""The layer at which a language model's loss sets in."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from nc_extension.comparison.depth import COLUMNS, PASSES, relative_change
from nc_extension.comparison.language.corpus import Corpus, Window, first
from nc_extension.comparison.language.decoder import Decoder, at_scored
from nc_extension.comparison.language.pair import LanguagePair
from nc_extension.comparison.language.weights import ModelWeights, blocks_of
from nc_extension.measure.similarity import cka

FEWEST_TOKENS, MOST_TOKENS = 768, 8192
"""Within the cost of `PASSES`, the layers are scored on this many tokens of the scored split."""
CKA_TOKENS = 512
EMBEDDINGS = "embeddings"


def by_layer(pair: LanguagePair, old: Corpus) -> pd.DataFrame:
    """Score the earlier model with its layers swapped for the later ones, one more at a time."""
    layers = _tensors_by_layer(pair, old.score[0])
    n_tokens = sum(window.n_scored for window in (*old.fit, *old.choose, *old.score))
    affordable = int(PASSES * n_tokens / (len(layers) + 1))
    windows = first(old.score, min(max(affordable, FEWEST_TOKENS), MOST_TOKENS))
    earlier, later = (
        _outputs(own, first(windows, CKA_TOKENS)) for own in (pair.earlier, pair.later)
    )

    tensors, updates = dict(pair.before.weights.tensors), dict(pair.before.weights.updates)
    losses = pair.earlier.losses(windows)
    at_first = loss = float(losses.mean())
    table = []
    for layer, names in layers.items():
        owners = {name.removesuffix(".weight") for name in names}
        its_updates = {k: own for k, own in pair.after.weights.updates.items() if k in owners}
        if its_updates or pair.changed.intersection(names):
            tensors |= {name: pair.after.weights.tensors[name].to(tensors[name]) for name in names}
            updates = {k: own for k, own in updates.items() if k not in owners} | its_updates
            loss = float(
                Decoder(pair.before.net, ModelWeights(tensors, updates)).losses(windows).mean()
            )
        alike = float(cka(earlier[layer], later[layer])) if layer in earlier else math.nan
        change = relative_change((pair.start_of(name), pair.end_of(name)) for name in names)
        table.append((layer, loss - at_first, alike, change, len(losses)))
    return pd.DataFrame(table, columns=COLUMNS)


def _tensors_by_layer(pair: LanguagePair, window: Window) -> dict[str, list[str]]:
    """List the backbone's tensors: all that runs before the blocks, each block, and the rest."""
    blocks, places = blocks_of(pair.before.net), _running_order(pair.earlier, window)
    first_block = min((places.get(block, 0) for block in blocks), default=0)
    layers: dict[str, list[str]] = {name: [] for name in (EMBEDDINGS, *blocks)}
    owners = {name: name.rpartition(".")[0] for name in pair.before.weights.tensors}
    for name in sorted(owners, key=lambda name: places.get(owners[name], 0)):
        layer = next((block for block in blocks if name.startswith(f"{block}.")), None)
        if layer is None:
            layer = EMBEDDINGS if places.get(owners[name], 0) < first_block else owners[name]
        if name not in pair.head:
            layers.setdefault(layer, []).append(name)
    return layers


def _running_order(model: Decoder, window: Window) -> dict[str, int]:
    places: dict[str, int] = {}

    def note(name: str, _module: nn.Module, _inputs: Any) -> None:
        places.setdefault(name, len(places))

    with ExitStack() as hooks:
        for name, module in model.net.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        model.features([Window(window.tokens[:2], window.document)])
    return places


def _outputs(model: Decoder, windows: list[Window]) -> dict[str, Tensor]:
    """Return each block's output for some tokens.

    A window's first token is left out, since its state can be a hundred times as large as others.
    """
    taken: dict[str, list[Tensor]] = {}

    def take(name: str, window: Window, _block: nn.Module, _inputs: Any, output: Any) -> None:
        states = at_scored(output[0] if isinstance(output, tuple) else output, [window])
        taken.setdefault(name, []).append(states[int(window.tokens.scored[1]) :][:CKA_TOKENS].cpu())

    for window in windows:
        with ExitStack() as hooks:
            for name, block in blocks_of(model.net).items():
                hooks.enter_context(block.register_forward_hook(partial(take, name, window)))
            model.features([window])
    joined = {name: torch.cat(parts).float() for name, parts in taken.items()}
    return {name: states for name, states in joined.items() if len(states) > 1}
