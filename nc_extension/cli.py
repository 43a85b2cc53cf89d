"""The `nc-extension` command. Each subcommand imports what it needs, so that errors come fast."""

import argparse
import atexit
import gc
import json
import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nc_extension.config import Settings, resolve
from nc_extension.config.flags import (
    Parser,
    add_settings,
    describe_method,
    given_settings,
    normalise,
    parse_method_flags,
)
from nc_extension.errors import InputError, report_errors
from nc_extension.files import remembering, strict

DEMO_GRID = ("scenario=cil,til,dil", "buffer_percent=0,1,5,10,100", "seed=1000,2000,3000")
_ABOUT_TRAINING = dict.fromkeys(("model", "dataset", "backbone"), str) | {
    "seed": int,
    "buffer_size": int,
    "buffer_percent": float,
}


def main(argv: list[str] | None = None) -> None:
    if argv is None:  # the process is ours, and collecting torch's objects would delay its exit
        atexit.register(gc.freeze)
    with report_errors(), remembering():
        _dispatch(sys.argv[1:] if argv is None else argv)


def _dispatch(argv: list[str]) -> None:
    parser = _parser(argv)
    argv = normalise(argv, also=_flags_of(parser))
    if argv[:1] == ["sweep"]:  # its other flags belong to the runs
        _sweep(*parser.parse_known_args(argv))
    elif argv[:1] == ["train"]:  # its other flags are the method's own
        _train(*parser.parse_known_args(argv))
    else:
        options = parser.parse_args(argv)
        options.run(options)


def _flags_of(parser: argparse.ArgumentParser) -> set[str]:
    """Of the command and its subcommands."""
    names = set()
    for action in parser._actions:
        names |= {flag[2:] for flag in action.option_strings if flag.startswith("--")}
        if isinstance(action.choices, dict):
            names = names.union(*map(_flags_of, action.choices.values()))
    return names


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path's raises for an unknown ~user


def _parser(argv: list[str]) -> Parser:
    parser = Parser(prog="nc-extension", description="Shallow and deep forgetting, measured.")
    parser.add_argument("--version", action="version", version=version("nc-extension"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="run one of our methods in the built-in loop")
    add_settings(train)
    describe_method(train, argv if argv[:1] == ["train"] else [])

    analyze = commands.add_parser(
        "analyze", help="every metric of a features file, or forgetting from one for each task"
    )
    analyze.add_argument(
        "features", type=_path, nargs="+", metavar="FEATURES", help=".npz, .pt or .safetensors"
    )
    analyze.add_argument("--scenario", choices=("cil", "til", "dil"), help="default: the file's")
    probes = ("paper", "converged", "authors")
    analyze.add_argument("--probe", choices=probes, help="default: the file's")
    analyze.add_argument("--probe_classes", choices=("seen", "all"), help="default: the file's")
    analyze.add_argument("--readouts", metavar="NAME,NAME", help="such as knn,probe_all")
    analyze.add_argument("--run_dir", type=_path, metavar="DIR", help="the run folder to write")
    about = analyze.add_argument_group("what the run folder says of the training")
    for name, kind in _ABOUT_TRAINING.items():
        about.add_argument(f"--{name}", type=kind)
    analyze.add_argument("--json", action="store_true", help="one flat object of overall values")
    analyze.set_defaults(run=_analyze)

    sweep = commands.add_parser(
        "sweep",
        help="a grid of runs",
        epilog="Every other flag goes to the runs; see train --help.",
    )
    many = partial(sweep.add_argument, nargs="+", action="extend", default=[])
    sweep.add_argument("--out", type=_path, required=True, metavar="DIR")
    many("--grid", metavar="KEY=V1,V2", help="an axis for each flag that varies")
    sweep.add_argument(
        "--jobs", type=int, help="runs at once (default: one a GPU, else one a core)"
    )
    sweep.add_argument("--host", type=str.lower, choices=("builtin", "mammoth"), default="builtin")
    sweep.add_argument(
        "--mammoth", type=_path, metavar="DIR", help="the checkout (default: ./mammoth)"
    )
    sweep.add_argument("--slurm", action="store_true", help="submit the runs as a SLURM array")
    many("--slurm_options", metavar="KEY=VALUE", help="such as partition=gpu time=4:00:00")
    sweep.add_argument(
        "--summaries",
        type=_path,
        metavar="DIR",
        help="keep a small file for each finished run here, and skip the runs that have one",
    )
    sweep.add_argument("--dry_run", action="store_true", help="list the runs, and start none")

    report = commands.add_parser("report", help="figures and a page, from a folder of runs")
    report.add_argument("out", type=_path, metavar="DIR")
    report.add_argument(
        "--baseline",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="compare with these runs, seed by seed: a model, or values of settings or tags",
    )
    report.add_argument(
        "--summaries", type=_path, metavar="DIR", help="add the runs that a sweep summarised here"
    )
    report.set_defaults(run=_report)

    demo = commands.add_parser("demo", help="the buffer-size sweep on digits, and its report")
    demo.add_argument("--out", type=_path, default=Path("runs/demo"), metavar="DIR")
    demo.set_defaults(run=_demo, baseline=[], summaries=None)
    return parser


def _train(options: argparse.Namespace, flags: list[str]) -> None:
    given, prog = given_settings(options), "nc-extension train"
    own, rest = parse_method_flags(given, flags, prog)
    if rest:
        raise InputError(f"unrecognized arguments: {' '.join(rest)}; see {prog} --help")
    settings = resolve(**given, **own)
    from nc_extension.hosts.builtin import train
    from nc_extension.monitor.console import closing_text

    print(closing_text(train(settings), Path.cwd()))


def _analyze(options: argparse.Namespace) -> None:
    names = ("scenario", "probe", "probe_classes", "readouts", *_ABOUT_TRAINING)
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if options.run_dir is not None:
        _analyze_tasks(options, given)
        return
    if needs := [*options.features[1:2], *(f"--{k}" for k in given if k in _ABOUT_TRAINING)]:
        raise InputError(f"{needs[0]} is for a run folder, from one file a task; give --run_dir")
    from nc_extension.analysis import analyze, as_table
    from nc_extension.measure.values import reasons

    metrics = analyze(options.features[0], **given)
    if options.json:
        _print_overall(metrics, reasons(metrics))
    else:
        print(as_table(metrics))


def _analyze_tasks(options: argparse.Namespace, given: dict[str, Any]) -> None:
    from nc_extension.hosts.saved import analyze_tasks
    from nc_extension.monitor.console import closing_text
    from nc_extension.store.metrics_file import by_step, read_rows

    run = analyze_tasks(options.features, options.run_dir, **given)
    if options.json and run.summary:
        *_, final = by_step(read_rows(run.metrics.path)).values()
        _print_overall(final, run.summary["undefined"])
    else:
        print(closing_text(run, Path.cwd()))


def _print_overall(metrics: dict[tuple[str, int | None], float], reasons: dict[str, str]) -> None:
    overall = {name: value for (name, task), value in metrics.items() if task is None}
    print(json.dumps(strict(overall), indent=2))
    for name in (name for name in overall if name in reasons):
        print(f"{name} is undefined: {reasons[name]}", file=sys.stderr)


def _sweep(options: argparse.Namespace, flags: list[str]) -> None:
    from nc_extension.sweep.plan import find_mammoth, parse_grid, plan

    if options.jobs is not None and options.jobs < 1:
        raise InputError(f"--jobs {options.jobs} runs nothing; give 1 or more")
    mammoth = find_mammoth(options.mammoth) if options.host == "mammoth" else None
    jobs, notes = plan(flags, parse_grid(options.grid), options.out, mammoth, options.summaries)
    for note in notes:
        print(f"Left out: {note}.", file=sys.stderr)
    if not jobs:
        raise InputError("no run of this grid is possible; change it")

    if options.dry_run:
        for job in jobs:
            print(f"{job.state:<9}{job.folder.name}  {job.label}")
        return

    from nc_extension.sweep.sweep import run_sweep

    if options.slurm:
        from nc_extension.sweep import slurm

        chosen = slurm.parse_options(options.slurm_options)
        run_sweep(jobs, lambda todo: slurm.run_on_slurm(todo, options.out, chosen, options.jobs))
    else:
        from nc_extension.sweep import local

        n_gpus = local.gpus_for(jobs)
        workers = options.jobs or local.default_workers(jobs)
        run_sweep(jobs, lambda todo: local.run_locally(todo, workers, n_gpus))


def _report(options: argparse.Namespace) -> None:
    from nc_extension.config.parts import KernelSettings
    from nc_extension.nets.device import choose_threads
    from nc_extension.report.build import begin_report

    report = begin_report(options.out, options.baseline, options.summaries)
    print(report.text, flush=True)
    report.add_figures(n_workers=choose_threads(Settings().part(KernelSettings)))


def _demo(options: argparse.Namespace) -> None:
    flags = ["--preset", "digits", "--device", "cpu", "--out", str(options.out)]
    _dispatch(["sweep", *flags, "--grid", *DEMO_GRID])
    _report(options)
