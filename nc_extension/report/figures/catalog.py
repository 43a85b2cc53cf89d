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
from nc_extension.report.runs.facts import slug
from nc_extension.report.runs.groups import Group, split
from nc_extension.report.runs.study import Study

Choice = Callable[[Study, list[Group]], list[Group]]

MOST_PANELS = 6
"""Of groups that each take a row or a panel. More go on to a further figure."""


def every(study: Study, groups: list[Group]) -> list[Group]:
    return groups


def along_buffer(study: Study, groups: list[Group]) -> list[Group]:
    """Methods with several buffers, and beside them other models that have only one."""
    groups = [group for group in groups if group.buffer.known]
    lines = split(groups, lambda group: (group.scenario, study.method(group))).values()
    swept = [group for line in lines if len(line) > 1 for group in line]
    models = {group["model"] for group in swept}
    return [g for g in groups if g in swept or (swept and g["model"] not in models)]


def with_layers(study: Study, groups: list[Group]) -> list[Group]:
    return [group for group in groups if accuracy.layers_of(group)]


def without_replay(study: Study, groups: list[Group]) -> list[Group]:
    return [group for group in groups if group.buffer.percent == 0]


_WANTS: dict[Choice, str] = {
    along_buffer: "several buffers",
    without_replay: "a run without replay",
    forgetting.with_confusion: "a CIL run that recorded it",
}


@dataclass(frozen=True)
class Drawing:
    name: str
    """Its file's, without the suffix."""
    title: str
    groups: list[Group]
    figure: Figure


@dataclass(frozen=True)
class Plan:
    """A figure that is still to be drawn."""

    kind: "Kind"
    name: str
    title: str
    groups: list[Group]

    def draw(self, study: Study) -> Figure | None:
        """Return None if the groups turn out to have nothing to show."""
        if figure := self.kind.draw(study, self.groups):
            finish(figure, self.title)
        return figure


@dataclass(frozen=True)
class Kind:
    name: str
    title: str
    in_paper: str
    draw: Callable[[Study, list[Group]], Figure | None]
    choose: Choice
    sweep: str
    """The script in sweeps/ whose runs allow it, then any flags that it needs."""
    reading: str
    needs: str = "head_accuracy"
    """A metric without which a group has nothing to show."""
    panel_each: bool = False
    """Methods can't share its plots, so several of them get a figure for each scenario."""
    final_only: bool = False
    """It shows only final values, so the summaries of runs are enough to draw it."""

    @property
    def wants(self) -> str:
        """What a method that it doesn't draw is without."""
        return _WANTS.get(self.choose, "these measurements")

    def drawings(self, study: Study) -> Iterator[Drawing]:
        for plan in self.plans(study):
            if figure := plan.draw(study):
                yield Drawing(plan.name, plan.title, plan.groups, figure)

    def plans(self, study: Study) -> Iterator[Plan]:
        for benchmark, groups in study.benchmarks.items():
            drawable = [group for group in groups if group.is_whole or self.final_only]
            chosen = self.choose(study, [group for group in drawable if group.has(self.needs)])
            for words, part in self._parts(study, chosen):
                which = [benchmark, words] if len(study.benchmarks) > 1 else [words]
                title = f"{self.title}: {_shared(study, part)}"
                yield Plan(self, slug(" ".join([self.name, *which])), title, part)

    def _parts(self, study: Study, groups: list[Group]) -> Iterator[tuple[str, list[Group]]]:
        """The groups of each figure, with the words that tell it from the others."""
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
    """What a figure's groups have in common, since its panels and lines name only the rest."""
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
        "Each method's accuracy on all test samples of the classes so far. A line's last point is "
        "Last, and the mean of its points is Avg.",
        "head_pooled_accuracy",
    ),
    Kind(
        "task-confusion",
        "Task confusion",
        "",
        forgetting.confusion,
        forgetting.with_confusion,
        "buffer_size",
        "A row shows which task's classes a task's test samples are given after the last task, as "
        "a mean over seeds. A last column that is darker for the head than for the probe is a bias "
        "towards the newest task. The probe shows which tasks the features themselves mix up.",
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
        "The distance between the head's curve and the probe's is what the features still hold and "
        "the head has lost. Each counts from its own first score, so a head that learns a task "
        "poorly has little to forget: read the final accuracies too. The probe's curve includes "
        "competition from later classes, so it is above 0 even for features that never change.",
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
        "The mean test accuracy on the tasks so far. In CIL it falls as classes are added, even if "
        "nothing is forgotten.",
    ),
    Kind(
        "accuracy-matrices",
        "Accuracy matrices",
        "",
        accuracy.accuracy_matrices,
        Study.at_one_buffer,
        "buffer_size",
        "A column follows one task. Forgetting is its fall from the diagonal to the last row.",
        panel_each=True,
    ),
    Kind(
        "forgetting-by-depth",
        "Forgetting against depth",
        "",
        accuracy.depth,
        with_layers,
        "collapse_over_time --layers auto",
        "What a probe on each layer's output has forgotten, and last the head itself. A steep step "
        "shows where the loss happens.",
    ),
    Kind(
        "boundary",
        "Two classes of the first task",
        "Figure 1",
        one_seed.boundary,
        Study.at_one_buffer,
        "buffer_size",
        "One seed, in the plane of two principal components. Where the dashed line leaves the "
        "solid one, a boundary that suits the buffer is wrong for the population.",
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
        "Under Neural Collapse NC1, the spread of the cosines and NC3 fall towards 0 within each "
        "task, and NC4 rises to 1. The dotted line is a simplex's cosine, −1/(K − 1). Random means "
        "have that cosine too, so judge NC2 by the spread, which a single pair of classes lacks. "
        "Behind a bottleneck, the spread can't fall below its own dotted line, the Welch floor. "
        "Only the overall curve has its band.",
        "nc1_within",
        panel_each=True,
    ),
    Kind(
        "collapse-by-method",
        "Collapse, method against method",
        "Figure 7",
        over_training.collapse_by_method,
        Study.at_one_buffer,
        "pretraining --backbone timm:resnet18.a1_in1k",
        "The overall curves on one plot. The paper expects a pretrained network to reach the same "
        "values sooner.",
        "nc1_within",
    ),
    Kind(
        "collapse-by-buffer",
        "Collapse and the buffer's size",
        "Figure 15",
        over_training.collapse_by_buffer,
        along_buffer,
        "buffer_size",
        "The paper expects smaller buffers to collapse further: lower NC1 at the same step.",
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
        "The bound is nK − 1 in CIL, n(K − 1) in TIL and K − 1 in DIL. Centring each task alone "
        "forces TIL's bound, so its rank under global centring is drawn too.",
        "means_rank",
    ),
    Kind(
        "projection",
        "The active subspace, without replay",
        "Figures 4 and 17 to 19",
        over_training.projection,
        without_replay,
        "no_replay",
        "If forgotten data is out of distribution, a task's curve falls back after its own turn to "
        "where it was before. With --track_population on, the curves show each task's course too.",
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
        "The first task's SNR as later tasks are learned. The theorem is drawn at the measured β "
        "and holds up to a constant, so compare the shapes.",
        "snr",
    ),
    Kind(
        "separability",
        "Separability of past classes",
        "Figures 5, 20 and 21",
        against_buffer.separability,
        along_buffer,
        "weight_decay",
        "Replay should raise the SNR and move the means into the active subspace. Theorem 3 is "
        "drawn at the measured β, δ and π and holds up to a constant, so compare the shapes.",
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
        "How far the buffer's statistics are from the population's, and the accuracy lost as LDA "
        "swaps the true ones for them. Those named for their means have identity covariance.",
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
        "Population means after the second task, of one seed. A simplex has an even red diagonal "
        "on an even pale blue ground, and a forgotten task has no such pattern.",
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
        "The paper expects growth with each task in CIL and TIL, and none in DIL or with "
        "norm-matched heads.",
        "mean_norm_observed",
    ),
)
