"""Everything that describes a run."""

from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from nc_extension.config.models import (
    CLASSIFIER_NAMES,
    OUR_MODELS,
    changed_options,
    check_ablation,
    check_classifier,
    check_trained_by_us,
    trains,
)
from nc_extension.config.options import Role, check_values, option, without_flag
from nc_extension.config.parts import (
    BufferSettings,
    MeasuringSettings,
    ScheduleSettings,
    SettingsPart,
    listed_names,
)
from nc_extension.errors import InputError

Scenario = Literal["cil", "til", "dil"]
Part = TypeVar("Part", bound=SettingsPart)
OUR_BACKBONES = ("resnet18", "small-cnn", "mlp", "none", "small-resnet")

DATA, METHOD, MEASURING, HARDWARE = Role.DATA, Role.METHOD, Role.MEASURING, Role.HARDWARE


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's CIFAR-100 run. `resolve` applies a preset over them.

    A run's identity leaves out settings that are at these defaults, so that adding a field
    renames no run folder. For the same reason, a default must never change. A new field goes
    last, since a program may give the others by position.
    """

    model: str = option(
        OUR_MODELS[0], f"{', '.join(OUR_MODELS)}, or under Mammoth one of its own models", METHOD
    )
    preset: str | None = option(None, "named settings; a given flag beats it", DATA, identity=False)

    # Data
    dataset: str = option(
        "cifar100", "cifar100, tiny-imagenet, cub200, fashion-mnist, digits or custom", DATA
    )
    data_root: str | None = option(
        None, "folder of datasets (default: $NC_DATA_ROOT, else ./data)", HARDWARE
    )
    data_path: str | None = option(
        None, "image folder, .npz of images, or features file", DATA, identity=False
    )
    image_size: int | None = option(
        None,
        "side of the network's input (default: the backbone's, else the data's)",
        METHOD,
        least=1,
        most=4096,
    )
    augment: bool = option(True, "random crop and flip", METHOD)
    holdout: float = option(
        0.0,
        "percent of the training data to set aside and score on, not the test set",
        DATA,
        least=0,
    )
    scenario: Scenario = option("cil", "class-, task- or domain-incremental", DATA)
    n_tasks: int = option(10, "number of tasks", DATA, least=1)
    n_classes: int | None = option(None, "use the first classes of the order", DATA, least=2)
    class_order: str | None = option(
        None,
        "class names or ids in their order, natural, or numpy:SEED (default: by --seed)",
        DATA,
    )

    # Replay
    buffer_size: int | None = option(None, "stored samples in all; 0 is plain SGD", METHOD, least=0)
    buffer_percent: float | None = option(
        None, "percent of each class stored (default 5)", METHOD, least=0
    )
    ablate: str = option("nothing", "a part of the method to leave out", METHOD)

    # Network
    backbone: str = option(
        "resnet18", "resnet18, small-resnet, small-cnn, mlp, none or timm:NAME", METHOD
    )
    weights: str = option("scratch", "pretrained (the default for timm), scratch or a file", METHOD)
    bottleneck_dim: int | None = option(
        None, "width of a linear layer before the head", METHOD, least=1, most=65_536
    )
    head_init: Literal["default", "norm_matched"] = option(
        "default", "how new head rows start", METHOD
    )

    # Optimisation
    n_epochs: int | None = option(
        None, "steps a task, in epochs of the first task", METHOD, least=1, most=10**6
    )
    n_iters: int | None = option(None, "steps a task", METHOD, least=1, most=10**8)
    batch_size: int = option(
        64, "for our methods the whole batch, replay included", METHOD, least=1, most=10**6
    )
    lr: float = option(0.1, "constant learning rate", METHOD, least=0, most=1e30)
    optimizer: Literal["sgd", "adam", "adamw", "muon"] = option(
        "sgd", "optimiser, fresh in each task", METHOD
    )
    optim_wd: float = option(1e-4, "weight decay", METHOD, least=0, most=1e30)
    seed: int = option(1000, "seeds the class order, weights, buffer and batches", METHOD, least=0)
    precision: Literal["fp32", "bf16", "auto"] = option(
        "fp32", "of our methods' training steps, or of a frozen backbone (there: auto)", METHOD
    )

    # Measurement
    measure: bool = option(True, "probes and collapse statistics", MEASURING)
    nc_every: int = option(
        100, "steps between collapse statistics; 0: task ends only", MEASURING, least=0
    )
    nc_samples: int | None = option(
        None, "cap per class for in-training statistics", MEASURING, least=2, most=10**9
    )
    track_population: bool = option(
        False, "also measure projection_norm during training", MEASURING
    )
    probe: Literal["paper", "converged", "authors"] = option(
        "paper", "the linear probe", MEASURING, scores=True
    )
    probe_classes: Literal["seen", "all"] = option(
        "seen", "classes the probe is fitted on", MEASURING, scores=True
    )
    save_features: Literal["none", "final", "all"] = option("none", "write features.npz", MEASURING)
    corrected_head: bool = option(
        False, "a third readout, from drift-corrected class statistics", MEASURING
    )
    readouts: str | None = option(None, "further readouts, such as knn,probe_all", MEASURING)
    layers: str | None = option(None, "modules to measure too, as NAME,NAME or auto", MEASURING)

    # These two describe a Mammoth model, so runs that differ in them are different methods.
    head_module: str | None = option(
        None, "a Mammoth model's head (default: found by running it)", METHOD
    )
    buffer_attr: str | None = option(
        None,
        "a Mammoth model's stored images, as NAME,NAME or empty (default: found by type)",
        METHOD,
    )

    # Where and how fast
    run_dir: str | None = option(None, "default: runs/<name>-<hash of settings>", HARDWARE)
    device: str | None = option(None, "cpu, cuda, cuda:N or mps (default: a GPU if any)", HARDWARE)
    threads: int | None = option(
        None, "CPU threads (default: up to 8)", HARDWARE, least=1, most=1024
    )
    compile: bool = option(False, "torch.compile our methods' step", HARDWARE)
    fast_kernels: Literal["auto", "on", "off"] = option(
        "auto", "channels-last and a fused optimiser; auto is on for a CPU only", HARDWARE
    )
    grad_checkpointing: Literal["auto", "on", "off"] = option(
        "auto", "recompute a timm transformer's activations; auto: if they need it", HARDWARE
    )
    checkpoint_every: float = option(
        60.0, "seconds between checkpoints within a task", HARDWARE, least=0
    )

    mammoth_flags: tuple[str, ...] = without_flag((), METHOD)
    """Flags of Mammoth's own that affect the results, such as `--alpha=0.3`. Sorted."""

    tags: dict[str, Any] | None = without_flag(None, METHOD)
    """A user's own hyperparameters."""

    method_settings: dict[str, Any] | None = without_flag(None, METHOD)
    """The method's own settings that are not at their defaults. Its file declares their flags."""

    classifier: str | None = option(
        None, f"{', '.join(CLASSIFIER_NAMES)}: what our methods predict by (default: their own)"
    )
    first_task_classes: int | None = option(
        None, "classes in the first task; the other tasks share the rest", DATA, least=1
    )
    resize_to: int | None = option(
        None, "resize to this side, then crop the input from the centre", METHOD, least=1, most=4096
    )
    interpolation: Literal["bilinear", "bicubic"] = option("bilinear", "of resizing", METHOD)
    normalize: bool = option(True, "off leaves the pixels in 0..1", METHOD)
    wandb_project: str | None = option(
        None, "also log every value to this Weights & Biases project", HARDWARE
    )
    freeze_after: int | None = option(
        None, "our methods train the features on this many tasks, then only the head", least=0
    )

    def __post_init__(self) -> None:
        if self.readouts:  # in any order, they are one run
            object.__setattr__(self, "readouts", ",".join(sorted(set(listed_names(self.readouts)))))
        changed = self.method_settings and changed_options(self.model, self.method_settings)
        object.__setattr__(self, "method_settings", changed or None)
        check_values(self)
        self._check_combinations()
        self._check_freezing()

    def _check_freezing(self) -> None:
        if self.freeze_after is None:
            return
        check_trained_by_us(self.model, "--freeze_after")
        if self.freeze_after > self.n_tasks:
            raise InputError(
                f"--freeze_after {self.freeze_after} is more than the run's {self.n_tasks} tasks; "
                "lower it"
            )

    def _check_combinations(self) -> None:
        if self.buffer_size is not None and self.buffer_percent is not None:
            raise InputError("give --buffer_size or --buffer_percent, not both")
        if self.n_epochs is not None and self.n_iters is not None:
            raise InputError("give --n_epochs or --n_iters, not both")
        if (self.buffer_percent or 0) > 100:
            raise InputError(
                f"--buffer_percent {self.buffer_percent:g} is larger than the data; give 0 to 100"
            )
        if self.ablate != "nothing":
            check_ablation(self.model, self.ablate)
        has_recipe_2 = (self.method_settings or {}).get("recipe") == 2
        if (self.model, self.ablate) == ("er_keep", "masking") and not has_recipe_2:
            raise InputError("--ablate masking leaves out a part of --recipe 2; give that too")
        if self.classifier is not None:
            check_classifier(self.model, self.classifier)
        if self.precision == "auto" and trains(self.model):
            raise InputError("--precision auto is for a frozen backbone; give fp32 or bf16")
        if self.holdout >= 100:
            raise InputError("--holdout leaves no training data; give a percentage below 100")
        if self.seed >= 2**32:
            raise InputError(f"--seed {self.seed} is too large; give one below 2**32")
        if self.dataset == "custom" and self.data_path is None:
            raise InputError("--dataset custom needs --data_path, an image folder or a file")
        if self.dataset != "custom" and self.data_path is not None:
            raise InputError("--data_path goes with --dataset custom; other data is in --data_root")
        needs_monitor = self.corrected_head or self.track_population or self.save_features != "none"
        if (self.readouts or self.layers) and not self.measure:
            raise InputError("--readouts and --layers need --measure on")
        if needs_monitor and not self.measure:
            raise InputError(
                "--corrected_head, --track_population and --save_features need --measure on"
            )

    def part(self, kind: type[Part]) -> Part:
        """Pick the settings that one part of the package needs."""
        return kind.of(vars(self))

    @property
    def replays(self) -> bool:
        return self.part(BufferSettings).replays

    @property
    def is_ours(self) -> bool:
        """Whether the model is one of our own methods, and not one of Mammoth's or a user's."""
        return self.model in OUR_MODELS

    @property
    def further_readouts(self) -> tuple[str, ...]:
        return self.part(MeasuringSettings).further_readouts

    @property
    def layer_names(self) -> tuple[str, ...]:
        return self.part(MeasuringSettings).layer_names

    def steps_per_task(self, first_task_size: int) -> int:
        return self.part(ScheduleSettings).steps_per_task(first_task_size)


def settings_with(**about: Any) -> tuple[str, ...]:
    """Name the settings that are declared in this way.

    >>> settings_with(role=Role.MEASURING, scores=True)
    ('probe', 'probe_classes')
    """
    return tuple(item.name for item in fields(Settings) if about.items() <= item.metadata.items())
