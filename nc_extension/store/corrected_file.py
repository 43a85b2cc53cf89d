"""corrected_head.safetensors."""

from pathlib import Path

from torch import Tensor

from nc_extension.classifiers.corrected_head import CorrectedHead
from nc_extension.errors import InputError
from nc_extension.store.checkpoint import Checkpoint

FILE = "corrected_head.safetensors"


def save_corrected_head(head: CorrectedHead, run_dir: Path) -> None:
    tensors = {name: value for name, value in vars(head).items() if isinstance(value, Tensor)}
    Checkpoint({"head": tensors}, {"multi_head": head.multi_head}).save(run_dir / FILE)


def load_corrected_head(run_dir: str | Path) -> CorrectedHead:
    """A run's corrected head, which predicts from (n, d) features of any backbone.

    >>> load_corrected_head(example_run).weight.shape  # classes × d
    torch.Size([4, 128])
    """
    path = Path(run_dir, FILE).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is missing; train with --corrected_head on")
    saved = Checkpoint.load(path)
    return CorrectedHead(**saved.parts["head"], multi_head=saved.notes["multi_head"])
