"""The parser of the `nc-extension` command. `--help` and docs/flags.md are both made from it."""

import argparse
import os
import re
from functools import partial
from importlib.metadata import version
from pathlib import Path

from nc_extension.config.flags import Parser, add_settings, describe_method

ABOUT_TRAINING = {
    "model": (str, "The name of the method."),
    "dataset": (str, "The name of the dataset."),
    "backbone": (str, "The name of the backbone."),
    "seed": (int, "The seed. Runs that differ in it alone are averaged."),
    "buffer_size": (
        int,
        "The number of samples that the replay buffer stored in all. With 0, files without "
        "`observed` count as trained without replay.",
    ),
    "buffer_percent": (float, "The percentage of each class that the replay buffer stored."),
}
"""The flags of `analyze` that describe a run, with their types and help texts."""


def make_parser(argv: list[str]) -> Parser:
    """Build the parser. If `argv` asks for a method's help, that method's flags are added."""
    parser = Parser(
        prog="nc-extension",
        description="Measure why a continual learner forgets, and what to change. Its forgetting "
        "is split into three parts: damage to its features, competition from later classes, and "
        "a head that fails to use the features.",
        epilog="To start, run `nc-extension train --preset digits`, which takes a few seconds and "
        "downloads nothing. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=version("nc-extension"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def add_command(name: str, summary: str, details: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary} {details}")

    train = add_command(
        "train",
        "Train one method on a sequence of tasks, and measure its forgetting.",
        "The same command resumes a run that was interrupted.",
    )
    train.usage = "%(prog)s [--preset NAME] [--model NAME] [further flags]"
    add_settings(train)
    describe_method(train, argv if argv[:1] == ["train"] else [])

    sweep = add_command(
        "sweep",
        "Train every combination of some settings, such as methods and seeds.",
        "Runs that are already complete are skipped. Every flag of `nc-extension train` but "
        "--run_dir may be given too, and applies to all the runs.",
    )
    _add_sweep_flags(sweep)

    report = add_command(
        "report",
        "Diagnose and compare the runs in a folder.",
        "It prints the diagnosis, and writes a web page, tables and figures to `DIR/report`.",
    )
    _add_report_flags(report)

    analyze = add_command(
        "analyze",
        "Measure features that you saved from any model.",
        "One file gives that moment's statistics. One file per task, with --run_dir, gives "
        "forgetting too. docs/saved-features.md lists the keys of a file.",
    )
    _add_analyze_flags(analyze)

    compare = add_command(
        "compare",
        "Find what a classifier or a language model forgot in one fine-tuning, and repair it.",
        "It prints the diagnosis, and writes a web page, tables and the repaired model. "
        "docs/compare.md and docs/language-models.md explain them.",
    )
    _add_compare_flags(compare)

    demo = add_command(
        "demo",
        "Compare two methods on the digits, and write their report.",
        "It trains replay (er_nc) and er_keep at five buffer sizes, and downloads nothing.",
    )
    demo.add_argument(
        "--out",
        type=_path,
        default=Path("runs/demo"),
        metavar="DIR",
        help="The folder for the runs and their report. Default: runs/demo.",
    )
    demo.set_defaults(baseline=[], summaries=None, one_dataset=False, pdf=False, rows=[])
    return parser


def _add_sweep_flags(sweep: argparse.ArgumentParser) -> None:
    add_list = partial(sweep.add_argument, nargs="+", action="extend", default=[])
    sweep.add_argument(
        "--out", type=_path, required=True, metavar="DIR", help="The folder for the runs."
    )
    add_list(
        "--grid",
        metavar="KEY=V1,V2",
        help="The flags that vary, each with its values, as in `model=er_nc,er_keep seed=1,2,3`.",
    )
    sweep.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="The number of runs at once. The default is one per GPU, or else as many as the "
        "cores have threads for, up to 8.",
    )
    sweep.add_argument(
        "--host",
        type=str.lower,
        choices=("builtin", "mammoth"),
        default="builtin",
        help="The training loop: the built-in one, or Mammoth's, which Mammoth's own models need. "
        "Default: builtin.",
    )
    sweep.add_argument(
        "--mammoth", type=_path, metavar="DIR", help="Mammoth's checkout. Default: ./mammoth."
    )
    sweep.add_argument("--slurm", action="store_true", help="Submit the runs as a SLURM array.")
    add_list(
        "--slurm_options",
        metavar="KEY=VALUE",
        help="What each job asks SLURM for, as in `partition=gpu time=4:00:00`.",
    )
    sweep.add_argument(
        "--summaries",
        type=_path,
        metavar="DIR",
        help="Write a small summary of each finished run to this folder, and skip the runs that "
        "already have one there.",
    )
    sweep.add_argument("--dry_run", action="store_true", help="List the runs, and start none.")


def _add_report_flags(report: argparse.ArgumentParser) -> None:
    report.add_argument(
        "out", type=_path, metavar="DIR", help="The folder that holds the runs, at any depth."
    )
    report.add_argument(
        "--baseline",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="Compare every method with these runs, seed by seed. Give a model's name, or values "
        "of settings or tags, as in `er_nc buffer_percent=20`.",
    )
    report.add_argument(
        "--summaries",
        type=_path,
        metavar="DIR",
        help="Also report the runs that `sweep --summaries` stored in this folder.",
    )
    report.add_argument(
        "--one_dataset",
        action="store_true",
        help="Take all the runs of your own loop or of saved features to be on one dataset, even "
        "where their inputs differ, as they do when the seed permutes or draws them.",
    )
    report.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="READOUT",
        help="Add a row for each method with these readouts, such as `corrected` or `probe`, to "
        "the table for a paper.",
    )
    report.add_argument(
        "--pdf", action="store_true", help="Write each figure as a PDF too, beside its PNG."
    )


def _add_analyze_flags(analyze: argparse.ArgumentParser) -> None:
    analyze.add_argument(
        "features",
        type=_path,
        nargs="+",
        metavar="FEATURES",
        help="One features file (.npz, .pt or .safetensors), or one per task in the tasks' order.",
    )
    analyze.add_argument(
        "--scenario",
        choices=("cil", "til", "dil"),
        help="Class-, task- or domain-incremental learning. The default is the file's, or `cil`.",
    )
    analyze.add_argument(
        "--probe",
        choices=("paper", "converged", "authors"),
        help="The linear probe, as in `train`. The default is the file's, or `converged`.",
    )
    analyze.add_argument(
        "--probe_classes",
        choices=("seen", "all"),
        help="The classes that the probe is fitted to. The default is the file's, or `seen`.",
    )
    analyze.add_argument(
        "--readouts",
        metavar="NAME,NAME",
        help="Further classifiers to score on the features, such as `knn,probe_all`.",
    )
    analyze.add_argument(
        "--run_dir",
        type=_path,
        metavar="DIR",
        help="Write a run folder here, which `nc-extension report` can read.",
    )
    analyze.add_argument(
        "--json", action="store_true", help="Print the overall values as one flat JSON object."
    )
    about = analyze.add_argument_group("the training (these label the run in reports)")
    for name, (kind, text) in ABOUT_TRAINING.items():
        about.add_argument(f"--{name}", type=kind, help=text)


def _add_compare_flags(compare: argparse.ArgumentParser) -> None:
    compare.add_argument(
        "before",
        metavar="BEFORE",
        help="The model before fine-tuning: `timm:NAME`, a Transformers name, a folder that timm, "
        "Transformers or PEFT saved, or a weights file.",
    )
    compare.add_argument(
        "after",
        metavar="AFTER",
        help="The model after it, in any of those forms. A weights file is for the architecture of "
        "BEFORE. For a language model, a Trainer's output folder gives all its checkpoints.",
    )
    add_data = partial(compare.add_argument, type=_path, action="append", metavar="DATA")
    add_data(
        "--old",
        required=True,
        help="Samples of the old task, with or without labels: a folder or .npz of images, or text "
        "as .txt, .csv or .jsonl. Several are joined, and for a language model each also gets "
        "a row of its own.",
    )
    add_data("--new", help="Samples of the new task, in the same forms, which AFTER has not seen.")
    compare.add_argument(
        "--out",
        type=_path,
        metavar="DIR",
        help="The folder for the results. An earlier comparison in it is replaced. The default is "
        "a new folder in `comparisons/`.",
    )
    compare.add_argument(
        "--tolerance",
        type=_points,
        metavar="X",
        help="What a repair may give up on the new task, in points of accuracy or in percent of a "
        "language model's loss. Default: 1.",
    )
    compare.add_argument(
        "--fail_above",
        type=_points,
        metavar="X",
        help="Exit with status 1 if AFTER forgot more than this many points, or nats per token.",
    )
    compare.add_argument("--no_repair", action="store_true", help="Only diagnose.")
    compare.add_argument(
        "--same_labels",
        choices=("yes", "no"),
        help="Whether the head of AFTER still has the old labels, as its first outputs. The "
        "default is to tell from the labels' names and the heads' weights.",
    )
    compare.add_argument(
        "--architecture",
        metavar="MODEL",
        help="The model that weights files are for, if both BEFORE and AFTER are such files.",
    )
    compare.add_argument(
        "--window",
        type=int,
        metavar="N",
        help="The number of tokens that a language model reads at once. Default: 1024, or the "
        "model's limit if that is less.",
    )
    compare.add_argument("--head", metavar="NAME", help="The head's module, if it is not found.")
    compare.add_argument("--seed", type=int, default=0, help="The seed of the splits. Default: 0.")
    compare.add_argument(
        "--device",
        help="`cpu`, `cuda` or `cuda:N`. The default is a GPU, if any, and all of them "
        "for a language model.",
    )


def _points(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of points, such as 1.5")
    return float(text.removesuffix("%"))


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path's raises for an unknown ~user
