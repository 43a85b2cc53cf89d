"""A figure's files. Each PNG records what it was drawn from, so that a later report can keep it."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from nc_extension.files import atomic
from nc_extension.report.figures.catalog import KINDS, OVERVIEW, Plan
from nc_extension.report.figures.drawing import DPI, STYLE
from nc_extension.report.runs.study import Study

_DRAWN_FROM = "Drawn from"
"""The key of the PNG's text that holds the fingerprint."""


@dataclass(frozen=True)
class FigureFiles:
    plan: Plan
    png: Path
    fingerprint: str
    """A digest of all that decides what the figure shows, and how."""

    @property
    def pdf(self) -> Path:
        return self.png.with_suffix(".pdf")

    @property
    def is_drawn(self) -> bool:
        """Whether the PNG is intact and up to date."""
        try:
            with Image.open(self.png) as image:
                drawn_from = image.info.get(_DRAWN_FROM)
                image.verify()
        except (OSError, SyntaxError):  # Pillow raises the second for a wrong checksum
            return False
        return drawn_from == self.fingerprint

    @property
    def inches(self) -> float:
        with Image.open(self.png) as image:
            return image.width / DPI

    def write_png(self, study: Study) -> Figure | None:
        """Write the PNG and return its figure, or return None if the runs have nothing to show."""
        with matplotlib.rc_context(STYLE):
            if figure := self.plan.draw(study):
                _lay_out_once(figure)
                self.pdf.unlink(missing_ok=True)  # so that a PDF is never older than its PNG
                with atomic(self.png) as file:
                    notes = {_DRAWN_FROM: self.fingerprint}
                    figure.savefig(file, format="png", dpi=DPI, metadata=notes)
        return figure

    def write_pdf(self, figure: Figure) -> None:
        with matplotlib.rc_context(STYLE), atomic(self.pdf) as file:
            figure.savefig(file, format="pdf")


def plan_figures(study: Study, out: Path) -> list[FigureFiles]:
    """Name the files of every figure that the runs may allow. Nothing is drawn."""
    style = {key: value for key, value in dict.items(matplotlib.rcParams) if key != "backend"}
    software = _digest([_source_digest(), matplotlib.__version__, style])
    planned: list[FigureFiles] = []
    for kind in (OVERVIEW, *KINDS):
        for number, plan in enumerate(kind.plans(study), start=1):
            png = out / f"{plan.name}.png"
            if any(png == other.png for other in planned):  # titles that differ in no Latin letter
                png = png.with_stem(f"{plan.name}-{number}")
            planned.append(FigureFiles(plan, png, _digest([software, _subject(study, plan)])))
    return planned


def _subject(study: Study, plan: Plan) -> list[object]:
    """List what a figure takes from the study: its title, and each group's name and runs."""
    groups = [
        (study.method(group), [[run.digest for run in trial.runs] for trial in group.trials])
        for group in plan.groups
    ]
    return [plan.kind.name, plan.title, groups]


@cache
def _source_digest() -> str:
    """Digest the whole package, since figures use its formulas too."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _lay_out_once(figure: Figure) -> None:
    """Lay the figure out and remove its layout engine, which would draw it twice per file."""
    figure.set_dpi(DPI)
    FigureCanvasAgg(figure)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
