"""The table of readouts, and with it the name of everything that a run logs."""

from collections.abc import Iterator
from functools import partial

from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.errors import InputError
from nc_extension.measure import trajectory
from nc_extension.measure.parts import PARTS
from nc_extension.measure.table import METRICS, Named
from nc_extension.readouts import classifiers, knn, lda, probes
from nc_extension.readouts.base import Readout

OWN_HEAD = Readout("head", "head", None, forgetting="shallow_forgetting")
PROBE = Readout("probe", "probe", probes.fit, ("probed",), "deep_forgetting", iterative=True)
TRACKED_LDA = Readout("lda", "LDA", partial(lda.with_covariance, ledoit_wolf=True), ("population",))
"""What --track_accuracy fits between the steps."""

# fmt: off
READOUTS = (
    OWN_HEAD,
    PROBE,
    Readout("lda_population", "LDA: population", lda.with_covariance, ("population",)),
    Readout("lda_population_means", "LDA: population means", lda.nearest_mean, ("population",)),
    Readout("lda_pseudo_labels", "LDA: pseudo-labels", lda.with_pseudo_labels,
            ("observed", "population")),
    Readout("lda_buffer", "LDA: buffer", partial(lda.with_covariance, ledoit_wolf=True),
            ("observed",)),
    Readout("lda_buffer_means", "LDA: buffer means", lda.nearest_mean, ("observed",)),
    Readout("lda_clustered_means", "LDA: clustered means",
            partial(lda.with_pseudo_labels, clustered=True), ("observed", "population")),
    *(
        Readout(name, row.label, partial(classifiers.fit, name), ("inputs",), f"{name}_forgetting",
                optional=True)
        for name, row in CLASSIFIERS.items()
    ),
    Readout("knn", "20 nearest neighbours", knn.fit, ("population",), "knn_forgetting",
            optional=True),
    Readout("probe_all", "probe on all classes", probes.fit_afresh, ("everything",),
            "probe_all_forgetting", optional=True, iterative=True),
    Readout("probe_authors", "authors' probe", probes.fit_authors, ("probed",),
            "probe_authors_forgetting", optional=True, iterative=True),
)
# fmt: on

FORGETTING = {readout.name: readout.forgetting for readout in READOUTS if readout.forgetting}


def chosen(asked: tuple[str, ...] = ()) -> list[Readout]:
    """Return the readouts that always run, and the optional ones that were asked for."""
    optional = [readout.name for readout in READOUTS if readout.optional]
    if unknown := [name for name in asked if name not in optional]:
        raise InputError(f"--readouts {unknown[0]} is unknown; choose from {', '.join(optional)}")
    return [readout for readout in READOUTS if not readout.optional or readout.name in asked]


def _logged(readout: Readout) -> Iterator[Named]:
    if readout.forgetting is None:
        yield Named(readout.accuracy, "lda", readout.label)
        return
    yield Named(readout.accuracy, "accuracy", f"Accuracy: {readout.label}")
    yield Named(readout.forgetting, "forgetting", f"Forgetting: {readout.label}")
    name, label = readout.name, readout.label
    yield Named(f"{name}_incremental_accuracy", "history", f"Incremental accuracy: {label}")
    yield Named(readout.pooled_accuracy, "accuracy", f"Pooled accuracy (Last): {label}")
    average = f"Pooled incremental accuracy (Avg): {label}"
    yield Named(f"{name}_pooled_incremental_accuracy", "history", average)
    yield Named(f"{name}_peak_forgetting", "history", f"Peak forgetting: {label}")
    if readout.iterative:
        yield Named(f"{readout.name}_converged", "accuracy", f"Converged: {readout.label}")


NAMES = {
    named.name: named
    for named in (
        *METRICS,
        *(named for readout in READOUTS for named in _logged(readout)),
        *(Named(name, "forgetting", f"Forgetting: {part} part") for part, name in PARTS.items()),
        Named("debiased_accuracy", "accuracy", "Accuracy: head with an offset for each task"),
        Named("debiasing_offset", "accuracy", "The offset of a task's logits"),
        Named("initial_probe_accuracy", "accuracy", "Accuracy: probe on the initial features"),
        Named("learning_accuracy", "history", "Learning accuracy"),
        Named("anytime_accuracy", "history", "Anytime accuracy"),
        Named(trajectory.HEAD, "stability", "Accuracy on the tasks so far"),
        Named(trajectory.HEAD_PAST, "stability", "Accuracy on the past tasks"),
        Named(trajectory.LDA_PAST, "stability", "Accuracy on the past tasks: LDA"),
        Named("stability_gap", "stability", "Stability gap"),
        Named("stability_gap_features", "stability", "Stability gap: features"),
        Named("cka", "drift", "CKA with the features at the task's end"),
        Named("train_loss", "train", "Training loss"),
    )
}


def describe(name: str) -> Named:
    """Return the group and the label of a logged metric."""
    plain, _, layer = name.partition("@")
    named = NAMES.get(plain, Named(plain, "train", plain))
    return Named(name, "layers", f"{named.label}, at {layer}") if layer else named
