"""Repair by subspace (RegMean, Jin et al. 2023): keep a layer's update only for new inputs."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from nc_extension.classifiers.ridge_regression import gram_matrix
from nc_extension.comparison.examples import Examples
from nc_extension.comparison.pair import Blend, Pair, differ, mixed
from nc_extension.comparison.reader import Reader

SHRINKAGE = 0.1
MOST_SAMPLES = 1024
POSITIONS = 32
"""At most this many of a sample's tokens or image positions are taken."""


@dataclass(frozen=True)
class Subspaces:
    """The mean outer product G of each changed layer's inputs, on the old and on the new data."""

    pair: Pair
    old: dict[str, Tensor]
    new: dict[str, Tensor]

    @classmethod
    def of(cls, pair: Pair, old: Examples, new: Examples) -> "Subspaces":
        earlier, later = pair.earlier.body, pair.later.body
        names = [
            name
            for name, module in pair.after.net.named_modules()
            if _is_dense(module)
            and f"{name}.weight" in later
            and differ(earlier[f"{name}.weight"], later[f"{name}.weight"])
        ]
        return cls(pair, _grams(pair.before, names, old), _grams(pair.after, names, new))

    def repair(self, share: float) -> Blend:
        pair = self.pair
        blend = mixed(pair.earlier, pair.later, share)
        body = dict(blend.body)
        for name in self.old.keys() & self.new.keys():
            start, end = pair.earlier.body[f"{name}.weight"], pair.later.body[f"{name}.weight"]
            update = (end - start).flatten(1).float()
            wanted = share * self.new[name]
            root = torch.linalg.cholesky((1 - share) * self.old[name] + wanted)
            kept = torch.cholesky_solve(wanted @ update.T, root).T
            body[f"{name}.weight"] = start + kept.reshape(start.shape).to(start)
        return replace(blend, body=body)


def _is_dense(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.groups == 1 and not isinstance(module.padding, str)
    return isinstance(module, nn.Linear)


def _grams(reader: Reader, names: list[str], examples: Examples) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    counts: dict[str, int] = {}
    draws = torch.Generator().manual_seed(0)

    def note(name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x = arguments[0].float()
        n = len(x)
        if isinstance(module, nn.Conv2d):
            x = unfold(x, module.kernel_size, module.dilation, module.padding, module.stride).mT
        x = x.reshape(-1, x.shape[-1])
        if len(x) > POSITIONS * n:
            x = x[torch.randperm(len(x), generator=draws)[: POSITIONS * n]]
        sums[name] = gram_matrix(x).add_(sums.get(name, 0))
        counts[name] = counts.get(name, 0) + len(x)

    with ExitStack() as hooks:
        for name in names:
            layer = reader.net.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        reader.read(examples, examples.fit[:MOST_SAMPLES])
    for name, gram in sums.items():
        gram /= counts[name]
        mean = gram.diagonal().mean().clamp(min=1e-12)
        gram.mul_(1 - SHRINKAGE).diagonal().add_(SHRINKAGE * mean)
    return sums
