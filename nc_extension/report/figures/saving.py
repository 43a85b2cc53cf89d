"""Drawing a report's figures into their files, on several cores if there are many."""

import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from joblib import Parallel, delayed
from joblib.externals.loky import BrokenProcessPool
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from tqdm import tqdm

from nc_extension.errors import RunError
from nc_extension.files import atomic
from nc_extension.report.figures.catalog import KINDS, OVERVIEW, Plan
from nc_extension.report.figures.drawing import DPI, STYLE
from nc_extension.report.runs.study import Study

FIGURES_PER_WORKER = 10
"""A worker takes seconds to import torch, so it only saves time if it draws this many figures."""
PRINT_DPI = 400
"""The resolution of the images within a PDF. Its lines and text are vectors."""


@dataclass(frozen=True)
class FigureFiles:
    plan: Plan
    png: Path
    pdf: Path | None

    def write(self, study: Study) -> bool:
        """Draw the figure into its files, or return False if the runs have nothing to show."""
        with matplotlib.rc_context(STYLE):
            figure = self.plan.draw(study)
            if figure is None:
                return False
            _lay_out_once(figure)
            with atomic(self.png) as file:
                notes = {"Software": _signature(self.png)}
                figure.savefig(file, format="png", dpi=DPI, metadata=notes)
            if self.pdf:
                with atomic(self.pdf) as file:
                    notes = {"Creator": _signature(self.pdf)}
                    figure.savefig(file, format="pdf", dpi=PRINT_DPI, metadata=notes)
        return True


def plan_figures(study: Study, out: Path, pdf: bool) -> list[FigureFiles]:
    """Name the files of every figure that the runs may allow. Nothing is drawn."""
    planned: list[FigureFiles] = []
    for kind in (OVERVIEW, *KINDS):
        for number, plan in enumerate(kind.plans(study), start=1):
            png = out / f"{plan.name}.png"
            if any(png == other.png for other in planned):  # titles that differ in no Latin letter
                png = png.with_stem(f"{plan.name}-{number}")
            planned.append(FigureFiles(plan, png, png.with_suffix(".pdf") if pdf else None))
    return planned


def draw_all(study: Study, figures: list[FigureFiles], most_workers: int) -> list[FigureFiles]:
    """Write the figures' files, and return the figures that had something to show."""
    n_workers = max(min(most_workers, len(figures) // FIGURES_PER_WORKER), 1)
    jobs = (delayed(files.write)(study.part(files.plan.groups)) for files in figures)
    try:
        watching = {"initializer": _end_with, "initargs": (os.getpid(),)}
        results = Parallel(n_workers, return_as="generator", max_nbytes=None, **watching)(jobs)
        progress = tqdm(
            results, "Drawing", len(figures), leave=False, unit=" figures", delay=2, mininterval=1
        )
        return [files for files, is_drawn in zip(figures, progress, strict=True) if is_drawn]
    except BrokenProcessPool as error:
        raise RunError(
            "a process that drew figures was killed, perhaps because memory ran out. The tables "
            "are kept; run the report again with OMP_NUM_THREADS=1, which draws in one process"
        ) from error


def _end_with(parent: int) -> None:
    """End this worker once its report has gone. joblib's workers outlive a killed parent."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def signed_figures(out: Path) -> list[Path]:
    """Find the figures that a report wrote. A copy under another name is the user's own."""
    paths = (path for path in out.iterdir() if path.suffix in (".png", ".pdf") and path.is_file())
    return [path for path in paths if os.fsencode(_signature(path)) in path.read_bytes()]


def _signature(path: Path) -> str:
    return f"nc-extension report, as {path.name}"


def _lay_out_once(figure: Figure) -> None:
    """Lay the figure out and remove its layout engine, which would draw it twice per file."""
    figure.set_dpi(DPI)
    FigureCanvasAgg(figure)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
