"""The entry point, which the patch calls while Mammoth imports its datasets."""

import logging
import multiprocessing.process
import os
import sys
from dataclasses import replace
from pathlib import Path

from nc_extension.config import Settings
from nc_extension.config.flags import Parser, add_settings, describe_method, normalise
from nc_extension.errors import report_errors
from nc_extension.files import remembering
from nc_extension.hosts.mammoth import command


def start(mammoth: Path) -> None:
    """Take part in this run if its command line asks for us, and otherwise change nothing."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None or Path(script).resolve() != mammoth / "main.py":
        return  # Mammoth is being used as a library
    argv = normalise(sys.argv[1:], also=("from_checkpoints",))
    flags = command.group_flags(argv)
    if not command.asks_for_us(argv):
        if flags.pop("measure", None):
            at = next(i for i, word in enumerate(argv, 1) if word.startswith("--measure"))
            del sys.argv[at : at + (1 if "=" in sys.argv[at] else 2)]
        return
    if flags.keys() & {"h", "help"}:
        parser = Parser(
            prog=command.PROG,
            description="Train a model under Mammoth, and measure its forgetting.",
            epilog="Mammoth's own flags are passed on to it.",
        )
        text = "Measure the checkpoints that --savecheck task saved in DIR, without training."
        parser.add_argument("--from_checkpoints", metavar="DIR", help=text)
        add_settings(parser)
        describe_method(parser, argv)
        parser.parse_args(["--help"])

    if flags.get("device") == ["cpu"]:
        # Otherwise Mammoth would poll and seed every GPU. CUDA reads this variable only once, when
        # it is first asked for a GPU, and some models ask on import.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with report_errors(), remembering():
        # Mammoth has changed the working directory, but torch had imported multiprocessing before.
        home = Path(multiprocessing.process.ORIGINAL_DIR)  # type: ignore[attr-defined]
        from nc_extension.hosts.mammoth.model_code import model_code
        from nc_extension.hosts.mammoth.parsers import rehearses
        from nc_extension.hosts.mammoth.session import Session, log_from

        log_from(logging.CRITICAL)  # start-up warns about every model whose packages are absent
        request = command.read_command(argv, rehearses, home)
        settings = replace(request.settings, model_code=model_code(mammoth, request.settings))
        request = replace(request, settings=_anchored(settings, home))
        Session(request, mammoth, home).install()


def _anchored(settings: Settings, home: Path) -> Settings:
    from nc_extension.data.catalog import data_root  # slow, and an ordinary run needs none

    def absolute(path: str | None) -> str | None:
        return path and str(home / Path(path).expanduser())

    is_file = settings.weights not in ("scratch", "pretrained")
    return replace(
        settings,
        data_root=str(home / data_root(settings)),
        run_dir=absolute(settings.run_dir),
        weights=str(absolute(settings.weights)) if is_file else settings.weights,
    )
