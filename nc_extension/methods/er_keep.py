"""`er_keep`: replay little, keep the old features recoverable, and correct the head.

docs/er-keep.md explains each part, and docs/er-keep-results.md says how much accuracy it adds.
"""

import copy
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from nc_extension.classifiers.corrected import RANK, CorrectedClassifier
from nc_extension.classifiers.recovery import WEIGHT, RecoveryLoss
from nc_extension.config import Settings
from nc_extension.config.options import option
from nc_extension.errors import InputError
from nc_extension.methods import keep_warnings
from nc_extension.methods.er_nc import ErNc

RECIPE_2 = {"optimizer": "muon", "recovery_weight": 6.0}
"""The defaults of recipe 2. benchmarks/keep_recipes.csv has the held-out accuracies behind them.

The recipe's changes need each other. On held-out `cifar100-long`, leaving one out costs 7.1 points
for Muon, 1.8 for the quadratic head, 1.2 for the stronger recovery loss and 0.6 for masking.
"""


@dataclass(frozen=True)
class KeepOptions:
    """The settings that only `er_keep` has."""

    replay_power: float = option(
        2 / 3,
        "Sets how much of each batch is replayed. If the buffer holds a share s of a past task, "
        "that task weighs s to this power, against the new task's 1.",
        least=0,
        most=10,
    )
    recovery_weight: float = option(
        WEIGHT,
        "The weight of the loss that keeps the old features recoverable from the new ones. "
        "Recipe 2 sets it to 6 unless you give a value.",
        least=0,
        most=10**6,
    )
    recovery_rate: float = option(
        1.0,
        "The learning rate of the recovery loss's map, as a share of the head's. Wide features "
        "need a small one. With 0 the map stays the identity, as in feature distillation.",
        least=0,
        most=10**6,
    )
    recovery_whitening: float = option(
        0.0,
        "How far the recovery loss whitens the old features. A direction whose variance is v times "
        "the mean weighs 1 / (1 + this · v).",
        least=0,
        most=10**6,
    )
    shape_rank: int = option(
        RANK,
        "The number of principal axes that the corrected head keeps for each class, beside a "
        "covariance that all classes share.",
        least=0,
        most=1024,
    )
    recipe: Literal[1, 2] = option(
        1,
        "The version of er_keep. Recipe 1 has a linear head. Recipe 2 has a quadratic head and a "
        "stronger recovery loss, and uses Muon unless you or the preset name another optimiser. "
        "The default is 2, or 1 for an MLP with a bottleneck, for another optimiser, or for an "
        "--lr that is given without `--optimizer muon`.",
        chosen=True,
    )


def replay_slots(
    batch_size: int,
    past_tasks: int,
    n_stored: int,
    n_new: int,
    power: float = KeepOptions.replay_power,
) -> int:
    """Return how many samples of a batch are replayed. Old and new data get at least one each.

    A past task of which a share s is stored weighs s^power, against the new task's 1. When
    everything is stored, that gives each task an equal share, as in `er_nc`.
    """
    weight = past_tasks * (n_stored / past_tasks / n_new) ** power
    return min(max(round(batch_size * weight / (1 + weight)), 1), batch_size - 1)


def _more_accurate_recipe(values: dict[str, Any], given: Collection[str]) -> int:
    """Recipe 2 owes its lead to Muon, and loses it in an MLP with a bottleneck.

    A rate that is given without an optimiser is meant for SGD, and could be far too high for Muon.
    """
    optimizer = values.get("optimizer", "sgd" if "lr" in given else "muon")
    is_hindered = values.get("bottleneck_dim") and values.get("backbone") in ("mlp", "none")
    return 2 if optimizer == "muon" and not is_hindered else 1


class ErKeep(ErNc):
    """`er_nc` with less replay, the recovery loss, and the corrected head as its prediction."""

    NAME = "er_keep"
    Options = KeepOptions
    PARTS = ("less_replay", "recovery", "shapes", "masking")
    CLASSIFIER = "corrected"

    previous: nn.Module

    @classmethod
    def choose(cls, values: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
        recipe = values.get("recipe") or _more_accurate_recipe(values, given)
        defaults = RECIPE_2 if recipe == 2 else {}
        return {"recipe": recipe} | {k: v for k, v in defaults.items() if k not in values}

    @classmethod
    def check(cls, settings: Settings, options: KeepOptions) -> None:
        if settings.ablate == "masking" and options.recipe != 2:
            raise InputError("--ablate masking leaves out a part of --recipe 2; give that too")
        is_replaced = settings.classifier not in (None, cls.CLASSIFIER)
        if is_replaced and (settings.ablate == "shapes" or options.shape_rank != RANK):
            raise InputError(
                "--ablate shapes and --shape_rank change the corrected head, which --classifier "
                f"{settings.classifier} replaces; leave them out"
            )

    @classmethod
    def own_classifier(cls, settings: Settings, options: KeepOptions) -> CorrectedClassifier:
        rank = 0 if settings.ablate == "shapes" else options.shape_rank
        return CorrectedClassifier(rank=rank, recipe=options.recipe)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        net = self.net
        self.extractor = nn.Sequential(OrderedDict(body=net.body, bottleneck=net.bottleneck))
        self.previous = copy.deepcopy(self.extractor).eval().requires_grad_(False)
        self.recovery = RecoveryLoss(net.classifier.in_features, self.options.recovery_weight)
        self.recovery.to(self.device)

    def begin_task(self, task: int) -> None:
        self.previous.load_state_dict(self.extractor.state_dict())
        self.recovery.reset_parameters()
        self._recovers = self.drifts(task) and self.settings.ablate != "recovery"
        train = self.stream.train
        keep_warnings.check_task(train.labels[train.of_task(task)])
        self._observed = self.observed(task)
        self._whiten()
        super().begin_task(task)
        rate = self.options.recovery_rate * self.settings.head_rate * self.settings.lr
        of_map = {"params": [*self.recovery.parameters()], "lr": rate, "hidden": False}
        self.optimizer.add_param_group(of_map)

    def _whiten(self) -> None:
        if self._recovers and (strength := self.options.recovery_whitening):
            self.recovery.whiten(self.read_features(self.previous, self._observed), strength)

    def plan(self, task: int, rng: np.random.Generator) -> Tensor:
        stored, new = self.buffer.during(task), self.stream.train.of_task(task)
        if not len(stored) or self.settings.ablate == "less_replay":
            return super().plan(task, rng)
        size = self.settings.batch_size
        replayed = replay_slots(size, task, len(stored), len(new), self.options.replay_power)
        parts = self.deal(stored, replayed, rng), self.deal(new, size - replayed, rng)
        return torch.cat(parts, 1)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if not self._recovers:
            return super().loss(inputs, labels)
        with self.precision():
            previous, features = self.previous(inputs), self.net.features(inputs)
            logits = self.net.classifier(features)
        recovery = self.recovery(features, previous)
        return self.cross_entropy(logits, labels) + recovery

    def _logit_mask(self, task: int) -> Tensor:
        """In recipe 2, a class that has no sample to train on does not compete."""
        mask = super()._logit_mask(task)
        if self.options.recipe == 1 or self.settings.ablate == "masking":
            return mask
        is_present = torch.isin(
            torch.arange(len(mask)), self.stream.train.labels[self.observed(task)]
        )
        return mask.where(is_present, -torch.inf)

    def check_features(self, task: int, features: Tensor) -> None:
        if self.trains_features(task):
            keep_warnings.check_features(features, self.settings.lr)

    @property
    def trusts_trained_head(self) -> bool:
        """In CIL, the light replay leaves the trained head too weak."""
        return self.settings.scenario != "cil"

    def state(self) -> dict[str, Tensor]:
        previous = self.previous.state_dict(prefix="previous.")
        return super().state() | previous | self.recovery.state_dict()

    def restore(self, state: dict[str, Tensor]) -> None:
        super().restore(state)
        names = self.previous.state_dict()
        self.previous.load_state_dict({name: state[f"previous.{name}"] for name in names})
        self.recovery.load_state_dict({"projection": state["projection"]})
        self._whiten()  # begin_task saw the checkpoint's weights, and not the previous ones
