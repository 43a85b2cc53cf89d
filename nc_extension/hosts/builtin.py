"""The built-in loop, for our own methods without Mammoth."""

from typing import cast

from nc_extension.config import OUR_MODELS, Settings
from nc_extension.errors import InputError, own_warnings
from nc_extension.files import remembering
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.setup import Setup
from nc_extension.monitor.console import say


@own_warnings()
@remembering()
def train(settings: Settings) -> LocatedFolder:
    """Run to the end, carrying on from a checkpoint if there is one. `.path` is its folder.

    >>> from nc_extension.config import resolve
    >>> run = train(resolve(preset="digits", n_iters=2, measure=False))
    >>> run.summary["status"]
    'complete'
    """
    check_model(settings)
    folder = LocatedFolder(settings)
    if folder.complete:
        say("This run is already complete.")
        return folder
    setup = Setup.load(settings)
    with setup.trainer(setup.network()) as run:
        while run.task < setup.stream.n_tasks:
            run.begin_task()
            while run.steps_left:
                run.take_step()
            run.end_task(wait=False)
    return cast(LocatedFolder, run.recorder.folder)


def check_model(settings: Settings) -> None:
    if not settings.is_ours:
        raise InputError(
            f"the built-in loop runs {', '.join(OUR_MODELS)} only; run {settings.model} with "
            "python mammoth/main.py, or sweep with --host mammoth"
        )
