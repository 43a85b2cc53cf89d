"""From settings to data, a network and a trainer. Both hosts start here.

This is where a run's settings are divided, so that each part is given only what it needs.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from nc_extension.config import Settings
from nc_extension.config.models import method_class, method_options
from nc_extension.config.parts import (
    DatasetSettings,
    KernelSettings,
    NetworkSettings,
    TaskSettings,
    TrainingSettings,
)
from nc_extension.data.catalog import load_dataset
from nc_extension.data.preprocess import Preprocess, Recipe
from nc_extension.data.stream import split_into_tasks
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.inputs.stream import Stream
from nc_extension.methods.base import Method
from nc_extension.methods.trainer import Trainer
from nc_extension.monitor.provenance import Origin
from nc_extension.nets.device import choose_device, choose_threads, fast_kernels
from nc_extension.nets.memory import save_memory
from nc_extension.nets.network import Network, build_network, fit_recipe


@dataclass(frozen=True)
class Setup:
    settings: Settings
    device: torch.device
    stream: Stream
    preprocess: Preprocess

    @classmethod
    def load(cls, settings: Settings) -> "Setup":
        choose_device(settings.device)  # refuse a missing GPU before any download
        images, recipe = load_dataset(settings.part(DatasetSettings))
        return cls.of(settings, split_into_tasks(images, settings.part(TaskSettings)), recipe)

    @classmethod
    def of(cls, settings: Settings, stream: Stream, recipe: Recipe) -> "Setup":
        device, kernels = choose_device(settings.device), settings.part(KernelSettings)
        torch.set_num_threads(choose_threads(kernels))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        channels_last = fast_kernels(kernels, device) and settings.backbone != "mlp"
        recipe = fit_recipe(recipe, settings.part(NetworkSettings))
        preprocess = Preprocess(recipe, channels_last=channels_last)
        return cls(settings, device, stream.on(device), preprocess.to(device))

    def origin(self, steps_per_task: int, mammoth: Path | None) -> Origin:
        host = "mammoth" if mammoth else "builtin"
        return Origin(host, str(self.device), steps_per_task, self.preprocess.recipe, mammoth)

    def network(self, body: nn.Module | None = None) -> Network:
        settings, recipe = self.settings.part(NetworkSettings), self.preprocess.recipe
        net = build_network(settings, recipe, self.stream.n_outputs, body)
        save_memory(net.body, settings, recipe.input_shape, self.device)
        return net.to(self.device, memory_format=self.preprocess.layout)  # type: ignore[call-overload]

    def method(self, net: Network) -> Method:
        """Build the method that the settings name, to train this network."""
        model, training = self.settings.model, self.settings.part(TrainingSettings)
        options = method_options(model, self.settings.method_settings)
        return method_class(model)(net, self.preprocess, self.stream, training, options)

    def trainer(self, net: Network, mammoth: Path | None = None) -> Trainer:
        method = self.method(net)
        origin = self.origin(method.steps_per_task, mammoth)
        return Trainer(method, LocatedFolder(self.settings), origin, self.settings.checkpoint_every)
