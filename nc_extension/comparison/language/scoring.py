"""Losses in nats per token, and their intervals over documents."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from torch import Tensor

from nc_extension.comparison.language.corpus import Corpus
from nc_extension.comparison.language.decoder import Decoder
from nc_extension.errors import InputError


@dataclass(frozen=True)
class Losses:
    """A model's loss on each scored token of the choosing split, and of the scored split."""

    on_choose: Tensor
    on_score: Tensor

    @classmethod
    def of(cls, model: Decoder, name: str, corpus: Corpus) -> "Losses":
        losses = cls(model.losses(corpus.choose), model.losses(corpus.score))
        check_finite(losses, name)
        return losses

    @property
    def choosing(self) -> float:
        return float(self.on_choose.mean())

    @property
    def scored(self) -> float:
        return float(self.on_score.mean())


def check_finite(losses: Losses, name: str) -> None:
    if not math.isfinite(losses.choosing + losses.scored):
        raise not_finite(name)


def not_finite(name: str) -> InputError:
    return InputError(
        f"the outputs of {name} are NaN or infinite; check its weights, and if they are in "
        "float16, load them in bfloat16 or float32"
    )


def by_document(corpus: Corpus, losses: dict[str, Tensor]) -> pd.DataFrame:
    """Return each scored document with its number of tokens, and each model's summed loss."""
    sizes = [window.n_scored for window in corpus.score]
    documents = np.repeat([window.document for window in corpus.score], sizes)
    tokens = pd.DataFrame({"tokens": 1} | {name: own.numpy() for name, own in losses.items()})
    return corpus.documents.join(tokens.groupby(documents).sum(skipna=False), how="inner")


def mean_and_interval(documents: pd.DataFrame, summed: pd.Series) -> tuple[float, float, float]:
    """Return the mean per token of a value that is summed by document, and its 95% interval.

    A document's tokens are not independent, so the documents are the sample, and copies of one
    count as one. This is Student's interval for a ratio of two sums.
    """
    groups = documents.assign(summed=summed).groupby("mark")[["summed", "tokens"]]
    totals, sizes = groups.sum(skipna=False).to_numpy().T
    mean, n = totals.sum() / sizes.sum(), len(sizes)
    error = np.sqrt(np.square(totals - mean * sizes).sum() * n / (n - 1)) / sizes.sum()
    margin = stats.t.ppf(0.975, n - 1) * error
    return float(mean), float(mean - margin), float(mean + margin)


def perplexity(loss: float) -> float:
    """Return e to the loss. An undefined loss keeps its reason."""
    if math.isnan(loss):
        return loss
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
