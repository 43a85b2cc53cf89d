"""Writes a comparison's folder: its page, its tables and the repaired model."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nc_extension.comparison import libraries, page
from nc_extension.comparison.repairs.attempts import NO_REPAIR
from nc_extension.comparison.result import Comparison
from nc_extension.errors import InputError, some
from nc_extension.files import read_json, write_json, writing
from nc_extension.report.tables.final_values import as_csv

TABLES = ("by_class", "by_layer", "repairs", "samples", "lost", "by_checkpoint")
MODELS = ("repaired", "for_old")
SUMMARY, PAGE = "summary.json", "index.html"
OURS = (*MODELS, *(f"{name}.csv" for name in TABLES), PAGE, SUMMARY)


def check(out: Path, inputs: list[Path]) -> None:
    """Refuse a folder in which the results would replace anything but an earlier comparison."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file; give a folder for the results")
    with TemporaryDirectory(
        dir=nearest
    ):  # a folder that can't be written fails now, not at the end
        pass
    in_the_way = [name for name in OURS if (out / name).exists()]
    summary = read_json(out / SUMMARY) if SUMMARY in in_the_way else None
    if in_the_way and not (isinstance(summary, dict) and "forgetting_drift" in summary):
        raise InputError(
            f"{out} holds {some(in_the_way)}, which the results would replace; give another folder"
        )
    for path in inputs:
        if any(path.expanduser().resolve().is_relative_to((out / n).resolve()) for n in in_the_way):
            raise InputError(f"the results would replace {path}; give another folder than {out}")


def write(
    result: Comparison, out: Path, titles: tuple[str, str] | None, processors: tuple[Any, Any]
) -> None:
    """Write everything, and print the diagnosis. Earlier results stay until these are whole."""
    print(result, flush=True)
    out.mkdir(parents=True, exist_ok=True)
    with writing(out), TemporaryDirectory(prefix=".partial-", dir=out) as name:
        staged = Path(name)
        loading = _save_models(result, staged, out, processors)
        for table in TABLES:
            if len(getattr(result, table).columns):
                text = as_csv(getattr(result, table))
                (staged / f"{table}.csv").write_text(text, "utf-8", "backslashreplace")
        (staged / PAGE).write_text(
            page.render(result, titles, loading), "utf-8", "backslashreplace"
        )
        write_json(staged / SUMMARY, result.summary)
        for own in OURS:
            if (out / own).exists():
                shutil.move(out / own, staged / f"former-{own}")
            if (staged / own).exists():
                (staged / own).rename(out / own)
    print(f"The page is {out / PAGE}")
    for purpose, line in loading.items():
        print(f"{purpose}:\n    {line}")


def _save_models(
    result: Comparison, staged: Path, out: Path, processors: tuple[Any, Any]
) -> dict[str, str]:
    """Save the repaired models, and return the line of Python that loads each."""
    if result.summary["repair"] == NO_REPAIR:
        return {}
    line = libraries.save(result.repaired, staged / "repaired", processors[1], out / "repaired")
    loading = {"Load the repaired model with": line}
    if result.for_old is not result.repaired:
        line = libraries.save(result.for_old, staged / "for_old", processors[0], out / "for_old")
        loading["Load its backbone under a head for the old task with"] = line
    return loading
