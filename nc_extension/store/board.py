"""The TensorBoard view of a run. It holds nothing that the run folder's other files don't.

TensorBoard lists every folder as a run, so all is written to one.
"""

import io
import math
import time
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from nc_extension.config import Settings
from nc_extension.files import appending
from nc_extension.measure import trajectory
from nc_extension.measure.parts import PARTS
from nc_extension.measure.values import Metrics
from nc_extension.readouts.table import READOUTS, describe
from nc_extension.store import glance
from nc_extension.store.pictures import images_of

HEADLINES = ("head_accuracy", "probe_accuracy", "shallow_forgetting", "deep_forgetting")
CURVES = ("nc1_ratio", "nc2_cos_mean", "nc2_cos_std", "nc3_distance", "nc4_agreement")

DIAGNOSIS, ACCURACY = "At a glance/diagnosis", "By task/accuracy"
"""TensorBoard opens its first two sections, and capitals put these first."""
_BY_TASK = (*HEADLINES[:2], *CURVES, "projection_norm")
_SHOWN = ("model", "scenario", "buffer_percent", "buffer_size", "seed")
"""The hyperparameters that TensorBoard's table shows at first."""
_NUMBERS = {f.name for f in fields(Settings) if f.type in (int, float, int | None, float | None)}


@cache
def tag(name: str, task: int | None) -> str:
    """Return the TensorBoard tag of a metric, overall or for one task."""
    group = describe(name).group
    return f"{group}/{name}" if task is None else f"{group}_by_task/{name}/{task}"


class Board:
    """The writer of a run's TensorBoard files.

    It writes at once and not from a thread, so a full disk raises an error where it happens.
    """

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        """Start with empty files. A resumed run writes its history again, one value per step."""
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.nc-extension"
        self._scenario, self._ends = settings.get("scenario", "cil"), list[Metrics]()
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.rglob("events.out.tfevents.*.nc-extension"):
            # Empty it rather than delete it, since TensorBoard stops reading if a file vanishes.
            old.write_bytes(b"")
        # A second start tells an open TensorBoard to drop what it read of the first.
        start = Event(session_log=SessionLog(status=SessionLog.START))
        about = (Event(summary=s) for s in (*_hyperparameters(settings), _layout()))
        self._write(Event(file_version="brain.Event:2"), start, *about)

    def log(self, step: int, metrics: Metrics) -> None:
        """Write one step's defined values, and at a task's end the diagnosis so far."""
        values = [
            Summary.Value(tag=tag(name, task), simple_value=value)
            for (name, task), value in metrics.items()
            if not math.isnan(value)
        ]
        self._write(Event(step=step, summary=Summary(value=values)))
        if ("probe_accuracy", None) in metrics:
            self._ends.append({key: value for key, value in metrics.items() if key[1] is None})
            self.diagnose(step)

    def diagnose(self, step: int) -> None:
        name = self._path.parents[1].name
        words = glance.sentence(self._ends[-1], len(self._ends), self._scenario)
        self._image(step, DIAGNOSIS, glance.diagnosis(name, self._ends[-1], words))
        self._image(step, ACCURACY, glance.accuracy(name, self._ends))
        self._write(Event(step=step, summary=summary.text("diagnosis", words)))

    def pictures(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        for name, image in images_of(arrays).items():
            self._image(step, f"pictures/{name}", image)

    def _image(self, step: int, name: str, image: Image.Image) -> None:
        image.save(png := io.BytesIO(), "png")
        shape = {"width": image.width, "height": image.height, "colorspace": 3}
        encoded = Summary.Image(encoded_image_string=png.getvalue(), **shape)
        content = Summary(value=[Summary.Value(tag=name, image=encoded)])
        self._write(Event(step=step, summary=content))

    def _write(self, *events: Event) -> None:
        with appending(self._path) as file:
            writer = RecordWriter(file)
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())


def _hyperparameters(settings: dict[str, Any]) -> tuple[Summary, Summary]:
    """Return the hyperparameter table's columns and this run's row. None leaves a cell empty."""
    values = {k: v for k, v in settings.items() if k not in ("tags", "method_settings")}
    values |= settings.get("method_settings") or {}
    values |= {f"tags.{name}": value for name, value in dict(settings.get("tags") or {}).items()}
    cells = {key: _cell(value) for key, value in values.items() if value is not None}
    columns = [
        api_pb2.HParamInfo(
            name=key,
            type=api_pb2.DATA_TYPE_FLOAT64
            if key in _NUMBERS or isinstance(cells.get(key), float)
            else api_pb2.DATA_TYPE_STRING,
            differs=key in _SHOWN or key.startswith("tags."),
        )
        for key in values
    ]
    tags = [tag(name, None) for name in (*HEADLINES, *PARTS.values())]
    scores = [api_pb2.MetricInfo(name=api_pb2.MetricName(tag=each)) for each in tags]
    experiment = api_pb2.Experiment(hparam_infos=columns, metric_infos=scores)
    about = metadata.create_summary_metadata(
        plugin_data_pb2.HParamsPluginData(experiment=experiment)
    )
    table = Summary(
        value=[
            Summary.Value(tag=metadata.EXPERIMENT_TAG, metadata=about, tensor=metadata.NULL_TENSOR)
        ]
    )
    return table, summary_v2.hparams_pb(cells, trial_id="")  # named by its folder


def _cell(value: object) -> float | str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return float(value)
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _layout() -> Summary:
    """Return the layout of the Custom Scalars tab, whose charts each have several lines."""
    readouts = [readout for readout in READOUTS if readout.forgetting]
    together: dict[str, list[Any]] = {
        "accuracy": [readout.accuracy for readout in readouts],
        "forgetting": [readout.forgetting for readout in readouts],
        "lda": [readout.accuracy for readout in READOUTS if not readout.forgetting],
        "stability": [trajectory.HEAD_PAST, trajectory.LDA_PAST],
    }
    overall = {
        chart: ["Multiline", [f"{tag(name, None)}$" for name in names]]
        for chart, names in together.items()
    }
    by_task = {name: ["Multiline", [tag(name, 0).removesuffix("0")]] for name in _BY_TASK}
    return summary.custom_scalars({"Readouts": overall, "Each task": by_task})
