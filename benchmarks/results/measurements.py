"""The tables of measured values."""

from functools import partial

from benchmarks.markdown import table
from nc_extension.measure.parts import PARTS
from nc_extension.report.claims.effects import past_above_future, past_projection
from nc_extension.report.claims.table_4 import PUBLISHED
from nc_extension.report.runs.facts import split
from nc_extension.report.runs.groups import Group, paired
from nc_extension.report.runs.intervals import number
from nc_extension.report.runs.study import Study

_PARTS = {part.capitalize(): metric for part, metric in PARTS.items()}
_FORGETTING = {
    "Head's accuracy": "head_accuracy",
    "Probe's accuracy": "probe_accuracy",
    "Shallow": "shallow_forgetting",
    "Deep": "deep_forgetting",
    **_PARTS,
}


def forgetting(study: Study) -> str:
    """Tabulate each setting's accuracy, forgetting and highest training loss at a task's end."""
    rows = [
        [
            study.describe(group),
            str(len(group.trials)),
            *(str(group.final(metric)) for metric in _FORGETTING.values()),
            f"{max(trial.at_ends('train_loss').max() for trial in group.trials):.3f}",
        ]
        for group in study.groups
    ]
    return table(["Setting", "Seeds", *_FORGETTING, "Loss"], rows)


def centring(study: Study) -> str:
    """Tabulate the past and the unseen tasks' projections under both centrings."""
    rows = []
    for group in study.groups:
        row = [study.title(group), group.scenario, str(len(group.trials))]
        for metric in ("projection_norm", "projection_norm_authors"):
            for effect in (past_projection, past_above_future):
                row.append(str(paired(partial(effect, metric=metric), group)))
        rows.append(row)
    columns = [
        f"{what}, {whose}"
        for whose in ("ours", "the authors'")
        for what in ("Past", "Past minus unseen")
    ]
    return table(["Preset", "Scenario", "Seeds", *columns], rows)


def chosen_rates(rates: Study) -> dict[str, float]:
    """Choose for each model the learning rate with the best head accuracy on held-out data."""
    by_model = split(rates.groups, lambda group: group["model"])
    return {model: max(groups, key=_accuracy)["lr"] for model, groups in by_model.items()}


def rate_search(rates: Study) -> str:
    chosen, rows = chosen_rates(rates), []
    for model, groups in split(rates.groups, lambda group: group["model"]).items():
        tried = sorted(groups, key=lambda group: group["lr"])
        scores = [f"{group['lr']:g}: {number(_accuracy(group))}" for group in tried]
        rows.append([f"`{model}`", "; ".join(scores), f"{chosen[model]:g}"])
    return table(["Model", "Learning rate: held-out accuracy", "Chosen"], rows)


def table_4(study: Study) -> str:
    """Set the reduced runs beside the paper's table, with a column for each scenario."""
    groups = study.groups

    def ours(metric: str) -> list[str]:
        return [group.final(metric).text(2) for group in groups]

    rows = {
        "Shallow forgetting, the paper": [PUBLISHED[group.scenario][0] for group in groups],
        "Shallow forgetting, here": ours("shallow_forgetting"),
        "Deep forgetting, the paper": [PUBLISHED[group.scenario][1] for group in groups],
        "Deep forgetting, here, by the `authors` probe": ours("probe_authors_forgetting"),
        "Deep forgetting, here, by the `paper` probe": ours("deep_forgetting"),
        **{f"{part} part": ours(metric) for part, metric in _PARTS.items()},
        "Final accuracy of the head": ours("head_accuracy"),
        "Final accuracy of the `authors` probe": ours("probe_authors_accuracy"),
        "Each task's final training loss": [_losses(group) for group in groups],
        "Seeds": [str(len(group.trials)) for group in groups],
    }
    header = ["", *(group.scenario for group in groups)]
    return table(header, [[name, *cells] for name, cells in rows.items()])


def _accuracy(group: Group) -> float:
    return group.final("head_accuracy").mean


def _losses(group: Group) -> str:
    return ", ".join(f"{loss.mean:.4f}" for loss in group.at_ends("train_loss"))
