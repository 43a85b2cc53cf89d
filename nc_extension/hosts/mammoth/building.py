"""Builds one of Mammoth's models with the buffer size and number of steps of our protocol."""

import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nc_extension.config import OUR_MODELS
from nc_extension.errors import InputError, one_line
from nc_extension.hosts.mammoth.full_batches import fill_batches
from nc_extension.hosts.mammoth.quirks import quirks
from nc_extension.hosts.setup import Setup
from nc_extension.measure.samples import Cells
from nc_extension.methods.buffer import Buffer
from nc_extension.monitor.console import say


def suited(setup: Setup) -> Setup:
    """Adapt the data to the model. One that needs colour gets grey images in three channels."""
    stream, recipe = setup.stream, setup.preprocess.recipe
    if not recipe.pixels and not setup.settings.is_ours:
        raise InputError(
            f"Mammoth's {setup.settings.model} stores its samples as images, and --data_path holds "
            f"features; choose from {', '.join(OUR_MODELS)}"
        )
    if not quirks(setup.settings.model).needs_colour or stream.train.store.shape[3] == 3:
        return setup
    say(f"{setup.settings.model} needs colour, so it gets each grey image in three channels.")
    train, test = (
        replace(s, store=s.store.expand(-1, -1, -1, 3)) for s in (stream.train, stream.test)
    )
    recipe = replace(recipe, mean=(recipe.mean * 3)[:3], std=(recipe.std * 3)[:3])
    return Setup.of(setup.settings, replace(stream, train=train, test=test), recipe)


def build_model(
    construct: Callable[[], Any], dataset: Any, args: Namespace, setup: Setup, *, own_schedule: bool
) -> tuple[Any, int]:
    """Build the model, and return it with its number of steps per task.

    With `own_schedule`, Mammoth's defaults decide the number of steps and their batches.
    """
    settings, size = setup.settings, len(setup.stream.train.of_task(0))
    _size_buffer(args, setup)
    if settings.n_iters and not own_schedule:  # for a model that counts epochs itself
        args.n_epochs = math.ceil(settings.n_iters / math.ceil(size / settings.batch_size))
    asked = args.n_epochs
    try:
        model = _construct(construct, dataset, settings.model)
    except Exception as error:  # a model states its needs by failing in its constructor
        raise InputError(
            f"Mammoth can't build {args.model} on this dataset and backbone "
            f"({one_line(error)[:200]}); change --dataset or --backbone, or run it without the "
            "extension"
        ) from error
    needed = "domain-il" if settings.scenario == "dil" else "class-il"
    if not {needed, "general-continual"} & set(model.COMPATIBILITY):
        raise InputError(
            f"Mammoth's {model.NAME} is for {' and '.join(model.COMPATIBILITY)}, and measuring "
            f"{settings.scenario} needs {needed}; choose another model or scenario"
        )
    if args.batch_size != settings.batch_size:
        say(f"{settings.model} sets its own batch size, {args.batch_size}.")
        settings = replace(settings, batch_size=args.batch_size)
    if args.n_epochs != asked:
        say(f"{settings.model} sets its own number of epochs, {args.n_epochs}.")
        settings = replace(settings, n_epochs=args.n_epochs, n_iters=None)
        args.fitting_mode = "epochs"
    elif not own_schedule:
        args.fitting_mode, args.n_iters = "iters", settings.steps_per_task(size)
    if hasattr(dataset, "serve"):
        dataset.serve(model)
    if not own_schedule:
        fill_batches(dataset)
    return model, settings.steps_per_task(size)


def _construct(construct: Callable[[], Any], dataset: Any, name: str) -> Any:
    sizes = dataset.N_CLASSES_PER_TASK
    if isinstance(sizes, int) or not quirks(name).built_for_equal_tasks:
        return construct()
    dataset.N_CLASSES_PER_TASK = max(sizes)
    model = construct()
    dataset.N_CLASSES_PER_TASK = model.cpt = sizes
    return model


def _size_buffer(args: Namespace, setup: Setup) -> None:
    """Give the model as many slots as ours would have, and refuse what would crash it later."""
    settings, stream = setup.settings, setup.stream
    if settings.replays:
        slots = len(Buffer(stream.train, settings))
        args.buffer_size = settings.buffer_size or slots
    name, needs = settings.model, quirks(settings.model)
    if needs.slot_per_class and args.buffer_size < stream.n_outputs:
        raise InputError(
            f"{name} needs a slot for each of {stream.n_outputs} classes, and the buffer has "
            f"{args.buffer_size}; give a --buffer_size of at least {stream.n_outputs}"
        )
    sizes = Cells.of(stream.train.labels, stream.train.tasks).tasks.bincount()
    if needs.equal_tasks and len(sizes.unique()) > 1:
        raise InputError(
            f"{name} needs equal tasks; give an --n_tasks that divides {int(sizes.sum())}, and no "
            "--first_task_classes"
        )
