"""The report as one HTML page that needs no other file. page.html is its template."""

from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from nc_extension.report.claims import table_4
from nc_extension.report.claims.judge import TERMINAL_LOSS, Findings
from nc_extension.report.claims.tables import tally
from nc_extension.report.figures.catalog import OVERVIEW, Kind
from nc_extension.report.figures.drawing import colour
from nc_extension.report.figures.forgetting import PART_COLOURS
from nc_extension.report.findings.diagnosis import NOT_SPLIT
from nc_extension.report.findings.opening import BarScale, opening_rows
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import number
from nc_extension.report.runs.study import Study
from nc_extension.report.tables.paper_table import HEADINGS, paper_tables


@dataclass(frozen=True)
class Content:
    """Everything on the page except the figures. The tables are keyed by benchmark."""

    name: str
    study: Study
    rankings: list[str]
    losses: list[tuple[Group, str]]
    tables: dict[str, pd.DataFrame]
    differences: dict[str, pd.DataFrame]
    findings: Findings
    notes: list[str]
    published: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True)
class SavedFigure:
    title: str
    groups: list[Group]
    png: Path
    inches: float
    is_drawn: bool = True

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{b64encode(self.png.read_bytes()).decode()}"


def render(content: Content, drawn: dict[Kind, list[SavedFigure]]) -> str:
    study = content.study
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    kinds = {kind: saved for kind, saved in drawn.items() if kind is not OVERVIEW}
    return environment.get_template("page.html").render(
        **vars(content),
        opening=opening_rows(study),
        scenarios={group.scenario for group in study.groups},
        paper_tables=paper_tables(study),
        overviews={study.title(saved.groups[0]): saved for saved in drawn[OVERVIEW]},
        drawn={kind: saved for kind, saved in kinds.items() if saved},
        missing=[kind for kind, saved in kinds.items() if not saved],
        colours={method.name: colour(method.index) for method in study.by_method(study.groups)},
        part_colours=PART_COLOURS,
        not_split=NOT_SPLIT,
        scale_of=BarScale.of,
        paper_headings=HEADINGS,
        not_drawn=lambda saved: _not_drawn(study, saved),
        tally=tally(content.findings),
        terminal_loss=TERMINAL_LOSS,
        table_4=table_4,
        as_table_4=[group for group in study.groups if table_4.matches(group)],
        number=number,
    )


def _not_drawn(study: Study, saved: list[SavedFigure]) -> list[str]:
    """List the methods that appear in none of these figures."""
    shown = {study.method(group) for each in saved for group in each.groups}
    return [method.name for method in study.by_method(study.groups) if method not in shown]
