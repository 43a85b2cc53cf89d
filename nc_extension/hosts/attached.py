"""The monitor on a user's own PyTorch loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.errors import InputError, one_line, own_warnings, warn
from nc_extension.hosts.arguments import NOT_GUESSED, check_functions, checked_accuracy, settings_of
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.own_model import has_several_heads, name_of, subject_of, unwrapped
from nc_extension.inputs.buffers import BufferReader, GivenBuffer
from nc_extension.inputs.model_inputs import BatchFunction
from nc_extension.inputs.tasks import OwnStream, stream_of
from nc_extension.measure.linear import allowed_labels
from nc_extension.measure.samples import Cells
from nc_extension.measure.values import Metrics
from nc_extension.monitor.own_loop import OwnLoopRecorder
from nc_extension.monitor.recorder import Recorder
from nc_extension.monitor.subject import Subject
from nc_extension.seeds import random_streams_kept
from nc_extension.store.run_folder import Listener


def attach(
    model: nn.Module,
    head: str | nn.Module | None,
    train: Sequence[Any],
    test: Sequence[Any],
    run_dir: str | Path,
    transform: Callable[[Any], Any] | None = None,
    *,
    logits: Callable[[nn.Module, Any, Tensor], Any] | None = None,
    layers: str | Sequence[str] = (),
    tags: Mapping[str, Any] | None = None,
    name: str = "own_loop",
    batch: BatchFunction | None = None,
    start_task: int | None = None,
    on_metrics: Listener | None = None,
    **settings: Any,
) -> "AttachedMonitor":
    """Measure `model` into a run folder. Use the result in a `with` block.

    `head` names the module, or the `ModuleList` of heads, whose (n, d) input is the feature.
    With None, it is found by running the model.
    `train` and `test` are (inputs, labels, tasks) of all tasks, or lists with a `Dataset` or
    `DataLoader` for each task. Labels index the logits, and tasks come in the order of their ids.
    `batch` turns one of their batches into (inputs, labels), where the inputs are a tensor, a
    tuple of arguments or a mapping of keywords.
    `transform` turns a batch of inputs into what the model takes.
    `logits(model, inputs, tasks)` is for a model whose call takes or returns something else.
    `layers` names further modules to measure, or is "auto". `tags` holds your own hyperparameters.
    `name` is the method's name in every table.
    `start_task` continues an unfinished run, and keeps the results of the tasks before it.
    `on_metrics` is called with a flat dictionary of each measurement's values.
    `settings` are fields of `Settings`, such as `scenario` and `nc_every`.

    >>> data = torch.eye(4), [0, 1, 2, 3], [0, 0, 1, 1]
    >>> with attach(nn.Sequential(nn.Linear(4, 4)), "0", data, data, "runs/mine") as monitor:
    ...     first, second = monitor.end_task(), monitor.end_task(buffer=[0])
    >>> second["probe_accuracy", None]
    100.0
    """
    model, wrappers = unwrapped(model)
    check_functions(transform=transform, logits=logits, batch=batch, on_metrics=on_metrics)
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"name is {name!r}; give the method's name as text")
    if start_task is not None and (not isinstance(start_task, Integral) or start_task < 0):
        raise InputError(f"start_task is {start_task!r}; give a task's number, counted from 0")
    given = {"model": name, "dataset": "own", "backbone": type(model).__name__} | settings
    with own_warnings() as said:
        stream = stream_of(train, test, str(given.get("scenario", "cil")).lower(), batch)
    chosen = settings_of(given, stream.n_tasks, run_dir, layers, tags)

    subject = subject_of(
        model, "" if head is None else name_of(head, model, wrappers), transform, logits
    )
    if logits or has_several_heads(subject):
        cells = Cells.of(stream.train.labels, stream.train.tasks).task_labels()
        rivals = (allowed_labels(chosen.scenario, cells, t)[t] for t in range(stream.n_tasks))
        subject.task_labels = [mask.nonzero().flatten() for mask in rivals]
    elif stream.renumbered:
        raise InputError(
            "a label is in several tasks, and the model has one head; number the labels apart, "
            "give a ModuleList of heads or logits=, or give scenario='dil'"
        )
    if chosen.layer_names != ("auto",):
        subject.layers(chosen.layer_names)  # refuses an unknown name now, and not after a task

    folder = LocatedFolder(chosen, unknown=NOT_GUESSED - settings.keys())
    if on_metrics is not None:
        folder.listeners.append(_Forgiving(on_metrics))
    with own_warnings(said):
        recorder = OwnLoopRecorder(subject, stream, folder, start_task, finds_head=head is None)
    buffers = BufferReader(stream.given_train or stream.train, batch)
    return AttachedMonitor(recorder, subject, buffers, said)


class _Forgiving:
    """A logger that fails must not end the training, and one that works must not change it."""

    def __init__(self, on_metrics: Listener) -> None:
        self._on_metrics, self._has_failed = on_metrics, False

    def __call__(self, values: dict[str, float]) -> None:
        try:
            with random_streams_kept():
                self._on_metrics(values)
        except Exception as error:  # the user's own code can fail in any way
            if not self._has_failed:
                warn(f"on_metrics failed ({one_line(error)[:160]}). The run goes on.")
            self._has_failed = True


class AttachedMonitor:
    """`buffer` is what is replayed of the earlier tasks: indices into `train`, a mask over it, the
    stored inputs, a dataset of the stored items, or None if it is unknown. Left out, it is empty.
    """

    def __init__(
        self,
        recorder: Recorder,
        subject: Subject,
        buffers: BufferReader | None = None,
        said: set[str] | None = None,
    ) -> None:
        """`said` holds the warnings that this run has shown so far."""
        self._recorder, self._subject = recorder, subject
        self._buffers, self._open = buffers or BufferReader(recorder.stream.train), False
        self._own_warnings = partial(own_warnings, set() if said is None else said)
        self._corrected = CorrectedClassifier()
        recorder.classifiers["corrected"] = self._corrected

    @property
    def task(self) -> int:
        """The task that is being learned, counted from 0. It is the number that have ended."""
        return self._recorder.task

    @property
    def finished(self) -> bool:
        return self._recorder.finished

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
        with self._own_warnings():
            self._recorder.__enter__()
        self._restore_own_labels()
        self._open = True
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open = False
        with self._own_warnings():
            self._recorder.__exit__(*failure)

    def replace_model(self, model: nn.Module) -> None:
        """Measure this model from now on, if your loop has put another in the first one's place."""
        self._subject.net = unwrapped(model)[0]

    def step(self, buffer: GivenBuffer = ()) -> None:
        """Call after each optimiser step. `buffer` is only looked at when statistics are due."""
        self._check_turn()
        self._subject.stored = lambda: self._buffers.read(buffer, self._recorder.task)
        with self._own_warnings():
            self._recorder.step()

    def end_task(
        self, buffer: GivenBuffer = (), *, accuracy: Sequence[float] | None = None
    ) -> Metrics:
        """Call after each task, before the buffer changes. Returns every metric by (name, task).

        `accuracy` is what your own evaluation gives on each task so far, in percent. It is
        recorded as the head's, and compared with what the model's logits give.
        """
        self._check_turn()
        recorder = self._recorder
        if isinstance(recorder, OwnLoopRecorder):
            recorder.given_accuracy = checked_accuracy(accuracy, recorder.task + 1)
        with self._own_warnings():
            metrics = recorder.end_task(self._buffers.read(buffer, recorder.task))
        self._restore_own_labels()
        return metrics

    def _restore_own_labels(self) -> None:
        """Where TIL's labels start again in each task, the run counts on, and the user does not."""
        statistics = self._corrected.statistics
        stream = self._recorder.stream
        if len(statistics) and isinstance(stream, OwnStream) and stream.renumbered:
            own = [int(name) for name in stream.class_names[: len(statistics)]]
            self._corrected.statistics = replace(statistics, labels=torch.tensor(own))

    def _check_turn(self) -> None:
        if not self._open:
            raise InputError("the monitor is not open; use it as `with attach(...) as monitor:`")
        if self._recorder.finished:
            n_tasks = self._recorder.stream.n_tasks
            raise InputError(f"all {n_tasks} tasks have ended; leave the with block")
