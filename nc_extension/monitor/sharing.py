"""Shares a measurement's forward passes among the processes of a distributed job.

The leader checks the model, computes the metrics and writes the run. The others only read the
samples that it gives them, for as long as a measurement lasts.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nc_extension.errors import InputError, RunError, one_line, silenced, warn
from nc_extension.inputs.buffers import Stored
from nc_extension.inputs.stream import Split
from nc_extension.monitor.heads import MASKED
from nc_extension.monitor.own_loop import NO_BUFFER_GIVEN, CheckedMeasurer
from nc_extension.monitor.passes import HowToRead, Passes
from nc_extension.monitor.self_check import difference
from nc_extension.monitor.start import left_as_it_was
from nc_extension.monitor.subject import Reading
from nc_extension.monitor.team import Team
from nc_extension.nets.sharded import is_sharded, whole_weights
from nc_extension.nets.undisturbed import NotFinite, undisturbed
from nc_extension.seeds import fixed_random_streams

Outcome = TypeVar("Outcome")
ReadStored = Callable[[], Stored]
OPENING = "the start of the run"
GRACE, FOR_SHARDS = 2.0, 600.0
"""At first, the leader waits this many seconds for the others, and longer if it needs them all."""
FOR_ARRIVAL = 1800.0
"""It waits this many seconds for a process to reach a measurement, as a collective would."""
COMPARED = 16
"""Each helper also reads this many of the leader's samples, to show that it has the same model."""


@dataclass(frozen=True)
class Arrival:
    """What a process brings to a measurement."""

    call: str
    """Which measurement it has come for."""
    data: str
    stored: Stored


@dataclass(frozen=True)
class Shares:
    """One round's samples for each rank, and how to read them."""

    samples: dict[int, Tensor]
    of_test: bool
    how: HowToRead
    head: tuple[str, int]


class SharedPasses(Passes):
    """One process's part in the measurements of a team."""

    def __init__(self, team: Team, measurer: CheckedMeasurer) -> None:
        super().__init__(measurer.monitor.subject, measurer.monitor.stream)
        self.team, self._data = team, measurer.digest_of_data()
        self._patience, self._helpers = GRACE, list[int]()

    def run(
        self, call: str, model: nn.Module, work: Callable[[ReadStored], Outcome], stored: ReadStored
    ) -> Outcome:
        """Do `work` in the leader, on every process's stored samples, and return it in all.

        `call` names the measurement, and `model` has all of its wrappers.
        """
        try:
            arrival = Arrival(call, self._data, stored())
            if self.team.leads:
                return self._lead(model, work, arrival)
            return self._help(model, arrival)
        except BaseException as error:
            self.team.fail(one_line(error))
            raise

    def leave(self) -> None:
        """Wait until a finished run is closed. The leader may hold the store, so it goes last."""
        team = self.team
        with suppress(RunError):  # another process has failed, but the run is whole
            if team.leads:
                team.tell(None)
                for rank in team.others():
                    team.answer_of(rank)
            else:
                team.answer(team.listen())

    def rounds(self, split: Split, samples: Tensor, how: HowToRead, bar: tqdm) -> Iterator[Reading]:
        if not self._helpers or how.weights or len(samples) < COMPARED * self.team.size:
            yield from super().rounds(split, samples, how, bar)
            return
        for of_round in self.divided(samples, 1 + len(self._helpers)):
            yield from self._shared_round(split, of_round, how, bar)

    def _shared_round(
        self, split: Split, samples: Tensor, how: HowToRead, bar: tqdm
    ) -> Iterator[Reading]:
        team, subject = self.team, self.subject
        own, *others = samples.tensor_split(1 + len(self._helpers))
        shares = dict(zip(self._helpers, others, strict=True))
        compared = slice(None, None, len(own) // COMPARED + 1)
        asked = {rank: torch.cat([own[compared], share]) for rank, share in shares.items()}
        head = subject.head_name, subject.head_call
        team.tell(Shares(asked, split is self.stream.test, how, head))
        first = self.one_round(split, own, how, bar)
        yield first

        expected = first[compared]
        for rank, share in shares.items():
            if isinstance(answer := team.answer_of(rank), Exception):
                raise answer
            if _are_alike(expected, answer[: len(expected.features)], subject.precision):
                yield answer[len(expected.features) :]
                bar.update(len(share))
            else:
                warn(f"Rank {rank} reads the samples differently, so its share is read again.")
                self._helpers.remove(rank)
                yield self.one_round(split, share, how, bar)

    def _lead(
        self, model: nn.Module, work: Callable[[ReadStored], Outcome], own: Arrival
    ) -> Outcome:
        team = self.team
        others = team.others(FOR_SHARDS if is_sharded(model) else self._patience)
        self._patience = 0
        if is_sharded(model) and len(others) < team.size - 1:
            raise InputError("the model is sharded by FSDP, so every rank must call attach")
        team.tell(others)
        arrivals = {rank: team.answer_of(rank, FOR_ARRIVAL) for rank in others}
        for rank, arrival in arrivals.items():
            _check_alike(own, arrival, f"ranks {team.rank} and {rank}")
        self._helpers = others
        # Each process's BatchNorm has followed its own latest batch, so the leader's is sent.
        buffers = self.subject.net.named_buffers() if self._helpers else ()
        team.tell({name: value.cpu() for name, value in buffers})
        stored = _united([each.stored for each in (own, *arrivals.values())])
        with whole_weights(model):
            outcome = work(lambda: stored)
        team.tell(outcome)
        return outcome

    def _help(self, model: nn.Module, arrival: Arrival) -> Any:
        team, subject = self.team, self.subject
        if team.rank in team.listen():
            team.answer(arrival)
        buffers = team.listen()
        with (
            whole_weights(model),
            undisturbed(subject.net, subject.device),
            fixed_random_streams(),
            silenced(),
        ):
            for name, own in subject.net.named_buffers():
                if name in buffers and buffers[name].shape == own.shape and all(own.stride()):
                    own.data.copy_(buffers[name])
            while isinstance(message := team.listen(), Shares):
                if team.rank in message.samples:
                    team.answer(self._share_of(message, arrival.call))
        return message

    def _share_of(self, shares: Shares, call: str) -> Reading | Exception:
        """Read this process's samples. The leader decides what follows from an error."""
        subject, rank = self.subject, self.team.rank
        subject.head_name, subject.head_call = shares.head
        split = self.stream.test if shares.of_test else self.stream.train
        try:
            with left_as_it_was(subject.net) if call == OPENING else nullcontext():
                return self.one_round(split, shares.samples[rank], replace(shares.how, n_rows=None))
        except NotFinite as error:
            return error
        except Exception as error:  # the user's model and data can fail in any way
            return RunError(f"rank {rank} could not read its samples ({one_line(error)})")


def _check_alike(own: Arrival, other: Arrival, ranks: str) -> None:
    if other.call != own.call:
        raise InputError(
            f"{ranks} have come to {own.call} and to {other.call}; call step and end_task equally "
            "often on every rank"
        )
    if other.data != own.data:
        raise InputError(
            f"{ranks} were given different data; give every rank all of the samples, in the same "
            "order"
        )


def _are_alike(own: Reading, other: Reading, precision: torch.dtype) -> bool:
    width = min(own.logits.shape[1], other.logits.shape[1])
    logits = (each.logits[:, :width].cpu() for each in (own, other))
    pairs = [(own.features.cpu(), other.features), [x.where(x > MASKED, 0) for x in logits]]
    return all(a.shape == b.shape and difference(a, b, precision, 1e-3) <= 1 for a, b in pairs)


def _united(of_each: list[Stored]) -> Stored:
    """Return the samples that any process has stored. Not every one needs to name its own."""
    given = [each for each in of_each if getattr(each, "reason", "") != NO_BUFFER_GIVEN.reason]
    known = [each for each in given if isinstance(each, Tensor)]
    if len(known) < len(given):
        return next(each for each in given if not isinstance(each, Tensor))
    return torch.cat(known).unique() if known else NO_BUFFER_GIVEN
