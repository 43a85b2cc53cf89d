"""What a run shows in the terminal."""

import math
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from nc_extension.config import Settings
from nc_extension.config.presets import LAPTOP_PRESETS
from nc_extension.inputs.stream import Stream
from nc_extension.measure.matrices import mean_over_task_ends
from nc_extension.measure.parts import PARTS
from nc_extension.monitor.provenance import Origin
from nc_extension.store.results import Results
from nc_extension.store.run_folder import RunFolder

NEAR_CHANCE = 1.15
"""A final accuracy of at most this multiple of chance level gets a warning."""
_LEGEND = (
    "The head is the model's own classifier. The probe is a linear classifier on its features.",
    "Each task's row is its test accuracy at the end of the run. Tasks are numbered from 0.",
)
_POOLED_LEGEND = "In Last, all test samples are pooled. Avg averages that over the task ends."
_FORGETTING_LEGEND = (
    "Forgetting is the mean drop in an earlier task's accuracy since that task was learned.",
    "The head's forgetting is called shallow, and the probe's is called deep.",
)


def say(text: str) -> None:
    """Print a line on standard error without breaking the progress bar."""
    tqdm.write(text, file=sys.stderr)


class Progress:
    """The progress bar, the line after each task, and warnings about a slow or poor run.

    A user's own loop gets no bar and no time estimate, since its number of steps is unknown.
    """

    def __init__(self, settings: Settings, stream: Stream, origin: Origin, first_step: int) -> None:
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
        """Warn of a long run before it starts, by timing a forward pass.

        Timing real steps would come too late, since a large network's step can take minutes.
        """
        if self._warns and self._total:
            self._warn(3 * self._settings.batch_size * seconds_an_image(), self._first_step)

    def step(self, step: int, task: int) -> None:
        """Advance the bar. After about three seconds of steps, warn if the run will be long."""
        self._bar.desc = f"Task {task + 1}/{self._n_tasks}"
        self._bar.update()
        if not self._warns:
            return
        if self._warm_since is None:  # the first step is slow, so it is not timed
            self._warm_since = time.monotonic()
        elif (elapsed := time.monotonic() - self._warm_since) > 3:
            self._warns = False
            self._warn(elapsed / (step - self._first_step - 1), step)

    def _warn(self, seconds_per_step: float, step: int) -> None:
        if (seconds := seconds_per_step * self._steps_left(step)) > 600:
            self._warns = False
            say(
                f"On this CPU the run will take about {duration(seconds)}. "
                "For a run of a few minutes, use --preset cifar100-cpu."
            )

    def _steps_left(self, step: int) -> float:
        """Estimate the work left in steps. A forward pass for measuring counts as a third."""
        settings, stream = self._settings, self._stream
        steps = self._total - step
        images = self._n_tasks * (len(stream.train) + len(stream.test) / 2)
        if settings.nc_every and settings.nc_samples is None:
            images += (
                steps / settings.nc_every * (len(stream.train.of_task(0)) + len(stream.test) / 2)
            )
        return steps + images / (3 * settings.batch_size) if settings.measure else steps

    def end_task(self, task: int, results: Results) -> None:
        """Print the mean accuracies after a task, and any warnings about its results."""
        just_fitted = results.probe_converged[-1:] + results.refits_converged
        if not all(just_fitted) and all(results.probe_converged[:-1]):
            is_papers = self._settings.probe == "paper"
            remark = " This is usual for the paper's probe, and not for the default one."
            say(f"The probe ran out of iterations before converging.{remark if is_papers else ''}")
        if task == self._n_tasks - 1 and results.accuracy["head"]:
            self._remark_on(results)
        if self._says_task_ends:
            scores = [f"{k} {_percent(fmean(v[-1]))}" for k, v in results.accuracy.items() if v]
            accuracy = f" Mean accuracy so far (%): {', '.join(scores)}" if scores else ""
            say(f"Task {task + 1}/{self._n_tasks} done.{accuracy}")

    def _remark_on(self, results: Results) -> None:
        """Warn if the head ends near chance level, or if deep forgetting omits some tasks."""
        train, settings = self._stream.train, self._settings
        counts = [len(train.labels[train.tasks == t].unique()) for t in range(self._n_tasks)]
        if settings.scenario != "til":
            counts = [len(train.labels.unique())]
        chance, final = fmean(100 / n for n in counts), fmean(results.accuracy["head"][-1])
        if final <= NEAR_CHANCE * chance < 100:
            suspect = "learning rate" if self._trains else "backbone"
            say(
                f"The head's final accuracy is {final:.1f}%, and guessing gets {chance:.1f}%. "
                f"If that is not expected, try another {suspect}."
            )
        if not math.isnan(results.forgetting("probe") or 0):
            tasks = range(self._n_tasks - 1)
            if left_out := [str(t) for t in tasks if f"deep_forgetting/{t}" in results.undefined]:
                reason = results.undefined[f"deep_forgetting/{left_out[0]}"]
                say(f"Deep forgetting leaves out task {', '.join(left_out)}, because {reason}.")

    def close(self) -> None:
        self._bar.close()


def duration(seconds: float) -> str:
    """Return a length of time in words, such as "3 hours"."""
    for unit, size in (("days", 86400), ("hours", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds / 60:.0f} minutes"


def closing_text(run: RunFolder, shown_from: Path) -> str:
    """Return the table of final accuracies and forgetting, and say where the results are.

    The run folder is shown relative to `shown_from` if it lies within that folder.
    """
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
        lines += ["", *_LEGEND, *([_POOLED_LEGEND] if results.pooled else []), *_FORGETTING_LEGEND]
        lines += ["", *_parts_text(results), ""]
    if folder.is_relative_to(shown_from):
        folder = folder.relative_to(shown_from)
    board = shlex.quote(str(folder / "tensorboard"))
    lines += [f"Run folder: {folder}", f"To see the curves, run: tensorboard --logdir {board}"]
    return "\n".join(lines)


def _parts_text(results: Results) -> list[str]:
    """Say how shallow forgetting splits into its three parts, or why it does not."""
    if not results.parts:
        return ["This run was stored without the three parts of forgetting."]
    meanings = {
        "features": "what the probe lost because the features changed",
        "competition": "what the probe lost because later classes or domains compete",
        "head": "shallow minus deep forgetting: what the head lost beyond the probe",
    }
    lines = ["The three parts of shallow forgetting, in percentage points:"]
    for part, name in PARTS.items():
        meaning = results.undefined.get(name, meanings[part])
        lines.append(f"{part:<12}{_percent(results.parts[name]):>11}  ({meaning})")
    return lines


def _percent(value: float | None) -> str:
    return "undefined" if value is None or math.isnan(value) else f"{value:z.1f}"
