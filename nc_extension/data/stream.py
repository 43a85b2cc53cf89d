"""Splits a dataset into a sequence of tasks."""

import re
from collections import Counter

import numpy as np
import torch

from nc_extension import seeds
from nc_extension.config import Settings
from nc_extension.data.images import Images, held_out
from nc_extension.errors import InputError, some
from nc_extension.inputs.labels import MAX_CLASSES, counting_order
from nc_extension.inputs.stream import Split, Stream


def split_into_tasks(images: Images, settings: Settings) -> Stream:
    """Put the classes in the given order, or else the seed's, and divide them into tasks."""
    available = len(images.class_names)
    n_classes = settings.n_classes or available
    if n_classes > available:
        raise InputError(
            f"--n_classes {n_classes} is more than the dataset's {available}; give at most "
            f"{available}"
        )
    if n_classes > MAX_CLASSES:
        raise InputError(
            f"{n_classes:,} classes are over the limit of {MAX_CLASSES:,}; "
            "check the labels, or give --n_classes"
        )
    sizes = task_sizes(n_classes, settings)
    if settings.class_order is None:
        order = seeds.stream(settings.seed, "class order").permutation(available)
    else:
        order = _given_order(settings.class_order, images.class_names)
    if len(order) < n_classes:
        raise InputError(
            f"--class_order lists {len(order)} of {n_classes} classes; "
            f"list them all, or give --n_classes {len(order)}"
        )
    return arrange(images, np.split(order[:n_classes], np.cumsum(sizes[:-1], dtype=int)), settings)


def task_sizes(n_classes: int, settings: Settings) -> list[int]:
    """Count each task's classes. Where they don't divide evenly, earlier tasks get one more."""
    n_tasks, first, scenario = settings.n_tasks, settings.first_task_classes, settings.scenario
    least = 1 if scenario == "cil" else 2
    if n_classes < max(2, least * n_tasks):
        raise InputError(
            f"{n_classes} classes are too few for --n_tasks {n_tasks} in {scenario}; use more "
            f"classes or fewer tasks, since each task needs {least} and a run needs at least 2"
        )
    if scenario == "dil" and n_classes % n_tasks:
        raise InputError(
            f"dil needs equal tasks, and --n_tasks {n_tasks} does not divide {n_classes} classes; "
            "make --n_classes a multiple of --n_tasks"
        )
    if first is None:
        return _shares(n_classes, n_tasks)

    fewest, most = least, n_classes - least * (n_tasks - 1)
    if scenario == "dil" or n_tasks == 1:  # all tasks are of one size
        fewest = most = n_classes // n_tasks
    if not fewest <= first <= most:
        allowed = f"{fewest} to {most}" if fewest < most else most
        raise InputError(
            f"--first_task_classes {first} does not fit {n_classes} classes and --n_tasks "
            f"{n_tasks} in {scenario}; give {allowed}. --n_tasks counts the first task too"
        )
    return [first, *_shares(n_classes - first, n_tasks - 1)]


def _shares(n_classes: int, n_tasks: int) -> list[int]:
    return [n_classes // n_tasks + (task < n_classes % n_tasks) for task in range(n_tasks)]


def _given_order(text: str, names: list[str]) -> np.ndarray:
    """Return the ids of the classes in --class_order. Its items are names, unless more are ids."""
    if text == "natural":
        is_by_letter = names == sorted(names)  # and not in a dataset's own order
        return np.array(counting_order(names)) if is_by_letter else np.arange(len(names))
    if by_numpy := re.fullmatch(r"numpy:(\d+)", text):
        return np.random.RandomState(int(by_numpy[1])).permutation(len(names))
    items = text.split(",")
    by_name = {name: index for index, name in enumerate(names)}
    by_id = {str(index): index for index in range(len(names))}
    ids = max(by_name, by_id, key=lambda known: sum(item in known for item in items))
    if unknown := [item for item in items if item not in ids]:
        raise InputError(
            f"--class_order has {some(unknown)}; give the classes' names, such as "
            f"{some(names, 2)}, or their ids from 0 to {len(names) - 1}"
        )
    if repeated := [item for item, count in Counter(items).items() if count > 1]:
        raise InputError(f"--class_order repeats {some(repeated)}; give each class once")
    return np.array([ids[item] for item in items])


def arrange(images: Images, blocks: list[np.ndarray], settings: Settings) -> Stream:
    """Build the stream whose task t has the classes `blocks[t]`."""
    order = np.concatenate(blocks)
    position = np.full(len(images.class_names), -1)
    position[order] = np.arange(len(order))
    tasks = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])

    def split(store: np.ndarray, labels: np.ndarray, keep: np.ndarray | bool = True) -> Split:
        classes = position[labels]
        rows = np.flatnonzero((classes >= 0) & keep)
        rows = rows[np.argsort(classes[rows], kind="stable")]
        outputs = classes[rows] % len(blocks[0]) if settings.scenario == "dil" else classes[rows]
        return Split(*map(torch.from_numpy, (store, rows, outputs, tasks[classes[rows]])))

    if settings.holdout:
        aside = held_out(images.train_labels, settings.holdout / 100, settings.seed)
        train = split(images.train_images, images.train_labels, ~aside)
        test = split(images.train_images, images.train_labels, aside)
    else:
        train = split(images.train_images, images.train_labels)
        test = split(images.test_images, images.test_labels)
    names = [images.class_names[c] for c in order]
    if empty := set(order.tolist()) - set(images.train_labels.tolist()):
        raise InputError(f"class {images.class_names[min(empty)]!r} has no training image; add one")
    if untested := set(range(len(blocks))) - set(test.tasks.tolist()):
        name = images.class_names[blocks[min(untested)][0]]
        raise InputError(f"the task with class {name!r} has no test image; add some")
    return Stream(train, test, order.tolist(), names, images.digest)
