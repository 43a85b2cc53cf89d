"""Repair fine-tuned language models, and set the result against the best interpolation.

python -m benchmarks.language --data_root DATA [CASE ...]

DATA holds wikitext-2/ (valid.txt and test.txt, from pytorch/examples) and oos-eval/. The
pretrained models are downloaded. A case takes about a quarter of an hour on one core, and its row
replaces the one in results.csv.
"""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import nc_extension as nc
from benchmarks.language.cases import CASES, TUNED_ON, FineTuning, batch_of, fine_tuning
from benchmarks.language.tables import RESULTS
from benchmarks.repair.running import run_cases, timed
from nc_extension.comparison.language.scoring import mean_and_interval

HALVINGS = 7
"""The yardstick's share of the later model is found to within 2 to the minus this."""
KEPT = ("old_before", "old_after", "new_before", "new_after", "old_repaired", "new_repaired")


def measure(name: str, data_root: Path, work: Path) -> dict[str, Any]:
    case = fine_tuning(name, data_root, work)
    models = case.before, case.after
    seconds, result = timed(
        lambda: nc.compare(*models, case.old, case.new, tokenizer=case.tokenizer)
    )
    print(name, result, result.repairs.round(4).to_string(), sep="\n", flush=True)

    summary, scored = result.summary, result.samples.query("split == 'score'")
    old = [case.old[row] for row in scored.row[scored.data == "old"]]
    new = [case.new[row] for row in scored.row[scored.data == "new"]]
    evaluating, (ours, on_new) = timed(
        lambda: [losses(result.repaired, own, case) for own in (old, new)]
    )
    for plainly, key in ((mean(ours), "old_repaired"), (mean(on_new), "new_repaired")):
        if not math.isclose(plainly, summary[key], abs_tol=1e-4):
            raise RuntimeError(f"Transformers' own loss gives {plainly} for {key} of {name}")

    # The yardstick may lose the tolerance, or as much as ours did if that is more. It is chosen on
    # the scored documents themselves, which can only flatter it.
    limit = max(summary["new_repaired"], summary["new_after"] * (1 + summary["tolerance"] / 100))
    share, rival = least_interpolation(case, new, limit)
    theirs = losses(rival, old, case)
    _, low, high = mean_and_interval(ours, theirs.summed - ours.summed)
    return {
        "case": name,
        "tuned_on": name in TUNED_ON,
        **{key: summary[key] for key in summary if key.startswith("forgetting") or key in KEPT},
        **{key: summary[key] for key in ("recoverable", "layer", "repair")},
        "share": share,
        "old_interpolated": mean(theirs),
        "lead_low": low,
        "lead_high": high,
        "repair_seconds": seconds,
        # Both models on all documents, from one model on the scored ones.
        "evaluation_seconds": 2 * evaluating * len(result.samples) / len(scored),
    }


@torch.no_grad()
def losses(model: Any, documents: list[Any], case: FineTuning) -> pd.DataFrame:
    """Return each document's tokens and summed loss, from the model's own logits."""
    order = sorted(range(len(documents)), key=lambda row: len(str(documents[row])))
    size = max(3000 * len(documents) // len(str(documents)), 1)
    rows: list[Any] = []
    for start in range(0, len(order), size):
        marks = order[start : start + size]
        batch = batch_of([documents[row] for row in marks], case.tokenizer)
        logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
        each = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), reduction="none"
        )
        summed = each.view_as(labels).sum(1).tolist()
        rows += zip(marks, (labels != -100).sum(1).tolist(), summed, strict=True)
    return pd.DataFrame(rows, columns=["mark", "tokens", "summed"])


def mean(documents: pd.DataFrame) -> float:
    return documents.summed.sum() / documents.tokens.sum()


def least_interpolation(case: FineTuning, new: list[Any], limit: float) -> tuple[float, Any]:
    """Find the least share of the later model whose loss on the new text is within the limit.

    That is the best share for the old text, whose loss rises with the share.
    """
    is_adapter = hasattr(case.after, "merge_and_unload")
    after = deepcopy(case.after).merge_and_unload() if is_adapter else case.after
    model, start, end = deepcopy(after), case.before.state_dict(), after.state_dict()

    def mixture(share: float) -> Any:
        model.load_state_dict({name: torch.lerp(start[name], end[name], share) for name in end})
        return model

    low, high = 0.0, 1.0
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        is_allowed = mean(losses(mixture(middle), new, case)) <= limit
        low, high = (low, middle) if is_allowed else (middle, high)
    return high, mixture(high)


if __name__ == "__main__":
    run_cases(__doc__, [*CASES], measure, RESULTS, digits=4)
