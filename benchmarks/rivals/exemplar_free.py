"""The table of all 100 classes with no buffer: our runs from results.csv, and published figures."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from benchmarks.markdown import table
from nc_extension.config.presets import PRESETS
from nc_extension.report.runs.intervals import Estimate, number

PUBLISHED = Path(__file__).with_name("published.csv")
COLD, ADAPT = "cifar100-cold", "cifar100-adapt"
TASKS = (10, 20)
HEADER = ["Method", "Network", "Epochs", "Augmentation", "10 tasks", "20 tasks"]
COSTS = ["Minutes", "Stored MB"]
NETWORKS = {COLD: "`scattering`", ADAPT: "Pretrained ResNet-18"}
NOT_RUN = "not run"


@dataclass(frozen=True)
class Row:
    """A row of the table, and which runs of results.csv it shows."""

    title: str
    preset: str
    contender: str
    flags: str = ""
    augmentation: str = "Jitter, rotations"
    column: str = "accuracy"
    n_tasks: tuple[int, ...] = (10,)
    trains: bool = True

    def runs(self, results: pd.DataFrame, n_tasks: int) -> pd.DataFrame:
        """Select its runs on the test set. A run that was repeated counts by its last row."""
        is_own = (results.preset == self.preset) & (results.contender == self.contender)
        is_own &= results["flags"].fillna("") == self.flags
        is_whole = (results.n_classes == 100) & (results.n_tasks == n_tasks)
        tested = results[is_own & is_whole & (results.holdout == 0)]
        return tested.drop_duplicates("seed", keep="last")


OURS = Row("**`er_keep`**", COLD, "preset", n_tasks=TASKS)
UNMIRRORED = Row("`er_keep`, one view", COLD, "preset", column="unmirrored", n_tasks=TASKS)
FROZEN = "model=frozen classifier="
ADAGAUSS = "batch_size=128 S=64 lamb=1 lr=0.3"
ROWS = (
    OURS,
    UNMIRRORED,
    Row("Frozen after one task", COLD, "preset", "freeze_after=1"),
    Row("Never trained", COLD, "frozen-backbone", f"{FROZEN}quadratic", "", trains=False),
    Row("AdaGauss, our budget", COLD, "adagauss", ADAGAUSS, "Rotations in task 1"),
    Row("All classes at once", COLD, "preset", n_tasks=(1,)),
    Row("**`er_keep`**", ADAPT, "preset", augmentation=""),
    Row("SLCA's recipe, its own rates", ADAPT, "slca", augmentation=""),
    Row("SLCA's recipe, tuned rates", ADAPT, "slca", "lr=0.03 backbone_lr=0.003", augmentation=""),
    Row("Frozen, with `ranpac`", ADAPT, "frozen-backbone", f"{FROZEN}ranpac", "", trains=False),
)


def tables(results: pd.DataFrame) -> dict[str, str]:
    """Return the whole table, and the rows of it that the README shows."""
    published = pd.read_csv(PUBLISHED, dtype={"epochs": str})
    theirs = [_published_cells(paper) for _, paper in published.iterrows()]
    ours = {row: cells(row, results) for row in ROWS}
    whole = [*([*each, "", ""] for each in theirs), *ours.values()]
    headline = [[*each[:3], *each[4:6]] for each in (ours[OURS], ours[UNMIRRORED], *theirs[::-1])]
    return {
        "exemplar-free": table(HEADER + COSTS, whole),
        "cold-start": table([*HEADER[:3], *HEADER[4:]], headline),
    }


def cells(row: Row, results: pd.DataFrame) -> list[str]:
    runs = [row.runs(results, n_tasks) for n_tasks in row.n_tasks]
    accuracies = [_with_seeds(own[row.column]) for own in runs]
    accuracies += [""] * (len(TASKS) - len(runs))
    costs = ["", ""]
    if len(runs[0]):
        costs = [f"{runs[0].seconds.median() / 60:.0f}", f"{runs[0].stored_bytes.max() / 1e6:.0f}"]
    epochs = str(PRESETS[row.preset]["n_epochs"] if row.trains else 0)
    return [row.title, NETWORKS[row.preset], epochs, row.augmentation, *accuracies, *costs]


def _with_seeds(accuracies: pd.Series) -> str:
    """Say so if there are fewer than the usual three seeds."""
    remark = {1: " (one seed)", 2: " (two seeds)"}.get(len(accuracies), "")
    return f"{Estimate.of(accuracies)}{remark}" if len(accuracies) else NOT_RUN


def _published_cells(paper: pd.Series) -> list[str]:
    title = f"[{paper.method}]({paper.source}){'' if paper.first_hand else ' †'}"
    figures = ["" if pd.isna(each) else number(each) for each in (paper.tasks_10, paper.tasks_20)]
    return [title, paper.network, paper.epochs, paper.augmentation, *figures]
