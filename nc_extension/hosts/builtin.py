"""The built-in loop, for our own methods without Mammoth."""

from typing import cast

from nc_extension.config import OUR_MODELS, Settings
from nc_extension.errors import InputError, if_out_of_memory, own_warnings
from nc_extension.files import remembering
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.setup import Setup, memory_remedy
from nc_extension.monitor.console import say


@own_warnings()
@remembering()
def train(settings: Settings) -> LocatedFolder:
    """Train and measure one of our own methods, as `nc-extension train` does.

    An unfinished run resumes from its checkpoint, and a complete one is returned as it is.
    Mammoth's models are refused: run those with `python mammoth/main.py`.

    Args:
        settings: The run's settings. Make them with `nc_extension.config.resolve`, whose keywords
            are the settings in docs/flags.md.

    Returns:
        The run folder. Its `path` is where it is, and its `summary` is the content of
        `summary.json`.

    Example:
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
    with if_out_of_memory(memory_remedy(settings)):
        setup = Setup.load(settings)
        with setup.trainer(setup.network()) as run:
            while run.task < setup.stream.n_tasks:
                run.begin_task()
                while run.steps_left:
                    run.take_step()
                run.end_task()
    return cast(LocatedFolder, run.recorder.folder)


def check_model(settings: Settings) -> None:
    """Raise `InputError` unless the built-in loop can run this model."""
    if not settings.is_ours:
        raise InputError(
            f"the built-in loop runs {', '.join(OUR_MODELS)} only; run {settings.model} with "
            "python mammoth/main.py, or sweep with --host mammoth"
        )
