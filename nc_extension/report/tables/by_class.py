"""Forgetting for each class, with what the class is now mistaken for. `compare` shares this."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.intervals import Estimate, paired_interval
from nc_extension.report.runs.study import Study
from nc_extension.report.runs.trial import Trial

SHOWN_CLASSES = 10
NO_CLASS = "(no class)"


def lost_samples(samples: pd.DataFrame, names: list[str], later_names: list[str]) -> pd.DataFrame:
    """Keep the old samples that were answered rightly before and wrongly now."""
    lost = samples[samples.right_before & ~samples.right_after]
    lost = lost.drop(columns=["right_before", "right_after"])
    return lost.assign(
        **{"class": [names[label] for label in lost.label]},
        mistaken_for=[later_names[output] for output in lost.after],
    ).reset_index(drop=True)


def by_class(samples: pd.DataFrame, lost: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Give each old class's accuracies and its paired interval, with the worst class first."""
    gained = samples.right_after & ~samples.right_before
    classes = samples.assign(gained=gained).groupby("label")
    sizes, n_gained = classes.size(), classes.gained.sum()
    n_lost = lost.groupby("label").size().reindex(sizes.index, fill_value=0)
    low, high = paired_interval(n_lost, n_gained, sizes)
    mistakes = lost.groupby(["label", "mistaken_for"]).size().sort_values(kind="stable")
    most_common = dict(mistakes.index.tolist())  # a later entry of a label replaces an earlier one
    table = pd.DataFrame(
        {
            "class": [names[label] for label in sizes.index],
            "label": sizes.index,
            "samples": sizes,
            "before": 100 * classes.right_before.mean(),
            "after": 100 * classes.right_after.mean(),
            "forgetting": 100 * (n_lost - n_gained) / sizes,
            "low": low,
            "high": high,
            "lost": n_lost,
            "mistaken_for": [most_common.get(label, "") for label in sizes.index],
        }
    ).reset_index(drop=True)
    return table.sort_values(["forgetting", "lost"], ascending=False, ignore_index=True)


def of_trial(trial: Trial) -> pd.DataFrame:
    """Return `by_class` for one seed's past classes. It is empty if the run kept no answers."""
    arrays = trial.pictures(trial.n_tasks - 1)
    if "answers_class" not in arrays:
        return pd.DataFrame()
    names = [*map(str, trial.first.config["class_names"])]
    samples = pd.DataFrame({"label": arrays["answers_class"], "after": arrays["answers_after"]})
    samples["right_before"] = arrays["answers_right_before"]
    samples["right_after"] = samples.after == samples.label
    lost = lost_samples(samples, names, [*names, NO_CLASS])  # any other answer is −1
    return by_class(samples, lost, names)


def of_study(study: Study) -> pd.DataFrame:
    """Build by-class.csv, which has a row for each method, seed and past class."""
    tables = []
    for group in study.groups:
        about = {"benchmark": study.title(group), "setting": study.describe(group)}
        for trial in group.trials:
            if len(own := of_trial(trial)):
                run = {"run": trial.first.name, "seed": trial.seed}
                tables.append(pd.DataFrame(about | run, own.index).join(own))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


@dataclass(frozen=True)
class ForgottenClass:
    """One class, over the seeds in which it belonged to a past task."""

    name: str
    forgetting: Estimate
    before: float
    after: float
    mistaken_for: str


def most_forgotten(table: pd.DataFrame, study: Study, group: Group) -> list[ForgottenClass]:
    """Return the classes that a group forgot the most, given the table of `of_study`."""
    if table.empty:
        return []
    own = table[(table.benchmark == study.title(group)) & (table.setting == study.describe(group))]
    classes = []
    for name, rows in own.groupby("class"):
        mistakes = Counter(rows[rows.lost > 0].mistaken_for).most_common(1)
        by_seed = rows.groupby("run").forgetting.mean()  # a name recurs in DIL
        if mistakes and by_seed.mean() > 0:
            accuracies = rows.before.mean(), rows.after.mean()
            classes.append(ForgottenClass(name, Estimate.of(by_seed), *accuracies, mistakes[0][0]))
    return sorted(classes, key=lambda each: -each.forgetting.mean)[:SHOWN_CLASSES]
