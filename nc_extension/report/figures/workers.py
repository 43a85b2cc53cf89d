"""Drawing a report's figures on several cores, with a progress bar."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from tqdm import tqdm

from nc_extension.errors import RunError
from nc_extension.report.figures.saving import FigureFiles
from nc_extension.report.runs.study import Study

Item = TypeVar("Item")

_inherited: tuple[Study, list[FigureFiles]]
"""In a worker, the study and the figures that it was forked with."""


def draw_all(
    study: Study, figures: list[FigureFiles], n_workers: int, after_pngs: Callable[[], None]
) -> None:
    """Write each figure's files, and call `after_pngs` once the page can show them all.

    On Linux, several workers write every PNG before any PDF. Elsewhere a fork is unsafe.
    """
    n_workers = min(n_workers, len(figures))
    if n_workers > 1 and sys.platform == "linux":
        _draw_in_workers(study, figures, n_workers, after_pngs)
        return
    for files in _progress(figures, "Drawing", len(figures)):
        if figure := files.write_png(study):
            files.write_pdf(figure)  # at once, since open figures take much memory
    after_pngs()


def _draw_in_workers(
    study: Study, figures: list[FigureFiles], n_workers: int, after_pngs: Callable[[], None]
) -> None:
    forking = multiprocessing.get_context("fork")  # a fork has the runs without reading them again
    pool = ProcessPoolExecutor(n_workers, forking, _begin, (study, figures))
    try:
        indices = range(len(figures))
        pickled = list(_progress(pool.map(_write_png, indices), "Drawing", len(figures)))
        pdfs = pool.map(_write_pdf, indices, pickled)
        after_pngs()
        list(_progress(pdfs, "The page is ready. Writing PDFs", len(figures)))
    except BrokenProcessPool as error:
        raise RunError(
            "a process that drew figures was killed, perhaps because memory ran out. The tables "
            "and the finished figures are kept; run the report again with OMP_NUM_THREADS=1, which "
            "draws in one process"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _progress(items: Iterable[Item], doing: str, total: int) -> Iterable[Item]:
    return tqdm(items, doing, total, leave=False, unit=" figures", delay=2, mininterval=1)


def _begin(study: Study, figures: list[FigureFiles]) -> None:
    global _inherited
    _inherited = study, figures
    gc.freeze()  # or every collection would walk, and so copy, all of the parent's objects
    gc.set_threshold(50_000)  # by default, an eighth of the time goes into collecting
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _write_png(index: int) -> bytes:
    study, figures = _inherited
    return pickle.dumps(figures[index].write_png(study))


def _write_pdf(index: int, pickled: bytes) -> None:
    _, figures = _inherited
    if figure := pickle.loads(pickled):
        figures[index].write_pdf(figure)
