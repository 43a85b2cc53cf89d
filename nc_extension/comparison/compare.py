"""`compare`: what a model forgot in one fine-tuning, why, and a repaired model."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from nc_extension.comparison import depth, folder, tables
from nc_extension.comparison.examples import Examples
from nc_extension.comparison.language.compare import compare_language_models
from nc_extension.comparison.libraries import are_language_models, check_generation_config
from nc_extension.comparison.matching import head_name, names_of, pair_of, plain_models
from nc_extension.comparison.options import CompareOptions, refuse_unused
from nc_extension.comparison.pair import ModelPair
from nc_extension.comparison.parts import Undoing, undo
from nc_extension.comparison.progress import step
from nc_extension.comparison.repairs.search import Search
from nc_extension.comparison.result import NO_NEW_DATA, Comparison, with_reasons
from nc_extension.comparison.scoring import ScoredTask, interval_between, percent
from nc_extension.errors import own_warnings
from nc_extension.inputs.model_inputs import BatchFunction
from nc_extension.report.tables.by_class import by_class, lost_samples


def compare(
    before: nn.Module,
    after: nn.Module,
    old: Any,
    new: Any = None,
    *,
    head: str | nn.Module | None = None,
    batch: BatchFunction | None = None,
    out: str | Path | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    repair: bool = True,
    same_labels: bool | None = None,
    tokenizer: Any = None,
    window: int | None = None,
) -> Comparison:
    """Find what a classifier or a causal language model forgot in one fine-tuning, and repair it.

    Neither model is changed. Each runs on the device that it is on.

    Args:
        before: The model before fine-tuning.
        after: The model after it. Its head may have been kept, widened or replaced, and it may be
            a PEFT model.
        old: Samples of the old task, as (inputs, labels), a Dataset or a DataLoader, without
            augmentation. A label is an output of `before`. Without labels, the answers of
            `before` count as right. For a language model, they are texts, chats or token ids, or
            a dictionary of several such data sets.
        new: Samples of the new task that `after` was not trained on, in the same forms. Without
            them, the repair is for the old task alone.
        head: The module that turns features into logits, or its name. By default it is found.
        batch: A function that turns one of your batches into (inputs, labels), if it is not a
            pair or a mapping with a label. The labels may be None.
        out: A folder for the page, the tables and the repaired model. An earlier comparison in it
            is replaced. Without one, nothing is written.
        seed: The seed of the splits and of the repair.
        tolerance: What a repair may give up on the new task, in points of accuracy or in percent
            of a language model's loss. It is 1 by default.
        repair: With False, only diagnose.
        same_labels: Whether the head of `after` still has the old labels, as its first outputs.
            By default that is told from the labels' names and the heads' weights.
        tokenizer: A language model's tokenizer, which texts and chats need.
        window: The number of tokens that a language model reads at once. It is 1,024 by default,
            or less if the models have no room for that.

    Returns:
        The `Comparison`.

    Example:
        >>> import copy, torch
        >>> import nc_extension as nc
        >>> before = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3))
        >>> after = copy.deepcopy(before)
        >>> after[1].bias.data += torch.tensor([0.0, 0.0, 100.0])
        >>> summary = nc.compare(before, after, 100 * torch.randn(300, 4)).summary
        >>> summary["forgetting"] == summary["forgetting_head"], summary["old_repaired"]
        (True, 100.0)
    """
    if out is not None:
        out = Path(out).expanduser()
        folder.check(out, inputs=[])
        check_generation_config(after)
    with own_warnings(), torch.inference_mode(False):
        if are_language_models(before, after):
            refuse_unused("language models", head=head, batch=batch, same_labels=same_labels)
            options = CompareOptions(None, seed, tolerance, repair, None, window)
            result = compare_language_models(before, after, (old, new), tokenizer, options)
        else:
            refuse_unused("classifiers", tokenizer=tokenizer, window=window)
            earlier, later = plain_models(before, after)
            head = head_name(head, before, after)
            options = CompareOptions(head, seed, tolerance, repair, same_labels, None)
            old_examples = Examples.of(old, "old", earlier, batch, seed)
            new_examples = None if new is None else Examples.of(new, "new", later, batch, seed)
            result = run_comparison(earlier, later, old_examples, new_examples, options)
    if out is not None:
        folder.write(result, out, titles=None, processors=(tokenizer, tokenizer))
    return result


def run_comparison(
    before: nn.Module,
    after: nn.Module,
    old_examples: Examples,
    new_examples: Examples | None,
    options: CompareOptions,
) -> Comparison:
    """Diagnose and repair a classifier, once the models and the data have been read."""
    pair = pair_of(before, after, old_examples, new_examples, options.head, options.same_labels)
    with step("Scoring both models"):
        old = ScoredTask.of(old_examples, pair.before, pair.n_old)
        new = None if new_examples is None else ScoredTask.of(new_examples, pair.after, pair.n_new)
    with step("Splitting the forgetting into its parts"):
        undoing = undo(pair, old)
        probes = depth.probe_scores(old, undoing.after.features)
    with step("Finding the layer"):
        layers = depth.by_layer(pair, old)
    samples, lost, classes = _tables(pair, old, new, undoing)

    tolerance = options.allowed_loss
    search = Search(pair, old, new, undoing, tolerance, int(options.seed))
    if options.repair:
        search.run()
    repaired, for_old = pair.models_of(search.best_weights)

    summary: dict[str, Any] = {"score": "accuracy", "head": pair.head_change}
    summary |= _forgetting(old, undoing, probes) | {"layer": depth.onset(layers)}
    summary |= _repair(search) | {"tolerance": tolerance, "seed": int(options.seed)}
    repairs = search.tried.table()
    return Comparison(
        with_reasons(summary), classes, layers, repairs, samples, lost, repaired, for_old
    )


def _forgetting(old: ScoredTask, undoing: Undoing, probes: tuple[float, float]) -> dict[str, Any]:
    rows = old.examples.score
    right_before = old.are_right(old.predictions[rows], rows)
    right_after = old.are_right(undoing.after.predictions[rows], rows)
    low, high = interval_between(right_before, right_after)
    forgetting = percent(right_before) - percent(right_after)
    probe_before, probe_after = probes
    has_probe = not math.isnan(probe_before)
    return {
        "old_is_labelled": old.examples.labels is not None,
        "old_samples": len(rows),
        "old_before": percent(right_before),
        "old_after": percent(right_after),
        "forgetting": forgetting,
        "forgetting_low": low,
        "forgetting_high": high,
        **{f"forgetting_{part}": points for part, points in undoing.parts.items()},
        "probe_before": probe_before,
        "probe_after": probe_after,
        "shallow_forgetting": forgetting if has_probe else probe_before,
        "deep_forgetting": probe_before - probe_after if has_probe else probe_before,
    }


def _repair(search: Search) -> dict[str, Any]:
    """Score the chosen repair on the split that played no part in making or choosing it."""
    new, on_old = search.new, search.right_on_old()
    values: dict[str, Any] = {"repair": search.tried.best.repair, "old_repaired": percent(on_old)}
    if not search.tried.has_repair:
        values["why_no_repair"] = search.why_none
    values["new_is_labelled"] = new is not None and new.examples.labels is not None
    if new is None:
        unknown = ("new_after", "new_repaired", "new_lost_low", "new_lost_high", "new_limit")
        return values | {"new_samples": 0} | dict.fromkeys(unknown, NO_NEW_DATA)
    rows, on_new = new.examples.score, search.right_on_new(new)
    right_after = new.are_right(new.predictions[rows], rows)
    low, high = interval_between(right_after, on_new)
    return values | {
        "new_samples": len(rows),
        "new_after": percent(right_after),
        "new_repaired": percent(on_new),
        "new_lost_low": low,
        "new_lost_high": high,
        "new_limit": search.tried.limit,
    }


def _tables(
    pair: ModelPair, old: ScoredTask, new: ScoredTask | None, undoing: Undoing
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the tables of all samples, of the lost ones and of the old classes."""
    names = old.examples.sorted_classes or names_of(pair.before.net, pair.n_old)
    names = names or [str(output) for output in range(pair.n_old)]
    later_names = names
    if pair.places is not None:
        later_names = names_of(pair.after.net, pair.n_new) or [*map(str, range(pair.n_new))]
        for place, name in zip(pair.places.tolist(), names, strict=True):
            later_names[place] = name

    answers = {
        "before": old.predictions,
        "after": pair.as_outputs(undoing.after.predictions),
        "right_before": old.predictions == old.targets,
        "right_after": undoing.after.predictions == old.targets,
    }
    samples = tables.sample_table(old, "old", answers)
    lost = lost_samples(samples.drop(columns=["data", "before"]), names, later_names)
    classes = by_class(samples, lost, names)
    if new is not None:
        answers = {"after": new.predictions, "right_after": new.predictions == new.targets}
        samples = samples.astype({"before": "Int64", "right_before": "boolean"})
        samples = pd.concat([samples, tables.sample_table(new, "new", answers)], ignore_index=True)
    return samples, lost, classes
