"""The flags of Mammoth's models. As a script, in its folder, it prints those with a buffer."""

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
    """Within Mammoth. A model that can't be loaded is refused later, with the reason."""
    return "buffer_size" in own_flags(name)


def own_flags(name: str) -> dict[str, Any]:
    """Within Mammoth, give the flags that a model declares, each with its default."""
    import models

    model = models.get_model_names().get(name.replace("_", "-"))
    if not isinstance(model, type):
        return {}
    given = ArgumentParser(add_help=False)
    parsers = (given, model.get_parser(given) or given)  # type: ignore[attr-defined]
    return {action.dest: action.default for parser in parsers for action in parser._actions}


def rehearses_in(mammoth: Path, name: str) -> bool:
    """From outside. Mammoth gets a process of its own, as it shadows other packages."""
    return name in PUBLISHED or name in _rehearsing(mammoth)


@cache
def _rehearsing(mammoth: Path) -> list[str]:
    done = subprocess.run(
        [sys.executable, "-m", __name__], cwd=mammoth, capture_output=True, text=True
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"the Mammoth in {mammoth} does not start ({cause}); mend it")
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    import models

    models.get_model_names = cache(models.get_model_names)
    names = [name.replace("-", "_") for name in models.get_model_names()]
    print(json.dumps([name for name in names if rehearses(name)]))
