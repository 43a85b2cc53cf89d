"""One training loop in its own process, running a round of steps each time it is asked.

Arguments: STEPS DEVICE (wall | cpu) (bare NETWORK | builtin FLAG... | path/to/main.py FLAG...)

Every loop is timed the same way, by a hook on all optimisers, and is otherwise unchanged.
"""

import os
import runpy
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchvision.datasets import cifar

from benchmarks import Clock, peak_memory


def take_turns(steps: int, clock: Clock) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    untimed = steps // 4  # a process that has been asleep starts slowly
    count, started = 0, 0.0

    def after_step(*_: Any) -> None:
        nonlocal count, started
        count += 1
        if count % steps == 1 + untimed and untimed:
            started = clock.now()
        if count % steps == 1:  # so the first turn, which all take at once, is a single step
            seconds = (clock.now() - started) / (steps - untimed)
            print(seconds, peak_memory(clock.device), file=replies)
            if not sys.stdin.readline():
                os._exit(0)
            started = clock.now()

    register_optimizer_step_post_hook(after_step)


def bare(name: str, device: torch.device) -> None:
    """Repeat forward, backward and update on one batch, with the built-in step's kernels."""
    from nc_extension.config import Settings
    from nc_extension.nets.bodies import BODIES
    from nc_extension.nets.device import fast_kernels

    fast = fast_kernels(Settings(), device)
    shape, width, outputs = ((1, 28, 28), 128, 10) if name == "mlp" else ((3, 32, 32), 512, 100)
    net = torch.nn.Sequential(BODIES[name](shape), torch.nn.Linear(width, outputs)).to(device)
    inputs = torch.randn(64, *shape, device=device)
    if fast and name != "mlp":
        net = net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    labels = torch.arange(64, device=device) % outputs
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, weight_decay=1e-4, fused=fast or None)
    while True:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()


def main(steps: str, device: str, time: str, kind: str, *words: str) -> None:
    clock = Clock(torch.device(device), cpu_time=time == "cpu")
    torch.set_num_threads(clock.threads or 2)  # as Mammoth does
    torch.set_num_threads = lambda _: None  # type: ignore[assignment]  # the same for all
    take_turns(int(steps), clock)
    if kind == "bare":
        bare(words[0], torch.device(device))
    elif kind == "builtin":
        from nc_extension.cli import main as nc_extension

        nc_extension(["train", *words])
    else:
        cifar.check_integrity = lambda *_: True  # the files are synthetic
        if device == "cpu":  # Mammoth asks only a GPU, though its bf16 applies to a CPU too
            torch.cuda.is_bf16_supported = lambda *_: True  # type: ignore[assignment]
        sys.argv = [kind, *words]
        runpy.run_path(kind, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
