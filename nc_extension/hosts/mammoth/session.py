"""One launch of Mammoth with the extension: registering, building the model, and exiting."""

import atexit
import logging
import os
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import backbone
import datasets
import models
import torch
import utils.args
import utils.conf
from models.utils.continual_model import ContinualModel
from torch import nn

from nc_extension.config import OUR_BACKBONES, OUR_MODELS, Settings
from nc_extension.data.preprocess import Preprocess
from nc_extension.errors import EXPECTED, InputError, RunError, exit_with, explained, one_line
from nc_extension.files import remembering
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.mammoth import command, native
from nc_extension.hosts.mammoth.building import build_model, suited
from nc_extension.hosts.mammoth.checkpoints import CheckpointSeries, measure_series, note_settings
from nc_extension.hosts.mammoth.model_code import kept_note, runs_of_other_code
from nc_extension.hosts.mammoth.network import Backbone, Headless
from nc_extension.hosts.mammoth.our_model import CheckpointedModel, OurModel
from nc_extension.hosts.mammoth.tasks import dataset_class
from nc_extension.hosts.mammoth.wandb_values import share_wandb_run
from nc_extension.hosts.mammoth.watcher import Watcher
from nc_extension.hosts.place import locate
from nc_extension.hosts.setup import Setup, memory_remedy
from nc_extension.monitor.console import closing_text, say
from nc_extension.monitor.recorder import Recorder
from nc_extension.nets.device import choose_device


class Session:
    """Connects the extension to Mammoth for one command."""

    def __init__(self, request: command.Request, mammoth: Path, home: Path) -> None:
        self.request, self.mammoth, self.home = request, mammoth, home
        self.setup: Setup | None = None
        self.run: Recorder | None = None
        self._layout = torch.contiguous_format
        self._series: CheckpointSeries | None = None
        self._saved_flags: dict[str, Any] = {}
        if request.checkpoints:
            self._series = CheckpointSeries.find(
                home / Path(request.checkpoints).expanduser(), request
            )
            self._saved_flags = self._series.flags_left_out(request)

    def install(self) -> None:
        """Register our dataset, models and backbone with Mammoth, and rewrite its command line."""
        request, settings = self.request, self.request.settings
        is_given = request.given & {"buffer_size", "buffer_percent"}
        if is_given and not settings.replays and not settings.is_ours:
            say(f"{settings.model} takes no buffer, so it runs without one.")
        for name in ("wandb_entity", "wandb_name"):  # Mammoth's flags, which our W&B run takes
            if settings.wandb_project and request.flags.get(name):
                os.environ[name.upper()] = request.flags[name][0]
        if not torch.cuda.is_available():  # some models wait for a GPU without asking for one
            torch.cuda.synchronize = lambda device=None: None
        if settings.device or not request.keeps_mammoths_defaults:
            utils.conf.get_device.device = choose_device(settings.device)  # its own cache
        if not request.native:
            setup = self._take(suited(Setup.load(self._placed(settings))))
            entry = {"class": dataset_class(setup), "parsable_args": {}}
            datasets.REGISTERED_DATASETS[request.dataset_name] = entry
        for name in OUR_MODELS:
            models.register_model(name)(OurModel)
        entry = {"class": self._our_backbone, "parsable_args": {}}
        backbone.REGISTERED_BACKBONES[command.BACKBONE] = entry
        utils.args.add_initial_args = self._checking(utils.args.add_initial_args)
        models.get_model_names = cache(models.get_model_names)  # it retries every failed import
        models.get_model = partial(self._build, models.get_model)
        sys.argv[1:] = command.write_command(request)
        sys.excepthook = self._on_error
        atexit.register(self._on_exit)

    def _placed(self, settings: Settings) -> Settings:
        """Return the settings with their run folder filled in, or exit if that run is complete."""
        if self._series:
            saved = (f"--{name}={value}" for name, value in self._saved_flags.items())
            flags = (*sorted([*settings.mammoth_flags, *saved]), f"(from {self._series.name})")
            settings = replace(settings, mammoth_flags=flags, model_code=self._series.model_code)
        earlier = [] if settings.run_dir else runs_of_other_code(settings, self.home / "runs")
        settings = replace(settings, run_dir=str(locate(settings, self.home / "runs")))
        folder = LocatedFolder(settings)
        if folder.complete:
            say("This run is already complete.")
            print(closing_text(folder, self.home))
            sys.exit(0)
        if earlier:
            say(kept_note(earlier[0], settings))
        return settings

    def _take(self, setup: Setup) -> Setup:
        """Keep this setup for the run.

        Mammoth's models call view() on inputs and weights, so for them only the activations within
        our backbone may be channels-last.
        """
        if not setup.settings.is_ours:
            self._layout = setup.preprocess.layout
            setup = replace(setup, preprocess=Preprocess(setup.preprocess.recipe).to(setup.device))
        self.setup = setup
        return setup

    def _our_backbone(self) -> Backbone | None:
        """Build our backbone, or return None if the shape of Mammoth's dataset isn't known yet."""
        return Backbone.of(self.setup.network(), self._layout) if self.setup else None

    def _checking(self, add_initial_args: Callable[..., Any]) -> Callable[..., Any]:
        def refuse(message: str) -> NoReturn:
            message = message.split(" (choose from")[0]  # hundreds of names
            if message.startswith("argument --backbone"):
                message += f"; choose {', '.join(OUR_BACKBONES)}, timm:NAME or one of Mammoth's"
            raise InputError(f"{message}; see {command.PROG} --help")

        def add(parser: ArgumentParser, **options: Any) -> Any:
            parser.error = refuse  # type: ignore[method-assign]
            name = self.request.settings.model
            if isinstance(error := models.get_model_names().get(name.replace("_", "-")), Exception):
                raise InputError(f"Mammoth can't load {name} ({error}); install what it needs")
            return add_initial_args(parser, **options)

        return add

    @remembering()
    def _build(
        self,
        get_model: Callable[..., Any],
        args: Namespace,
        net: Any,
        loss: Any,
        transform: Any,
        dataset: Any,
    ) -> ContinualModel:
        log_from(logging.WARNING)
        request, setup = self.request, self.setup
        vars(args).update(self._saved_flags)
        if setup is None:
            settings = self._placed(native.settings_of(request, args, dataset))
            setup = self._take(native.setup_of(settings, args, dataset))
        note_settings(args, setup.settings)
        if setup.settings.wandb_project:
            args.nowand = 1  # until our run is open, or Mammoth could open a second one
        net, own_schedule = self._network(setup, net), request.keeps_mammoths_defaults
        if not own_schedule and "lr_scheduler" not in request.flags:
            args.lr_scheduler = None  # the paper's rate is constant
        vars(sys.modules["utils.training"])["print"] = lambda *_: None  # it marks each epoch's end
        if setup.settings.is_ours:
            if self._series is None:
                trainer = setup.trainer(net, self.mammoth).__enter__()
                self._opened(args, trainer.recorder)
                args.fitting_mode, args.n_iters = "iters", trainer.method.steps_per_task
                return OurModel(trainer.method.net, loss, args, dataset, trainer)
            steps = setup.method(net).steps_per_task  # it also gives the network its structure
            args.fitting_mode, args.n_iters = "iters", steps
            model = CheckpointedModel(net, loss, args, None, dataset=dataset)
        else:
            construct = partial(get_model, args, net, loss, transform, dataset)
            model, steps = build_model(construct, dataset, args, setup, own_schedule=own_schedule)
        unseeded = self._series is not None and self._series.load(0)["args"].get("seed") is None
        unknown = frozenset(["seed"] if unseeded else [])
        opened = partial(self._opened, args)
        watcher = Watcher(model, dataset, setup, steps, self.mammoth, opened, unknown)
        if self._series is None:
            watcher.hook()
            return model
        measure_series(self._series, watcher, request, steps)
        sys.exit(0)

    def _opened(self, args: Namespace, recorder: Recorder) -> None:
        self.run = recorder
        share_wandb_run(recorder, args)
        # Exit handlers run last to first, and the run must close before W&B shuts itself down.
        atexit.unregister(self._on_exit)
        atexit.register(self._on_exit)

    def _network(self, setup: Setup, given: nn.Module | None) -> Any:
        if self.request.our_backbone:
            return given if given is not None else self._our_backbone()
        assert given is not None
        if setup.settings.is_ours or setup.settings.bottleneck_dim:
            return Backbone.of(setup.network(Headless(given)))
        return given.to(setup.device)

    def _on_error(self, kind: type, error: BaseException, trace: TracebackType | None) -> None:
        error = self._explained(explained(error, memory_remedy(self.request.settings)), trace)
        run, self.run = self.run, None
        if run is not None:
            run.__exit__(kind, error, trace)
        if not isinstance(error, EXPECTED):
            sys.__excepthook__(type(error), error, trace)
            return
        exit_with(error)

    def _explained(self, error: BaseException, trace: TracebackType | None) -> BaseException:
        """Turn a failure in a model's own code into one line that names the file and line."""
        if isinstance(error, EXPECTED) or os.environ.get("LOG_LEVEL") == "DEBUG":
            return error
        places = [(Path(f.filename).resolve(), f.lineno) for f in traceback.extract_tb(trace)]
        if inside := [(p, n) for p, n in places if p.is_relative_to(self.mammoth / "models")]:
            own = [place for place in inside if place[0].parent.name != "utils"] or inside
            path, line = own[-1]
            return (RunError if self.run else InputError)(
                f"{self.request.settings.model} fails at {path.relative_to(self.mammoth)}:{line} "
                f"({type(error).__name__}: {one_line(error)[:160]}); LOG_LEVEL=DEBUG shows more"
            )
        if self.run is None and isinstance(error, AssertionError):  # how Mammoth checks its flags
            return InputError(f"Mammoth refuses these settings: {error}")
        return error

    def _on_exit(self) -> None:
        """Close the run, and exit with 1 if it is unfinished, since Mammoth would exit with 0."""
        if self.run is None:
            return
        try:
            stopped = not self.run.finished
            reason = RuntimeError("Mammoth stopped before the last task") if stopped else None
            self.run.__exit__(None, reason, None)
        except OSError as error:
            reason = RuntimeError(error)
        if reason:
            print(f"nc-extension: {reason}", file=sys.stderr, flush=True)
            os._exit(1)  # an exit handler can't set the status in any other way
        print(closing_text(self.run.folder, self.home))


def log_from(level: int) -> None:
    """Set the lowest level that is logged, unless the user has set LOG_LEVEL."""
    if "LOG_LEVEL" not in os.environ:  # Mammoth's own switch
        logging.getLogger().setLevel(level)
