"""What `compare` returns."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import pandas as pd
from torch import nn

from nc_extension.comparison import words
from nc_extension.comparison.language import words as language_words
from nc_extension.measure.values import Undefined

NO_NEW_DATA = Undefined("no new data was given")


@dataclass(frozen=True)
class Comparison:
    """What a model forgot in one fine-tuning, and the repaired model. It prints as a diagnosis.

    The guides for [classifiers](compare.md#the-results) and
    [language models](language-models.md#the-results) define the keys and the columns.

    Attributes:
        summary: A flat dictionary of the scores, the four parts and the chosen repair.
        by_class: The scores of each old class, or of each data set of text, with the worst first.
        by_layer: What is lost up to each block of the backbone.
        repairs: Every repair that was tried, with its scores on the choosing split.
        samples: Every sample's row in your data, its split, and both models' answers or losses.
        lost: The old samples that `before` got right and `after` gets wrong, or the passages of
            text whose loss rose most.
        repaired: A model of the class of `after`, in eval mode. A classifier's PEFT adapter is
            merged. A language model keeps its LoRA adapter where it can, over the very base
            weights of `after`. With no repair worth making, it is a copy of a classifier `after`,
            and a language model `after` itself.
        for_old: The repaired backbone under a head for the old task. That is `repaired` itself,
            unless the head was replaced.
        by_checkpoint: The losses of each checkpoint, if the command was given a Trainer's folder.
    """

    summary: dict[str, Any]
    by_class: pd.DataFrame
    by_layer: pd.DataFrame
    repairs: pd.DataFrame
    samples: pd.DataFrame
    lost: pd.DataFrame
    repaired: nn.Module
    for_old: nn.Module
    by_checkpoint: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __repr__(self) -> str:
        wording = words_for(self.summary)
        return f"{wording.diagnosis(self.summary)} {wording.outcome(self.summary)}"


def words_for(summary: dict[str, Any]) -> ModuleType:
    return language_words if summary["score"] == "loss" else words


def with_reasons(values: dict[str, Any]) -> dict[str, Any]:
    """Add `why_no_KEY` for each undefined value."""
    undefined = {key: value for key, value in values.items() if isinstance(value, Undefined)}
    return values | {f"why_no_{key}": value.reason for key, value in undefined.items()}
