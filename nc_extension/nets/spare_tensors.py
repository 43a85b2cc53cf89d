"""Tells which of a weights file's spare tensors took part in computing its features.

A head or a record of training can be left out. Anything that is not recognised as one can't.
"""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

_RECORDS = re.compile(
    r"(^|\.)(attn_mask|mask_token|relative_coords_table|inv_freq|total_ops|total_params)$"
    r"|^(decoder|text|token_embedding)"
)
"""Tables that follow from the architecture, profilers' counts, and aids to pretraining."""
_ADDITIONS = re.compile("lora|adapt|prompt|prefix|token|embed|fc_norm|norm_pre")
"""Words for what is added to a backbone, or changes its output."""
_BESIDE = re.compile(
    "head|classif|cls|clf|fc|linear|logit|proj|pred|proto|^out|aux|bottleneck"
    "|loss|criterion|metric|acc|queue|cent(er|re)|mean|std"
    "|optim|sched|scaler|rng|teacher|momentum|(^|_)ema"
)
"""Words for a head, for the state of a loss or of training, and for a copy of the network."""


def inside_backbone(
    body: nn.Module, spare: Iterable[str], state: Mapping[str, Tensor]
) -> list[str]:
    """Return those of the `spare` keys of a file's `state` without which the features change."""
    weights = dict(body.named_parameters())
    parts = {name.split(".")[0] for name in weights} - {"head", "classifier"}
    rebuilt = dict(body.named_buffers())
    width = len([*weights.values()][-1]) if weights else None

    def is_inside(key: str) -> bool:
        first, tensor = key.split(".")[0], state.get(key)
        is_index = tensor is not None and not tensor.is_floating_point()
        if is_index or key in rebuilt or _RECORDS.search(key):
            return False
        if first in parts or _ADDITIONS.search(first.lower()):
            return True
        is_number = tensor is not None and tensor.ndim == 0 and key == first
        linear = state.get(f"{first}.weight")
        reads_features = linear is not None and linear.shape[1:] == (width,)
        return not (is_number or reads_features or _BESIDE.search(first.lower()))

    return [key for key in spare if is_inside(key)]
