"""Builds the data, network and trainer from settings, for the built-in loop and for Mammoth.

This is where a run's settings are divided, so that each part is given only what it needs.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from nc_extension.config import Settings
from nc_extension.config.data_kind import CROPPED
from nc_extension.config.models import method_class, method_options, trains
from nc_extension.data.catalog import data_root, load_dataset
from nc_extension.data.images import Images
from nc_extension.data.preprocess import Preprocess, Recipe
from nc_extension.data.stream import split_into_tasks
from nc_extension.errors import MORE_MEMORY, TRAINING_MEMORY, if_out_of_memory, warn
from nc_extension.hosts.extraction import Extraction
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.place import is_cropped, recipe_to_continue
from nc_extension.inputs.stream import Stream
from nc_extension.methods.base import Method
from nc_extension.methods.trainer import Trainer
from nc_extension.monitor.provenance import Origin
from nc_extension.nets.device import choose_device, choose_threads, fast_kernels
from nc_extension.nets.memory import save_memory
from nc_extension.nets.network import Network, build_network, fit_recipe
from nc_extension.readouts.table import chosen
from nc_extension.store.backbone_file import SavedBackbone


@dataclass(frozen=True)
class Setup:
    """A run's settings, device, tasks and preprocessing."""

    settings: Settings
    device: torch.device
    stream: Stream
    preprocess: Preprocess

    @classmethod
    def load(cls, settings: Settings) -> "Setup":
        """Read the dataset that the settings name, and split it into tasks."""
        choose_device(settings.device)  # refuse a missing GPU before any download
        source = settings.data_path or settings.dataset
        with if_out_of_memory(f"to read {source}, {MORE_MEMORY}"):
            images, recipe = load_dataset(settings)
            if is_cropped(settings) and not recipe_to_continue(settings):
                images, recipe = _for_cropping(images, recipe, settings)
        return cls.of(settings, split_into_tasks(images, settings), recipe)

    @classmethod
    def of(cls, settings: Settings, stream: Stream, recipe: Recipe) -> "Setup":
        """Choose the device and threads, and prepare tasks that are already loaded."""
        device = choose_device(settings.device)
        torch.set_num_threads(choose_threads(settings))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        channels_last = fast_kernels(settings, device) and settings.backbone != "mlp"
        recipe = fit_recipe(recipe, settings)
        if begun_with := recipe_to_continue(settings):  # a resumed run must see the same pixels
            recipe = Recipe.from_json(begun_with)
        preprocess = Preprocess(recipe, channels_last=channels_last)
        return cls(settings, device, stream.on(device), preprocess.to(device))

    def origin(self, steps_per_task: int, mammoth: Path | None) -> Origin:
        host = "mammoth" if mammoth else "builtin"
        return Origin(host, str(self.device), steps_per_task, self.preprocess.recipe, mammoth)

    def network(self, body: nn.Module | None = None) -> Network:
        """Build the network on the run's device, around `body` if one is given."""
        settings, recipe = self.settings, self.preprocess.recipe
        net = build_network(settings, recipe, self.stream.n_outputs, body)
        save_memory(net.body, settings, recipe.input_shape, self.device)
        return net.to(self.device, memory_format=self.preprocess.layout)  # type: ignore[call-overload]

    def method(self, net: Network) -> Method:
        """Build the method that the settings name, to train this network."""
        settings = self.settings
        options = method_options(settings.model, settings.method_settings)
        return method_class(settings.model)(net, self.preprocess, self.stream, settings, options)

    def trainer(self, net: Network, mammoth: Path | None = None) -> Trainer:
        """Build the trainer. A frozen method gets a network that reads `net`'s cached features."""
        settings, folder = self.settings, LocatedFolder(self.settings)
        setup, backbone = self, None
        if not trains(settings.model):
            self._check_frozen()
            if settings.backbone != "none":
                setup, net, backbone = self._on_cached_features(net, folder.path)
        method = setup.method(net)
        origin = self.origin(method.steps_per_task, mammoth)
        if backbone:
            origin = replace(origin, feature_precision=backbone.precision)
        return Trainer(method, folder, origin, settings.checkpoint_every, backbone)

    def _check_frozen(self) -> None:
        """Check a frozen run's settings now, and not after an hour of computing features."""
        settings = self.settings
        chosen(settings.further_readouts)
        has_weights = settings.backbone_is_ours and settings.backbone != "none"
        if has_weights and settings.weights == "scratch":
            warn(
                f"The frozen {settings.backbone} has random weights. "
                "Use --weights to load trained ones."
            )
        if self.preprocess.recipe.pixels and self.stream.train.store.shape[1] == 1:
            warn(
                "These flat vectors are treated as 8-bit images. If they are embeddings, name them "
                "train_features and test_features."
            )

    def _on_cached_features(
        self, net: Network, run_dir: Path
    ) -> tuple["Setup", Network, SavedBackbone]:
        settings, precision = self.settings, str(self.settings.precision)
        if begun_with := SavedBackbone.find(run_dir):  # a resumed run must see the same features
            net.load_state_dict(begun_with.weights, strict=False)
            precision = begun_with.precision

        root = data_root(settings)
        extraction = Extraction(net, self.preprocess, self.stream, settings.backbone, root)
        if precision == "auto":
            precision = extraction.best_precision()
        stream, body = extraction.features(precision, settings.layer_names)

        preprocess = Preprocess(Recipe.of_features(stream.train.store.shape[2]))
        setup = replace(self, stream=stream.on(self.device), preprocess=preprocess.to(self.device))
        reader = Network(body, nn.Identity(), net.classifier)
        return setup, reader, SavedBackbone(net.body.state_dict(prefix="body."), precision)


def memory_remedy(settings: Settings) -> str:
    """Say what to do if this run has too little memory."""
    if not settings.is_ours or trains(settings.model):
        return TRAINING_MEMORY
    source = settings.data_path or settings.dataset
    return f"for the features of {source}, lower --n_classes or a sweep's --jobs, or {MORE_MEMORY}"


def _for_cropping(images: Images, recipe: Recipe, settings: Settings) -> tuple[Images, Recipe]:
    """Mark the digest of photos that will be cropped, and decode a folder's as squares for timm.

    A square that was cut from the stored images would be blurred, since it is their longer side
    that is limited. It would also show little of a portrait among landscapes.
    """
    digest = f"{images.digest}{CROPPED}"
    if settings.backbone.startswith("timm:") and Path(str(settings.data_path)).is_dir():
        wanted = fit_recipe(recipe, settings).input_shape[1:]
        side = min(max(wanted), max(recipe.crop))
        images, recipe = load_dataset(replace(settings, image_size=side))
    return replace(images, digest=digest), recipe
