"""What each process of test_distributed.py runs. It notes what it saw in seen<rank>.pt."""

import copy
from contextlib import ExitStack
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import nc_extension as nc
from nc_extension.errors import RunError
from nc_extension.monitor import sharing, team

RNG = torch.Generator().manual_seed(0)
MEANS = 1.5 * torch.randn(6, 5, generator=RNG)
LABELS = torch.arange(121) % 6, torch.arange(107) % 6  # two can't share these evenly
TRAIN, TEST = ((MEANS[y] + torch.randn(len(y), 5, generator=RNG), y, y // 2) for y in LABELS)
STORED = [[0, 1, 2, 6, 8], [7, 3, 9, 12, 14]]
"""Each rank's buffer."""
OPTIONS = {"nc_every": 2, "corrected_head": True, "layers": ["body"], "track_accuracy": True}
STEPS = 3


class Counting(nn.Module):
    """Counts the samples that it is measured on, and fails once they are too many."""

    seen, limit = 0, float("inf")

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 6)
        self.offset = 0.0

    def forward(self, x):
        hidden = self.body(x) + self.offset
        Counting.seen += 0 if self.training else len(x)
        if Counting.seen > Counting.limit:
            raise MemoryError("no room")
        return self.head(hidden)


def in_place(model):
    fully_shard([model.body[0], model.body[1]])
    fully_shard(model.head)
    return fully_shard(model)


def wrapped(model):
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def in_bfloat16(model):
    mixed = MixedPrecision(*3 * [torch.bfloat16])
    return FullyShardedDataParallel(model, mixed_precision=mixed, device_id=torch.device("cpu"))


def in_parts(model):
    model.body, model.head = map(DistributedDataParallel, (model.body, model.head))
    return model


WRAPPERS = {"ddp": DistributedDataParallel, "fully_shard": in_place, "fsdp": wrapped}
WRAPPERS |= {"bfloat16": in_bfloat16, "parts": in_parts}


def whole_state(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: value.clone() for name, value in state.items()}


def learn(kind, run_dir, ranks=(0, 1), limit=None, train=TRAIN, head="head", storing=(0, 1)):
    """Train in both processes, and measure in `ranks`. Those in `storing` name their buffer."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = WRAPPERS[kind](Counting())
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    Counting.seen, Counting.limit = 0, float("inf")
    seen, monitor = {"states": [whole_state(model)]}, None
    with ExitStack() as stack:
        if rank in ranks:
            monitor = stack.enter_context(nc.attach(model, head, train, TEST, run_dir, **OPTIONS))
        for task in range(3):
            buffer = [row for row in STORED[rank] if TRAIN[2][row] < task]
            given = [buffer] if rank in storing else []
            x, y = (each[TRAIN[2] == task][rank::2] for each in TRAIN[:2])
            for _ in range(STEPS):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                seen["states"].append(whole_state(model))
                if monitor:
                    monitor.step(*given)
            if limit == (rank, task):
                Counting.limit = Counting.seen
            if monitor:
                seen["last"] = monitor.end_task(*given)
    if monitor:
        seen |= {"results": monitor.results, "corrected": monitor.corrected.weight}
    return seen | {"samples": Counting.seen}


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (nc.InputError, RunError) as error:
        return str(error)


class SetByFirstBatch(Counting):
    def forward(self, x):
        if len(x) > 30 and not self.offset:
            self.offset = 1.0
            self.head.bias.data.add_(x.mean())
        return super().forward(x)


def untrained(run_dir, model, steps=0):
    """Measure a model that is not trained. Return it as it was once the run had opened."""
    with nc.attach(model, "head", TRAIN, TEST, run_dir, buffer_size=0, nc_every=3) as monitor:
        opened = copy.deepcopy(model)
        for _ in range(steps):
            monitor.step()
        for _ in range(3):
            monitor.end_task()
    return {"state": opened.state_dict(), "offset": opened.offset}


def unlike_ranks(rank):
    Counting.limit = float("inf")
    torch.manual_seed(0)
    shifted, changing = Counting(), SetByFirstBatch()
    shifted.offset = 0.5 * rank
    shifted.register_buffer("cache", torch.zeros(rank + 1), persistent=False)
    return {
        "shifted": untrained("shifted", shifted),
        "before": copy.deepcopy(changing.state_dict()),
        "changing": untrained("changing", changing),
        "uneven": error_of(untrained, "uneven", Counting(), steps=3 - rank),
    }


def late_first_rank(rank):
    if rank == 0:
        dist.barrier()
    with nc.attach(Counting(), "head", TRAIN, TEST, "late") as monitor:
        dist.barrier()
        monitor._shared.team.others(patience=60)
        monitor.end_task()


def with_a_trainer():
    import test_transformers as tiny

    model = tiny.model_of()
    callback = tiny.ForgettingCallback(tiny.TRAIN, tiny.TEST, "trainer", nc_every=3)
    for task in (0, 1, 1):  # the last task has two stages
        data = tiny.TRAIN[task] + task * tiny.REPLAY
        trainer = tiny.trainer_of(model, data, [callback], max_steps=4, ddp_backend="gloo")
        trainer.train()
    return {"results": callback.results, "state": model.state_dict()}


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    team.PIECE, sharing.GRACE = 1000, 60
    seen = {kind: learn(kind, kind, head=None if kind == "fsdp" else "head") for kind in WRAPPERS}
    seen["unmeasured"] = learn("fully_shard", "", ranks=())
    seen["one buffer"] = learn("ddp", "one buffer", storing=(1,))
    for kind, failing in (("ddp", 0), ("fully_shard", 1), ("fsdp", 1)):
        seen[f"failing {kind}"] = error_of(learn, kind, f"failing {kind}", limit=(failing, 1))
    own_part = tuple(each[rank * 60 :][:60] for each in TRAIN)
    seen["own part"] = error_of(learn, "ddp", "own part", train=own_part)
    seen |= unlike_ranks(rank)
    seen["bad head"] = error_of(learn, "ddp", "bad head", head="head" if rank else "tail")

    team.PATIENCE = sharing.GRACE = sharing.FOR_SHARDS = 0.1
    for alone in (0, 1):
        seen[f"rank {alone}"] = learn("ddp", f"rank {alone}", ranks=(alone,))
    seen["late"] = error_of(late_first_rank, rank)
    dist.barrier()
    sharded = in_place(Counting())
    try:
        if rank == 0:
            nc.attach(sharded, "head", TRAIN, TEST, "sharded alone").__enter__()
    except nc.InputError as error:
        seen["sharded alone"] = str(error)

    team.PATIENCE = sharing.GRACE = 60
    if find_spec("transformers"):
        seen["trainer"] = with_a_trainer()
    torch.save(seen, f"seen{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
