"""python -m manual.commands [PAGE ...]: run the commands and scripts that the manual shows.

Each page runs from top to bottom in an empty folder of its own, as a reader would follow it.

- A `sh` block is run by bash, and must succeed.
- A block with `title="NAME"` is saved under that name, for a later command to run.
- A `text` block shows part of the last command's output, and is compared with the real output.
- A comment `<!-- needs: WHAT -->` before a block leaves it out, and this script prints why.
  The blocks that need Mammoth do run if Mammoth is checked out.
- A comment `<!-- excerpt: FILE -->` marks lines that are taken from a script or another page.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from manual import DOCS, ROOT

GUIDES = (
    *("tutorial", "own-loop", "mammoth", "integrations", "saved-features"),
    *("compare", "language-models", "data", "frozen", "sweeps", "report"),
)
PAGES = (ROOT / "README.md", *(DOCS / f"{name}.md" for name in GUIDES))
LINKED = (".venv", "examples", "patches", "pyproject.toml", "requirements.txt", "results", "run.sh")
"""What the commands use of the checkout."""

BLOCK = re.compile(
    r"(?:<!-- (?P<remark>needs|excerpt): (?P<about>[^\n]*) -->\n+)?"
    r'^```(?P<language>\w*)(?: title="(?P<title>[^"]+)")?\n(?P<code>.*?)^```$',
    re.DOTALL | re.MULTILINE,
)
NUMBER = re.compile(r"[-+−]?\d+(?:\.\d+)?")
TOLERANCE = 5.0
"""How far a shown number may be from the real one. Processors round differently, and the probe's
accuracy on one task of the digits moves by up to 3 points with that."""
GAP = re.compile(r"^\.\.\.$|(?<=points on past tasks:).*?(?=Advice:)", re.DOTALL | re.MULTILINE)
"""What is not compared: a line of dots, and the diagnosis's list of the three parts, whose words
change when a part near 0 changes its sign."""

PRELUDE = """\
set -euo pipefail
# TensorBoard would serve until it is stopped, so it only lists what it finds in the folder.
tensorboard() { command tensorboard --inspect "$@" | grep -F accuracy >/dev/null; }
"""


class ManualError(Exception):
    """A page does not do what it says."""


@dataclass(frozen=True)
class Block:
    """A fenced block of a page, with the comment that stands before it."""

    remark: str | None
    about: str | None
    language: str
    title: str | None
    code: str


def blocks_of(page: Path) -> Iterator[Block]:
    """Yield the page's fenced blocks in their order."""
    for match in BLOCK.finditer(page.read_text(encoding="utf-8")):
        yield Block(**match.groupdict())  # type: ignore[arg-type]


def follow(page: Path, folder: Path) -> None:
    """Do what the page says in this folder. Raise a `ManualError` at the first thing that fails."""
    output: str | None = ""
    for block in blocks_of(page):
        if block.remark == "needs" and not _provide(block.about, folder):
            print(f"  Left out, since it needs {block.about}: {block.code.splitlines()[0]}")
            output = None
        elif block.remark == "excerpt":
            _check_excerpt(block.code, page.parent / str(block.about))
        elif block.title:
            (folder / block.title).write_text(block.code, encoding="utf-8")
        elif block.language == "sh":
            output = _run(block.code, folder)
        elif block.language != "text":
            raise ManualError(f"nothing runs this block; give it a title:\n{block.code}")
        elif output is not None:
            check_output(block.code, output)


def check_output(shown: str, output: str) -> None:
    """Check that each shown passage is in the output, up to rounding and line breaks."""
    real = " ".join(output.split())
    for passage in GAP.split(shown):
        if not _occurs(" ".join(passage.split()), real):
            raise ManualError(f"the page shows:\n{passage}\nbut the output is:\n{output}")


def _occurs(passage: str, text: str) -> bool:
    any_number = f"({NUMBER.pattern})"
    pattern = any_number.join(map(re.escape, NUMBER.split(passage)))
    shown = _values(NUMBER.findall(passage))
    for match in re.finditer(pattern, text):
        pairs = zip(shown, _values(match.groups()), strict=True)
        if all(abs(ours - real) <= TOLERANCE for ours, real in pairs):
            return True
    return False


def _values(numbers: list[str] | tuple[str, ...]) -> list[float]:
    return [float(number.replace("−", "-")) for number in numbers]


def _provide(need: str | None, folder: Path) -> bool:
    """Give the folder a copy of Mammoth, if that is all that is needed and it is checked out."""
    if need != "Mammoth" or not (ROOT / "mammoth/datasets/nc_register.py").exists():
        return False
    if not (folder / "mammoth").exists():
        unneeded = shutil.ignore_patterns(".git", "data", "checkpoints", "docs")
        shutil.copytree(ROOT / "mammoth", folder / "mammoth", ignore=unneeded)
    return True


def _check_excerpt(code: str, source: Path) -> None:
    lines = {line.strip() for line in source.read_text(encoding="utf-8").splitlines()}
    for line in map(str.strip, code.splitlines()):
        if line not in lines and not line.startswith("..."):
            raise ManualError(f"{source.name} has no such line: {line}")


def _run(commands: str, folder: Path) -> str:
    # .ci/run runs the tests itself, straight after this script.
    commands = re.sub(r"(?m)^\./run\.sh test\b.*$", "", commands)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-c", PRELUDE + commands],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    if result.returncode:
        raise ManualError(f"exit status {result.returncode} from:\n{commands}\n{result.stdout}")
    return result.stdout


def main(pages: list[Path]) -> int:
    """Follow each page, and return the exit status."""
    # If .venv were out of date, a page's own run.sh would install from that page's folder.
    subprocess.run([ROOT / "run.sh", "setup"], check=True)
    status = 0
    for page in pages:
        print(os.path.relpath(page), flush=True)
        with TemporaryDirectory() as folder:
            for name in LINKED:
                Path(folder, name).symlink_to(ROOT / name)
            try:
                follow(page, Path(folder))
            except ManualError as error:
                print(f"  FAILED: {error}", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main([Path(name) for name in sys.argv[1:]] or list(PAGES)))
