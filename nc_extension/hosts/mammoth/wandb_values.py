"""Sends the values that Mammoth and its models log to our Weights & Biases run."""

import sys
from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from nc_extension.monitor.recorder import Recorder


def share_wandb_run(recorder: Recorder, args: Namespace) -> None:
    """Turn Mammoth's logging on, and point it at the recorder's W&B run if that is open."""
    shared = recorder.folder.wandb
    if shared is None or shared.run is None:
        return

    def log(data: dict[str, Any], *_: Any, **__: Any) -> None:
        shared.log({"step": recorder.steps} | data)

    shared.add_config(vars(args))
    vars(sys.modules["wandb"]).update(log=log, run=shared.run)
    # Mammoth's loop must neither open a second run nor finish ours.
    training = vars(sys.modules["utils.training"])
    training["initialize_wandb"] = lambda _: None
    address = SimpleNamespace(get_url=lambda: shared.run and shared.run.url)
    training["wandb"] = SimpleNamespace(log=log, run=address, finish=lambda: None)
    args.nowand = 0
