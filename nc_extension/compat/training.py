"""The released learners and trainer, on top of `methods/`."""

from pathlib import Path

from torch import Tensor

from nc_extension.classifiers import kept_head
from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.compat.statistics import ShapedMemory, shaped
from nc_extension.config import Settings
from nc_extension.config.models import method_options
from nc_extension.config.parts import TrainingSettings
from nc_extension.data.preprocess import Preprocess
from nc_extension.hosts.folder import LocatedFolder
from nc_extension.hosts.setup import Setup
from nc_extension.inputs.stream import Stream
from nc_extension.measure.samples import Cells
from nc_extension.methods import trainer
from nc_extension.methods.er_keep import ErKeep, KeepOptions
from nc_extension.methods.er_nc import ErNc
from nc_extension.methods.progress import TaskProgress
from nc_extension.nets.network import Network
from nc_extension.readouts.base import Inputs

REPLAY_POWER, RECOVERY_WEIGHT = KeepOptions.replay_power, KeepOptions.recovery_weight


class KeptHeadAdapter(kept_head.KeptHead):
    """`KeptHead` with the released names of its methods."""

    def correct(self, head: CorrectedHead, memory: ShapedMemory) -> None:
        self.adopt(head, memory.statistics)

    def recall(self, cells: Cells, task: int) -> ShapedMemory:
        return shaped(self.statistics_before(task, cells))


def install_head(net: Network, settings: Settings) -> KeptHeadAdapter:
    head = KeptHeadAdapter(net.classifier, settings.n_tasks if settings.scenario == "dil" else 1)
    net.classifier = head
    return head


class Learner(ErNc):
    """The released form of `er_nc`, which counts its own steps."""

    def __init__(
        self, net: Network, preprocess: Preprocess, stream: Stream, settings: Settings
    ) -> None:
        own = settings.method_settings if settings.model == self.NAME else None
        options = method_options(self.NAME, own)
        super().__init__(net, preprocess, stream, settings.part(TrainingSettings), options)
        self.progress = TaskProgress(self)
        self.counts_its_steps = True
        """A trainer sets this to False, and then counts the steps and saves the count itself."""

    @property
    def losses(self) -> Tensor:
        return self.progress.losses

    @property
    def steps_done(self) -> int:
        return self.progress.steps_done

    def begin_task(self, task: int) -> None:
        self.progress.begin(task)
        super().begin_task(task)

    def step(self, index: int | None = None) -> Tensor:
        loss = super().step(self.steps_done)
        return self.progress.add(loss) if self.counts_its_steps else loss

    def state(self) -> dict[str, Tensor]:
        return super().state() | (self.progress.state() if self.counts_its_steps else {})

    def restore(self, state: dict[str, Tensor]) -> None:
        super().restore(state)
        if self.counts_its_steps:
            self.progress.restore(state)


class Keeper(Learner, ErKeep):
    """The released form of `er_keep`, which counts its own steps."""

    @property
    def projection(self) -> Tensor:
        return self.recovery.projection

    def end_task(self, task: int, inputs: Inputs | None = None) -> CorrectedHead | None:
        """Finish the task. `inputs` is ignored, since the method reads the same features itself."""
        return ErKeep.end_task(self, task)


LEARNERS = {"er_nc": Learner, "er_keep": Keeper}


class SetupTrainer(trainer.Trainer):
    """A trainer that is built from a `Setup`."""

    def __init__(self, setup: Setup, net: Network, mammoth: Path | None = None) -> None:
        settings = setup.settings
        self.setup = setup
        self.learner = LEARNERS[settings.model](net, setup.preprocess, setup.stream, settings)
        self.learner.counts_its_steps = False
        origin = setup.origin(self.learner.steps_per_task, mammoth)
        super().__init__(self.learner, LocatedFolder(settings), origin, settings.checkpoint_every)
        self.learner.progress = self.progress
