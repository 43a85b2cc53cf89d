"""The verdicts on the paper's claims, on CIFAR-100 and on the digits."""

from collections import Counter

from benchmarks.markdown import table
from benchmarks.results.studies import Studies
from nc_extension.report.claims.judge import Finding, judge
from nc_extension.report.claims.paper import CLAIMS
from nc_extension.report.claims.tables import claim_cells, verdict_entry
from nc_extension.report.runs.study import SCENARIOS, Study

DATA = {"cifar100": "CIFAR-100", "digits": "Digits"}

Judged = dict[str, list[tuple[Study, Finding]]]
"""For each kind of data, its findings with the study that each comes from."""


def judge_studies(studies: Studies) -> Judged:
    """Try the claims on every setting, but on the short pretraining runs only their own claims."""
    pretraining = [
        (study, finding)
        for study, finding in _findings(studies.pretraining)
        if finding.claim.sweep.startswith("pretraining")
    ]
    judged = {
        "CIFAR-100": _findings(studies.collapse) + _findings(studies.other_methods) + pretraining,
        "Digits": _findings(studies.digits),
    }
    for study, finding in _findings(studies.centring):
        if finding.claim.name == "forgotten-orthogonal-authors":
            judged[DATA[finding.group["dataset"]]].append((study, finding))
    return judged


def tally(judged: Judged) -> str:
    rows = []
    for data, found in judged.items():
        findings = [finding for _, finding in found]
        counts = Counter(finding.verdict for finding in findings)
        tested = len({finding.claim for finding in findings})
        share = f" ({counts['unclear'] / len(findings):.0%})" if findings else ""
        rows.append(
            [
                data,
                f"{tested} of {len(CLAIMS)}",
                str(counts["holds"]),
                str(counts["fails"]),
                f"{counts['unclear']}{share}",
                str(sum(finding.terminal != "yes" for finding in findings)),
            ]
        )
    return table(["Data", "Claims tested", "Holds", "Fails", "Unclear", "Marked †"], rows)


def verdicts(judged: Judged) -> str:
    rows = []
    for claim in CLAIMS:
        cells = []
        for found in judged.values():
            own = [(study, finding) for study, finding in found if finding.claim is claim]
            own.sort(key=lambda pair: SCENARIOS.index(pair[1].group.scenario))
            entries = [verdict_entry(study, finding) for study, finding in own]
            cells.append("<br>".join(entries) or "untested")
        rows.append([*claim_cells(claim), *cells])
    return table(["Claim", "Rule", *judged], rows)


def _findings(study: Study) -> list[tuple[Study, Finding]]:
    return [(study, finding) for found in judge(study).values() for finding in found]
