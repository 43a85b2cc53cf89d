"""Checks that two models share a backbone, and works out what became of the head."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.libraries import is_peft, label_names, merged_adapter
from nc_extension.comparison.pair import ModelPair, differ
from nc_extension.comparison.reader import Reader
from nc_extension.comparison.scoring import beats_chance
from nc_extension.errors import InputError, some
from nc_extension.hosts.own_model import unwrapped
from nc_extension.readouts.base import Weights

RELATED = 0.5
"""Two heads are related if their centred rows have at least this cosine. Fine-tuning leaves it
near 1, and a fresh head has about 0."""
TRIAL_SAMPLES = 256
"""This many new samples show whether an unrelated head was trained on them."""


def plain_models(before: nn.Module, after: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Remove wrappers, and merge a PEFT model's adapter into a copy of its weights."""
    models: list[Any] = [unwrapped(model)[0] for model in (before, after)]
    if is_peft(models[1]) and models[1].get_base_model() is models[0]:
        raise InputError(
            "before holds after's adapter, since PEFT changes a model in place; load before again, "
            "or copy it with copy.deepcopy before you call get_peft_model"
        )
    first, second = (merged_adapter(deepcopy(own)) if is_peft(own) else own for own in models)
    return first, second


def head_name(head: str | nn.Module | None, before: nn.Module, after: nn.Module) -> str | None:
    """Return the name that a module of either model has without any wrapper."""
    if head is None:
        return None
    if isinstance(head, nn.Module):
        named = (*before.named_modules(), *after.named_modules())
        names = [name for name, module in named if module is head]
        if not names:
            raise InputError("head must be a module of before or after, or its name")
        head = names[0]
    for prefix in ("_orig_mod.", "module.", "_orig_mod.", "base_model.model."):
        if head not in dict(unwrapped(before)[0].named_modules()):
            head = head.removeprefix(prefix)
    return head


def pair_of(
    before: nn.Module,
    after: nn.Module,
    old: Examples,
    new: Examples | None,
    head: str | None,
    same_labels: bool | None,
) -> ModelPair:
    earlier, later = Reader.of(before, "before", head, old), Reader.of(after, "after", head, old)
    if faults := mismatches(earlier.weights()[0], later.weights()[0], "before", "after"):
        raise InputError(
            f"the two models have different backbones: {faults}; give a model and a fine-tuned "
            "copy of it, with any adapter of your own merged into its weights"
        )
    n_old, n_new = _checked_width(earlier, old), _checked_width(later, old)
    old_names, new_names = names_of(before, n_old), names_of(after, n_new)
    places = _places_by_name(old_names, new_names)
    if same_labels is None:
        if old_names and new_names and old_names != new_names:  # equal ones may be left over
            same_labels = places is not None
        else:
            same_labels = _seems_kept(earlier, later, n_old, n_new, new)
    if not same_labels:
        return ModelPair(earlier, later, n_old, n_new, None)
    if n_new < n_old:
        raise InputError(
            f"after has {n_new} outputs and before has {n_old}, so its head can't have the old "
            "labels; leave same_labels out"
        )
    return ModelPair(
        earlier, later, n_old, n_new, torch.arange(n_old) if places is None else places
    )


def mismatches(first: Weights, second: Weights, first_name: str, second_name: str) -> str:
    """Say which tensors two models do not share. The text is empty if there are none."""
    shared = [name for name in first if name in second]
    faults = {
        f"only {first_name} has": [name for name in first if name not in second],
        f"only {second_name} has": [name for name in second if name not in first],
        "they have other shapes for": [k for k in shared if first[k].shape != second[k].shape],
    }
    return ", and ".join(f"{fault} {some(names, 3)}" for fault, names in faults.items() if names)


def names_of(model: nn.Module, n_outputs: int) -> list[str] | None:
    """Return the model's names for its outputs, unless they are those of a former head."""
    names = label_names(model)
    return names if names and len(names) == n_outputs else None


def _checked_width(reader: Reader, old: Examples) -> int:
    """Return the number of outputs, after checking that the head gives the model's answers."""
    own = reader.first_look(old)
    logits = reader.logits_of(own.features)
    first, second = (x.argsort(stable=True, descending=True)[:, :5] for x in (logits, own.logits))
    is_alike = first.shape == second.shape and (first == second).all(1).double().mean() > 0.5
    if not is_alike:  # rounding may change a few samples, and a temperature changes none
        raise reader.not_the_head("it ranks the classes differently")
    return logits.shape[1]


def _places_by_name(old: list[str] | None, new: list[str] | None) -> Tensor | None:
    """Return each old class's output in the later model, if the names say that it has them all."""
    if old is None or new is None:
        return None
    if new[: len(old)] == old:
        return torch.arange(len(old))
    outputs = {name: output for output, name in enumerate(new)}
    if len(set(old)) < len(old) or not all(name in outputs for name in old):
        return None
    return torch.tensor([outputs[name] for name in old])


def _seems_kept(
    before: Reader, after: Reader, n_old: int, n_new: int, new: Examples | None
) -> bool:
    """Tell from their weights whether the later head starts with the earlier one.

    An unrelated head of the same width is for other labels if it answers the new data, and the old
    head, damaged, if it does not. Without new data, a head that is the only change is scored as it
    is, since nothing else could be compared.
    """
    if n_new < n_old:
        return False
    if _cosine_of_heads(before, after, n_old) >= RELATED:
        return True
    if n_new > n_old:
        return False
    if new is not None and new.labels is not None:
        rows = new.fit[:TRIAL_SAMPLES]
        return not beats_chance(after.read(new, rows).predictions == new.labels[rows], n_new)
    if new is None and _have_one_backbone(before, after):
        return True
    raise InputError(
        "the head of after is as wide as that of before but unlike it, so it may be for other "
        "labels or be the old head, damaged. For other labels, give same_labels=False "
        "(--same_labels no), and otherwise True (yes). New data with labels settles it too"
    )


def _have_one_backbone(before: Reader, after: Reader) -> bool:
    earlier, later = before.weights()[0], after.weights()[0]
    return not any(differ(earlier[name].to(value), value) for name, value in later.items())


def _cosine_of_heads(before: Reader, after: Reader, n_old: int) -> float:
    """Return the cosine between the heads' rows for the old classes, centred over the classes."""
    rows = []
    for reader in (before, after):
        matrices = [value.flatten(1) for value in reader.weights()[1].values() if value.ndim > 1]
        if len(reader.subject.heads) == 1:
            matrices = matrices[-1:]
        own = torch.cat(matrices)[:n_old].double().cpu()
        rows.append(own - own.mean(0))
    if rows[0].shape != rows[1].shape:
        return 0.0
    return float(cosine_similarity(rows[0].flatten(), rows[1].flatten(), 0))
