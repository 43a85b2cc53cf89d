"""Repair real fine-tunings, and set the result against the best interpolation of the weights.

python -m benchmarks.repair --data_root DATA [CASE ...]

DATA holds imagenet-sample-images/, cifar100/train/, tiny-imagenet-200/train/, fashion-mnist/ and
oos-eval/. The pretrained models are downloaded. A case takes about a quarter of an hour on one
core, and its row replaces the one in results.csv.
"""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

import nc_extension as nc
from benchmarks.repair.cases import CASES, TUNED_ON, fine_tuning, logits_of
from benchmarks.repair.running import run_cases, timed
from benchmarks.repair.tables import RESULTS
from nc_extension.comparison.matching import plain_models
from nc_extension.comparison.result import Comparison
from nc_extension.comparison.scoring import interval_between, percent

SHARES = [step / 20 for step in range(21)]


def measure(name: str, data_root: Path, work: Path) -> dict[str, Any]:
    case = fine_tuning(name, data_root, work)
    before, after = plain_models(case.before, case.after)
    on_old, _ = timed(lambda: [are_right(model, case.old) for model in (before, after)])
    on_new, _ = timed(lambda: [are_right(model, case.new) for model in (before, after)])
    diagnosing, _ = timed(lambda: nc.compare(case.before, case.after, case.old, repair=False))
    repairing, result = timed(lambda: nc.compare(case.before, case.after, case.old, case.new))
    print(name, result, result.repairs.round(1).to_string(), sep="\n", flush=True)

    summary = result.summary
    old, new = _scored(case.old, result, "old"), _scored(case.new, result, "new")
    ours = are_right(result.for_old, old)
    plainly = percent(ours), percent(are_right(result.repaired, new))
    if plainly != (summary["old_repaired"], summary["new_repaired"]):
        raise RuntimeError(f"a plain evaluation of the repair of {name} gives {plainly}")

    # The yardstick may lose the tolerance, or as much as ours did if that is more. It is chosen on
    # the scored samples themselves, which can only flatter it.
    least = min(summary["new_repaired"], summary["new_after"] - summary["tolerance"]) - 1e-9
    rivals = {
        share: are_right(for_old, old)
        for share, for_old, for_new in interpolations(before, after, summary["head"])
        if percent(are_right(for_new, new)) >= least
    }
    share = max(rivals, key=lambda share: percent(rivals[share]))
    low, high = interval_between(ours, rivals[share])
    scores = {key: summary[key] for key in summary if key.startswith("forgetting")}
    for key in ("old_before", "old_after", "new_after", "repair", "old_repaired", "new_repaired"):
        scores[key] = summary[key]
    return {
        "case": name,
        "tuned_on": name in TUNED_ON,
        "head": summary["head"],
        **scores,
        "share": share,
        "old_interpolated": percent(rivals[share]),
        "lead_low": low,
        "lead_high": high,
        "evaluation_seconds": on_old + on_new,
        "diagnosis_cost": diagnosing / on_old,
        "repair_cost": repairing / (on_old + on_new),
    }


@torch.no_grad()
def are_right(model: nn.Module, loader: DataLoader) -> Tensor:
    return torch.cat([logits_of(model, inputs).argmax(1) == labels for inputs, labels in loader])


def interpolations(
    before: nn.Module, after: nn.Module, head: str
) -> Iterator[tuple[float, nn.Module, nn.Module]]:
    """Yield each share of `after`, with that mixture as a model for the old and for the new task.

    A replaced head is not mixed: each task keeps its own. A widened one starts from the old
    head, with the mean of its rows for each added class.
    """
    start, end = before.state_dict(), after.state_dict()
    of_head = [*end][-2:]
    for name in of_head:
        if head == "replaced":
            del start[name]
        elif n_added := len(end[name]) - len(start[name]):
            start[name] = torch.cat([start[name], *[start[name].mean(0, keepdim=True)] * n_added])
    for_new = deepcopy(after)
    for_old = deepcopy(before) if head == "replaced" else for_new
    names = [name for name in start if start[name].is_floating_point()]
    for share in SHARES:
        mixture = {name: torch.lerp(start[name], end[name], share) for name in names}
        for model in (for_old, for_new):
            model.load_state_dict(mixture, strict=False)
        yield share, for_old, for_new


def _scored(loader: DataLoader, result: Comparison, data: str) -> DataLoader:
    rows = result.samples.query(f"data == '{data}' and split == 'score'").row.tolist()
    return DataLoader(Subset(loader.dataset, rows), loader.batch_size, collate_fn=loader.collate_fn)


if __name__ == "__main__":
    run_cases(__doc__, [*CASES], measure, RESULTS, digits=2)
