"""Measures any of Mammoth's models, through hooks on the model object."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from models.utils.continual_model import ContinualModel
from torch import Tensor, nn

from nc_extension.errors import InputError, RunError, raise_on_signals, warn
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.mammoth.multi_head import MultiHead
from nc_extension.hosts.mammoth.quirks import quirks
from nc_extension.hosts.mammoth.wiring import USUAL_HEAD, whole, wire
from nc_extension.hosts.setup import Setup
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.model_storage import Storage
from nc_extension.measure.values import Undefined
from nc_extension.monitor.console import say
from nc_extension.monitor.heads import NOT_LAST, head_weights
from nc_extension.monitor.measurer import ModelMeasurer
from nc_extension.monitor.monitor import Monitor
from nc_extension.monitor.recorder import Recorder
from nc_extension.monitor.states import LatestWeights
from nc_extension.monitor.subject import Subject
from nc_extension.nets.heads import start_head
from nc_extension.nets.undisturbed import attributes_kept

AGREEMENT = 1.0
"""The percentage points by which Mammoth's own accuracy may differ from ours, through rounding."""
SHORT_BATCH = 1 / 4
"""Under Mammoth's own schedule, a last batch below this share of a full one gets a warning."""


class Watcher:
    """Records the run of one Mammoth model.

    `opened` is called with the recorder once the model is known to be measurable.
    """

    def __init__(
        self,
        model: Any,
        dataset: Any,
        setup: Setup,
        steps_per_task: int,
        mammoth: Path,
        opened: Callable[[Recorder], None],
        unknown: frozenset[str] = frozenset(),
    ) -> None:
        self.model, self.settings, self.stream = model, setup.settings, setup.stream
        settings, self._opened, self._said = setup.settings, opened, set[str]()
        self.dataset = dataset  # a model may hold a copy of its own
        model.net.to(setup.device)
        self.subject = Subject(
            whole(model),
            USUAL_HEAD,
            setup.preprocess,
            self.stored,
            backbone_name="net",
            guard=self._guard,
        )
        names = settings.buffer_attr or quirks(settings.model).replays_from
        self.storage = Storage(model, self.stream.train, names, settings.replays)
        origin, folder = setup.origin(steps_per_task, mammoth), LocatedFolder(settings, unknown)
        measurer = ModelMeasurer(Monitor(self.subject, self.stream, settings))
        states, self._cautions = LatestWeights(folder, self.subject), set[str]()
        self.recorder = Recorder(measurer, states, self.stream, origin, self._cautions)
        self._two = self.stream.test.images(torch.arange(2) % len(self.stream.test))
        self.start_here()

    def hook(self) -> None:
        """Wrap the model's task and step methods, before it is trained."""
        model, self._til = self.model, None
        if self.settings.scenario == "til":
            self._til = MultiHead(model, self.stream, self.storage, self.subject.device)
        self._begin, model.meta_begin_task = model.meta_begin_task, self._begin_task
        self._observe, model.meta_observe = model.meta_observe, self._step
        self._end, model.meta_end_task = model.meta_end_task, self._end_task
        self._log, self.dataset.log_fn = self.dataset.log_fn, self._compare

    def wire(self) -> None:
        """Find the model's head again, since the model may have changed."""
        self.subject.net = whole(self.model)
        inputs = self.subject.preprocess(self._two.to(self.subject.device))
        wire(self.subject, inputs, self.settings.head_module)

    def open(self) -> None:
        """Say what will be measured, and open the run folder."""
        if self.settings.measure:
            self._announce()
        self._opened(self.recorder.__enter__())

    def stored(self) -> Stored:
        """Return the training samples that the model has stored, or why they are unknown."""
        return self.noting(self.storage.stored(self.recorder.task))

    def noting(self, stored: Stored) -> Stored:
        """Return `stored`, and tell the user once if it is unknown."""
        if isinstance(stored, Undefined) and self.recorder.task > 0:
            self._leave_out("the metrics that need the buffer", stored.reason)
        return stored

    def caution(self, text: str) -> None:
        """Print a warning about the run's numbers, and store it for the report."""
        warn(text)
        self._cautions.add(text)

    def disagreement(self, theirs: list[float]) -> float:
        """Return the largest gap in points between Mammoth's latest accuracies and ours."""
        ours = self.recorder.results.accuracy["head"][-1]
        return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))

    def _begin_task(self, dataset: Any) -> None:
        raise_on_signals()  # Mammoth has installed its own handlers, which exit with 0
        task, settings = self.recorder.task, self.settings
        self._last_batch = self._full_batch = 0
        matches_norms = settings.head_init == "norm_matched" and settings.scenario != "dil"
        if matches_norms and task > 0:
            rows = self.stream.outputs_of(task)
            start_head(self._plain_head(), rows, settings.seed, norm_matched=True)
        self._begin(dataset)
        if settings.measure or matches_norms or self._til:
            self.wire()
        if matches_norms:
            self._plain_head()
        if self._til:
            self._til.begin(self.subject, task, head_is_last=self._head_weight() is not NOT_LAST)
        if task == 0:
            self.open()
            self.recorder.measure_start()

    def _step(self, inputs: Tensor, labels: Tensor, *others: Any, **extra: Any) -> float:
        model = self.model
        self._last_batch, self._full_batch = len(labels), max(self._full_batch, len(labels))
        try:
            with self._til.step(inputs, labels) if self._til else nullcontext():
                loss = self._observe(inputs, labels, *others, **extra)
        except AssertionError as error:
            if not self._overflows(inputs):
                raise
            raise RunError(  # some models assert that their loss is a number
                f"the loss is nan at step {self.recorder.steps + 1}; try a lower --lr"
            ) from error
        by_steps = model.args.fitting_mode == "iters"
        self.recorder.step(
            float(loss), last=by_steps and model.task_iteration >= model.args.n_iters
        )
        if math.isnan(loss):  # name the step before Mammoth's own bare assertion fails
            self.recorder.check_losses()
        return loss

    def _end_task(self, dataset: Any) -> None:
        if self._last_batch < SHORT_BATCH * self._full_batch:
            self.caution(
                f"A task's last step had a batch of {self._last_batch}, not {self._full_batch}. "
                "That is how Mammoth trains by itself, and such a noisy step can lower the "
                "accuracy by many points. With a --preset, every batch is full."
            )
        measures = self.settings.measure
        # Read the buffer that the task was trained with, before the model shrinks it.
        stored = self.stored() if measures else Undefined("measuring is off")
        with self._til.ending(self.recorder.task) if self._til else nullcontext():
            self._end(dataset)
        if measures:
            self.wire()
        metrics = self.recorder.end_task(stored, untrained=measures and self.is_untrained())
        if metrics.get(("nc3_cos", None)) is NOT_LAST:  # some correct their logits only now
            self._leave_out("NC3", NOT_LAST.reason)

    def _compare(self, args: Any, logger: Any, accuracies: Any, *more: Any, **options: Any) -> Any:
        """Compare the accuracies that Mammoth logs with ours, which were measured just before."""
        theirs = accuracies[self.settings.scenario == "til"]
        is_task_end = self.settings.measure and "epoch" not in options
        if is_task_end and self.disagreement(theirs) > AGREEMENT:
            self.caution(
                "The accuracy that Mammoth reports differs from the head's accuracy that is "
                "recorded here. The model's predictions may be random or depend on the batch, or "
                "the model may change its test images."
            )
        return self._log(args, logger, accuracies, *more, **options)

    def _announce(self) -> None:
        """Say which head and buffer were found, and which metrics will be left out."""
        weight = self._head_weight(self.settings.layer_names)  # a wrong layer is refused now
        if self.storage.buffers() or self.settings.buffer_attr:
            kept = "the model's buffer"
        elif self.settings.replays:
            kept = "the images found in the model, since it has no Buffer"
        else:
            kept = "the current task alone, unless the model keeps images"
        say(f"Features are the input of {self.subject.head_name}. Observed data comes from {kept}.")
        if isinstance(weight, Undefined):
            self._leave_out("NC3", weight.reason)

    def _head_weight(self, layers: tuple[str, ...] = ()) -> Tensor | Undefined:
        train = self.stream.train
        few = train.of_task(0)[:4]
        reading = self.subject.read([(train.images(few), train.tasks[few])], layers=layers)
        return head_weights(self.subject.heads, reading.features, reading.logits).weight

    def _leave_out(self, what: str, reason: str) -> None:
        if what not in self._said:
            self._said.add(what)
            say(f"Leaving out {what}: {reason}.")

    def _plain_head(self) -> nn.Linear:
        head, *others = self.subject.heads
        if others or not isinstance(head, nn.Linear) or len(head.weight) < self.stream.n_outputs:
            raise InputError("--head_init norm_matched needs one nn.Linear head; leave it out")
        return head

    def _checksum(self) -> float:
        return float(
            sum(p.detach().abs().sum().cpu().double() for p in self.subject.net.parameters())
        )

    def start_here(self) -> None:
        """Treat the present weights as the untrained ones."""
        self._at_start = self._checksum()

    def is_untrained(self) -> bool:
        """Return whether the model is still untrained, and if so tell the user once.

        It is if no weight has changed or had a gradient, and the model has no `forward` of its own.
        """
        model = self.model
        if type(model).forward is not ContinualModel.forward:
            return False
        if (
            any(p.grad is not None for p in model.parameters())
            or self._checksum() != self._at_start
        ):
            return False
        self._leave_out("forgetting", "the network has not been trained by the end of this task")
        return True

    @torch.no_grad()
    def _overflows(self, inputs: Tensor) -> bool:
        with suppress(Exception):  # the first error is the one to show
            return not self.model.net(inputs).isfinite().all()
        return False

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Restore what a forward pass may change: cached attributes and the augmentation's RNG."""
        views = getattr(self.dataset, "views", None)
        state = views and views.bit_generator.state
        try:
            with attributes_kept([self.model]):
                yield
        finally:
            if views:
                views.bit_generator.state = state
