"""python -m benchmarks.results: write the manual's results again from the stored runs."""

from matplotlib import rc_context

from benchmarks.results.measurements import is_unablated
from benchmarks.results.pages import ROOT, SUMMARIES, files
from benchmarks.results.studies import Studies
from nc_extension.report.figures.catalog import KINDS
from nc_extension.report.figures.drawing import DPI, STYLE
from nc_extension.report.runs.study import Study


def draw_forgetting(collapse: Study) -> None:
    """Draw forgetting against the buffer's size, without the ablations."""
    groups = [group for group in collapse.groups if is_unablated(group)]
    (kind,) = (kind for kind in KINDS if kind.name == "forgetting")
    with rc_context(STYLE):
        study = Study(groups, [])
        (plan,) = kind.plans(study)
        figure = plan.draw(study)
        assert figure is not None
        figure.savefig(ROOT / "docs/images/forgetting.png", dpi=DPI)


if __name__ == "__main__":
    studies = Studies.load(SUMMARIES)
    for path, text in files(studies).items():
        path.write_text(text, encoding="utf-8")
    draw_forgetting(studies.collapse)
