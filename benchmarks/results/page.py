"""Putting the generated tables into the page, between the comments that mark their places."""

import re
from pathlib import Path

from benchmarks.results import measurements, verdicts
from benchmarks.results.studies import Studies

ROOT = Path(__file__).parents[2]
SUMMARIES = ROOT / "results"
PAGE = ROOT / "docs" / "results.md"

PLACE = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def tables(studies: Studies) -> dict[str, str]:
    judged = verdicts.judge_studies(studies)
    return {
        "collapse": measurements.forgetting(studies.collapse),
        "centring": measurements.centring(studies.centring),
        "other_methods": measurements.forgetting(studies.other_methods),
        "rates": measurements.rate_search(studies.rates),
        "pretraining": measurements.forgetting(studies.pretraining),
        "table4": measurements.table_4(studies.table4),
        "tally": verdicts.tally(judged),
        "verdicts": verdicts.verdicts(judged),
    }


def with_tables(page: str, studies: Studies) -> str:
    """Return the page with each of its tables made again from the runs."""
    made = tables(studies)

    def filled(place: re.Match[str]) -> str:
        return f"<!-- table: {place[1]} -->\n\n{made[place[1]]}\n\n<!-- end -->"

    return PLACE.sub(filled, page)
