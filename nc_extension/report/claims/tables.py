"""The verdicts as claims.csv and claims.md."""

import re
from collections import Counter

import pandas as pd

from nc_extension.report.claims import table_4
from nc_extension.report.claims.judge import Finding, Findings
from nc_extension.report.claims.rule import Claim
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.study import Study

COLUMNS = (
    *("claim", "statement", "figure", "benchmark", "setting", "verdict"),
    *("effect", "low", "high", "n_seeds", "rule", "terminal_phase", "train_loss", "paper", "sweep"),
    "seeds_to_settle",
)
_COUNTS = ("n_seeds", "seeds_to_settle")


def full_table(study: Study, findings: Findings) -> pd.DataFrame:
    """Build claims.csv, with a row per claim and setting, and a row per untested claim."""
    rows: list[dict[str, object]] = []
    for claim, found in findings.items():
        about = {"claim": claim.name, "statement": claim.statement, "figure": claim.figure}
        about |= {"rule": claim.rule, "sweep": study.command(claim.sweep)}
        tried = [_row(study, finding) for finding in found] or [{"verdict": "untested"}]
        rows += [{**about, **row} for row in tried]
    return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(_COUNTS, "Int64"))


def _row(study: Study, finding: Finding) -> dict[str, object]:
    group, effect, paper = finding.group, finding.effect, ""
    if finding.claim.figure == "Table 4" and table_4.matches(group):
        paper = "shallow {}, deep {}".format(*table_4.PUBLISHED[group.scenario])
    return {
        "benchmark": study.title(group),
        "setting": study.describe(group),
        "verdict": finding.verdict,
        "effect": effect.mean,
        "low": effect.low,
        "high": effect.high,
        "n_seeds": effect.n,
        "terminal_phase": finding.terminal,
        "train_loss": finding.loss,
        "paper": paper,
        "seeds_to_settle": finding.seeds_to_settle,
    }


def tally(findings: Findings) -> str:
    """Say how many claims the runs test, and count the verdicts of each kind."""
    every = [finding for found in findings.values() for finding in found]
    if not every:
        return (
            f"These runs test none of the paper's {len(findings)} claims. That is no fault: the "
            "claims are about the paper's own experiments, above all with er_nc."
        )
    counts, tested = Counter(f.verdict for f in every), sum(map(bool, findings.values()))
    terminal = sum(finding.terminal == "yes" for finding in every)
    return (
        f"These runs test {tested} of the paper's {len(findings)} claims, with one verdict per "
        f"claim and setting: {counts['holds']} 'holds', {counts['fails']} 'fails' and "
        f"{counts['unclear']} 'unclear'. The paper assumes the terminal phase (a training loss "
        f"near zero), and {terminal} of the {len(every)} verdicts come from runs that reached it."
    )


def markdown(study: Study, findings: Findings) -> str:
    """Return the text of claims.md, with a row per claim and a column per benchmark."""
    titles = list(study.benchmarks)
    lines = [_line("Claim", "Rule", *map(_text, titles)), "|---|---|" + "---|" * len(titles)]
    for claim, found in findings.items():
        by_title = split(found, lambda finding: study.title(finding.group))
        cells = [_verdicts(study, claim, by_title.get(title, [])) for title in titles]
        lines.append(_line(*claim_cells(claim), *cells))
    lines += ["", tally(findings)]
    if any(finding.terminal != "yes" for found in findings.values() for finding in found):
        lines[-1] += " † marks the other verdicts."
    return "\n".join(lines) + "\n"


def claim_cells(claim: Claim) -> tuple[str, str]:
    """Give a claim and its rule in Markdown."""
    rule = re.sub(r"\w+_\w+|\bsnr\b", r"`\g<0>`", claim.rule)
    return f"{claim.statement} ({claim.figure})", rule


def verdict_entry(study: Study, finding: Finding) -> str:
    """Give a finding's setting, verdict and effect in Markdown."""
    group, method = finding.group, study.method(finding.group)
    setting = f"{group.scenario} {group.buffer.label}"
    words = method.name.split(", ")
    if group.first.paper_role == "replay":  # the paper's own method needs no naming
        del words[0]
    setting = ", ".join([setting, *map(_text, words)])
    verdict = "**fails**" if finding.verdict == "fails" else finding.verdict
    mark = "" if finding.terminal == "yes" else " †"
    details = [finding.effect.text(finding.claim.digits), finding.seeds_needed]
    return f"{setting}: {verdict}{mark} ({', '.join(filter(None, details))})"


def _verdicts(study: Study, claim: Claim, findings: list[Finding]) -> str:
    if not findings:
        return f"untested: `{claim.sweep.split()[0]}.sh`"
    return "<br>".join(verdict_entry(study, finding) for finding in findings)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
