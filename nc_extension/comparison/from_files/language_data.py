"""Reads files of texts and chats as a language model's documents."""

from pathlib import Path
from typing import Any

from nc_extension.comparison.language.examination import DataSets
from nc_extension.comparison.language.tokens import tokenised
from nc_extension.data import texts
from nc_extension.errors import InputError

TRIAL_TEXTS, TRIAL_LENGTH = 100, 2000
"""Two tokenizers are tried on the starts of this many texts of each file."""

Files = dict[Path, dict[int, Any]]
"""Each file's texts and chats, by the number of their line."""


def read_files(paths: list[Path]) -> Files:
    for path in paths:
        if not path.is_file() or path.suffix.lower() not in texts.SUFFIXES:
            raise InputError(
                f"a language model can't read {path}; give a .txt, .csv or .jsonl file"
            )
    return {path: texts.read_documents(path) for path in paths}


def data_sets(files: Files, tokenizer: Any) -> DataSets:
    return {
        str(path): {n: tokenised(own, f"line {n} of {path}", tokenizer) for n, own in lines.items()}
        for path, lines in files.items()
    }


def cut_alike(files: Files, first: Any, second: Any) -> bool:
    """Tell whether two tokenizers cut these texts alike, except where one has an added token."""
    added = second.get_vocab().keys() - first.get_vocab().keys()
    for lines in files.values():
        for document in [*lines.values()][:TRIAL_TEXTS]:
            text = str(document)[:TRIAL_LENGTH]
            mine, theirs = (own.tokenize(text, verbose=False) for own in (first, second))
            if mine != theirs and added.isdisjoint(theirs):
                return False
    return True
