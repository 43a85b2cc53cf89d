"""The documents that the language models are fine-tuned and compared on."""

import ast
import json
import random
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Corpus:
    """A document is a text or a chat. No model was fine-tuned on the held-out ones."""

    train: list[Any]
    held_out: list[Any]


def wikipedia(root: Path) -> list[list[str]]:
    """Return the paragraphs of each article in WikiText-2's validation and test text."""
    files = [root / "wikitext-2" / name for name in ("valid.txt", "test.txt")]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    articles = re.split(r"\n \n = [^=\n]+ = \n \n", text)
    return [[line.strip() for line in own.split("\n") if len(line) > 300] for own in articles]


def code(_root: Path) -> Corpus:
    """Functions of Python's standard library. Each held-out one is from a file of its own."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    files += sorted(Path(sysconfig.get_path("stdlib")).glob("[a-df-km-ru-z]*/[a-z]*.py"))
    by_file = [functions for file in files if (functions := _functions_in(file))]
    draws = random.Random(0)
    draws.shuffle(by_file)
    train = [function for functions in by_file[100:] for function in functions]
    return Corpus(train, [draws.choice(functions) for functions in by_file[:100]])


def _functions_in(file: Path) -> list[str]:
    nodes = ast.walk(ast.parse(file.read_bytes()))
    functions = [ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef)]
    return [text for text in functions if 200 <= len(text) <= 600]


def requests(root: Path) -> Corpus:
    """CLINC150's requests to an assistant, as plain text."""
    texts = [text for text, _ in _clinc(root)]
    return Corpus(texts[1000:], texts[:1000])


def chats(root: Path) -> Corpus:
    """Chats in which the user names one of CLINC150's intents, and is given a request for it."""
    all_chats = [
        [
            {"role": "system", "content": "Write a request."},
            {"role": "user", "content": intent.replace("_", " ")},
            {"role": "assistant", "content": text},
        ]
        for text, intent in _clinc(root)
    ]
    return Corpus(all_chats[500:], all_chats[:500])


def _clinc(root: Path) -> list[list[str]]:
    queries = json.loads((root / "oos-eval/data/data_full.json").read_bytes())["train"]
    random.Random(0).shuffle(queries)
    return queries
