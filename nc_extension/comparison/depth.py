"""Where in the backbone the loss sets in, and what a linear probe still finds in the features."""

import math
from collections.abc import Iterable

import pandas as pd
import torch
from torch import Tensor

from nc_extension.comparison.pair import ModelPair
from nc_extension.comparison.scoring import ScoredTask
from nc_extension.measure.similarity import cka
from nc_extension.measure.values import Undefined
from nc_extension.monitor.layers import main_blocks
from nc_extension.readouts.base import Weights
from nc_extension.readouts.probes import converged_probe

PASSES = 2.0
"""The layers together may cost as much as this many passes over the old data."""
FEWEST_SAMPLES, MOST_SAMPLES = 64, 2000
"""Within that cost, the layers are scored on this many samples of the scored split."""
ONSET = 0.25
"""The loss sets in at the layer from which it stays above this share of the backbone's."""
PROBE_SAMPLES = 5
"""A probe needs this many samples of each class to be fitted to."""
COLUMNS = ("layer", "forgetting", "cka", "weight_change", "samples")


def by_layer(pair: ModelPair, old: ScoredTask) -> pd.DataFrame:
    """Score the earlier model with its layers swapped for the later ones, one more at a time."""
    blocks, examples = _tensors_by_block(pair), old.examples
    affordable = int(PASSES * len(examples.rows) / (len(blocks) + 1))
    rows = examples.score[: min(max(affordable, FEWEST_SAMPLES), MOST_SAMPLES)]
    earlier, later = pair.earlier.body, pair.later.body
    all_later = pair.before.read(examples, rows, later, layers=("auto",))
    all_earlier = pair.before.read(examples, rows, layers=("auto",))

    swapped: Weights = {}
    table, predictions = [], all_earlier.predictions
    at_first = old.score(predictions, rows)
    for number, (block, names) in enumerate(blocks.items(), start=1):
        changed = {name: later[name] for name in names if not later[name].equal(earlier[name])}
        swapped |= changed
        if number == len(blocks):
            predictions = all_later.predictions
        elif changed:
            predictions = pair.before.read(examples, rows, swapped).predictions
        alike = math.nan
        if block in all_earlier.layers:
            alike = float(cka(all_earlier.layers[block], all_later.layers[block]))
        lost = at_first - old.score(predictions, rows)
        table.append((block, lost, alike, _relative_change(pair, names), len(rows)))
    return pd.DataFrame(table, columns=COLUMNS)


def onset(layers: pd.DataFrame) -> str | Undefined:
    """Name the first layer from which the loss stays above `ONSET` of what the backbone loses."""
    if layers.empty or layers.forgetting.iloc[-1] <= 0:
        return Undefined("under the old head, the later backbone loses nothing")
    is_lost = layers.forgetting >= ONSET * layers.forgetting.iloc[-1]
    stays_lost = is_lost[::-1].cummin()[::-1]
    return str(layers.layer[stays_lost].iloc[0])


def _tensors_by_block(pair: ModelPair) -> dict[str, list[str]]:
    """List the backbone's tensors by the block that uses them, in the order that the blocks run."""
    subject, calls = pair.before.subject, pair.before.seen.calls
    returns_at = {call.name: place for place, call in enumerate(calls)}
    blocks = [name for name in main_blocks(subject.net, subject.heads) if name in returns_at]
    blocks.sort(key=returns_at.__getitem__)
    tensors: dict[str, list[str]] = {block: [] for block in blocks}
    for name in pair.later.body if blocks else ():
        owner = name.rpartition(".")[0]
        while owner and owner not in returns_at:
            owner = owner.rpartition(".")[0]
        # A class token belongs to a module that holds blocks, and is used before the first of them.
        inside = [block for block in blocks if not owner or block.startswith(f"{owner}.")]
        following = [block for block in blocks if returns_at[block] >= returns_at.get(owner, 0)]
        tensors[(inside or following or blocks[-1:])[0]].append(name)
    return tensors


def _relative_change(pair: ModelPair, names: list[str]) -> float:
    """Return the change of a block's parameters, without its statistics."""
    parameters = dict(pair.before.net.named_parameters()).keys() & names
    earlier, later = pair.earlier.body, pair.later.body
    return relative_change((earlier[name], later[name]) for name in sorted(parameters))


def relative_change(tensors: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Return ‖after − before‖ / ‖before‖ over pairs of (before, after), a piece at a time."""
    change = size = 0.0
    for start, end in tensors:
        for first, second in zip(
            *(own.flatten().split(2**22) for own in (start, end)), strict=True
        ):
            change += float((second.float() - first.float()).square().sum())
            size += float(first.float().square().sum())
    return math.sqrt(change / size) if size else math.nan


def probe_scores(old: ScoredTask, later_features: Tensor) -> tuple[float, float]:
    """Return the accuracy of a linear probe on the earlier features and on the later ones."""
    examples = old.examples
    if examples.labels is None:
        return (Undefined("the old data has no labels"),) * 2
    rows, scored = torch.cat([examples.fit, examples.choose]), examples.score
    labels = examples.labels[rows]
    classes = examples.labels[examples.rows].unique()
    fewest = int(labels.bincount(minlength=int(classes[-1]) + 1)[classes].min())
    if len(classes) < 2 or fewest < PROBE_SAMPLES:
        reason = f"a probe needs two or more old classes, each with {PROBE_SAMPLES} samples to fit"
        return (Undefined(reason),) * 2
    before, after = (
        old.score(converged_probe(features[rows], labels).predict(features[scored]), scored)
        for features in (old.features, later_features)
    )
    return before, after
