"""The old or the new documents, split three ways and cut into windows that a model can read."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from nc_extension.comparison.examples import SPLITS, dealt
from nc_extension.comparison.language.tokens import Document, Tokens
from nc_extension.errors import InputError
from nc_extension.seeds import stream

FEWEST_DOCUMENTS = 10
"""A data set needs this many, so that each split gets three."""
DEFAULT_WINDOW = 1024
CHOOSING_TOKENS = 16_384
"""Every repair is tried on the choosing split, so no more than this many of its tokens are used."""


@dataclass(frozen=True)
class Window:
    tokens: Tokens
    document: int
    """Its document's place in `Corpus.documents`."""

    @property
    def n_scored(self) -> int:
        return len(self.tokens.targets)


@dataclass(frozen=True)
class Corpus:
    """One or several data sets. The windows of each split are in random order."""

    documents: pd.DataFrame
    """For each document its data set, its row there, its split, and a hash of its tokens."""
    fit: list[Window]
    choose: list[Window]
    score: list[Window]
    largest_id: int

    @classmethod
    def of(
        cls, data_sets: dict[str, dict[int, Document]], length: int, opening: int | None, seed: int
    ) -> "Corpus":
        """Split each data set's documents, which are given by row. Copies stay together."""
        described: list[tuple[str, int, int]] = []
        windows = []
        for name, documents in data_sets.items():
            for row, document in documents.items():
                if pieces := [piece for own in document for piece in cut(own, length, opening)]:
                    windows += [Window(piece, len(described)) for piece in pieces]
                    described.append((name, row, _mark(document)))
        table = pd.DataFrame(described, columns=["class", "row", "mark"]).assign(split="")
        _check_sizes(table, [*data_sets])
        sets, marks = pd.factorize(table["class"])[0], table.mark.to_numpy()
        for split, rows in zip(SPLITS, dealt(sets, marks, seed), strict=True):
            table.loc[rows, "split"] = split
        _check_splits(table)

        if min(int(window.tokens.ids.min()) for window in windows) < 0:
            raise InputError(f"{', '.join(data_sets)} has a negative token id; give input_ids")
        largest = max(int(window.tokens.ids.max()) for window in windows)
        splits = table.split.to_list()
        shuffled = [windows[place] for place in stream(seed, "windows").permutation(len(windows))]
        fit, choose, score = ([w for w in shuffled if splits[w.document] == s] for s in SPLITS)
        return cls(table, fit, first(choose, CHOOSING_TOKENS), score, largest)


def window_length(config: Any, asked: int | None) -> int:
    """Return the number of tokens that are read at once, for which the model must have room."""
    room = getattr(config, "max_position_embeddings", None)
    if asked and room and asked > room:
        raise InputError(f"the window is {asked} tokens, but the models read {room}; give no more")
    return asked or min(DEFAULT_WINDOW, room or DEFAULT_WINDOW)


def cut(tokens: Tokens, length: int, opening: int | None) -> Iterator[Tokens]:
    """Cut a sequence so that each of its scored tokens is scored once.

    A window of plain text starts with the last token of the one before. A window of a chat reaches
    back as far as it can, since an answer needs its prompt. If the sequence starts with the token
    `opening`, so does each window, since some models are lost without it.
    """
    waiting = tokens.scored[1:].nonzero()[:, 0] + 1
    n_opening = int(len(tokens) > 0 and int(tokens.ids[0]) == opening)
    is_plain, room = tokens.is_plain, length - n_opening
    while len(waiting):
        earliest = int(waiting[0])
        start = earliest - (1 if is_plain else length // 2)
        limit = length if earliest < length else start + room
        taken, waiting = waiting.tensor_split([int(torch.searchsorted(waiting, limit))])
        stop = int(taken[-1]) + 1
        if stop <= length:
            places = torch.arange(stop)
        else:
            places = torch.arange(start if is_plain else stop - room, stop)
            places = torch.cat([torch.arange(n_opening), places])
        yield Tokens(tokens.ids[places], torch.isin(places, taken))


def first(windows: list[Window], n_tokens: int) -> list[Window]:
    """Return the first windows, until they have this many scored tokens."""
    totals = np.cumsum([window.n_scored for window in windows])
    return windows[: int(np.searchsorted(totals, n_tokens)) + 1]


def _mark(document: Document) -> int:
    return zlib.crc32(b"".join(tokens.ids.numpy().tobytes() for tokens in document))


def _check_sizes(table: pd.DataFrame, names: list[str]) -> None:
    for name in names:
        if (n := table.mark[table["class"] == name].nunique()) < FEWEST_DOCUMENTS:
            raise InputError(
                f"{name} has {n} different documents with tokens to score, which is too few to "
                f"split into parts for fitting, choosing and scoring; give at least "
                f"{FEWEST_DOCUMENTS}, and a few hundred if you can. A long text can be cut into "
                "its chapters"
            )


def _check_splits(table: pd.DataFrame) -> None:
    for name, own in table.groupby("class"):
        if own.mark[own.split == "score"].nunique() < 2:
            raise InputError(f"{name} mostly repeats another data set; give each document once")
