"""backbone.safetensors: a frozen backbone's weights, which a run saves once."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nc_extension.store.checkpoint import NET, Checkpoint

FILE = "backbone.safetensors"


@dataclass(frozen=True)
class SavedBackbone:
    """A frozen backbone's weights and precision."""

    weights: dict[str, Tensor]
    """The weights of the network that its checkpoints leave out."""
    precision: str
    """The precision in which the run's features were computed."""

    def save(self, run_dir: Path) -> None:
        Checkpoint({NET: self.weights}, {"precision": self.precision}).save(run_dir / FILE)

    @classmethod
    def find(cls, run_dir: Path) -> "SavedBackbone | None":
        """Load the backbone of a run folder, or return None if it has none."""
        if not (run_dir / FILE).exists():
            return None
        saved = Checkpoint.load(run_dir / FILE)
        return cls(saved.parts[NET], saved.notes["precision"])
