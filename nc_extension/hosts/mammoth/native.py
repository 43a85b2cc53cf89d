"""Reads one of Mammoth's own class-incremental datasets into our task stream."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import torch
from torchvision import transforms

from nc_extension.config import Settings
from nc_extension.data.images import Images
from nc_extension.data.preprocess import Preprocess, Recipe
from nc_extension.data.stream import arrange
from nc_extension.errors import InputError
from nc_extension.hosts.mammoth.command import Request
from nc_extension.hosts.setup import Setup
from nc_extension.seeds import random_streams_kept

REMEDY = "use an nc-* dataset, such as nc-custom with --data_path"


def settings_of(request: Request, args: Namespace, dataset: Any) -> Settings:
    """Return the request's settings, completed with the values that Mammoth's defaults chose."""
    if dataset.SETTING != "class-il":
        raise InputError(f"{dataset.NAME} is not class-incremental; {REMEDY}")
    settings = replace(
        request.settings,
        n_tasks=dataset.N_TASKS,
        n_classes=None,
        weights=request.settings.weights if request.our_backbone else "scratch",
        backbone=request.settings.backbone if request.our_backbone else args.backbone,
        augment=any(isinstance(step, transforms.RandomCrop) for step in _steps(dataset)),
    )
    if not request.keeps_mammoths_defaults:
        return settings
    if "buffer_percent" not in request.given:
        settings = replace(
            settings, buffer_percent=None, buffer_size=getattr(args, "buffer_size", 0)
        )
    by_steps = args.fitting_mode == "iters"
    return replace(
        settings,
        preset=None,
        lr=args.lr,
        batch_size=args.batch_size,
        optimizer=args.optimizer,
        optim_wd=float(args.optim_wd),
        n_epochs=None if by_steps else args.n_epochs,
        n_iters=args.n_iters if by_steps else None,
        device=str(args.device),
        threads=settings.threads or torch.get_num_threads(),
        mammoth_flags=(*settings.mammoth_flags, "(Mammoth's defaults)"),
    )


def setup_of(settings: Settings, args: Namespace, dataset: Any) -> Setup:
    """Read every task of the dataset, and check that our preprocessing matches Mammoth's."""
    with random_streams_kept():
        copy = datasets.get_dataset(args)  # the run's dataset must stay at its first task
        try:
            tasks = [
                [loader.dataset for loader in copy.get_data_loaders()] for _ in range(copy.N_TASKS)
            ]
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Mammoth could not load {dataset.NAME} ({error}); put it under --data_root"
            ) from error
        expected = tasks[0][1][0][0]
    train, test = ([task[i] for task in tasks] for i in (0, 1))
    names = [str(c) for c in range(dataset.N_CLASSES)]
    images = Images(*_arrays(train, dataset.NAME), *_arrays(test, dataset.NAME), names)
    recipe = _recipe(dataset, images, strict=settings.is_ours)
    ours = Preprocess(recipe)(torch.from_numpy(images.test_images[:1]))[0]
    if ours.shape != expected.shape or not torch.allclose(ours, expected, atol=1e-4):
        raise InputError(
            f"{dataset.NAME} resizes or alters its test images in its own way; {REMEDY}"
        )
    blocks = [np.arange(*dataset.get_offsets(task)) for task in range(dataset.N_TASKS)]
    stream = arrange(images, blocks, settings)
    if args.permute_classes:  # Mammoth's class_order maps each class to its position
        order = np.argsort(args.class_order).tolist()
        stream = replace(stream, class_order=order, class_names=[names[c] for c in order])
    return Setup.of(settings, stream, recipe)


def _arrays(parts: list[Any], name: str) -> tuple[np.ndarray, np.ndarray]:
    def as_bytes(data: np.ndarray) -> np.ndarray:
        if data.ndim not in (3, 4) or data.dtype.kind not in "uf":
            raise InputError(f"{name} does not hold its images as one array; {REMEDY}")
        data = data if data.dtype == np.uint8 else (255 * data).astype(np.uint8)
        return data if data.ndim == 4 else data[..., None]

    images = np.concatenate([as_bytes(np.asarray(part.data)) for part in parts])
    return images, np.concatenate([np.asarray(part.targets) for part in parts])


def _steps(dataset: Any) -> list[Any]:
    return getattr(getattr(dataset, "TRANSFORM", None), "transforms", [])


def _recipe(dataset: Any, images: Images, *, strict: bool) -> Recipe:
    """Work out the dataset's preprocessing. With `strict`, refuse augmentation that we lack."""
    _, height, width, channels = images.train_images.shape
    recipe = Recipe((0.0,) * channels, (1.0,) * channels, (height, width), flip=False)
    if isinstance(normalise := dataset.get_normalization_transform(), transforms.Normalize):
        recipe = replace(recipe, mean=tuple(normalise.mean), std=tuple(normalise.std))
    for step in _steps(dataset):
        if isinstance(step, transforms.RandomCrop) and tuple(step.size) == (height, width):
            recipe = replace(recipe, padding=step.padding or 0)
        elif isinstance(step, transforms.RandomHorizontalFlip):
            recipe = replace(recipe, flip=True)
        elif strict and not isinstance(step, transforms.ToTensor | transforms.Normalize):
            raise InputError(
                f"er_nc only crops and flips, but {dataset.NAME} uses {step}; {REMEDY}"
            )
    return recipe
