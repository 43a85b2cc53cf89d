"""The `nc-extension` command. Each subcommand imports what it needs, so that errors come fast."""

import argparse
import atexit
import gc
import json
import sys
from pathlib import Path
from typing import Any

from nc_extension.config import Settings, resolve
from nc_extension.config.command_line import ABOUT_TRAINING, make_parser
from nc_extension.config.flags import given_settings, normalise, parse_method_flags
from nc_extension.config.settings import listed_names
from nc_extension.errors import MORE_MEMORY, InputError, if_out_of_memory, report_errors, some
from nc_extension.files import remembering, strict

DEMO_GRID = ("scenario=cil,til,dil", "buffer_percent=0,1,5,10,100", "seed=1000,2000,3000")
"""The demo starts with plain replay, in every scenario and at five buffer sizes."""
DEMO_CURES = (
    ("corrected_head=on", "buffer_percent=5", "seed=1000,2000,3000"),
    ("model=er_keep", "buffer_percent=0,1,5,10,100", "seed=1000,2000,3000"),
)
"""Then it follows the report's advice in CIL, and adds a second method to compare with."""


def main(argv: list[str] | None = None) -> None:
    """Run the command with these arguments, or with the process's own if none are given."""
    if argv is None:  # the process is ours, and collecting torch's objects would delay its exit
        atexit.register(gc.freeze)
    with report_errors(), remembering():
        _dispatch(sys.argv[1:] if argv is None else argv)


def _dispatch(argv: list[str]) -> None:
    parser = make_parser(argv)
    argv = normalise(argv, also=_flags_of(parser))
    if argv[:1] == ["sweep"]:  # its other flags belong to the runs
        _sweep(*parser.parse_known_args(argv))
    elif argv[:1] == ["train"]:  # its other flags are the method's own
        _train(*parser.parse_known_args(argv))
    else:
        options, unknown = parser.parse_known_args(argv)
        _refuse_unknown(unknown, f"nc-extension {options.command}")
        commands = {"analyze": _analyze, "compare": _compare, "report": _report, "demo": _demo}
        with if_out_of_memory(_memory_remedy(options)):
            commands[options.command](options)


def _memory_remedy(options: argparse.Namespace) -> str:
    if options.command == "analyze":
        files = some(options.features)
        return f"to analyse {files}, save fewer rows or narrower features, or {MORE_MEMORY}"
    if options.command == "compare":
        return (
            f"give fewer samples, a shorter --window, --no_repair or --device cpu, or {MORE_MEMORY}"
        )
    return f"for the runs in {options.out}, give a folder with fewer runs, or {MORE_MEMORY}"


def _flags_of(parser: argparse.ArgumentParser) -> set[str]:
    """Collect the names of the flags of the command and of its subcommands."""
    names = set()
    for action in parser._actions:
        names |= {flag[2:] for flag in action.option_strings if flag.startswith("--")}
        if isinstance(action.choices, dict):
            names = names.union(*map(_flags_of, action.choices.values()))
    return names


def _refuse_unknown(words: list[str], prog: str) -> None:
    if words:
        raise InputError(f"unrecognized arguments: {' '.join(words)}; see {prog} --help")


def _train(options: argparse.Namespace, flags: list[str]) -> None:
    given, prog = given_settings(options), "nc-extension train"
    own, rest = parse_method_flags(given, flags, prog)
    _refuse_unknown(rest, prog)
    settings = resolve(**given, **own)
    from nc_extension.hosts.builtin import train
    from nc_extension.monitor.console import closing_text

    print(closing_text(train(settings), Path.cwd()))


def _analyze(options: argparse.Namespace) -> None:
    names = ("scenario", "probe", "probe_classes", "readouts", *ABOUT_TRAINING)
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if options.run_dir is not None:
        _analyze_tasks(options, given)
        return
    of_a_run = [name for name in given if name in ABOUT_TRAINING and not name.startswith("buffer_")]
    if needs := [*options.features[1:2], *(f"--{name}" for name in of_a_run)]:
        raise InputError(
            f"{needs[0]} is for making a run folder from one file per task; give --run_dir"
        )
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
        raise InputError(
            "every run was left out, for the reasons above; give other values in --grid"
        )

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
    from nc_extension.nets.device import choose_threads
    from nc_extension.report.build import begin_report

    report = begin_report(
        options.out,
        options.baseline,
        options.summaries,
        one_dataset=options.one_dataset,
        pdf=options.pdf,
        rows=listed_names(",".join(options.rows)),
    )
    print(report.text, flush=True)
    report.add_figures(most_workers=choose_threads(Settings()))


def _compare(options: argparse.Namespace) -> None:
    from nc_extension.comparison.command import compare_files

    compare_files(options)


def _demo(options: argparse.Namespace) -> None:
    flags = ["--preset", "digits", "--device", "cpu", "--out", str(options.out)]
    for grid in (DEMO_GRID, *DEMO_CURES):
        _dispatch(["sweep", *flags, "--grid", *grid])
    _report(options)
