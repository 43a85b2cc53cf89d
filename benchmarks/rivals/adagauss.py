"""AdaGauss, from its authors' checkout, with our network, tasks and augmentation.

Their `Appr` does all of the learning and the scoring. It is measured through `facil.attach`.

It takes whole epochs. Its first task has four times our steps, since it adds rotated images as
classes, and each later one also trains an adapter. Its network is ours with a linear layer to `S`
features, which its probe reads. Its batch must be larger than `S`, so it has 32 features at a batch
of 64. Its authors use a batch of 256, `S=64` and a stronger augmentation.
"""

import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.rivals import toolbox
from benchmarks.rivals.outcome import Outcome
from nc_extension.classifiers.base import UNSEEN
from nc_extension.hosts.setup import Setup
from nc_extension.inputs.stream import Split
from nc_extension.integrations import facil

DIAGNOSTICS = ("check_singular_values", "print_covs", "print_mahalanobis")
"""These read all past data to print statistics. They change no result, and are left out."""


@dataclass(frozen=True)
class Flags:
    """The authors' flags for CIFAR-100. All but the first two are keywords of their `Appr`."""

    batch_size: int = 256
    steps: float = 1.0
    """The steps that train its network in a task, as a multiple of ours. Rotation takes more."""
    S: int = 64
    lr: float = 0.1
    wd: float = 5e-4
    lamb: float = 10
    alpha: float = 1
    lr_adapter: float = 0.01
    distiller: str = "mlp"
    adapter: str = "mlp"
    rotation: bool = True
    normalize: bool = True
    criterion: str = "ce"


class Extractor(nn.Module):
    """Our body, and the linear layer to S features that the authors' networks end in."""

    def __init__(self, setup: Setup, width: int) -> None:
        super().__init__()
        self.body = toolbox.Body(setup)
        self.bottleneck = nn.Linear(self.body.width, width)
        self.features = nn.Identity()  # it has no head, so the features are read here

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.bottleneck(self.body(images)))


def run(setup: Setup, run_dir: Path, changes: dict[str, Any]) -> Outcome:
    """Train and measure it."""
    flags, settings, stream = toolbox.checked_flags(Flags, changes), setup.settings, setup.stream
    first_task_size = len(stream.train.of_task(0))
    steps = flags.steps * settings.steps_per_task(first_task_size)
    epochs = max(round(steps / (first_task_size // flags.batch_size)), 2)
    keywords = {k: v for k, v in asdict(flags).items() if k not in ("batch_size", "steps")}

    torch.manual_seed(settings.seed)
    module = toolbox.import_from("grypesc/AdaGauss", "approach.ada_gauss", "src")
    approach = module.Appr(None, "cpu", nepochs=epochs, nnet="resnet32", **keywords)
    approach.model = Extractor(setup, flags.S)
    for name in DIAGNOSTICS:
        setattr(approach, name, lambda *_: None)

    def loaders(split: Split, transform: Callable[[Any], Tensor]) -> list[DataLoader]:
        classes = (toolbox.classes_of(stream, task) for task in range(stream.n_tasks))
        tasks = (toolbox.ClassImages(split, own, transform) for own in classes)
        return [DataLoader(images, flags.batch_size) for images in tasks]

    def logits(model: nn.Module, images: Tensor, _tasks: Tensor) -> Tensor:
        return _scores(approach, model(images), stream.n_outputs)

    train, test = loaders(stream.train, toolbox.augmented), loaders(stream.test, toolbox.plain)
    about = {"seed": settings.seed, "probe": settings.probe, "tags": asdict(flags)}
    if settings.measure:
        facil.attach(approach, train, test, run_dir, head="features", logits=logits, **about)
    # It only prints what it finds on its validation data, so that is training data too.
    for task, validation in enumerate(loaders(stream.train, toolbox.plain)):
        approach.train(task, train[task], validation)
    kept = (approach.means, approach.covs, *approach.old_model.state_dict().values())
    stored = sum(tensor.nbytes for tensor in kept)
    if settings.measure:
        return Outcome.of_measured(run_dir, stored)
    task_agnostic = [approach.eval(task, loader)[2] for task, loader in enumerate(test)]
    return Outcome(100 * statistics.mean(task_agnostic), stored)


def _scores(approach: Any, features: Tensor, n_labels: int) -> Tensor:
    """Give the monitor an output to read. The accuracy that it records is their `eval`'s."""
    if not len(approach.means):
        return features.new_zeros(len(features), n_labels)
    distances = torch.cdist(features, approach.means)
    return F.pad(-distances, (0, n_labels - distances.shape[1]), value=UNSEEN)
