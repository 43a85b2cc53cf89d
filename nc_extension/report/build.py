"""Writing DIR/report: the page, the figures and the tables."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nc_extension.errors import InputError
from nc_extension.files import atomic, locked
from nc_extension.report.claims import tables as claims
from nc_extension.report.claims.judge import judge
from nc_extension.report.figures.saving import FigureFiles, draw_all, plan_figures, signed_figures
from nc_extension.report.findings import caveats, sentences
from nc_extension.report.findings.opening import opening_rows
from nc_extension.report.page import rendering
from nc_extension.report.runs.baseline import Pair, against_baseline
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.study import Study
from nc_extension.report.tables import by_class, final_values, latex, paper_table
from nc_extension.report.tables.published import published_table

INTERVALS = "Values are means over seeds, ± half the width of the 95% confidence interval."
COLUMNS_EXPLAINED = """\
head, probe: final accuracy (%, mean over tasks) of the model's own head, and of a linear probe.
shallow, deep: forgetting (points of accuracy lost on past tasks) of the head, and of the probe.
The three parts (features, competition and head) add up to shallow forgetting."""
"""The key that the terminal shows under its tables."""
_OPTIONAL_TABLES = ("differences.csv", "published.csv", "by-class.csv")


@dataclass(frozen=True)
class Report:
    """A report whose tables and diagnosis are written, and whose figures may still be missing."""

    content: rendering.Content
    out: Path
    figures: list[FigureFiles]

    @property
    def text(self) -> str:
        """Return the text to show in the terminal."""
        return _terminal(self.content, self.out)

    def add_figures(self, most_workers: int = 1) -> None:
        """Draw the figures, and write the page again with them."""
        with _alone_in(self.out):
            self.clear_figures()  # another report may have drawn its own since this one began
            drawn = draw_all(self.content.study, self.figures, most_workers)
            _write(self.out / "index.html", rendering.render(self.content, drawn, are_drawn=True))

    def clear_figures(self) -> None:
        """Remove an earlier report's figures, and write the page with a note for each new one.

        A figure is a file that is signed, or that the earlier page shows. Any other file is the
        user's own.
        """
        page = self.out / "index.html"
        old = page.read_text(encoding="utf-8", errors="replace") if page.exists() else ""
        captions = " ".join(re.findall("<figcaption>([^<]*)", old))
        named = [self.out / name for name in re.findall(r"[\w-]+\.(?:png|pdf)", captions)]
        for path in (*named, *signed_figures(self.out)):
            path.unlink(missing_ok=True)
        _write(page, rendering.render(self.content, self.figures, are_drawn=False))


def begin_report(
    folder: Path,
    baseline: Sequence[str] = (),
    summaries: Path | None = None,
    *,
    one_dataset: bool = False,
    pdf: bool = False,
    rows: Sequence[str] = (),
) -> Report:
    """Write the tables and the page, but not yet the figures, which take far longer."""
    folder = folder.expanduser()
    study = Study.load(folder, summaries and summaries.expanduser(), one_dataset=one_dataset)
    pairs, unpaired = against_baseline(study, baseline) if baseline else ([], [])
    left_out = [*study.left_out, *caveats.left_out_in_part(study), *unpaired]
    content = rendering.Content(
        name=folder.resolve().name,
        study=study,
        rankings=sentences.rankings(study, pairs),
        opening=opening_rows(study),
        tables={
            t: final_values.headline_table(study, groups) for t, groups in study.benchmarks.items()
        },
        differences={
            title: final_values.difference_table(study, own)
            for title, own in split(pairs, lambda pair: study.title(pair.group)).items()
        },
        paper_tables=paper_table.paper_tables(study, rows),
        classes=by_class.of_study(study),
        findings=judge(study),
        notes=[
            *caveats.other_datasets(study),
            *caveats.in_words(left_out),
            *caveats.summarised(study),
            *caveats.unconverged(study),
            *caveats.short_buffers(study),
            *caveats.of_stored_runs(study),
        ],
        published=published_table(study),
    )
    out = folder / "report"
    report = Report(content, out, plan_figures(study, out, pdf))
    try:
        out.mkdir(parents=True, exist_ok=True)
        with _alone_in(out):
            for name in _OPTIONAL_TABLES:
                (out / name).unlink(missing_ok=True)
            for name, text in _tables(content, pairs).items():
                _write(out / name, text)
            report.clear_figures()
    except OSError as error:
        raise InputError(
            f"can't write {out} ({error}); put links to the runs into a folder that you can write "
            "to, and report on that folder"
        ) from error
    return report


def _alone_in(out: Path) -> AbstractContextManager[bool]:
    return locked(out / ".lock", f"Waiting for another report, which is writing {out}.")


def _write(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="replace"))


def _tables(content: rendering.Content, pairs: list[Pair]) -> dict[str, str]:
    study, findings = content.study, content.findings
    units = f"Final accuracy in percent, and forgetting in points. {INTERVALS}"
    captioned = {f"{title}. {units}": table for title, table in content.tables.items()}
    captioned |= {
        f"{title}. Differences from the baseline in points, paired by seed. {INTERVALS}": table
        for title, table in content.differences.items()
    }
    files = {
        "summary.csv": final_values.as_csv(final_values.full_table(study)),
        "summary.tex": latex.document(captioned),
        "paper-table.csv": final_values.as_csv(paper_table.as_frame(content.paper_tables)),
        "paper-table.tex": latex.paper_document(content.paper_tables),
        "claims.csv": final_values.as_csv(claims.full_table(study, findings)),
        "claims.md": claims.markdown(study, findings),
    }
    if pairs:
        files["differences.csv"] = final_values.as_csv(final_values.full_differences(study, pairs))
    if not content.published.empty:
        files["published.csv"] = final_values.as_csv(content.published)
    if not content.classes.empty:
        files["by-class.csv"] = final_values.as_csv(content.classes)
    return files


def _terminal(content: rendering.Content, out: Path) -> str:
    blocks = []
    for title, groups in content.study.benchmarks.items():
        warnings = [line for group in groups for line in caveats.stored_warnings(group)]
        blocks.append("\n".join([_plain(title, content.tables[title]), *warnings]))
    blocks += [
        f"Each method minus the baseline, paired by seed:\n{_plain(title, table)}"
        for title, table in content.differences.items()
    ]
    if not content.published.empty:
        table = content.published.to_string(index=False, float_format="{:z.2f}".format)
        blocks.append(
            f"Accuracy (%) on all test samples so far, beside the published values:\n{table}"
        )
    diagnoses = [
        f"{row.method} ({row.setting}) {row.diagnosis.sentence}\n  Advice: {row.advice.text}"
        for row in content.opening
        if row.leads
    ]
    closing = [claims.tally(content.findings), *content.notes, f"Report: {out / 'index.html'}"]
    paragraphs = [[COLUMNS_EXPLAINED, INTERVALS], diagnoses, content.rankings, closing]
    return "\n\n".join([*blocks, *("\n".join(lines) for lines in paragraphs if lines)])


def _plain(title: str, table: pd.DataFrame) -> str:
    """Format a table with one row of headings, and with ASCII minus signs for scripts to read."""
    flat = table.set_axis([_plain_heading(*heading) for heading in table.columns], axis=1)
    flat.insert(0, "benchmark", title)
    return flat.to_string(index=False).replace("−", "-")


def _plain_heading(block: str, name: str) -> str:
    if block == final_values.PARTS_HEADING:
        return f"{name} part"
    if block == "Forgetting" and name not in ("shallow", "deep"):
        return f"{name} forgetting"
    return name.lower()
