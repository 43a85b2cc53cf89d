"""Measures a model in a user's own PyTorch loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.errors import InputError, one_line, own_warnings, warn
from nc_extension.hosts.arguments import (
    NOT_GUESSED,
    check_functions,
    checked_accuracy,
    says_no_replay,
    settings_of,
)
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.own_model import has_several_heads, name_of, subject_of, unwrapped
from nc_extension.inputs.buffers import BufferReader, GivenBuffer, Stored
from nc_extension.inputs.items import UsualItems
from nc_extension.inputs.model_inputs import BatchFunction
from nc_extension.inputs.tasks import OwnStream, stream_of
from nc_extension.measure.linear import allowed_labels
from nc_extension.measure.samples import Cells
from nc_extension.measure.values import Metrics
from nc_extension.monitor.monitor import Monitor
from nc_extension.monitor.not_finite import cause_of
from nc_extension.monitor.own_loop import NO_BUFFER_GIVEN, CheckedMeasurer
from nc_extension.monitor.provenance import Origin
from nc_extension.monitor.recorder import Position, Recorder
from nc_extension.monitor.sharing import OPENING, Outcome, ReadStored, SharedPasses
from nc_extension.monitor.states import StateOfEachTask
from nc_extension.monitor.subject import Subject
from nc_extension.monitor.team import Team, failure_shared, is_distributed
from nc_extension.nets.sharded import whole_weights
from nc_extension.nets.undisturbed import NotFinite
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
    """Measure forgetting and Neural Collapse in your own PyTorch training loop.

    Use the result in a `with` block, and call its `end_task` after each task. It writes an ordinary
    run folder, which `nc-extension report` and TensorBoard read. Measuring leaves the model's
    weights, its train and eval modes and every random stream as they were. Entering the block reads
    the initial features, so put the model on its device first.

    The features are the input of the head. The head's accuracy comes from what the model returns,
    which may be logits, probabilities, a list with one tensor per head, or a tuple or dictionary
    that holds them. Labels must index the logits. Tasks are numbered from 0 in the order of their
    ids. In TIL with a list of heads, or with `logits`, the labels may start again in each task.

    An item is (input, label), or a mapping whose `labels` or `label` is the label and whose other
    keys go to the model. Samples with the label −100 are left out. Of a `DataLoader`, the samples
    that its sampler draws are measured, each once, with its `collate_fn` and workers. With a
    `DistributedSampler`, those are the samples of all the processes. An `IterableDataset` is read
    once, into a temporary file. Samplers and iterables are copied first, so they stay as they were.

    To measure a run that has already finished, load each task's weights and call `end_task`.
    docs/own-loop.md has a whole script, and covers the self-check and resuming.

    Args:
        model: Any `nn.Module`, also under `torch.compile`, `DataParallel`, DDP or FSDP. In a
            distributed job, every rank may attach, and rank 0 writes.
        head: The module whose (n, d) input is the features, or its name in `named_modules`. It
            may be a linear or cosine layer, a `ModuleList` of heads, or any other module. A head
            that is given by name may be replaced, may grow, and may be `None` until the first
            task begins. With `head=None`, the head is found by running the model.
        train: The training data of all tasks, without augmentation. Give either a list with one
            `Dataset` or `DataLoader` per task, or a tuple (inputs, labels, tasks) of shapes
            (n, ...), (n,) and (n,).
        test: The test data of all tasks, in either of those forms.
        run_dir: The run folder to write. A folder that holds a complete run is refused.
        transform: A function from a batch of inputs to what the model takes.
        logits: A function `logits(model, inputs, tasks)`, for a model whose call takes or returns
            something else. It gets the model without the wrappers above. Each batch holds one
            task, and in TIL the function may return that task's logits alone.
        layers: The names of further modules to measure, or `"auto"` for one per stage or block.
        tags: Your own hyperparameters, such as `{"alpha": 0.3}`. They tell runs apart in every
            table and figure.
        name: The method's name in every table.
        batch: A function from one of your batches to (inputs, labels), where the inputs are a
            tensor, a tuple of arguments or a mapping of keywords.
        start_task: The task from which to continue an unfinished run, counted from 0. The results
            of the earlier tasks are kept.
        on_metrics: A function such as `wandb.log`. It is called with each measurement's values,
            as a flat dictionary of `step`, `trained_task`, each metric's name, and names such as
            `head_accuracy/0` for a task's value. Undefined values are left out.
        **settings: Any flag of `train` in docs/flags.md but a method's own, such as `scenario`
            (`"cil"`, `"til"` or `"dil"`), `nc_every`, `probe`, `readouts` or `corrected_head=True`.
            Your loop's `seed`, `lr` and `buffer_size` are recorded only if you give them.
            Give `buffer_size=0` if your loop replays nothing.

    Returns:
        The monitor, an `AttachedMonitor`.

    Example:
        >>> data = torch.eye(4), [0, 1, 2, 3], [0, 0, 1, 1]
        >>> with attach(nn.Sequential(nn.Linear(4, 4)), "0", data, data, "runs/mine") as monitor:
        ...     first, second = monitor.end_task(), monitor.end_task(buffer=[0])
        >>> second["probe_accuracy", None]
        100.0
    """
    with failure_shared(run_dir):
        wrapped, (model, wrappers) = model, unwrapped(model)
        check_functions(transform=transform, logits=logits, batch=batch, on_metrics=on_metrics)
        knows_task = str(settings.get("scenario")).lower() == "til" and logits is None
        batch = batch or UsualItems.for_model(model, with_task=knows_task)
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"name is {name!r}; give the method's name as text")
        if start_task is not None and (not isinstance(start_task, Integral) or start_task < 0):
            raise InputError(f"start_task is {start_task!r}; give a task's number, counted from 0")
        given = {"model": name, "dataset": "own", "backbone": type(model).__name__} | settings
        with own_warnings(set()) as said:
            stream = stream_of(train, test, str(given.get("scenario", "cil")).lower(), batch)
        chosen = settings_of(given, stream.n_tasks, run_dir, layers, tags)

        subject = subject_of(
            model, "" if head is None else name_of(head, model, wrappers), transform, logits
        )
        has_task_heads = bool(logits) or has_several_heads(subject)
        _name_labels(subject, stream, chosen.scenario, has_task_heads=has_task_heads)
        if chosen.layer_names != ("auto",):
            subject.layers(chosen.layer_names)  # refuses an unknown name now, and not after a task

        folder = LocatedFolder(chosen, unknown=NOT_GUESSED - settings.keys())
        if on_metrics is not None:
            folder.listeners.append(_Forgiving(on_metrics))
        states = StateOfEachTask(folder, start_task)
        with own_warnings(said):
            measurer = CheckedMeasurer(Monitor(subject, stream, chosen), finds_head=head is None)
        recorder = Recorder(measurer, states, stream, Origin("attached"), said)
        buffers = BufferReader(stream.given_train or stream.train, batch)
        return AttachedMonitor(wrapped, recorder, measurer, buffers, said)


def _name_labels(
    subject: Subject, stream: OwnStream, scenario: str, *, has_task_heads: bool
) -> None:
    """Tell the subject which labels each task's logits stand for, if tasks have their own."""
    if has_task_heads:
        cells = Cells.of(stream.train.labels, stream.train.tasks).task_labels()
        rivals = (allowed_labels(scenario, cells, t)[t] for t in range(stream.n_tasks))
        subject.task_labels = [mask.nonzero().flatten() for mask in rivals]
        if stream.renumbered:
            given_labels = torch.tensor([*map(int, stream.class_names)])
            subject.own_labels = [given_labels[labels] for labels in subject.task_labels]
        elif scenario == "dil":
            subject.own_labels = subject.task_labels
    elif stream.renumbered:
        raise InputError(
            "a label is in several tasks, and the model has one head; give each task its own "
            "labels, give a ModuleList of heads or logits=, or give scenario='dil'"
        )


def _no_buffer() -> Stored:
    return NO_BUFFER_GIVEN


class _Forgiving:
    """Wraps `on_metrics`, so that it can neither end the training nor change a random stream."""

    def __init__(self, on_metrics: Listener) -> None:
        self._on_metrics, self._has_failed = on_metrics, False

    def __call__(self, values: dict[str, float]) -> None:
        try:
            with random_streams_kept():
                self._on_metrics(values)
        except Exception as error:  # the user's own code can fail in any way
            if not self._has_failed:
                warn(f"on_metrics failed ({one_line(error)[:160]}). The run continues.")
            self._has_failed = True


class AttachedMonitor:
    """The monitor that `attach` returns.

    Open it with `with`, and call `end_task` after each task. Calling `step` after each optimiser
    step is optional, and adds the curves within a task. If the block ends through an exception, or
    before the last task has ended, the run is marked as failed.
    """

    def __init__(
        self,
        model: nn.Module,
        recorder: Recorder,
        measurer: CheckedMeasurer,
        buffers: BufferReader,
        said: set[str],
    ) -> None:
        self._recorder, self._measurer, self._subject = recorder, measurer, measurer.monitor.subject
        self._buffers, self._open = buffers, False
        self._said, self._said_aside = said, set[str]()
        self._corrected = CorrectedClassifier(recipe=1)
        self._sees_start = True
        """False if the monitor is known to be opened after the first task was trained."""
        self._model = model
        self._shared: SharedPasses | None = None

    @property
    def task(self) -> int:
        """The task that is being learned, counted from 0. It equals the number of ended tasks."""
        return self._recorder.task

    @property
    def finished(self) -> bool:
        """Whether the last task has ended."""
        return self._recorder.finished

    @property
    def corrected(self) -> CorrectedClassifier:
        """The corrected head, as a `CorrectedClassifier` that each `end_task` updates.

        It needs `attach(..., corrected_head=True)`, and has `recipe=1`. It takes the (n, d) input
        of the model's head, and in TIL also each sample's task, counted from 0. It predicts your
        own labels, and keeps its statistics in float64. Changing it does not change what the run
        measures.
        """
        if "corrected" not in self._recorder.settings.further_readouts:
            raise InputError("this run has no corrected head; give attach corrected_head=True")
        if reason := self._recorder.results.undefined.get("corrected_accuracy"):
            raise InputError(f"the corrected head is undefined in this run: {reason}")
        return self._corrected

    @property
    def results(self) -> dict[str, Any]:
        """The accuracy matrices and the forgetting so far, as a dictionary.

        It has the results in `summary.json`, such as `accuracy`, `shallow_forgetting` and
        `deep_forgetting`. After the last task, it also has the three parts of shallow forgetting:
        `forgetting_features`, `forgetting_competition` and `forgetting_head`.
        """
        return self._recorder.results.as_json()

    def __enter__(self) -> Self:
        if self._shared is None and is_distributed():
            team = Team(str(self._recorder.settings.run_dir))
            self._shared = self._measurer.monitor.passes = SharedPasses(team, self._measurer)
        with own_warnings(self._said_aside), ExitStack() as if_it_fails:

            def begin(_stored: ReadStored) -> None:
                if (folder := self._recorder.folder).complete:
                    raise InputError(f"{folder.path} holds a complete run; give another run_dir")
                if_it_fails.enter_context(self._recorder)
                if self._sees_start:
                    self._recorder.measure_start()

            self._advance(OPENING, begin, _no_buffer)
            if_it_fails.pop_all()
        self._open = True
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open = False
        with own_warnings(self._said_aside), ExitStack() as at_last:
            if self._shared and self.finished and failure[0] is None:
                at_last.callback(self._shared.leave)
            elif self._shared:
                self._shared.team.fail(one_line(failure[1]) if failure[0] else "its loop ended")
            if not self._writes:
                return
            self._recorder.__exit__(*failure)
            if failure[0] is None and not self.finished:
                warn(
                    f"The loop ended after {self.task} of its {self._recorder.stream.n_tasks} "
                    "tasks, so the run is marked as failed, and a report leaves it out. Call "
                    "end_task after every task, or continue the run with start_task."
                )

    def replace_model(self, model: nn.Module) -> None:
        """Measure another model from now on.

        Call this if your loop replaces the model with another object, such as a copy.

        Args:
            model: The new model. A head that was given to `attach` must have the same name in it.
        """
        self._model, self._subject.net = model, unwrapped(model)[0]

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record values of your own, as in `monitor.log(loss=loss)`.

        They reach metrics.csv, TensorBoard and `on_metrics` as `log.NAME`. Each is averaged over
        the calls since it was last written, which happens every 100 steps, at each measurement and
        at each task's end. Call it before the `step` or `end_task` that the values belong to.
        Values that follow the last `end_task` are added to its step when the block ends.

        Args:
            values: A dictionary of values by name. A slash in a name becomes a dot.
            **named: Further values. Each value is a number, or a tensor that holds one.
        """
        self._check_open()
        if not isinstance(values, Mapping | None):
            raise InputError("log needs a name for each value, as in monitor.log(loss=loss)")
        if self._writes:
            self._recorder.own_values.add({**(values or {}), **named})

    def step(self, buffer: GivenBuffer = ...) -> None:
        """Count one optimiser step, and log the statistics and accuracy every `nc_every` steps.

        Calling it is optional. Without it, only the ends of tasks are measured, so there is no
        anytime accuracy, and `track_accuracy=True` gives no stability gap.

        Args:
            buffer: The replayed samples of earlier tasks, in any form that `end_task` takes. It
                is read only when statistics are due. If it is left out, so are the statistics of
                every task but the first, unless `attach` was given `buffer_size=0`.
        """
        self._check_turn()
        self._measurer.has_stepped = True
        recorder = self._recorder

        def take_step(stored: ReadStored) -> None:
            self._subject.stored = stored
            recorder.step()

        with self._measuring():
            if recorder.measures_next_step:
                needs_buffer = recorder.has_statistics_next_step
                stored = partial(self._stored_in_step, buffer) if needs_buffer else _no_buffer
                self._together(f"step {recorder.steps + 1}", take_step, stored)
            elif self._writes:
                recorder.step()
        if not self._writes:
            recorder.count_steps(1)

    def end_task(
        self, buffer: GivenBuffer = ..., *, accuracy: Sequence[float] | None = None
    ) -> Metrics:
        """Measure the task that has just been learned.

        Call it after each task, before you change the buffer or save your own checkpoint.

        Args:
            buffer: The samples of earlier tasks that were replayed during this task. Give indices
                into `train`, a mask over it, the stored inputs, or a dataset of the stored items.
                Indices count through all the tasks, with any samples labelled −100. Of a loader
                with a sampler, they count the samples that it draws, in ascending order.
                If it is left out, the metrics that need it are undefined, unless `attach` was
                given `buffer_size=0`. The corrected head then learns from each task's own samples
                alone. `None` means unknown, and makes the corrected head undefined too.
            accuracy: Your own evaluation's accuracy on each task so far, in percent. It is
                recorded as the head's accuracy, and compared with what the model's logits give.

        Returns:
            A dictionary of every metric by (name, task). The task is `None` for an overall value,
            as in `values["probe_accuracy", None]`. docs/metrics.md lists the names.
        """
        self._check_turn()
        recorder = self._recorder
        self._measurer.given_accuracy = checked_accuracy(accuracy, recorder.task + 1)
        with self._measuring():
            call, stored = f"the end of task {self.task}", partial(self._stored, buffer)
            return self._advance(call, lambda read: recorder.end_task(read()), stored)

    @property
    def _writes(self) -> bool:
        """Whether this process writes the run. In a distributed job, only one does."""
        return self._shared is None or self._shared.team.leads

    def _together(
        self, call: str, work: Callable[[ReadStored], Outcome], stored: ReadStored
    ) -> Outcome:
        """Do `work` in the process that writes, with the help of any others."""
        if self._shared:
            return self._shared.run(call, self._model, work, stored)
        with whole_weights(self._model):
            return work(stored)

    def _advance(
        self, call: str, work: Callable[[ReadStored], Outcome], stored: ReadStored
    ) -> Outcome:
        """Do the same, and then bring every process up to date with the run."""
        recorder = self._recorder

        def with_position(read: ReadStored) -> tuple[Outcome, Position]:
            return work(read), recorder.position()

        outcome, position = self._together(call, with_position, stored)
        if not self._writes:
            recorder.follow(position)
        self._copy_corrected()
        return outcome

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        """Within this block, keep the warnings with the results, and name the cause of any NaN."""
        try:
            with own_warnings(self._said):
                yield
        except NotFinite as error:
            raise cause_of(error, self._measurer.monitor) from error

    def _stored(self, buffer: GivenBuffer) -> Stored:
        if buffer is not ...:
            return self._buffers.read(buffer, self.task)
        settings = self._recorder.folder.identity.recorded
        replays_nothing = says_no_replay(settings["buffer_size"], settings["buffer_percent"])
        return self._buffers.read((), self.task) if replays_nothing else NO_BUFFER_GIVEN

    def _stored_in_step(self, buffer: GivenBuffer) -> Stored:
        """Read the buffer of a step. An unknown one logs no row, so a warning gives the reason."""
        stored = self._stored(buffer)
        if stored is NO_BUFFER_GIVEN and self.task > 0 and self._writes:
            warn(f"The statistics of step are undefined, since {NO_BUFFER_GIVEN.reason}.")
        return stored

    def _copy_corrected(self) -> None:
        """Copy the run's corrected head. It gets the user's labels, if TIL's were renumbered."""
        if (learned := self._recorder.classifier("corrected")).n_labels:
            self._corrected.load_state_dict(learned.state_dict())
            self._corrected.double()
        statistics = self._corrected.statistics
        stream = self._recorder.stream
        if len(statistics) and isinstance(stream, OwnStream) and stream.renumbered:
            own = [int(name) for name in stream.class_names[: len(statistics)]]
            self._corrected.statistics = replace(statistics, labels=torch.tensor(own))

    def _check_open(self) -> None:
        if not self._open:
            raise InputError("the monitor is not open; use it as `with attach(...) as monitor:`")

    def _check_turn(self) -> None:
        self._check_open()
        if self._recorder.finished:
            n_tasks = self._recorder.stream.n_tasks
            raise InputError(f"all {n_tasks} tasks have ended; leave the with block")
