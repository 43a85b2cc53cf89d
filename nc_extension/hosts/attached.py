"""The monitor on a user's own PyTorch loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.errors import EXPECTED, InputError, explained, one_line
from nc_extension.hosts.arguments import NOT_GUESSED, settings_of
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.inputs.buffers import BufferReader, GivenBuffer
from nc_extension.inputs.tasks import stream_of
from nc_extension.measure.linear import allowed_labels
from nc_extension.measure.samples import Cells
from nc_extension.measure.values import Metrics
from nc_extension.monitor.provenance import Origin
from nc_extension.monitor.recorder import Recorder
from nc_extension.monitor.subject import Subject


def attach(
    model: nn.Module,
    head: str | nn.Module,
    train: Sequence[Any],
    test: Sequence[Any],
    run_dir: str | Path,
    transform: Callable[[Tensor], Tensor] | None = None,
    *,
    logits: Callable[[nn.Module, Tensor, Tensor], Any] | None = None,
    layers: str | Sequence[str] = (),
    tags: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "AttachedMonitor":
    """Measure `model` into a new run folder. Use the result in a `with` block.

    `head` names the module, or the `ModuleList` of heads, whose (n, d) input is the feature.
    `train` and `test` are (inputs, labels, tasks) of all tasks, or lists with a `Dataset` or
    `DataLoader` for each task. Labels index the logits, and tasks come in the order of their ids.
    `transform` turns a batch of inputs into what the model takes.
    `logits(model, inputs, tasks)` is for a model whose call takes or returns something else.
    `layers` names further modules to measure, or is "auto". `tags` holds your own hyperparameters.
    `settings` are fields of `Settings`, such as `scenario` and `nc_every`.

    >>> data = torch.eye(4), [0, 1, 2, 3], [0, 0, 1, 1]
    >>> with attach(nn.Sequential(nn.Linear(4, 4)), "0", data, data, "runs/mine") as monitor:
    ...     first, second = monitor.end_task(), monitor.end_task(buffer=[0])
    >>> second["probe_accuracy", None]
    100.0
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; give a torch.nn.Module")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("TorchScript takes no hooks; give the model that it was made from")
    for name, function in (("transform", transform), ("logits", logits)):
        if function is not None and not callable(function):
            raise InputError(f"{name} is a {type(function).__name__}; give a function")
    model, wrappers = _unwrapped(model)
    given = {"model": "own_loop", "dataset": "own", "backbone": type(model).__name__} | settings
    stream = stream_of(train, test, str(given.get("scenario", "cil")).lower())
    chosen = settings_of(given, stream.n_tasks, run_dir, layers, tags)

    def call(inputs: Tensor, tasks: Tensor) -> Any:
        return logits(model, inputs, tasks) if logits else model(inputs)

    mend = "check its inputs, or give transform= or logits="
    subject = Subject(
        model,
        _name_of(head, model, wrappers),
        _explaining(transform or (lambda inputs: inputs), "transform", "check it"),
        call=_explaining(call, "the model", mend),
    )
    made = not _is_placeholder(model, subject.head_name)
    if (made and subject.heads != [model.get_submodule(subject.head_name)]) or logits:
        cells = Cells.of(stream.train.labels, stream.train.tasks).task_labels()
        rivals = (allowed_labels(chosen.scenario, cells, t)[t] for t in range(stream.n_tasks))
        subject.task_labels = [mask.nonzero().flatten() for mask in rivals]
    elif chosen.scenario == "til" and stream.renumbered:
        raise InputError(
            "a label is in several tasks, and the model has one head; number the labels apart, "
            "give a ModuleList of heads or logits=, or give scenario='dil'"
        )
    if chosen.layer_names != ("auto",):
        subject.layers(chosen.layer_names)  # refuses an unknown name now, and not after a task
    folder = LocatedFolder(chosen, unknown=NOT_GUESSED - settings.keys())
    return AttachedMonitor(Recorder(subject, stream, folder, Origin("attached")), subject)


def _unwrapped(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """Without torch.compile's and data parallelism's wrappers, and the prefixes that they add."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        name = "module"
    elif "_orig_mod" in dict(model.named_children()):
        name = "_orig_mod"
    else:
        return model, []
    inner, prefixes = _unwrapped(model.get_submodule(name))
    return inner, [f"{name}.", *prefixes]


def _name_of(head: str | nn.Module, model: nn.Module, prefixes: list[str]) -> str:
    if isinstance(head, str):
        for prefix in prefixes:
            head = head.removeprefix(prefix)
        return head
    for name, module in model.named_modules():
        if module is head:
            return name
    raise InputError("head must be a module of the model, or its name in named_modules")


def _is_placeholder(model: nn.Module, name: str) -> bool:
    """Some methods set their head to None, and make it as the first task begins."""
    try:
        return attrgetter(name)(model) is None
    except AttributeError:
        return False


def _explaining(function: Callable[..., Any], what: str, mend: str) -> Callable[..., Any]:
    def explain(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # the user's own code can fail in any way
            if isinstance(known := explained(error), EXPECTED):
                raise known from error
            raise InputError(
                f"{what} failed on a batch ({one_line(error)[:200]}); {mend}"
            ) from error

    return explain


class AttachedMonitor:
    """`buffer` is what is replayed of the earlier tasks: indices into `train`, the stored inputs
    themselves, or None if that is unknown. Left out, it is empty.
    """

    def __init__(self, recorder: Recorder, subject: Subject) -> None:
        self._recorder, self._subject = recorder, subject
        self._buffers, self._open = BufferReader(recorder.stream.train), False
        self._corrected = CorrectedClassifier()
        recorder.classifiers["corrected"] = self._corrected

    @property
    def corrected(self) -> CorrectedClassifier:
        """The corrected head as an `nn.Module`, which each `end_task` brings up to date.

        It takes the input of the model's head, and in TIL each sample's task, counted from 0. It
        predicts your own labels. Changing it does not change what the run measures.
        """
        if "corrected" not in self._recorder.settings.further_readouts:
            raise InputError("this run has no corrected head; give attach corrected_head=True")
        if reason := self._recorder.results.undefined.get("corrected_accuracy"):
            raise InputError(f"the corrected head is undefined in this run: {reason}")
        return self._corrected

    @property
    def results(self) -> dict[str, Any]:
        """What summary.json holds: the accuracy matrices and the forgetting so far."""
        return self._recorder.results.as_json()

    def __enter__(self) -> Self:
        if (folder := self._recorder.folder).complete:
            raise InputError(f"{folder.path} holds a complete run; give another run_dir")
        self._recorder.__enter__()
        self._open = True
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open = False
        self._recorder.__exit__(*failure)

    def step(self, buffer: GivenBuffer = ()) -> None:
        """Call after each optimiser step. `buffer` is only looked at when statistics are due."""
        self._check_turn()
        self._subject.stored = lambda: self._buffers.read(buffer, self._recorder.task)
        self._recorder.step()

    def end_task(self, buffer: GivenBuffer = ()) -> Metrics:
        """Call after each task, before the buffer changes. Returns every metric by (name, task)."""
        self._check_turn()
        metrics = self._recorder.end_task(self._buffers.read(buffer, self._recorder.task))
        self._restore_own_labels()
        return metrics

    def _restore_own_labels(self) -> None:
        """Where TIL's labels start again in each task, the run counts on, and the user does not."""
        statistics = self._corrected.statistics
        if len(statistics):
            own = [int(name) for name in self._recorder.stream.class_names[: len(statistics)]]
            self._corrected.statistics = replace(statistics, labels=torch.tensor(own))

    def _check_turn(self) -> None:
        if not self._open:
            raise InputError("the monitor is not open; use it as `with attach(...) as monitor:`")
        if self._recorder.finished:
            n_tasks = self._recorder.stream.n_tasks
            raise InputError(f"all {n_tasks} tasks have ended; leave the with block")
