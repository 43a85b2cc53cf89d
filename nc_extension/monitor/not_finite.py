"""Finds out why the features or logits of a user's model are NaN or infinite."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nc_extension.errors import InputError, RunError
from nc_extension.inputs.model_inputs import as_given
from nc_extension.inputs.stream import Split
from nc_extension.monitor.monitor import Monitor
from nc_extension.nets.undisturbed import NotFinite
from nc_extension.seeds import random_streams_kept

BATCH = 64


@random_streams_kept()
def cause_of(error: NotFinite, monitor: Monitor) -> InputError | RunError:
    """Return an error that names the input at fault, or else blames the model."""
    splits = {"train": monitor.stream.train, "test": monitor.stream.test}
    for name, split in splits.items() if error.what == "features" else ():
        for task in range(monitor.stream.n_tasks):
            if fault := _fault_in(split, task, monitor):
                return InputError(f"in task {task} of {name}, {fault}")
    return RunError(
        f"the {error.what} are NaN or infinite; check the model's weights, and if its training "
        "diverged, lower your learning rate"
    )


def _fault_in(split: Split, task: int, monitor: Monitor) -> str:
    samples, subject, start = split.of_task(task), monitor.subject, 0
    for inputs in split.batches(samples, BATCH):
        if not _is_finite(inputs):
            rows = range(start, start + len(inputs))
            faulty = (row for row in rows if not _is_finite(split.images(samples[row : row + 1])))
            return (
                f"the input of sample {next(faulty, start)} holds NaN or infinite values; correct "
                "or remove such samples"
            )
        if not _is_finite(subject.preprocess(inputs.to(subject.device))):
            return "transform turns an input into NaN or infinite values; check what it divides by"
        start += len(inputs)
    return ""


def _is_finite(inputs: Any) -> bool:
    given = as_given(inputs)
    if isinstance(given, Mapping):
        return all(map(_is_finite, given.values()))
    if isinstance(given, tuple | list):
        return all(map(_is_finite, given))
    return not isinstance(given, Tensor) or bool(given.to_dense().isfinite().all())
