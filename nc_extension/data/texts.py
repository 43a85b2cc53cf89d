"""Texts and their labels, or chats, from a .txt, .csv, .tsv or .jsonl file."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nc_extension.errors import InputError, some
from nc_extension.inputs.limits import check_size

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
PAIRS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
)
TEXT_COLUMNS = ("text", "sentence", "content", "review", "query", "utterance", "question")
LABEL_COLUMNS = ("label", "labels", "intent", "category", "class", "target", "sentiment")
DOCUMENT_COLUMNS = ("messages", "text", "content", "sentence")
SEPARATORS = ",;\t"

Records = dict[int, dict[str, Any]]
"""A table's rows, by the number of their line."""


@dataclass(frozen=True)
class Texts:
    texts: list[tuple[str, ...]]
    """Each sample's text, or its pair of texts."""
    labels: list[str] | None


def read_texts(path: Path) -> Texts:
    """Read one unlabelled text from each line of a .txt, or a text and any label from each row."""
    records = _records(path)
    text_columns, label_column = _columns(records, path)
    texts = [tuple(_cell(records, line, name, path) for name in text_columns) for line in records]
    if label_column is None:
        return Texts(texts, None)
    return Texts(texts, [_cell(records, line, label_column, path) for line in records])


def read_documents(path: Path) -> dict[int, Any]:
    """Read texts or chats by the number of their line, and leave out empty ones."""
    records = _records(path)
    names = [*dict.fromkeys(name for record in records.values() for name in record)]
    columns = [name for name in DOCUMENT_COLUMNS if name in names]
    if not columns:
        raise InputError(
            f"{path} has the columns {some(names, 8)}; name the one with the documents `text`, or "
            "the one with the chats `messages`, in its first line, with no title above it"
        )
    documents = {}
    for line, record in records.items():
        if not any(name in record for name in columns):
            raise InputError(
                f"line {line} of {path} has no {columns[0]}; give it, or remove the line"
            )
        filled = [name for name in columns if str(record.get(name) or "").strip()]
        if filled:
            documents[line] = _document(record, filled[0], f"line {line} of {path}")
    return documents


def _document(record: dict[str, Any], column: str, where: str) -> Any:
    value = record[column]
    if column != "messages":
        if not isinstance(value, str | int | float):
            raise InputError(f"{where} has no single {column}; give one, or remove the line")
        return str(value)
    try:
        messages = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        messages = None
    if not isinstance(messages, list):
        raise InputError(f"the messages in {where} are not a JSON list; save the chats as .jsonl")
    return {"messages": messages, "tools": record.get("tools")}


def _records(path: Path) -> Records:
    check_size(path.stat().st_size, str(path), "give a sample of it")
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if not content.strip() or "\0" in content:
        raise InputError(f"{path} is empty or is not text; give UTF-8 text, with a sample a line")
    if path.suffix.lower() == ".txt":
        lines = enumerate(content.split("\n"), start=1)
        return {number: {"text": line.strip()} for number, line in lines if line.strip()}
    return _json_lines(content, path) if path.suffix.lower() == ".jsonl" else _table(content, path)


def _json_lines(content: str, path: Path) -> Records:
    records = {}
    for number, line in enumerate(content.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            records[number] = {_plain(key): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError) as error:
            raise InputError(
                f"line {number} of {path} is not a JSON object; write each sample on a line of its "
                'own, as {"text": "...", "label": "..."}'
            ) from error
    return records


def _table(content: str, path: Path) -> Records:
    first_line = content.strip().partition("\n")[0]
    separator = "\t" if path.suffix.lower() == ".tsv" else max(SEPARATORS, key=first_line.count)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(content), 2**31 - 1)))
    reader = csv.reader(io.StringIO(content), delimiter=separator, strict=True)
    rows, line = {}, 1
    try:
        for row in reader:
            if "".join(row).strip():
                rows[line] = row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {reader.line_num} of {path} can't be read ({error}); close its quotation marks, "
            "and double those within a text"
        ) from error
    header = [_plain(name) for name in rows.pop(min(rows, default=0), [])]
    for line, row in rows.items():
        if len(row) != len(header):
            raise InputError(
                f"line {line} of {path} has {len(row)} fields, but its header is {some(header)}; "
                "start the file with the columns' names, and quote any text that has a separator"
            )
    if twice := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"{path} has several columns named {some(twice)}; keep one of them")
    return {line: dict(zip(header, row, strict=True)) for line, row in rows.items()}


def _columns(records: Records, path: Path) -> tuple[tuple[str, ...], str | None]:
    """Return the names of the one or two columns of text, and of the labels if there are any."""
    names = [*dict.fromkeys(name for record in records.values() for name in record)]
    texts: list[tuple[str, ...]] = [pair for pair in PAIRS if set(pair) <= set(names)]
    texts = texts or [(name,) for name in TEXT_COLUMNS if name in names]
    labels = [name for name in LABEL_COLUMNS if name in names]
    text_is_clear = len(texts) == 1 or texts[:1] == [("text",)]
    label_is_clear = len(labels) == 1 or labels[:1] == ["label"]
    if not text_is_clear or (labels and not label_is_clear):
        raise InputError(
            f"{path} has the columns {some(names, 8)}; name the one with the text `text`, and the "
            "one with the labels `label`, in its first line"
        )
    others = [name for name in names if name not in (*texts[0], "", "id", "idx", "index")]
    if others and not labels:
        raise InputError(
            f"{path} has no column `label`, but has {some(others)}; rename the one with the "
            "labels, or remove them if the texts have no labels"
        )
    return texts[0], labels[0] if labels else None


def _cell(records: Records, line: int, name: str, path: Path) -> str:
    value = records[line].get(name)
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise InputError(
            f"line {line} of {path} has no single {name}; give one, or remove the line"
        )
    return str(value).strip()


def _plain(name: str) -> str:
    return name.strip().lower()
