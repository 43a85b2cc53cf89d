"""Time for a step of 64 images: stock ER, er_nc on both hosts, and the bare step, taking turns."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import Clock, Row, ratio
from nc_extension.nets.device import available_cores, has_bfloat16

MAMMOTH = Path(__file__).parents[1] / "mammoth"
BUILTIN, HOSTED, TUNED = "built in", "er_nc under Mammoth", "built in, bf16 and compiled"
MIXED, THEIR_MIXED = "built in, bf16", "ER with Mammoth's own bf16"


def compare(network: str, root: Path, clock: Clock, rounds: int) -> Iterator[Row]:
    device = clock.device
    steps = 400 if network == "mlp" else 2 if device.type == "cpu" else 100
    commands = _commands(network, root, clock, n_iters=steps * (rounds + 3))
    seconds, memory = _race(commands, root, steps, clock, rounds)
    raw = {name: f"{1000 * statistics.median(values):,.2f} ms" for name, values in seconds.items()}

    def row(first: str, second: str) -> Row:
        what, times = f"{network} step: {first} / {second}", f"{raw[first]} / {raw[second]}"
        return what, ratio(seconds[first], seconds[second]), times

    ours = [name for name in (BUILTIN, HOSTED, MIXED, TUNED) if name in seconds]
    if stocks := [name for name in seconds if name.startswith("stock")]:
        best = min(stocks, key=lambda name: statistics.median(seconds[name]))
        yield from (row(best, name) for name in ours)
        yield (
            f"{network} peak {device.type} memory: {best} / {BUILTIN}",
            f"{memory[best] / memory[BUILTIN]:.2f}×",
            f"{memory[best]:.2f} GB / {memory[BUILTIN]:.2f} GB",
        )
    else:
        yield f"{network} step: stock ER", "not measured", "needs the Mammoth checkout"
    if THEIR_MIXED in seconds:
        yield row(THEIR_MIXED, MIXED)
    elif network != "mlp" and MIXED not in seconds:
        yield f"{network} step: {MIXED}", "not measured", "needs a processor with bfloat16"
    yield row(BUILTIN, "bare")


def _commands(network: str, root: Path, clock: Clock, n_iters: int) -> dict[str, list[str]]:
    device = clock.device
    shared = [f"--n_iters={n_iters}", "--lr=0.001", "--optim_wd=0.0001", "--buffer_size=500"]
    preset = "fashion-mnist" if network == "mlp" else "cifar100"
    ours = [*shared, f"--preset={preset}", f"--data_root={root}", f"--device={device}"]
    ours += ["--measure=off", "--threads=2", "--checkpoint_every=3600"]
    commands = {
        "bare": ["bare", network],
        BUILTIN: ["builtin", *ours, f"--run_dir={root / network / 'builtin'}"],
    }
    if network != "mlp" and has_bfloat16(device):
        mixed = ["--precision=bf16", f"--run_dir={root / network / 'mixed'}"]
        commands[MIXED] = ["builtin", *ours, *mixed]
    if device.type == "cuda" and network != "mlp":
        fast = ["--fast_kernels=on", "--precision=bf16", "--compile=on"]
        commands[TUNED] = ["builtin", *ours, *fast, f"--run_dir={root / network / 'tuned'}"]
    if (MAMMOTH / "datasets" / "nc_register.py").exists():
        main = [str(MAMMOTH / "main.py"), f"--base_path={root}"]
        commands[HOSTED] = [*main, "--model=er_nc", *ours, f"--run_dir={root / network / 'hosted'}"]
        # ER adds as many replayed images as it loads.
        stock = [*main, *shared, "--model=er", "--batch_size=32", "--fitting_mode=iters"]
        stock += (
            ["--dataset=seq-mnist", "--mlp_hidden_size=128"]
            if network == "mlp"
            else ["--dataset=seq-cifar100"]
        )
        stock += [f"--device={device.index}"] if device.type == "cuda" else []
        counts = (0, 1, 2) if available_cores() < 8 else (0, 2, 8)
        for workers in (0,) if clock.cpu_time else counts:  # a worker's time would go uncounted
            commands[f"stock ER, {workers} workers"] = [*stock, f"--num_workers={workers}"]
        if MIXED in commands:
            commands[THEIR_MIXED] = [*stock, f"--num_workers={workers}", "--code_optimization=2"]
    return commands


def _race(
    commands: dict[str, list[str]], root: Path, steps: int, clock: Clock, rounds: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Return each round's seconds per step, and peak GB. Only one contender runs at a time."""
    script = [sys.executable, "-m", "benchmarks.contender", str(steps), str(clock.device)]
    script += ["cpu" if clock.cpu_time else "wall"]
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    memory: dict[str, float] = {}
    with ExitStack() as stack:
        log = stack.enter_context((root / "contenders.log").open("w+"))
        processes = {
            name: stack.enter_context(
                subprocess.Popen(
                    [*script, *words],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    bufsize=1,
                )
            )
            for name, words in commands.items()
        }
        for turn in range(-2, rounds):  # start-up, then a round to warm up
            for name, process in processes.items():
                assert process.stdin and process.stdout
                if turn > -2:
                    process.stdin.write("go\n")
                if not (reply := process.stdout.readline().split()):
                    log.seek(0)
                    raise RuntimeError(f"{name} stopped:\n{log.read()[-3000:]}")
                memory[name] = float(reply[1])
                if turn >= 0:
                    seconds[name].append(float(reply[0]))
    return seconds, memory
