"""Checks that a user's model and data meet the assumptions behind the metrics.

A few samples pass through the model, in ways that should all give the same features. Nothing
here changes the model, its data or a random stream.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nc_extension.errors import warn
from nc_extension.inputs.fingerprints import Fingerprints
from nc_extension.inputs.model_inputs import AnyInputs, can_be_cut
from nc_extension.measure.precision import HALF, coarsest, shown_by_values
from nc_extension.measure.values import Undefined
from nc_extension.monitor.head_search import ForwardPass, find_head, gives_the_logits
from nc_extension.monitor.heads import MASKED
from nc_extension.monitor.monitor import Monitor
from nc_extension.monitor.subject import Batch, Reading
from nc_extension.seeds import fixed_random_streams

PLACES, NEIGHBOURS = 4, 6
"""The check reads NEIGHBOURS consecutive samples at each of PLACES places in the data."""
NOTICEABLE = 0.01
"""Two readings differ if they are this far apart, relative to the spread between samples."""
ROUNDING = 1e-4
"""The relative rounding error that is allowed in float32. In half precision it is 4 × eps."""

Chosen = tuple[Tensor, AnyInputs]
"""The indices of some training samples, and their inputs."""

BY_BATCH = Undefined("the model's output depends on the other samples in the batch")
SEVERAL_CALLS = Undefined("the head runs on several inputs, and none alone gives the logits")
AT_RANDOM = Undefined("the model gives different features each time that it reads a sample")


@dataclass(frozen=True)
class CheckResult:
    """What the self-check found."""

    features_unusable: Undefined | None = None
    """Why a sample has no features of its own. Only the head's accuracy can then be measured."""
    depends_on_batch: bool = False
    """If this is true, the head's accuracy is meaningful only in the user's own batches."""
    is_random: bool = False


class SelfCheck:
    """The self-check of one run. docs/own-loop.md lists the main faults that it finds."""

    def __init__(self, monitor: Monitor, *, finds_head: bool) -> None:
        stream, self._monitor, self._finds_head = monitor.stream, monitor, finds_head
        self._subject, self._train = monitor.subject, stream.train
        self.data = Fingerprints(stream.train, "train"), Fingerprints(stream.test, "test")

    def check_data(self) -> None:
        """Raise `InputError` if the data or their order have changed since they were first read."""
        for fingerprints in self.data:
            fingerprints.check()

    def run(self, task: int) -> CheckResult:
        """Warn of each fault that is found, and set the subject's head and precision."""
        self.check_data()
        together, apart = self._batches(task)
        unusable = self._check_head(together, task)
        subject = self._subject
        # Read them in one call, since every call starts from the same random state.
        reading = subject.read([*together, *together, *apart])
        first, again, regrouped = map(Reading, reading.features.chunk(3), reading.logits.chunk(3))
        subject.precision = coarsest(subject.precision, shown_by_values(first.features))

        noise = self._differences(first, again)
        if is_random := max(noise) > 1:
            warn(
                "The model gives different outputs each time that it reads a sample in eval mode, "
                "so the numbers are those of one random draw, and CKA is undefined. Switch off its "
                "dropout or sampling when self.training is False."
            )
        changes = self._differences(first, regrouped)
        in_features, in_logits = (a > max(1, 3 * b) for a, b in zip(changes, noise, strict=True))
        if in_features or in_logits:
            lost = "The probe and the collapse statistics are" if in_features else "NC3 and NC4 are"
            warn(
                "The model's output for a sample depends on the other samples in its batch. The "
                "head's accuracy is therefore taken in your own test batches, and is undefined if "
                f"those are unknown. {lost} undefined. The usual causes are BatchNorm with "
                "track_running_stats=False, padding that no attention mask hides, and prompts that "
                "are chosen for a whole batch. Remove the cause to get every metric."
            )
        unusable = BY_BATCH if in_features else unusable
        return CheckResult(unusable, in_features or in_logits, is_random)

    def _check_head(self, batches: list[Batch], task: int) -> Undefined | None:
        subject, train = self._subject, self._train
        n_labels = int(train.labels[train.tasks <= task].max()) + 1
        seen = ForwardPass.of(subject, batches[0])
        subject.precision, subject.head_call = seen.precision, -1
        if self._finds_head:
            subject.head_name = find_head(subject, seen, batches, n_labels)
        runs = seen.runs_of(subject.heads)
        for call in range(-1, -runs.total() - 1, -1):
            if gives_the_logits(replace(subject, head_call=call), batches, n_labels):
                subject.head_call = call
                return None
        last = subject.read(batches)
        self._monitor.check_width(last, task)
        for call in range(-runs.total(), -1):
            other = replace(subject, head_call=call).read(batches).features
            if other.shape != last.features.shape or self._difference(last.features, other) > 1:
                warn(
                    "The head runs on several inputs in one forward pass, so a sample has no "
                    "single feature vector. Only the head's accuracy is measured. To get the other "
                    "metrics, give attach a logits= function that calls the head once."
                )
                return SEVERAL_CALLS
        if not self._monitor.has_head_per_domain:
            warn(
                f"The weights of the head {subject.head_name!r} do not give the model's output, so "
                "NC3 is undefined. If a linear or cosine layer comes later, name that as the head."
            )
        return None

    def _batches(self, task: int) -> tuple[list[Batch], list[Batch]]:
        """Return the same samples twice: in as few batches as possible, and in pairs."""
        train = self._train
        starts = torch.arange(PLACES) * len(train) // PLACES
        places = (starts[:, None] + torch.arange(NEIGHBOURS)).clamp(max=len(train) - 1)
        samples = train.tasks.argsort(stable=True)[places.unique()]
        groups = samples.split(train.tasks[samples].unique(return_counts=True)[1].tolist())
        # An iterable's samples stay in their own batches. BatchNorm may fail on a single one.
        read = [pair for group in groups for pair in self._read(group)]
        read = [(own, inputs) for own, inputs in read if len(own) > 1] or read
        pairs = []
        for own, inputs in read:
            for rows in torch.arange(len(own)).tensor_split(max(len(own) // 2, 1)):
                if self.data[0].is_augmented and can_be_cut(inputs):
                    pairs.append((own[rows], inputs[rows]))
                else:  # reading them again also pads them differently
                    pairs += self._read(own[rows])

        def with_tasks(batches: list[Chosen]) -> list[Batch]:
            return [(inputs, train.tasks[own].clamp(max=task)) for own, inputs in batches]

        return with_tasks(self._mixed(read)), with_tasks(pairs)

    def _read(self, samples: Tensor) -> list[Chosen]:
        with fixed_random_streams():
            batches = [*self._train.batches(samples, len(samples))]
        return list(zip(samples.split([*map(len, batches)]), batches, strict=True))

    def _mixed(self, batches: list[Chosen]) -> list[Chosen]:
        """Put all tasks into one batch if possible, since some models pick a task per batch."""
        samples, inputs = zip(*batches, strict=True)
        shapes = {part.shape[1:] if isinstance(part, Tensor) else None for part in inputs}
        if self._subject.task_labels is not None or None in shapes or len(shapes) > 1:
            return batches
        return [(torch.cat(samples), torch.cat(inputs))]

    def _differences(self, a: Reading, b: Reading) -> tuple[float, float]:
        live = (a.logits > MASKED) & (b.logits > MASKED)
        in_logits = self._difference(a.logits.where(live, 0), b.logits.where(live, 0))
        if _masks_an_answer(a.logits, b.logits) or _masks_an_answer(b.logits, a.logits):
            in_logits = math.inf
        return self._difference(a.features, b.features), in_logits

    def _difference(self, a: Tensor, b: Tensor) -> float:
        return difference(a, b, self._subject.precision)


def difference(
    a: Tensor, b: Tensor, precision: torch.dtype, noticeable: float = NOTICEABLE
) -> float:
    """Return the distance between two readings, scaled so that more than 1 is a difference."""
    rounding = 4 * torch.finfo(precision).eps if precision in HALF else ROUNDING
    allowed = max(noticeable * float((a - a.mean(0)).norm()), rounding * float(a.norm()))
    return float((a - b).norm()) / allowed if allowed else 0.0


def _masks_an_answer(logits: Tensor, other: Tensor) -> bool:
    """Return whether one reading masks a class that another reading of the sample predicts."""
    best, answers = other.max(1, keepdim=True)
    return bool(((logits.gather(1, answers) <= MASKED) & (best > MASKED / 2)).any())
