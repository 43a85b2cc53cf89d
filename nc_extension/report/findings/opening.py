"""The rows that open the page: for each method a stacked bar, its sentence and the advice."""

from dataclasses import dataclass

from nc_extension.measure.diagnosis import Segment
from nc_extension.report.findings.advice import Advice, advise
from nc_extension.report.findings.caveats import stored_warnings
from nc_extension.report.findings.diagnosis import Diagnosis
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study


@dataclass(frozen=True)
class OpeningRow:
    method: str
    setting: str
    diagnosis: Diagnosis
    advice: Advice
    leads: bool
    """Whether the row is at the buffer size at which the report compares its methods."""
    warnings: list[str]


@dataclass(frozen=True)
class BarScale:
    """The range of forgetting that all bars of the page share."""

    low: float
    high: float

    @classmethod
    def of(cls, rows: list[OpeningRow]) -> "BarScale":
        return cls.around([segment for row in rows for segment in row.diagnosis.segments])

    @classmethod
    def around(cls, segments: list[Segment], least: float = 10) -> "BarScale":
        """Span at least `least`, since a few tenths of a point must not fill the page."""
        low = min([0, *(segment.start for segment in segments)])
        high = max([0, *(segment.end for segment in segments)])
        return cls(low, max(high, low + least))

    def width(self, points: float) -> float:
        """Return the length of this many points, in percent of the space for a bar."""
        return round(100 * abs(points) / (self.high - self.low), 2)

    def place(self, points: float) -> float:
        return self.width(points - self.low)


def opening_rows(study: Study) -> list[OpeningRow]:
    """Diagnose every group, in the order of the tables."""
    rows = []
    for groups in study.benchmarks.values():
        leading = study.at_one_buffer(groups)
        for group in groups:
            row = OpeningRow(
                method=study.method(group).name,
                setting=_setting_of(study, group),
                diagnosis=Diagnosis.of(group),
                advice=advise(group),
                leads=group in leading,
                warnings=stored_warnings(group),
            )
            rows.append(row)
    return rows


def _setting_of(study: Study, group: Group) -> str:
    """Name a group's scenario and buffer, after its benchmark if the report has several."""
    words = [study.title(group)] if len(study.benchmarks) > 1 else []
    words.append(group.scenario)
    if group.buffer.known:
        words.append(f"buffer {group.buffer.label}")
    return ", ".join(words)
