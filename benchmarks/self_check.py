"""What `attach`'s self-check adds to the digits example, examples/pytorch_loop.py."""

import io
import runpy
import statistics
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import Clock, Row, ratio
from nc_extension.monitor.self_check import SelfCheck

EXAMPLE = Path(__file__).parents[1] / "examples" / "pytorch_loop.py"


def compare(root: Path, clock: Clock, rounds: int) -> Iterator[Row]:
    """Time the self-checks of both of the example's `attach` calls, after one warm-up round."""
    inside: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            with clock.timing(inside):
                return method(*arguments, **keywords)

        return call

    checks: list[float] = []
    wholes: list[float] = []
    with patch.multiple(SelfCheck, __init__=timed(SelfCheck.__init__), run=timed(SelfCheck.run)):
        for turn in range(1 + rounds):
            inside.clear()
            (folder := root / f"self-check{turn}").mkdir()
            with chdir(folder), redirect_stdout(io.StringIO()), clock.timing(wholes):
                runpy.run_path(str(EXAMPLE))
            checks.append(sum(inside))
    checks, wholes = checks[1:], wholes[1:]
    raw = f"{statistics.median(checks):.2f} s / {statistics.median(wholes):.1f} s"
    yield "the self-check / the whole digits example", ratio(checks, wholes), raw
