"""The report as one HTML page that needs no other file. page.html is its template."""

from dataclasses import dataclass

import pandas as pd

from nc_extension.report.claims import table_4
from nc_extension.report.claims.judge import TERMINAL_LOSS, Findings
from nc_extension.report.claims.tables import tally
from nc_extension.report.figures.catalog import KINDS, OVERVIEW
from nc_extension.report.figures.drawing import colour
from nc_extension.report.figures.forgetting import BAR_COLOURS
from nc_extension.report.figures.saving import FigureFiles
from nc_extension.report.findings.diagnosis import NOT_SPLIT
from nc_extension.report.findings.opening import BarScale, OpeningRow
from nc_extension.report.page.templates import filled
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.study import Study
from nc_extension.report.tables.by_class import most_forgotten
from nc_extension.report.tables.final_values import for_a_screen, further_table
from nc_extension.report.tables.paper_table import HEADINGS, PaperTable


@dataclass(frozen=True)
class Content:
    """Everything on the page except the figures. The tables are keyed by benchmark."""

    name: str
    study: Study
    rankings: list[str]
    opening: list[OpeningRow]
    tables: dict[str, pd.DataFrame]
    differences: dict[str, pd.DataFrame]
    paper_tables: list[PaperTable]
    classes: pd.DataFrame
    findings: Findings
    notes: list[str]
    published: pd.DataFrame


def render(content: Content, figures: list[FigureFiles], *, are_drawn: bool) -> str:
    study = content.study
    by_kind = split(figures, lambda files: files.plan.kind)
    overviews = by_kind.pop(OVERVIEW, [])
    forgotten = {group: most_forgotten(content.classes, study, group) for group in study.groups}
    return filled(
        "page.html",
        **vars(content),
        scenarios={group.scenario for group in study.groups},
        overviews={study.title(files.plan.groups[0]): files for files in overviews},
        drawn=by_kind,
        missing=[kind for kind in KINDS if kind not in by_kind],
        are_drawn=are_drawn,
        colours={method.name: colour(method.index) for method in study.by_method(study.groups)},
        part_colours=BAR_COLOURS,
        not_split=NOT_SPLIT,
        scale_of=BarScale.of,
        for_a_screen=for_a_screen,
        further={title: further_table(study, own) for title, own in study.benchmarks.items()},
        paper_headings=HEADINGS,
        forgotten={group: classes for group, classes in forgotten.items() if classes},
        not_drawn=lambda figures: _not_drawn(study, figures),
        tally=tally(content.findings),
        terminal_loss=TERMINAL_LOSS,
        table_4=table_4,
        as_table_4=[group for group in study.groups if table_4.matches(group)],
    )


def _not_drawn(study: Study, figures: list[FigureFiles]) -> list[str]:
    """List the methods that appear in none of these figures."""
    shown = {study.method(group) for files in figures for group in files.plan.groups}
    return [method.name for method in study.by_method(study.groups) if method not in shown]
