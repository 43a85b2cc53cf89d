"""Reads the seed, the hyperparameters and the evaluation weights of a Transformers `Trainer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import TrainingArguments

from nc_extension.integrations.stages import optimizer_values
from nc_extension.integrations.toolbox_run import plain_values

SEEDS = 2**32
"""A seed that a user sets is below this, and the one that torch starts with is not."""
SCRIPT_SEED_FACTOR = 100_000
"""If a script and its Trainer have different seeds, the script's takes the higher digits."""
_WRAPPERS = ("accelerate", "deepspeed")
_OF_TRAINING = (
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "optim"),
    *("optim_args", "optim_target_modules", "gradient_accumulation_steps", "max_grad_norm"),
    *("label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16", "dataloader_drop_last"),
    *("group_by_length", "train_sampling_strategy", "load_best_model_at_end"),
    "metric_for_best_model",
)
"""The arguments that affect training, beside its length, the batch size and the optimiser's own."""


class ScriptSeed:
    """The seed that a script has set, which decides the first weights and often the data.

    It must be read before a `Trainer` is made, since that sets its own seed, by default 42.
    """

    _of_last_trainer: ClassVar[int | None] = None

    def __init__(self) -> None:
        seed = torch.initial_seed()
        self._seed = None if seed >= SEEDS or seed == ScriptSeed._of_last_trainer else seed
        self.precedes_trainer = False

    def together_with(self, trainers: int) -> int | None:
        """Return one number that changes with either seed, or None if neither was chosen."""
        ScriptSeed._of_last_trainer = trainers
        is_default = trainers == TrainingArguments.seed
        if self._seed is None or (self._seed == trainers and not self.precedes_trainer):
            return None if is_default else trainers
        if is_default or self._seed == trainers:
            return self._seed
        return (SCRIPT_SEED_FACTOR * self._seed + trainers) % SEEDS


def hyperparameters_of(args: Any, model: nn.Module, optimizer: Any) -> dict[str, Any]:
    """Return what sets a `Trainer`'s method apart. Most arguments count only if changed."""
    given, usual = args.to_dict(), {item.name: item.default for item in fields(TrainingArguments)}
    length = "max_steps" if args.max_steps > 0 else "num_train_epochs"
    values = {length: given[length], "batch_size": args.train_batch_size * args.world_size}
    for name in (name for name in _OF_TRAINING if name in given):
        if (given[name] or None) != (usual[name] or None):
            values[name] = str(given[name]) if isinstance(given[name], dict) else given[name]
    for name in sorted(given.keys() - usual.keys()):  # those of a subclass
        if isinstance(given[name], int | float) and "seed" not in name:
            values[name] = given[name]
    values["trained_parameters"] = sum(p.numel() for p in model.parameters() if p.requires_grad)
    source = getattr(model, "name_or_path", "")
    if source and not Path(source).exists():  # a local folder is often named after the seed
        values["pretrained"] = source
    return plain_values(values, leave_out=()) | optimizer_values(_innermost(optimizer))


@contextmanager
def evaluation_weights(optimizer: Any) -> Iterator[None]:
    """Give the model the weights that its `Trainer` evaluates, and then restore it exactly.

    A schedule-free optimiser trains at one point and evaluates at another. Its own way back is
    not exact, so the weights are copied.
    """
    optimizer = _innermost(optimizer)
    if not callable(getattr(optimizer, "eval", None)):
        yield
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    kept = [weight.detach().to("cpu", copy=True) for weight in weights]
    optimizer.eval()
    has_moved = not all(torch.equal(a.cpu(), b) for a, b in zip(weights, kept, strict=True))
    try:
        yield
    finally:
        if has_moved:
            optimizer.train()
            for weight, value in zip(weights, kept, strict=True):
                weight.data.copy_(value)


def _innermost(optimizer: Any) -> Any:
    """Remove the wrappers of Accelerate and DeepSpeed."""
    while type(optimizer).__module__.startswith(_WRAPPERS) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
