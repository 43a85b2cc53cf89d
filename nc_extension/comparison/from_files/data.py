"""Reads image folders, .npz files and text files as a model's own inputs."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset

from nc_extension.comparison.examples import Examples
from nc_extension.comparison.from_files.class_names import WORDNET_ID, names_no_output, outputs_of
from nc_extension.comparison.from_files.models import Loaded
from nc_extension.comparison.libraries import is_timm, label_names, n_classes_of
from nc_extension.data import texts
from nc_extension.data.arrays import read_held_out
from nc_extension.data.decode import ImageFiles
from nc_extension.data.folder import list_held_out
from nc_extension.errors import InputError, some, warn
from nc_extension.inputs.batches import TaskDataset
from nc_extension.inputs.ignored import IGNORE, labelled
from nc_extension.nets.device import available_cores

MOST_WORKERS = 8
"""Beside a GPU, up to this many processes decode images."""


@dataclass(frozen=True)
class DataFile:
    """The samples of one file or folder."""

    inputs: Any
    """An image, or a tuple of one or two texts, for each index."""
    labels: list[str] | None
    names: list[str]
    """What the tables call each sample: its file, its row or its text."""
    marks: Sequence[int] | np.ndarray


def check_exist(paths: list[Path]) -> None:
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist; check the path")


def examples_in(
    paths: list[Path], flag: str, model: Loaded, *, may_be_renamed: bool, seed: int
) -> Examples:
    """Read and check the data for this model.

    With `may_be_renamed`, its outputs may stand for other classes than those that it names.
    """
    files = [_read(path, model) for path in paths]
    where = f"{flag} {', '.join(map(str, paths))}"
    if len({file.labels is None for file in files}) > 1:
        raise InputError(f"only some of {where} have labels; give labels in all of them, or none")
    labels, sorted_names = None, None
    if files[0].labels is not None:
        given = [label for file in files for label in file.labels or ()]
        labels, sorted_names = _outputs(given, where, model, may_be_renamed)

    device = next(model.net.parameters()).device
    workers = (
        0 if device.type == "cpu" or model.reads_text else min(available_cores(), MOST_WORKERS)
    )
    dataset: Any = ConcatDataset([file.inputs for file in files])
    source = TaskDataset(where, dataset, _Collator(preparation(model)), workers)
    marks = np.concatenate([file.marks for file in files])
    names = [name for file in files for name in file.names]
    examples = Examples.split(source, labels, marks, seed)
    return replace(examples, names=names, sorted_classes=sorted_names)


def _outputs(
    given: list[str], where: str, model: Loaded, may_be_renamed: bool
) -> tuple[torch.Tensor, list[str] | None]:
    """Return each label's output, and the classes if they were taken in alphabetical order."""
    names, n_outputs = label_names(model.net), n_classes_of(model.net)
    kept = labelled(np.array(given), where)
    classes = sorted({label for label, is_kept in zip(given, kept, strict=True) if is_kept})
    is_unnamed = names is None or may_be_renamed
    is_sorted = is_unnamed and len(classes) == n_outputs and names_no_output(classes, names)
    if is_sorted:
        warn(f"Taking the outputs of {model.given} in the order of their names: {some(classes)}.")
        outputs = {name: output for output, name in enumerate(classes)}
    else:
        outputs = outputs_of(classes, names, n_outputs, where, model.given)
    labels = torch.tensor([outputs.get(label, IGNORE) for label in given])
    return labels, classes if is_sorted else None


def _read(path: Path, model: Loaded) -> DataFile:
    is_text = path.is_file() and path.suffix.lower() in texts.SUFFIXES
    is_images = path.is_dir() or path.suffix.lower() == ".npz"
    if not (is_text if model.reads_text else is_images):
        forms = (
            "a .txt, .csv or .jsonl file" if model.reads_text else "a folder or an .npz of images"
        )
        raise InputError(f"{model.given} can't read {path}; give {forms}")
    if is_text:
        found = texts.read_texts(path)
        names = [" | ".join(parts) for parts in found.texts]
        marks = [zlib.crc32(name.encode(errors="replace")) for name in names]
        return DataFile(found.texts, found.labels, names, marks)
    return _folder(path) if path.is_dir() else _arrays(path)


def _folder(path: Path) -> DataFile:
    by_class = list_held_out(path)
    files = [file for own in by_class.values() for file in own]
    labels: list[str] | None = [name for name, own in by_class.items() for _ in own]
    if "" in by_class:  # ImageNet's own files are named after their class
        found = [WORDNET_ID.match(Path(file).name) for file in files]
        labels = [match[0] for match in found if match] if all(found) else None
    images = ImageFiles(files)
    return DataFile(images, labels, files, images.marks)


def _arrays(path: Path) -> DataFile:
    pixels, labels = read_held_out(path)
    names = [f"{path}[{row}]" for row in range(len(pixels))]
    marks = [zlib.crc32(image.tobytes()) for image in pixels]
    texts = None if labels is None else [str(label) for label in labels]
    return DataFile(_ImageArray(pixels), texts, names, marks)


@dataclass(frozen=True)
class _ImageArray:
    pixels: np.ndarray  # (n, H, W, 1 or 3)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> Image.Image:
        image = self.pixels[row]
        return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).convert("RGB")


def preparation(model: Loaded) -> Callable[[list[Any]], Any]:
    """Return the function that makes a batch of the model's inputs, as its library would."""
    net: Any = model.net
    dtype = next(net.parameters()).dtype
    if is_timm(net):
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(net)
        mode = "L" if config["input_size"][0] == 1 else "RGB"
        return partial(_transformed, create_transform(**config), mode, dtype)
    if not model.reads_text:
        return partial(_processed, model.processor, dtype)

    tokenizer = model.processor
    if tokenizer.pad_token is None and net.config.pad_token_id is not None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(net.config.pad_token_id)
    if tokenizer.pad_token is None:
        raise InputError(f"{model.given} has no padding token; set pad_token_id in its config.json")
    longest = min(tokenizer.model_max_length, getattr(net.config, "max_position_embeddings", 512))
    return partial(_tokenised, tokenizer, longest)


def _transformed(transform: Any, mode: str, dtype: torch.dtype, images: list[Any]) -> torch.Tensor:
    return torch.stack([transform(image.convert(mode)) for image in images]).to(dtype)


def _processed(processor: Any, dtype: torch.dtype, images: list[Any]) -> torch.Tensor:
    return processor(images, return_tensors="pt").pixel_values.to(dtype)


def _tokenised(tokenizer: Any, longest: int, samples: list[tuple[str, ...]]) -> dict[str, Any]:
    each = [parts if len(parts) > 1 else parts[0] for parts in samples]
    options = {"padding": True, "truncation": True, "max_length": longest}
    return dict(tokenizer(each, return_tensors="pt", **options))


@dataclass(frozen=True)
class _Collator:
    prepare: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> tuple[Any, np.ndarray]:
        return self.prepare(samples), np.full(len(samples), IGNORE)  # the labels are known already
