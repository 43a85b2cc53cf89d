"""Computes a frozen backbone's features for a run's images, or finds them in the cache."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nc_extension.data.feature_cache import cached_features
from nc_extension.data.preprocess import Preprocess
from nc_extension.errors import InputError
from nc_extension.files import read_json, write_json
from nc_extension.inputs.stream import Split, Stream
from nc_extension.monitor.console import say
from nc_extension.monitor.subject import Reading, Subject
from nc_extension.nets.cached_body import CachedBody
from nc_extension.nets.device import has_bfloat16
from nc_extension.nets.network import Network

VERSION = 1
"""Increase this when the same backbone, weights and recipe start to give different features."""
TRIAL_IMAGES, TOLERANCE = 32, 0.05
"""bf16 is used if it moves these images' features by less than this share of their spread."""
SMALL_BACKBONE = 10**6
"""With fewer weights than this, a backbone is quick enough in fp32."""


class Extraction:
    """The features of one frozen backbone on one run's data."""

    def __init__(
        self, net: Network, preprocess: Preprocess, stream: Stream, name: str, root: Path
    ) -> None:
        """`name` is the backbone's, and the cache is kept under the data folder `root`."""
        self._net, self._stream, self._name = net, stream, name
        self._subject = Subject(net, "classifier", preprocess)
        self._sample = stream.train.images(_evenly_spaced(len(stream.train), TRIAL_IMAGES))
        self._batch_size = self._subject.batch_size(self._sample)

        key = hashlib.sha256(repr((VERSION, name, preprocess.recipe)).encode())
        key.update(repr(tuple(self._sample.shape[1:])).encode())
        for label, tensor in net.body.state_dict(prefix="body.").items():
            key.update(label.encode())
            key.update(tensor.cpu().numpy().tobytes())
        self._folder = root / ".cache" / f"features-{key.hexdigest()[:16]}"

    def best_precision(self) -> str:
        """Choose bf16 if the processor has it and it hardly changes this backbone's features."""
        is_small = sum(weight.numel() for weight in self._net.body.parameters()) < SMALL_BACKBONE
        if is_small or not has_bfloat16(self._subject.device):
            return "fp32"
        trial = self._folder / f"bf16-on-{self._subject.device.type}-{self._stream.digest}.json"
        try:
            error = float(read_json(trial)["error"])
        except (OSError, ValueError, LookupError, TypeError):  # it is absent or damaged
            error = self._bfloat16_error()
            with suppress(OSError):  # caching the features will report an unwritable folder
                self._folder.mkdir(parents=True, exist_ok=True)
                write_json(trial, {"error": error})
        if error > TOLERANCE:
            say(f"bf16 moves the features of {self._name} by {error:.0%}, so it runs in fp32.")
            return "fp32"
        say(f"{self._name} runs in bf16, which moves its features by {error:.1%}.")
        return "bf16"

    def features(self, precision: str, layers: tuple[str, ...]) -> tuple[Stream, CachedBody]:
        """Return the stream with features in place of its images, and the body that reads them."""
        if "classifier" in layers:
            raise InputError(
                "a frozen run's classifier is not a layer of its backbone; remove it from --layers"
            )
        one = self._read(self._sample[:1], precision, layers)
        widths = {name: output.shape[1] for name, output in one.layers.items()}

        def extract(images: Tensor) -> Tensor:
            reading = self._read(images, precision, layers)
            return torch.cat([reading.features, *reading.layers.values()], dim=1)

        variant = precision
        if widths:
            variant += "-" + hashlib.sha256(repr(widths).encode()).hexdigest()[:8]
        splits = [self._stream.train, self._stream.test]
        features = cached_features(self._folder / variant, splits, extract)
        train, test = map(_holding, splits, features)
        stream = replace(self._stream, train=train, test=test)
        return stream, CachedBody(one.features.shape[1], widths)

    def _bfloat16_error(self) -> float:
        exact, rounded = (self._read(self._sample, each).features for each in ("fp32", "bf16"))
        spread = float((exact - exact.mean(0)).norm())
        return float((rounded - exact).norm()) / spread if spread else 1.0

    def _read(self, images: Tensor, precision: str, layers: tuple[str, ...] = ()) -> Reading:
        self._net.body_precision = precision
        batches = ((batch, torch.zeros(len(batch))) for batch in images.split(self._batch_size))
        return self._subject.read(batches, layers=layers)


def _evenly_spaced(n_samples: int, count: int) -> Tensor:
    return torch.arange(0, n_samples, max(n_samples // count, 1))[:count]


def _holding(split: Split, features: Tensor) -> Split:
    return replace(split, store=features[:, None, :, None], rows=torch.arange(len(split)))
