"""Every kind of figure: what draws it, from which groups, and how to read it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from matplotlib.figure import Figure

from nc_extension.report.figures import (
    accuracy,
    against_buffer,
    forgetting,
    one_seed,
    over_training,
)
from nc_extension.report.figures.drawing import finish
from nc_extension.report.runs.facts import slug, split
from nc_extension.report.runs.groups import Group
from nc_extension.report.runs.study import Study

Choice = Callable[[Study, list[Group]], list[Group]]

MOST_PANELS = 6
"""The most methods in a figure that gives each its own row or panel. The rest get another."""


def every(study: Study, groups: list[Group]) -> list[Group]:
    return groups


def along_buffer(study: Study, groups: list[Group]) -> list[Group]:
    """Choose the methods that ran at several buffer sizes, and any other models beside them."""
    groups = [group for group in groups if group.buffer.known]
    lines = split(groups, lambda group: (group.scenario, study.method(group))).values()
    swept = [group for line in lines if len(line) > 1 for group in line]
    models = {group["model"] for group in swept}
    return [g for g in groups if g in swept or (swept and g["model"] not in models)]


def with_layers(study: Study, groups: list[Group]) -> list[Group]:
    return [group for group in groups if group.layers]


def without_replay(study: Study, groups: list[Group]) -> list[Group]:
    return [group for group in groups if group.buffer.percent == 0]


_WANTS: dict[Choice, str] = {
    along_buffer: "runs at several buffer sizes",
    without_replay: "a run without replay",
    forgetting.with_confusion: "a CIL run that recorded its task confusion",
}


@dataclass(frozen=True)
class Plan:
    """A figure that is still to be drawn."""

    kind: "Kind"
    name: str
    """The name of the figure's file, without the suffix."""
    title: str
    groups: list[Group]

    def draw(self, study: Study) -> Figure | None:
        """Draw the figure, or return None if the groups turn out to have nothing to show."""
        if figure := self.kind.draw(study, self.groups):
            finish(figure)
        return figure


@dataclass(frozen=True)
class Kind:
    name: str
    title: str
    in_paper: str
    draw: Callable[[Study, list[Group]], Figure | None]
    choose: Choice
    sweep: str
    """The script in sweeps/ that makes the runs for this figure, then any flags that it needs."""
    reading: str
    needs: str = "head_accuracy"
    """A metric without which a group has nothing to show."""
    panel_each: bool = False
    """True if each method needs its own panel. Several methods then get a figure per scenario."""
    final_only: bool = False
    """True if the figure shows only final values, so that run summaries are enough to draw it."""

    @property
    def wants(self) -> str:
        """Name what a method lacks if this kind of figure leaves it out."""
        return _WANTS.get(self.choose, "these measurements")

    def plans(self, study: Study) -> Iterator[Plan]:
        for benchmark, groups in study.benchmarks.items():
            drawable = [group for group in groups if group.is_whole or self.final_only]
            chosen = self.choose(study, [group for group in drawable if group.has(self.needs)])
            for words, part in self._parts(study, chosen):
                which = [benchmark, words] if len(study.benchmarks) > 1 else [words]
                title = f"{self.title}: {_shared(study, part)}"
                yield Plan(self, slug(" ".join([self.name, *which])), title, part)

    def _parts(self, study: Study, groups: list[Group]) -> Iterator[tuple[str, list[Group]]]:
        """Yield the groups of each figure, with the words that tell that figure from the others."""
        if not self.panel_each or len(study.by_method(groups)) < 2:
            yield from [("", groups)] if groups else []
            return
        scenarios = split(groups, lambda group: group.scenario)
        for scenario, members in scenarios.items():
            lines = list(study.by_method(members).items())
            for start in range(0, len(lines), MOST_PANELS):
                shown = lines[start : start + MOST_PANELS]
                words = [scenario if len(scenarios) > 1 else ""]
                words += [f"from {shown[0][0].name}"] if start else []
                yield " ".join(words), [group for _, line in shown for group in line]


def _shared(study: Study, groups: list[Group]) -> str:
    """Name what a figure's groups have in common, since its panels and lines name the rest."""
    buffers = {f"buffer {g.buffer.label}" if g.buffer.known else "" for g in groups}
    values = [{study.method(g).name for g in groups}, {g.scenario for g in groups}, buffers]
    words = [study.title(groups[0]), *(each.pop() for each in values if len(each) == 1)]
    return ", ".join(filter(None, words))


OVERVIEW = Kind(
    "overview", "Head and probe", "", accuracy.overview, every, "buffer_size", "", final_only=True
)

KINDS = (
    Kind(
        "forgetting-parts",
        "The three parts of forgetting",
        "",
        forgetting.parts,
        every,
        "buffer_size",
        "Features and competition add up to deep forgetting, and all three parts to shallow "
        "forgetting. A part left of 0 is a gain. Only the feature part is damage to the features.",
        "forgetting_features",
        final_only=True,
    ),
    Kind(
        "accuracy-by-classes",
        "Accuracy against the classes seen",
        "",
        accuracy.accuracy_by_classes,
        Study.at_one_buffer,
        "buffer_size",
        "Each line shows a method's accuracy on all test samples of the classes seen so far. Its "
        "last point is Last, and the mean of its points is Avg.",
        "head_pooled_accuracy",
    ),
    Kind(
        "task-confusion",
        "Task confusion",
        "",
        forgetting.confusion,
        forgetting.with_confusion,
        "buffer_size",
        "Each row takes one task's test samples, and shows which tasks their predicted classes "
        "belong to. Values are means over seeds, after the last task. If the last column is darker "
        "for the head than for the probe, the head is biased towards the newest task. The probe's "
        "matrix shows which tasks the features themselves mix up.",
        "probe_accuracy",
        panel_each=True,
    ),
    Kind(
        "forgetting",
        "Forgetting against the buffer's size",
        "Figures 2 and 11",
        against_buffer.forgetting,
        along_buffer,
        "buffer_size",
        "The gap between the head's curve and the probe's is what the features still hold but the "
        "head has lost. Forgetting counts from the accuracy just after a task was learned, so a "
        "head that learns a task poorly has little to forget: read the final accuracies too. In "
        "CIL, the probe's curve includes competition from later classes, so it is above 0 even for "
        "features that never change.",
        final_only=True,
    ),
    Kind(
        "accuracy",
        "Final accuracy against the buffer's size",
        "Figure 10",
        against_buffer.accuracy,
        along_buffer,
        "buffer_size",
        "Test accuracy after the last task, as a mean over tasks. The probe shows what a linear "
        "head could reach on these features with all the training data.",
        final_only=True,
    ),
    Kind(
        "accuracy-over-tasks",
        "Accuracy over the tasks",
        "",
        accuracy.accuracy_over_tasks,
        Study.at_one_buffer,
        "buffer_size",
        "Each point is the mean test accuracy on the tasks so far. In CIL it falls as classes are "
        "added, even if nothing is forgotten.",
    ),
    Kind(
        "stability",
        "Accuracy within the tasks",
        "",
        over_training.stability,
        over_training.with_tracked_accuracy,
        "collapse_over_time --track_accuracy on",
        "Anytime accuracy is the mean height of the first curve. A dip in the second that is later "
        "regained is the stability gap. If an LDA that is fitted afresh dips too, the features "
        "have suffered, and otherwise only the head. The LDA, and the first steps of each task, "
        "need --track_accuracy on.",
    ),
    Kind(
        "accuracy-matrices",
        "Accuracy matrices",
        "",
        accuracy.accuracy_matrices,
        Study.at_one_buffer,
        "buffer_size",
        "Each column follows the accuracy on one task as later tasks are learned. That task's "
        "forgetting is the fall from the diagonal to the last row.",
        panel_each=True,
    ),
    Kind(
        "forgetting-by-depth",
        "Forgetting against depth",
        "",
        accuracy.depth,
        with_layers,
        "collapse_over_time --layers auto",
        "Each point is the forgetting of a probe on one layer's output, and the last point is that "
        "of the head itself. A steep step shows where in the network the loss happens.",
    ),
    Kind(
        "boundary",
        "Two classes of the first task",
        "Figure 1",
        one_seed.boundary,
        Study.at_one_buffer,
        "buffer_size",
        "The features of two classes from one seed, in the plane of their first two principal "
        "components. The solid boundary is fitted to the population (all training samples), and "
        "the dashed one to the observed samples (after the first task, those in the buffer). Where "
        "the two differ, a boundary that suits the buffer is wrong for the population.",
        "nc1_within",
        panel_each=True,
    ),
    Kind(
        "collapse",
        "Collapse during training",
        "Figures 3, 8 and 12 to 14",
        over_training.collapse,
        Study.at_one_buffer,
        "collapse_over_time",
        "NC1 is the variance within classes, NC2 compares the class means with a regular simplex "
        "by their cosines, NC3 is the distance between the head's weights and the class means, and "
        "NC4 is how often the head picks the nearest class mean. Under Neural Collapse, NC1, the "
        "spread of the cosines and NC3 fall towards 0 within each task, and NC4 rises to 1. The "
        "dotted line is the cosine of a simplex of K classes, −1/(K − 1). Random means have that "
        "cosine too, so judge NC2 by the spread, which needs at least three classes. With a "
        "bottleneck, the spread can't fall below its own dotted line, the Welch floor. Only the "
        "overall curve is drawn with its interval.",
        "nc1_within",
        panel_each=True,
    ),
    Kind(
        "collapse-by-method",
        "Collapse, compared across methods",
        "Figure 7",
        over_training.collapse_by_method,
        Study.at_one_buffer,
        "pretraining --backbone timm:resnet18.a1_in1k",
        "Each plot compares the methods' overall curves of one Neural Collapse metric. The paper "
        "expects a pretrained network to reach the same values sooner.",
        "nc1_within",
    ),
    Kind(
        "collapse-by-buffer",
        "Collapse and the buffer's size",
        "Figure 15",
        over_training.collapse_by_buffer,
        along_buffer,
        "buffer_size",
        "The paper expects a smaller buffer to give stronger collapse, that is, a lower NC1 at the "
        "same step.",
        "nc1_within",
        panel_each=True,
    ),
    Kind(
        "rank",
        "Rank of the observed means",
        "Figure 16",
        over_training.rank,
        Study.at_one_buffer,
        "collapse_over_time",
        "The observed means are the class means of the current task's data and the buffer. After n "
        "tasks of K classes each, the paper bounds their rank by nK − 1 in CIL, n(K − 1) in TIL "
        "and K − 1 in DIL. In TIL, centring each task on its own mean forces that bound, so the "
        "rank under global centring is drawn too.",
        "means_rank",
    ),
    Kind(
        "projection",
        "The active subspace, without replay",
        "Figures 4 and 17 to 19",
        over_training.projection,
        without_replay,
        "no_replay",
        "The active subspace is the span of the centred means of the classes in training. Each "
        "curve shows how much of one task's class means lies in it. If forgotten data is out of "
        "distribution, a task's curve falls back, once the task has ended, to where it was before "
        "the task began. With --track_population on, the curves also show what happens within each "
        "task.",
        "projection_norm",
        panel_each=True,
    ),
    Kind(
        "snr-decay",
        "Separability without replay",
        "Theorem 2",
        over_training.snr_decay,
        without_replay,
        "no_replay",
        "The first task's signal-to-noise ratio (SNR) is drawn as later tasks are learned. A "
        "higher SNR means that its classes are easier to separate. Theorem 2 is drawn at the "
        "measured β, the squared norm of the means. It holds only up to a constant factor, so "
        "compare the shapes of the curves.",
        "snr",
    ),
    Kind(
        "separability",
        "Separability of past classes",
        "Figures 5, 20 and 21",
        against_buffer.separability,
        along_buffer,
        "weight_decay",
        "The paper expects replay to raise the signal-to-noise ratio (SNR) of past classes, and to "
        "move their means into the active subspace, which is the span of the centred means of the "
        "classes in training. Theorem 3 is drawn at the measured β (squared norm of the means), δ "
        "(variance within classes) and π (mixture weight). It holds only up to a constant factor, "
        "so compare the shapes of the curves.",
        "snr",
        final_only=True,
    ),
    Kind(
        "gap",
        "The buffer against the population",
        "Figure 6",
        against_buffer.statistical_gap,
        along_buffer,
        "buffer_size",
        "The first three panels show how far the buffer's class statistics are from those of the "
        "population (all training samples). The last shows the accuracy that linear discriminant "
        "analysis (LDA) loses when the buffer's estimates replace the true statistics. The "
        "variants that are named only for their means use the identity as their covariance.",
        "mean_gap",
        panel_each=True,
        final_only=True,
    ),
    Kind(
        "gram",
        "Inner products of class means",
        "Figures 22 to 24",
        one_seed.gram,
        without_replay,
        "no_replay",
        "The inner products of the centred class means of all training samples, after the second "
        "task, for one seed. A simplex shows as an even red diagonal on an even pale blue "
        "background, and a forgotten task has no such pattern.",
        "nc1_within",
        panel_each=True,
    ),
    Kind(
        "norms",
        "Growth of the class means",
        "Figure 9",
        over_training.norm_growth,
        Study.at_one_buffer,
        "head_init",
        "The observed means come from the current task's data and the buffer, and the population "
        "means from all training samples. The paper expects their norms to grow with each task in "
        "CIL and TIL, but not in DIL or with norm-matched heads.",
        "mean_norm_observed",
    ),
)
