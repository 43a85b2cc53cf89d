"""Finds the flags that Mammoth's models declare.

Run as a script in Mammoth's folder, it prints the names of the models that take a buffer.
"""

import json
import subprocess
import sys
from argparse import ArgumentParser
from functools import cache
from pathlib import Path
from typing import Any

from nc_extension.config.models import PUBLISHED
from nc_extension.errors import InputError


def rehearses(name: str) -> bool:
    """Return whether a model takes a buffer. Call this only inside Mammoth's process.

    A model that can't be loaded gives False here, and is refused later with the reason.
    """
    return "buffer_size" in own_flags(name)


def own_flags(name: str) -> dict[str, Any]:
    """Return a model's own flags with their defaults. Call this only inside Mammoth's process."""
    import models

    model = models.get_model_names().get(name.replace("_", "-"))
    if not isinstance(model, type):
        return {}
    given = ArgumentParser(add_help=False)
    parsers = (given, model.get_parser(given) or given)  # type: ignore[attr-defined]
    return {action.dest: action.default for parser in parsers for action in parser._actions}


def rehearses_in(mammoth: Path, name: str) -> bool:
    """Return whether a model takes a buffer, from outside Mammoth's process.

    Mammoth is asked in a subprocess, since its modules shadow other packages.
    """
    return name in PUBLISHED or name in _rehearsing(mammoth)


@cache
def _rehearsing(mammoth: Path) -> list[str]:
    done = subprocess.run(
        [sys.executable, "-m", __name__], cwd=mammoth, capture_output=True, text=True
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"the Mammoth in {mammoth} does not start ({cause}); install the packages that it "
            "needs, or give another checkout as --mammoth"
        )
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    import models

    models.get_model_names = cache(models.get_model_names)
    names = [name.replace("-", "_") for name in models.get_model_names()]
    print(json.dumps([name for name in names if rehearses(name)]))
