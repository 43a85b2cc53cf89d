"""The tables of measured values."""

import pandas as pd

from benchmarks.markdown import table
from benchmarks.results.studies import Studies
from nc_extension.measure.parts import PARTS
from nc_extension.report.claims.needs import plain
from nc_extension.report.claims.table_4 import PUBLISHED
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study

_PARTS = {part.capitalize(): metric for part, metric in PARTS.items()}
_FORGETTING = {"Shallow": "shallow_forgetting", "Deep": "deep_forgetting", **_PARTS}


def is_unablated(group: Group) -> bool:
    return bool(plain(group) and group["optim_wd"])


def forgetting(study: Study) -> str:
    """Tabulate the forgetting of each scenario and buffer."""
    rows = [
        [group.scenario, group.buffer.label, *(str(group.final(m)) for m in _FORGETTING.values())]
        for group in filter(is_unablated, study.groups)
    ]
    return table(["Scenario", "Buffer", *_FORGETTING], rows)


def every_setting(studies: Studies) -> str:
    """Return a CSV of each setting's means, their 95% margins, and its highest final loss."""
    metrics = ("head_accuracy", "probe_accuracy", *_FORGETTING.values())
    rows = [
        {
            "study": name,
            "preset": group.first.settings["preset"],
            "setting": study.describe(group),
            "lr": group["lr"],
            "seeds": len(group.trials),
            **{metric: group.final(metric).mean for metric in metrics},
            **{f"{metric}_margin": group.final(metric).margin for metric in metrics},
            "train_loss": max(trial.at_ends("train_loss").max() for trial in group.trials),
        }
        for name, study in vars(studies).items()
        for group in study.groups
    ]
    return pd.DataFrame(rows).to_csv(
        index=False, float_format="{:z.3f}".format, lineterminator="\n"
    )


def chosen_rates(rates: Study) -> dict[str, float]:
    """Choose for each model the learning rate with the best head accuracy on held-out data."""
    by_model = split(rates.groups, lambda group: group["model"])
    return {model: max(groups, key=_accuracy)["lr"] for model, groups in by_model.items()}


def table_4(study: Study) -> str:
    """Set the reduced runs beside the paper's table, with a column for each scenario."""
    groups = study.groups

    def ours(metric: str) -> list[str]:
        return [group.final(metric).text(2) for group in groups]

    rows = {
        "Shallow forgetting, the paper": [PUBLISHED[group.scenario][0] for group in groups],
        "Shallow forgetting, here": ours("shallow_forgetting"),
        "Deep forgetting, the paper": [PUBLISHED[group.scenario][1] for group in groups],
        "Deep forgetting, here": ours("probe_authors_forgetting"),
    }
    header = ["", *(group.scenario for group in groups)]
    return table(header, [[name, *cells] for name, cells in rows.items()])


def _accuracy(group: Group) -> float:
    return group.final("head_accuracy").mean
