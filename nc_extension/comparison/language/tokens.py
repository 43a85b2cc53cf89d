"""Turns texts, chats and token ids into sequences, and marks the tokens that are scored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from nc_extension.errors import InputError, one_line, some
from nc_extension.inputs.ignored import IGNORE
from nc_extension.inputs.labels import as_array

FORMS = "give a list of texts or of chats, or token ids with a row for each text"
ID_KEYS = ("input_ids", "attention_mask", "labels", "position_ids")
MARKER = "\ue000"
"""A character that is in no template. Put in place of a turn, it shows where that turn starts."""


@dataclass(frozen=True)
class Tokens:
    """A sequence without padding. Its first token is never scored, since nothing predicts it."""

    ids: Tensor
    scored: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice | Tensor) -> "Tokens":
        return Tokens(self.ids[part], self.scored[part])

    @property
    def is_plain(self) -> bool:
        """Whether it has no prompt. An opening token may leave the second one unscored too."""
        return bool(self.scored[2:].all())

    @property
    def targets(self) -> Tensor:
        return self.ids[1:][self.scored[1:]]


Document = list[Tokens]
"""One sequence, unless a chat's template rewrites earlier turns as the chat goes on."""


def documents_of(given: Any, name: str, tokenizer: Any, padding: int | None) -> list[Document]:
    """Read a user's list, tensor, dataset or loader. `padding` is the id of the padding token."""
    items = [*_items(given, name)]
    are_ids = [isinstance(item, Mapping) and "input_ids" in item for item in items]
    if items and all(are_ids):
        return [[own] for own in _without_padding(items, name, padding)]
    if any(are_ids):
        raise InputError(f"only some items of {name} are token ids; {FORMS}")
    if tokenizer is None and items:
        raise InputError(f"{name} holds text; give the models' tokenizer as tokenizer=")
    return [tokenised(item, f"item {row} of {name}", tokenizer) for row, item in enumerate(items)]


def tokenised(item: Any, where: str, tokenizer: Any) -> Document:
    """Tokenise a text or a chat."""
    tools = None
    if isinstance(item, Mapping):
        if not (keys := [key for key in ("messages", "text") if item.get(key) is not None]):
            raise InputError(f"{where} has {some(item)}; give it text, messages or input_ids")
        item, tools = item[keys[0]], item.get("tools")
    if not isinstance(item, str):
        return _chat(item, tools, where, tokenizer)
    ids = _ids(item, where, tokenizer, add_special_tokens=True)
    return [Tokens(torch.tensor(ids, dtype=torch.long), torch.ones(len(ids), dtype=torch.bool))]


def _items(given: Any, name: str) -> Iterator[Any]:
    """Yield each text or chat as it is, and each row of ids as a mapping."""
    if isinstance(given, DataLoader) and given.collate_fn is default_collate:
        # Its batches of Python lists would have a row for each position.
        dataset: Any = given.dataset
        rows = (
            dataset
            if isinstance(dataset, IterableDataset)
            else map(dataset.__getitem__, given.sampler)
        )
        yield from map(_item, rows)
    elif isinstance(given, DataLoader) and given.batch_sampler is not None:
        for batch in given:
            yield from _items(tuple(batch) if _is_pair(batch) else batch, name)
    elif isinstance(given, pd.DataFrame):
        yield from given.to_dict("records")
    elif isinstance(given, Mapping):
        keys = [key for key in ID_KEYS if key in given]
        keys = keys if "input_ids" in keys else [k for k in ("messages", "text") if k in given]
        if not keys or len({len(given[key]) for key in keys}) > 1:
            raise InputError(f"{name} has {some(given)}, but no columns of one length; {FORMS}")
        for row in zip(*(given[key] for key in keys), strict=True):
            yield dict(zip(keys, row, strict=True))
    elif isinstance(given, tuple) and _is_pair(given):
        inputs = given[0] if isinstance(given[0], Mapping) else {"input_ids": given[0]}
        yield from _items({**inputs, "labels": given[1]} if given[1:] else inputs, name)
    elif isinstance(given, str | bytes) or not {"__iter__", "__getitem__"} & {*dir(given)}:
        raise InputError(
            f"{name} is a {type(given).__name__}; {FORMS}. The command `nc-extension compare` "
            "reads files"
        )
    else:
        is_indexed = not hasattr(given, "__iter__") and hasattr(given, "__len__")
        for item in map(given.__getitem__, range(len(given))) if is_indexed else given:
            yield _item(item)


def _is_pair(given: Any) -> bool:
    """Tell whether this is (inputs, labels) or (inputs,), with inputs that are token ids."""
    if not isinstance(given, tuple | list) or len(given) not in (1, 2):
        return False
    first = given[0]
    return isinstance(first, Tensor | np.ndarray) or (
        isinstance(first, Mapping) and "input_ids" in first
    )


def _item(item: Any) -> Any:
    if isinstance(item, str | Mapping):
        return item
    if _is_pair(item) and isinstance(item[0], Mapping):
        return {**item[0], **dict(zip(["labels"], item[1:], strict=False))}
    if _is_pair(item):
        return dict(zip(("input_ids", "labels"), item, strict=False))
    is_chat = isinstance(item, list | tuple) and len(item) and isinstance(item[0], Mapping)
    return item if is_chat else {"input_ids": item}


def _without_padding(items: list[Any], name: str, padding: int | None) -> list[Tokens]:
    """Drop what a row's mask hides. Without a mask, drop the padding token at either end."""
    rows = [_row(item, f"row {row} of {name}") for row, item in enumerate(items)]
    are_lists = all(isinstance(item["input_ids"], list) for item in items)
    is_ragged = are_lists and len({len(row) for row in rows}) > 1
    if padding is None or is_ragged or all("attention_mask" in item for item in items):
        return rows
    # Labels that leave some tokens out also tell a closing token from padding with the same id.
    has_gaps = not all(row.scored.all() for row in rows)
    are_padding = [(row.ids == padding) & ~(row.scored & has_gaps) for row in rows]
    starts = [int(flags.cumprod(0).sum()) for flags in are_padding]
    ends = [int(flags.flip(0).cumprod(0).sum()) for flags in are_padding]
    # Many models pad with the token that opens or closes a text. One on every row is no padding.
    starts, ends = ([0] * len(rows) if set(runs) == {1} else runs for runs in (starts, ends))
    return [row[start : len(row) - end] for row, start, end in zip(rows, starts, ends, strict=True)]


def _row(item: Mapping[str, Any], where: str) -> Tokens:
    ids = as_array(item["input_ids"], where)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{where} is not a row of whole numbers, a text or a chat; {FORMS}")
    mask = as_array(item.get("attention_mask", np.ones_like(ids)), where)
    labels = as_array(item.get("labels", ids), where)
    if mask.shape != ids.shape:
        raise InputError(f"the attention_mask of {where} is not as long as its input_ids; fix that")
    kept = mask != 0
    positions = as_array(item.get("position_ids", np.arange(len(ids))), where)
    if positions.shape != ids.shape or (np.diff(positions[kept]) < 0).any():
        raise InputError(f"{where} seems to pack several documents; give a row for each")
    if labels.shape != ids.shape or ((labels != ids) & (labels != IGNORE))[kept].any():
        raise InputError(
            f"the labels of {where} are not its input_ids; give labels that are not shifted, with "
            f"{IGNORE} where a token is not to be scored, or give none"
        )
    tokens = Tokens(torch.from_numpy(ids.astype(np.int64)), torch.from_numpy(labels != IGNORE))
    return tokens[torch.from_numpy(kept)]


def _chat(messages: Any, tools: Any, where: str, tokenizer: Any) -> Document:
    """Score each of the assistant's turns, with its closing token, on what comes before it."""
    if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
        raise InputError(
            f"{where} is not a text or a chat; give messages as a list of "
            '{"role": "user", "content": "..."}'
        )
    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    if not turns:
        roles = some(dict.fromkeys(message["role"] for message in messages))
        raise InputError(f"{where} has the roles {roles}; give a turn with the role assistant")
    sequences: Document = []
    for turn in turns:
        marked = [*messages[:turn], {"role": "assistant", "content": MARKER}]
        prompt = _rendered(marked, tools, where, tokenizer).rpartition(MARKER)[0]
        whole = _rendered([*messages[: turn + 1]], tools, where, tokenizer).rstrip()
        given, ids = (_ids(t, where, tokenizer, add_special_tokens=False) for t in (prompt, whole))
        n_given = len([*takewhile(lambda two: two[0] == two[1], zip(given, ids, strict=False))])
        scored = torch.arange(len(ids)) >= n_given
        if sequences and sequences[-1].ids.tolist() == ids[: len(sequences[-1])]:
            so_far = sequences.pop()
            scored[: len(so_far)] = so_far.scored
        sequences.append(Tokens(torch.tensor(ids), scored))
    return sequences


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or "role" not in message:
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _rendered(messages: list[Any], tools: Any, where: str, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{where} is a chat, but there is no chat template whose tokens its model knows; save "
            "one with that model's tokenizer, or give the chats as text"
        )
    try:
        return tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(
            f"the chat template refuses {where} ({one_line(error)[:160]}); fix or remove that chat"
        ) from error


def _ids(text: str, where: str, tokenizer: Any, *, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} has half of a character ({error.reason}); remove it") from error
    return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
