"""The booktabs tables that compile alone, and that a paper can \\input unchanged."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby

import pandas as pd

from nc_extension.report.tables.paper_table import HEADINGS, Entry, PaperTable

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi".split()  # noqa: SIM905
_GREEK += "mathnormal{o} pi rho varsigma sigma tau upsilon phi chi psi omega".split()  # noqa: SIM905
_SYMBOLS = (
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*`"}  # or a line break or a ligature would take them
    | {char: f"${char}$" for char in "<>|"}
    | {chr(ord("α") + index): f"$\\{name}$" for index, name in enumerate(_GREEK)}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {'"': r'\texttt{"}', "±": r"$\pm$", "−": "$-$", "×": r"$\times$", "ß": r"\ss{}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$"}
)
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))

_OPENING = r"""%% Compile this file, or \input it after \usepackage{%(packages)s}.
\expandafter\ifx\csname @nodocument\endcsname\relax \let\ncClose\relax \else
  \documentclass{article}
  \usepackage{%(packages)s}
  \usepackage[paperwidth=42cm, paperheight=%(height)dcm, margin=1cm]{geometry}
  \def\ncClose{\end{document}}
  \begin{document}
\fi
"""
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth \linewidth\else \width\fi}{!}{%"


def escape(text: str) -> str:
    r"""Escape text for LaTeX. A character that its base fonts lack is written as its code point.

    >>> print(escape("$x_$ é α 雪"))
    \$x\_\$ \'{e} $\alpha$ U+96EA
    """
    characters = unicodedata.normalize("NFC", " ".join(text.split()))
    return "".join(map(_character, characters)).replace("--", "-{}-")


def _character(char: str) -> str:
    if char in _SYMBOLS or " " <= char <= "~":
        return _SYMBOLS.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"U+{ord(char):04X}"


def document(tables: dict[str, pd.DataFrame]) -> str:
    """Return a LaTeX file of `tables`, which are keyed by caption and have two heading rows."""
    body = "".join(_table(caption, table) for caption, table in tables.items())
    return _whole_file(body, "booktabs", most_rows=max(map(len, tables.values())))


def paper_document(tables: list[PaperTable]) -> str:
    body = "".join(map(_paper_table, tables))
    most_rows = max(len(table.entries) for table in tables)
    return _whole_file(body, "booktabs,graphicx", most_rows)


def _whole_file(body: str, packages: str, most_rows: int) -> str:
    height = min(20 + most_rows // 2, 500)
    return _OPENING % {"packages": packages, "height": height} + body + "\\ncClose\n"


def _paper_table(table: PaperTable) -> str:
    names = ["Method", "Buffer"] if table.shows_buffer else ["Method"]
    lines = [_row([*names, "Seeds", *map(escape, HEADINGS.values())])]
    for block in table.sections:
        lines += [r"\midrule", *(_paper_row(table, entry) for entry in block)]
    tabular = _tabular("l" * len(names) + "r" * (1 + len(HEADINGS)), lines)
    label = "-".join(re.findall("[a-z0-9]+", f"{table.benchmark} {table.scenario}".lower()))
    tabular[-1] += "}"  # closes the box that shrinks
    body = [rf"\label{{tab:{label}}}", r"\smallskip", _SHRINK_TO_FIT, *tabular]
    return _float(table.caption, body)


def _paper_row(table: PaperTable, entry: Entry) -> str:
    cells = [escape(entry.name)]
    if table.shows_buffer:
        cells.append(escape(entry.buffer))
    cells.append(str(len(entry.group.trials)))
    for column in HEADINGS:
        mean, rest = map(escape, entry.texts(column))
        if table.is_best(entry, column):
            mean = rf"\textbf{{{mean}}}".replace("$-$", r"{\boldmath$-$}")
        cells.append(f"{mean} {rest}".strip())
    return _row(cells)


def _table(caption: str, table: pd.DataFrame) -> str:
    spans, rules, start = [], [], 1
    for heading, block in groupby(table.columns.get_level_values(0)):
        width = len(list(block))
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{escape(heading)}}}")
        if heading:
            rules.append(rf"\cmidrule(lr){{{start}-{start + width - 1}}}")
        start += width
    alignment = "".join("r" if block or name == "Seeds" else "l" for block, name in table.columns)
    header, rows = table.columns.get_level_values(1), table.to_numpy()
    lines = [_row(spans), " ".join(rules), _row(map(escape, header)), r"\midrule"]
    lines += [_row(map(escape, row)) for row in rows]
    return _float(caption, _tabular(alignment, lines))


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _tabular(alignment: str, content: list[str]) -> list[str]:
    opening = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return [*opening, *content, r"\bottomrule", r"\end{tabular}"]


def _float(caption: str, content: list[str]) -> str:
    opening = [r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{escape(caption)}}}"]
    return "\n".join([*opening, *content, r"\end{table}"]) + "\n"
