"""Measures a task's end in stages, so that another process can fit the probe meanwhile."""

from torch import Tensor

from nc_extension.measure.snapshot import Snapshot
from nc_extension.measure.table import measure
from nc_extension.measure.values import Metrics
from nc_extension.readouts.base import Context, FittedClassifier, Inputs, Readout
from nc_extension.readouts.depth import measure_depth
from nc_extension.readouts.pictures import confusions, pictures_of
from nc_extension.readouts.refits import refit_probes
from nc_extension.readouts.scoring import joined, score
from nc_extension.readouts.table import PROBE
from nc_extension.store.results import Results
from nc_extension.store.run_folder import RunFolder


class TaskEnd:
    """The measurement at the end of one task.

    The constructor does everything that needs the network. The later stages need only features.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        context: Context,
        readouts: list[Readout],
        inputs: Inputs | None,
        *,
        is_last: bool,
    ) -> None:
        self.snapshot, self.is_last = snapshot, is_last
        self._context, self._readouts = context, readouts
        self._scored = {r.name: score(r, snapshot, context, inputs) for r in readouts if r.optional}
        self._depth = measure_depth(snapshot, context)
        self._statistics: Metrics = {}
        self._pictures: dict[str, Tensor] = {}

    @property
    def classifiers(self) -> dict[str, FittedClassifier]:
        """The classifiers of the readouts that have been fitted so far, by name."""
        return joined({}, [*self._scored.values()]).classifiers

    def take_statistics(self) -> None:
        """Compute all remaining metrics except those of the probe."""
        self._statistics = measure(self.snapshot)
        for readout in self._readouts:
            if not readout.optional and readout is not PROBE:
                self._scored[readout.name] = score(readout, self.snapshot, self._context)
        self._pictures = pictures_of(self.snapshot)

    def finish(
        self, results: Results, folder: RunFolder, step: int, probe: Readout = PROBE
    ) -> Metrics:
        """Score the probe, add the task to `results`, save its pictures and return its metrics."""
        snapshot, context = self.snapshot, self._context
        self._scored[PROBE.name] = score(probe, snapshot, context)
        scored = joined(self._statistics, [self._scored[r.name] for r in self._readouts])
        metrics = results.add_task(scored.metrics | self._depth)
        if self.is_last:
            metrics = results.add_parts(metrics, refit_probes(snapshot, context, metrics, probe))
        pictures = confusions(snapshot, scored.predictions) | self._pictures
        folder.save_pictures(step, context.task, pictures)
        return metrics
