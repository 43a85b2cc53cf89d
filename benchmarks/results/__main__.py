"""python -m benchmarks.results: bring the tables and figures of docs/results.md up to date."""

from matplotlib import rc_context

from benchmarks.results.page import PAGE, SUMMARIES, with_tables
from benchmarks.results.studies import Studies
from nc_extension.report.claims.needs import plain
from nc_extension.report.figures.catalog import KINDS
from nc_extension.report.figures.drawing import DPI, STYLE
from nc_extension.report.runs.study import Study


def draw_forgetting(collapse: Study) -> None:
    """Draw forgetting against the buffer's size, without the ablations."""
    groups = [group for group in collapse.groups if plain(group) and group["optim_wd"]]
    (kind,) = (kind for kind in KINDS if kind.name == "forgetting")
    with rc_context(STYLE):
        study = Study(groups, [])
        (plan,) = kind.plans(study)
        figure = plan.draw(study)
        assert figure is not None
        figure.savefig(PAGE.parent / "images" / "forgetting.png", dpi=DPI)


if __name__ == "__main__":
    studies = Studies.load(SUMMARIES)
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), studies), encoding="utf-8")
    draw_forgetting(studies.collapse)
