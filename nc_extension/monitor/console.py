"""What a run shows in the terminal."""

import math
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from nc_extension.config.parts import ProgressSettings
from nc_extension.config.presets import LAPTOP_PRESETS
from nc_extension.inputs.stream import Stream
from nc_extension.measure.matrices import mean_over_task_ends
from nc_extension.measure.parts import PARTS
from nc_extension.monitor.provenance import Origin
from nc_extension.store.results import Results
from nc_extension.store.run_folder import RunFolder

NEAR_CHANCE = 1.15


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


class Progress:
    """A bar with the time left, and an early warning when a CPU is given a paper-size run.

    A user's own loop gets neither, since its steps are unknown.
    """

    def __init__(
        self, settings: ProgressSettings, stream: Stream, origin: Origin, first_step: int
    ) -> None:
        self._settings, self._stream, self._n_tasks = settings, stream, stream.n_tasks
        self._total, self._first_step = (origin.steps_per_task or 0) * stream.n_tasks, first_step
        self._says_task_ends = origin.steps_per_task is not None
        self._trains = origin.steps_per_task != 0
        hidden = None if self._total else True  # None: only on a terminal
        self._bar = tqdm(
            total=self._total, initial=first_step, smoothing=0, leave=False, disable=hidden
        )
        self._warns = origin.device == "cpu" and settings.preset not in LAPTOP_PRESETS
        self._warm_since: float | None = None

    def before_first_step(self, seconds_an_image: Callable[[], float]) -> None:
        """Warn from the time of a forward pass, since a large network's step takes minutes."""
        if self._warns and self._total:
            self._warn(3 * self._settings.batch_size * seconds_an_image(), self._first_step)

    def step(self, step: int, task: int) -> None:
        self._bar.desc = f"Task {task + 1}/{self._n_tasks}"
        self._bar.update()
        if not self._warns:
            return
        if self._warm_since is None:  # the first step is slow, and is left out
            self._warm_since = time.monotonic()
        elif (elapsed := time.monotonic() - self._warm_since) > 3:
            self._warns = False
            self._warn(elapsed / (step - self._first_step - 1), step)

    def _warn(self, seconds_a_step: float, step: int) -> None:
        if (seconds := seconds_a_step * self._steps_left(step)) > 600:
            self._warns = False
            say(
                f"On this CPU the run will take about {duration(seconds)}. "
                "--preset cifar100-cpu takes a few minutes."
            )

    def _steps_left(self, step: int) -> float:
        """With measuring, counting a forward pass as a third of a step."""
        settings, stream = self._settings, self._stream
        steps = self._total - step
        images = self._n_tasks * (len(stream.train) + len(stream.test) / 2)
        if settings.nc_every and settings.nc_samples is None:
            images += (
                steps / settings.nc_every * (len(stream.train.of_task(0)) + len(stream.test) / 2)
            )
        return steps + images / (3 * settings.batch_size) if settings.measure else steps

    def end_task(self, task: int, results: Results) -> None:
        just_fitted = results.probe_converged[-1:] + results.refits_converged
        if not all(just_fitted) and all(results.probe_converged[:-1]):
            is_papers = self._settings.probe == "paper"
            mend = "; --probe converged runs it to the end" if is_papers else ""
            say(f"The probe ran out of iterations, and is recorded so{mend}.")
        if task == self._n_tasks - 1 and results.accuracy["head"]:
            self._remark_on(results)
        if self._says_task_ends:
            scores = [f"{k} {_percent(fmean(v[-1]))}" for k, v in results.accuracy.items() if v]
            say("  ".join([f"Task {task + 1}/{self._n_tasks} done", *scores]))

    def _remark_on(self, results: Results) -> None:
        train, settings = self._stream.train, self._settings
        counts = [len(train.labels[train.tasks == t].unique()) for t in range(self._n_tasks)]
        if settings.scenario != "til":
            counts = [len(train.labels.unique())]
        chance, final = fmean(100 / n for n in counts), fmean(results.accuracy["head"][-1])
        if final <= NEAR_CHANCE * chance < 100:
            suspect = "learning rate" if self._trains else "backbone"
            say(
                f"The head ends at {final:.1f}%, and guessing gets {chance:.1f}%. "
                f"If that is not expected, try another {suspect}."
            )
        if not math.isnan(results.forgetting("probe") or 0):
            tasks = range(self._n_tasks - 1)
            if left_out := [str(t) for t in tasks if f"deep_forgetting/{t}" in results.undefined]:
                reason = results.undefined[f"deep_forgetting/{left_out[0]}"]
                say(f"Deep forgetting leaves out task {', '.join(left_out)}, where {reason}.")

    def close(self) -> None:
        self._bar.close()


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds / 60:.0f} minutes"


def closing_text(run: RunFolder, shown_from: Path) -> str:
    """The final accuracy of each readout on each task, and where to look next."""
    assert run.summary is not None
    results, folder = Results.from_json(run.summary), run.path
    matrices = {name: rows for name, rows in results.accuracy.items() if rows}
    lines = []
    if matrices:
        final = [rows[-1] for rows in matrices.values()]
        table = [("Accuracy, %", list(matrices))]
        table += [
            (f"task {j}", [*map(_percent, row)]) for j, row in enumerate(zip(*final, strict=True))
        ]
        table += [("mean", [_percent(fmean(row)) for row in final])]
        if results.pooled:
            pooled = [results.pooled[name] for name in matrices]
            averages = [mean_over_task_ends(values, results.untrained) for values in pooled]
            table += [("Last", [_percent(values[-1]) for values in pooled])]
            table += [("Avg", [*map(_percent, averages)])]
        table += [("forgetting", [_percent(results.forgetting(name)) for name in matrices])]
        lines = [f"{label:<12}" + "".join(f"{c:>11}" for c in cells) for label, cells in table]
        lines += ["The head's forgetting is shallow, and the probe's is deep."]
        lines += [*_parts_text(results), ""]
    if folder.is_relative_to(shown_from):
        folder = folder.relative_to(shown_from)
    board = shlex.quote(str(folder / "tensorboard"))
    return "\n".join([*lines, f"Run folder: {folder}", f"See it:     tensorboard --logdir {board}"])


def _parts_text(results: Results) -> list[str]:
    """Say how shallow forgetting splits into its three parts, or why it does not."""
    if not results.parts:
        return ["This run was stored without the three parts of forgetting."]
    meanings = {
        "features": "what the probe lost because the features changed",
        "competition": "what the probe lost to later classes or domains",
        "head": "how much further the head fell behind the probe",
    }
    lines = ["The three parts of shallow forgetting, in points:"]
    for part, name in PARTS.items():
        meaning = results.undefined.get(name, meanings[part])
        lines.append(f"{part:<12}{_percent(results.parts[name]):>11}  ({meaning})")
    return lines


def _percent(value: float | None) -> str:
    return "undefined" if value is None or math.isnan(value) else f"{value:z.1f}"
