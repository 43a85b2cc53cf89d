"""What a language model lost, for each data set, for each document, and in the worst passages."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from nc_extension.comparison.language.corpus import Corpus
from nc_extension.comparison.language.scoring import mean_and_interval, perplexity

MODELS = ("before", "after", "repaired")
PASSAGE_TOKENS, MOST_PASSAGES = 32, 100


def by_data_set(scored: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Give each data set's losses and perplexities, from the old and the new scored documents."""
    rows = []
    for data, documents in scored.items():
        for name, own in documents.groupby("class", sort=False):
            row = {"class": name, "data": data, "samples": len(own), "tokens": own.tokens.sum()}
            for model in MODELS:
                loss, low, high = mean_and_interval(own, own[model])
                row |= {model: loss, f"{model}_low": max(low, 0), f"{model}_high": high}
                for end in ("", "_low", "_high"):
                    row[f"{model}_perplexity{end}"] = perplexity(row[f"{model}{end}"])
            rise = mean_and_interval(own, own.after - own.before)
            rows.append(row | dict(zip(("forgetting", "low", "high"), rise, strict=True)))
    return pd.DataFrame(rows).sort_values(
        ["data", "forgetting"], ascending=False, ignore_index=True
    )


def document_table(corpus: Corpus, data: str, scored: pd.DataFrame) -> pd.DataFrame:
    """List all documents with their splits, and the scored ones with their mean losses."""
    table = corpus.documents.drop(columns="mark")
    table.insert(0, "data", data)
    losses = scored[[*MODELS]].div(scored.tokens, axis=0)
    return table.join(scored.tokens.astype("Int64")).join(losses)


def worst_passages(old: Corpus, losses: dict[str, Tensor], tokenizer: Any) -> pd.DataFrame:
    """Find the passage of each scored document whose loss rose most, and keep the worst ones."""
    sizes = [window.n_scored for window in old.score]
    each = torch.stack([losses[model] for model in MODELS], 1).split(sizes)
    rows = []
    for window, own in zip(old.score, each, strict=True):
        length = min(PASSAGE_TOKENS, len(own))
        rises = (own[:, 1] - own[:, 0]).unfold(0, length, 1).sum(1)
        start = int(rises.argmax())
        places = window.tokens.scored.nonzero()[start : start + length, 0]
        ids = window.tokens.ids[0 if places[0] == 1 else places[0] : places[-1] + 1]
        means = own[start : start + length].mean(0).tolist()
        rows.append((window.document, float(rises[start]), ids.tolist(), length, *means))
    table = pd.DataFrame(rows, columns=["document", "rise", "passage", "tokens", *MODELS])
    table = table[table.rise > 0].sort_values("rise", ascending=False)
    table = table.drop_duplicates("document").head(MOST_PASSAGES)
    table = old.documents[["class", "row"]].join(table.set_index("document"), how="right")
    decode = str if tokenizer is None else tokenizer.decode
    table = table.assign(passage=table.passage.map(decode), forgetting=table.after - table.before)
    return table.drop(columns="rise").reset_index(drop=True)
