"""The rules for labels and task ids from any source. docs/saved-features.md gives the main ones."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nc_extension.errors import InputError, one_line, some
from nc_extension.inputs.npz import numbers

MAX_CLASSES = 25_000
"""The most classes allowed, which is more than ImageNet-21k has.

There is a limit because several matrices have a row and a column for each class.
"""
MAX_TASKS = 2_000
MAX_INDEX = 10**6
"""A label that is used as the index of a head's row must be below this."""
EVEN_MIX = 2
"""Tasks have the same mix of classes if no class's share varies by more than this factor."""

_WHOLE = re.compile(r"\s*([+-]?[0-9]{1,18})(?:\.0*)?\s*")


def as_array(value: Any, key: str) -> np.ndarray:
    """Convert a tensor on any device, an array, a pandas column or nested lists to NumPy."""
    try:
        if isinstance(value, Tensor):
            value = value.detach().cpu().to_dense()
            is_narrow = value.is_floating_point() and value.itemsize < 4  # NumPy has no bfloat16
            return (value.float() if is_narrow else value).numpy()
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            value = [as_array(item, key) for item in value]
        array = np.asarray(value)
        if array.dtype != object:
            return array
        plain = np.array(array.tolist())  # pandas holds text, and numbers with gaps, as objects
        if plain.dtype == object or len({isinstance(item, str) for item in array.flat}) > 1:
            raise ValueError(f"it holds {some(sorted({type(v).__name__ for v in array.flat}))}")
        return plain
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{key} must be values of one kind and shape ({one_line(error)[:120]}); give only "
            "numbers or only text, in rows of equal length"
        ) from error


def column(array: np.ndarray, key: str, length: int) -> np.ndarray:
    """Return one label or id per row, as a flat array of whole numbers or text.

    `array` may be flat, a single column or one-hot.

    >>> column(np.array([[0, 1, 0], [1, 0, 0]]), "labels", 2).tolist()
    [1, 0]
    """
    if array.size == length and length in (*array.shape, 1):
        array = array.ravel()
    elif array.ndim == 2 and len(array) == length and _is_one_hot(array):
        return array.argmax(1)
    if array.shape != (length,):
        refuse_token_labels(array, key)
        raise InputError(
            f"{key} has shape {array.shape}; give one value, or one one-hot row, for each of "
            f"{length} rows"
        )
    if array.dtype.kind == "S":
        return np.char.decode(array, "utf-8", "backslashreplace")
    if array.dtype.kind == "U":
        return array
    if np.abs(numbers(array, key).astype(np.float64)).max() >= 2**63:
        raise InputError(f"{key} holds numbers beyond 64-bit integers; give smaller ones, or text")
    if len(fractions := array[array != array.astype(np.int64)]):
        raise InputError(f"{key} holds fractions, such as {fractions[0]}; give whole numbers")
    return array.astype(np.int64)


def refuse_token_labels(array: np.ndarray, key: str) -> None:
    """Refuse rows of whole numbers that are not one-hot, as a language model's labels are."""
    if array.ndim == 2 and array.shape[1] > 2 and array.dtype.kind in "iu" and (array > 1).any():
        raise InputError(
            f"{key} have shape {array.shape}, as if each token had a label, but this measures "
            "classifiers; for a language model, give the model before and after training to "
            "nc.compare, or a Trainer's folder to `nc-extension compare`. Otherwise, give one "
            "label for each sample"
        )


def by_value(values: np.ndarray) -> np.ndarray:
    """Convert text to integers if every value spells a whole number.

    The text is kept if two different spellings would become the same number.

    >>> by_value(np.array(["10", "09"])).tolist(), by_value(np.array(["1", "01"])).tolist()
    ([10, 9], ['1', '01'])
    """
    if values.dtype.kind != "U":
        return values
    texts, index = np.unique(values, return_inverse=True)
    whole = [int(match[1]) for text in texts if (match := _WHOLE.fullmatch(text))]
    return np.array(whole, np.int64)[index] if len(set(whole)) == len(texts) else values


def counting_order(names: Iterable[object]) -> list[int]:
    """Return the indices that sort names in natural order, with task9 before task10.

    >>> counting_order(["task10", "task9", "extra"])
    [2, 1, 0]
    """
    texts = [str(name) for name in names]
    parts = [re.split("([0-9]{1,18})", text) for text in texts]
    keys = [[int(part) if i % 2 else part for i, part in enumerate(own)] for own in parts]
    return sorted(range(len(texts)), key=lambda i: (keys[i], texts[i]))


def distinct_labels(values: np.ndarray, key: str) -> np.ndarray:
    """Return the classes in the order of a head's rows: numbers by value, text as `sorted`."""
    return _at_most(MAX_CLASSES, np.unique(by_value(values)), key)


def distinct_tasks(values: np.ndarray, key: str) -> np.ndarray:
    """Return the task ids in the order that they are learned, with task9 before task10."""
    ids = _at_most(MAX_TASKS, np.unique(by_value(values)), key)
    return ids[counting_order(ids)] if ids.dtype.kind == "U" else ids


def check_class_count(labels: np.ndarray, tasks: np.ndarray, key: str) -> None:
    """Refuse too many classes. A label counts once for each task that has it."""
    if (n_classes := len(np.unique(labels * MAX_TASKS + tasks))) > MAX_CLASSES:
        raise InputError(
            f"{key} have {n_classes:,} classes together, over the limit of "
            f"{MAX_CLASSES:,}; check that the labels and tasks are the right ones"
        )


def find(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the index of each value in `known`, or −1 if it is not there.

    The number 7 and the text "7" count as the same value.
    """
    distinct, index = np.unique(values, return_inverse=True)
    places = {name: place for place, name in enumerate(known.tolist())}

    def place(value: int | str) -> int:
        if known.dtype.kind == "U":
            return places.get(str(value), -1)
        match = _WHOLE.fullmatch(str(value))
        return places.get(int(match[1]) if match else value, -1)

    return np.array([place(value) for value in distinct.tolist()], np.int64)[index]


def encode(values: np.ndarray, known: np.ndarray, key: str, source: str) -> np.ndarray:
    """Return the index of each value in `known`, and refuse a value that is not there.

    `key` and `source` are the names of `values` and `known` in the error message.
    """
    places = find(values, known)
    if (places < 0).any():
        raise InputError(
            f"{key} holds {some(np.unique(values[places < 0]))}, which {source} lacks: it has "
            f"{some(known)}; use the same names in both, or remove those rows"
        )
    return places


def indices(array: np.ndarray, key: str, length: int) -> Tensor:
    """Return the labels without renumbering them, checked to be valid indices of logits."""
    values = by_value(column(array, key, length))
    if values.dtype.kind != "i" or values.min() < 0 or values.max() >= MAX_INDEX:
        raise InputError(
            f"{key} hold {some(np.unique(values))}; they index the logits, so give whole numbers "
            f"from 0 to below {MAX_INDEX:,}"
        )
    return torch.from_numpy(values)


def keep_apart(labels: np.ndarray, tasks: np.ndarray, remedy: str) -> None:
    """Refuse a label that is in several tasks."""
    _, first, index = np.unique(labels, return_index=True, return_inverse=True)
    if len(shared := labels[tasks != tasks[first][index]]):
        raise InputError(f"label {shared[0].item()!r} is in several tasks; {remedy}")


def refuse_domains(labels: np.ndarray, tasks: np.ndarray) -> None:
    """Refuse tasks that all have about the same mix of classes, since that is no form of CIL."""
    classes = np.unique(labels, return_inverse=True)[1]
    each = [np.bincount(classes[tasks == t], minlength=classes.max() + 1) for t in np.unique(tasks)]
    shares = np.stack([counts / counts.sum() for counts in each])
    if (shares.max(0) <= EVEN_MIX * shares.min(0)).all():
        advice = "give scenario='dil' or 'til' (--scenario dil or til)"
        keep_apart(labels, tasks, f"every task has the same mix of classes, so {advice}")


def _is_one_hot(array: np.ndarray) -> bool:
    return (
        array.dtype.kind in "buif"
        and bool(((array == 0) | (array == 1)).all())
        and bool((array.sum(1) == 1).all())
    )


def _at_most(limit: int, distinct: np.ndarray, key: str) -> np.ndarray:
    if len(distinct) > limit:
        raise InputError(
            f"{key} holds {len(distinct):,} different values, over the limit of {limit:,}; "
            "check that it is the right array"
        )
    return distinct
