"""The names of a model's outputs, and matching the labels of a user's data to them."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from nc_extension.errors import InputError, some
from nc_extension.inputs.labels import by_value

WORDNET_ID = re.compile(r"n\d{8}(?![^\W_])")


def outputs_of(
    labels: Iterable[str], names: list[str] | None, n_outputs: int, where: str, model: str
) -> dict[str, int]:
    """Return the output for each label, which may be a name, a WordNet id or an index."""
    labels = sorted(set(labels))
    known = _outputs_by_name(names or [])
    found = {label: _matches(label, known) for label in labels}
    if all(len(outputs) == 1 for outputs in found.values()):
        return {label: outputs[0] for label, outputs in found.items()}
    numbers = by_value(np.array(labels))
    if numbers.dtype.kind == "i" and numbers.min() >= 0 and numbers.max() < n_outputs:
        return dict(zip(labels, numbers.tolist(), strict=True))

    remedy = f"name each class as the model does, or by its index from 0 to {n_outputs - 1}"
    for label, outputs in found.items():
        if len(outputs) > 1:
            raise InputError(
                f"the class {label!r} of {where} could be any of the outputs {some(outputs)} of "
                f"{model}; name the classes by WordNet id or by index"
            )
    unmatched = [label for label in labels if not found[label]]
    if numbers.dtype.kind == "i":
        unmatched = [str(number) for number in numbers if not 0 <= number < n_outputs]
    has = f"are {some(names)}" if names else "have no names"
    raise InputError(
        f"the classes {some(unmatched)} of {where} can't be matched to the {n_outputs} outputs of "
        f"{model}, which {has}; {remedy}"
    )


def names_no_output(labels: Iterable[str], names: list[str] | None) -> bool:
    """Tell whether these labels are words, of which none is the name of an output."""
    labels, known = [*labels], _outputs_by_name(names or [])
    are_words = by_value(np.array(labels)).dtype.kind != "i"
    return are_words and not any(_matches(label, known) for label in labels)


def _outputs_by_name(names: list[str]) -> list[dict[str, list[int]]]:
    """Index the outputs by their exact names, their plain names and their synonyms, in turn."""
    spellings = [
        [[name] for name in names],
        [[name.partition(",")[0]] for name in names],
        [[_plain(name)] for name in names],
        [[_plain(name.partition(",")[0])] for name in names],
        [[_plain(word) for word in name.split(",")] for name in names],
    ]
    if len(names) == 1000 and names[0].startswith("tench"):
        from timm.data import ImageNetInfo

        spellings.append([[wordnet_id] for wordnet_id in ImageNetInfo().label_names()])
    indexes = []
    for each in spellings:
        index = defaultdict(list)
        for output, own in enumerate(each):
            for spelling in set(own):
                index[spelling].append(output)
        indexes.append(dict(index))
    return indexes


def _matches(label: str, known: list[dict[str, list[int]]]) -> list[int]:
    wordnet_id = WORDNET_ID.match(label)
    spellings = [label, _plain(label), *([wordnet_id[0]] if wordnet_id else [])]
    for spelling in spellings:
        for index in known:
            if spelling in index:
                return index[spelling]
    return []


def _plain(name: str) -> str:
    return " ".join(re.sub("[-_]", " ", name).casefold().split())
