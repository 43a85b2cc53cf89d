"""Every file that holds a table of stored results, as it should read."""

import re
from pathlib import Path

import pandas as pd

from benchmarks.advice import tables as advice
from benchmarks.language import tables as language
from benchmarks.repair import tables as repair
from benchmarks.replay import tables as replay
from benchmarks.results import measurements, verdicts
from benchmarks.results.studies import Studies
from benchmarks.rivals import exemplar_free
from benchmarks.rivals import tables as rivals

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
SUMMARIES = ROOT / "results"
GUIDES = ("results", "er-keep-results", "no-buffer", "compare", "language-models", "report")
PAGES = (ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in GUIDES))

PLACE = re.compile(r"<!-- table: ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)
"""The comments between which a page holds a table."""


def files(studies: Studies) -> dict[Path, str]:
    """Return the text of each page with its tables made again, and of each generated file."""
    judged = verdicts.judge_studies(studies)
    tables = {
        "collapse": measurements.forgetting(studies.collapse),
        "table4": measurements.table_4(studies.table4),
        "tally": verdicts.tally(judged),
        **rivals.tables(pd.read_csv(rivals.RESULTS)),
        **exemplar_free.tables(pd.read_csv(rivals.RESULTS)),
        **advice.tables(),
        **replay.tables(),
        **repair.tables(),
        **language.tables(),
    }

    def filled(place: re.Match[str]) -> str:
        return f"<!-- table: {place[1]} -->\n\n{tables[place[1]]}\n\n<!-- end -->"

    pages = {page: PLACE.sub(filled, page.read_text(encoding="utf-8")) for page in PAGES}
    return pages | {
        HERE / "verdicts.md": verdicts.page(judged),
        HERE / "settings.csv": measurements.every_setting(studies),
    }
