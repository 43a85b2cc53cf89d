"""backbone.safetensors: a frozen backbone's weights, which a run saves once."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nc_extension.store.checkpoint import NET, Checkpoint

FILE = "backbone.safetensors"


@dataclass(frozen=True)
class SavedBackbone:
    weights: dict[str, Tensor]
    """Those of the network that its checkpoints leave out."""
    precision: str
    """The one in which the run's features were computed."""

    def save(self, run_dir: Path) -> None:
        Checkpoint({NET: self.weights}, {"precision": self.precision}).save(run_dir / FILE)

    @classmethod
    def find(cls, run_dir: Path) -> "SavedBackbone | None":
        if not (run_dir / FILE).exists():
            return None
        saved = Checkpoint.load(run_dir / FILE)
        return cls(saved.parts[NET], saved.notes["precision"])
