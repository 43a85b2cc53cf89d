"""Everything that describes a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.config.models import (
    OUR_MODELS,
    changed_options,
    check_ablation,
    check_classifier,
    check_trained_by_us,
    method_class,
    method_fields,
    method_options,
    trains,
)
from nc_extension.config.options import Role, check_values, option, without_flag
from nc_extension.errors import InputError

Scenario = Literal["cil", "til", "dil"]
OUR_BACKBONES = ("resnet18", "small-cnn", "mlp", "none", "small-resnet", "scattering")
MAX_SAMPLES_PER_TASK = 5 * 10**8
"""Steps times the batch size. A task's batches are planned at once, at about 40 bytes a sample."""

DATA, METHOD, MEASURING, HARDWARE = Role.DATA, Role.METHOD, Role.MEASURING, Role.HARDWARE


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All the settings of a run. Each one that has a help text is also a command-line flag.

    The defaults train the paper's CIFAR-100 run, and `resolve` applies a preset over them.
    """

    model: str = option(
        OUR_MODELS[0],
        f"The method to train: {', '.join(OUR_MODELS)}. Under Mammoth it may also be one of "
        "Mammoth's own models, such as er, der, fdr or icarl.",
        METHOD,
    )
    preset: str | None = option(
        None,
        "A named group of settings. A flag that you give overrides the preset's value. With only "
        "--dataset, the preset of that name applies, and with neither, `cifar100`.",
        DATA,
        identity=False,
    )

    # Data
    dataset: str = option(
        "cifar100",
        "The dataset: `cifar100`, `tiny-imagenet`, `cub200`, `fashion-mnist`, `digits`, or "
        "`custom` for your own. Under Mammoth these are named `nc-cifar100` and so on.",
        DATA,
    )
    data_root: str | None = option(
        None,
        "The folder that holds the datasets. The default is $NC_DATA_ROOT, or else `./data`.",
        HARDWARE,
    )
    data_path: str | None = option(
        None,
        "Your own data: an image folder, an .npz of images, or a features file. It implies "
        "`--dataset custom`.",
        DATA,
        identity=False,
    )
    image_size: int | None = option(
        None,
        "The side of the network's input, in pixels. The default is a timm backbone's own size, "
        "or else the data's.",
        METHOD,
        least=1,
        most=4096,
    )
    augment: bool = option(True, "Whether to crop and flip the training images at random.", METHOD)
    color_jitter: float = option(
        0.0,
        "Scale the brightness and the contrast of each training image by random factors within "
        "this distance of 1.",
        least=0,
        most=1,
        ours=True,
    )
    rotation_share: float = option(
        0.0,
        "The share of training images that are turned by one, two or three quarters. Each turn of "
        "a class is learned as an extra class, which is never predicted.",
        least=0,
        most=0.75,
        ours=True,
    )
    mirror: bool = option(
        False,
        "Whether to predict by the mean scores of an image and its mirror image. The classifier "
        "then learns from both too.",
        ours=True,
    )
    holdout: float = option(
        0.0,
        "The percentage of each training class to set aside and score on, in place of the test "
        "set. Use it for tuning.",
        DATA,
        least=0,
    )
    scenario: Scenario = option(
        "cil",
        "Class-incremental (cil), task-incremental (til) or domain-incremental (dil) learning.",
        DATA,
    )
    n_tasks: int = option(10, "The number of tasks.", DATA, least=1)
    n_classes: int | None = option(
        None, "Use only this many classes, from the start of the class order.", DATA, least=2
    )
    class_order: str | None = option(
        None,
        "The order in which the classes are learned: a list of names or ids, `natural`, or "
        "`numpy:SEED` as in `numpy:1993`. By default --seed shuffles them. The ids of your own "
        "classes are their positions among the sorted names.",
        DATA,
    )

    # Replay
    buffer_size: int | None = option(
        None,
        "The number of samples that the replay buffer stores in all. 0 means no replay. Give this "
        "or --buffer_percent.",
        METHOD,
        least=0,
    )
    buffer_percent: float | None = option(
        None,
        "The percentage of each class that the replay buffer stores. 0 means no replay. The "
        "default is 5, and 0 for `--model frozen`.",
        METHOD,
        least=0,
    )
    ablate: str = option(
        "nothing",
        "A part of the method to leave out. er_keep's parts are `less_replay`, `recovery`, "
        "`shapes` and, in recipe 2, `masking`.",
        METHOD,
    )

    # Network
    backbone: str = option(
        "resnet18",
        "The network that computes the features: `resnet18`, `small-resnet`, `small-cnn`, `mlp`, "
        "`scattering`, `timm:NAME` for any model of timm, or `none`, which is the default for a "
        "features file.",
        METHOD,
    )
    weights: str = option(
        "scratch",
        "The backbone's initial weights: `scratch`, `pretrained`, or the path of a weights file. "
        "A timm backbone is pretrained by default.",
        METHOD,
    )
    bottleneck_dim: int | None = option(
        None,
        "Add a linear layer of this width before the head, and measure its output as the features.",
        METHOD,
        least=1,
        most=65_536,
    )
    freeze_batch_norm: bool = option(
        False,
        "Whether BatchNorm trains as it predicts, by the statistics that the backbone came with. "
        "Its scales and shifts are still trained.",
        ours=True,
    )
    head_init: Literal["default", "norm_matched"] = option(
        "default",
        "How the head's rows for new classes are initialised. norm_matched scales them to the "
        "mean norm of the earlier rows.",
        METHOD,
    )

    # Optimisation
    n_epochs: int | None = option(
        None,
        "The length of every task, in epochs of the first task. Give this or --n_iters. With "
        "neither, and none in the preset, it is one epoch.",
        METHOD,
        least=1,
        most=10**6,
    )
    n_iters: int | None = option(
        None,
        "The length of every task, in steps. Give this or --n_epochs.",
        METHOD,
        least=1,
        most=10**8,
    )
    batch_size: int = option(
        64,
        "The batch size. For er_nc and er_keep it includes the replayed samples, and for "
        "Mammoth's own models it counts the new samples only.",
        METHOD,
        least=1,
        most=10**6,
    )
    lr: float = option(0.1, "The learning rate as a task begins.", METHOD, least=0, most=1e30)
    head_rate: float = option(
        1.0,
        "The head's learning rate, as a multiple of what it would be. In a short task, a slow new "
        "head makes pretrained features bend to its random weights.",
        least=0,
        most=10**6,
        ours=True,
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = option(
        "constant",
        "Whether the learning rate stays constant, or falls to 0 within each task.",
        ours=True,
    )
    label_smoothing: float = option(
        0.0,
        "The share of each target that is spread evenly over the classes that compete.",
        least=0,
        most=1,
        ours=True,
    )
    optimizer: Literal["sgd", "adam", "adamw", "muon"] = option(
        "sgd",
        "The optimiser, which starts afresh in each task. `muon` is for er_nc and er_keep, whose "
        "recipe 2 uses it by default. Its default --lr is 0.03, or 0.003 for pretrained weights.",
        METHOD,
    )
    optim_wd: float = option(1e-4, "The weight decay.", METHOD, least=0, most=1e30)
    seed: int = option(
        1000,
        "The seed of the class order, the initial weights, the buffer and the batches.",
        METHOD,
        least=0,
    )
    precision: Literal["fp32", "bf16", "auto"] = option(
        "fp32",
        "The precision of er_nc's and er_keep's training steps. They are always measured in "
        "float32. For `--model frozen` it is the precision of the features, and defaults to "
        "`auto`, which takes `bf16` where that is fast and accurate.",
        METHOD,
    )

    # Measurement
    measure: bool = option(
        True,
        "Whether to fit the probes and compute the Neural Collapse statistics. For one of "
        "Mammoth's own models on one of Mammoth's own datasets, it is off unless you ask.",
        MEASURING,
    )
    nc_every: int = option(
        100,
        "The number of steps between Neural Collapse statistics during training. With 0 they are "
        "computed only at the end of each task.",
        MEASURING,
        least=0,
    )
    nc_samples: int | None = option(
        None,
        "Use at most this many samples per class, drawn by the seed, for the statistics during "
        "training and the accuracy between steps. It leaves the other values as they are.",
        MEASURING,
        least=2,
        most=10**9,
    )
    track_population: bool = option(
        False,
        "Whether to log projection_norm and nc5_cos during training too. They need a pass over "
        "the whole training set.",
        MEASURING,
    )
    track_accuracy: bool = option(
        False,
        "Whether to measure the stability gap, and its part in the features. The test data is "
        "then also scored after steps 1, 2, 4, 8, … of each task, by the head and by a fresh LDA.",
        MEASURING,
    )
    probe: Literal["paper", "converged", "authors"] = option(
        "converged",
        "The linear probe. `converged` is solved to its minimum, and does not depend on the "
        "features' scale. `paper` follows the paper's text, and `authors` its authors' code.",
        MEASURING,
        scores=True,
        unnamed="paper",
    )
    probe_classes: Literal["seen", "all"] = option(
        "seen",
        "Whether the probe is fitted to the classes seen so far, or to all classes from the start.",
        MEASURING,
        scores=True,
    )
    save_features: Literal["none", "final", "all"] = option(
        "none",
        "Save the features in the run folder, after the final task or after all tasks.",
        MEASURING,
    )
    corrected_head: bool = option(
        False,
        "Whether to score the corrected head too. It is a classifier that is refitted to class "
        "statistics which are corrected for feature drift, and it never changes the training. "
        "It is the same model as `--classifier corrected`.",
        MEASURING,
    )
    readouts: str | None = option(
        None,
        "Further classifiers to score on the features, separated by commas: any of `knn`, "
        "`probe_all`, `probe_authors` and the choices of --classifier.",
        MEASURING,
    )
    layers: str | None = option(
        None,
        "Also measure these modules of the backbone, given as `NAME,NAME`. `auto` takes its main "
        "blocks.",
        MEASURING,
    )

    # These two describe a Mammoth model, so runs that differ in them are different methods.
    head_module: str | None = option(
        None,
        "The name of a Mammoth model's head. Give it only if the head is not found automatically.",
        METHOD,
    )
    buffer_attr: str | None = option(
        None,
        "The attributes in which a Mammoth model stores images, as `NAME,NAME`, or `empty` if it "
        "stores none. Give it only if the buffer is not found automatically.",
        METHOD,
    )

    # Where and how fast
    run_dir: str | None = option(
        None,
        "The folder for this run's results. The default is `runs/NAME-HASH` in the current "
        "folder, where the hash stands for the settings.",
        HARDWARE,
    )
    device: str | None = option(
        None,
        "The device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is the first GPU, or else "
        "Apple's mps, or else the CPU.",
        HARDWARE,
    )
    threads: int | None = option(
        None,
        "The number of CPU threads. The default is $OMP_NUM_THREADS, or else the CPUs that SLURM "
        "gave the task, or else the number of cores, up to 8.",
        HARDWARE,
        least=1,
        most=1024,
    )
    compile: bool = option(
        False,
        "Whether to compile the training step of er_nc and er_keep with torch.compile.",
        HARDWARE,
    )
    fast_kernels: Literal["auto", "on", "off"] = option(
        "auto",
        "Whether to use the channels-last layout and a fused optimiser. `auto` uses them on a "
        "CPU, and not on a GPU.",
        HARDWARE,
    )
    grad_checkpointing: Literal["auto", "on", "off"] = option(
        "auto",
        "Whether to save memory by recomputing a timm transformer's activations in the backward "
        "pass. `auto` does so when they would take too much memory.",
        HARDWARE,
    )
    checkpoint_every: float = option(
        60.0, "The number of seconds between checkpoints within a task.", HARDWARE, least=0
    )

    mammoth_flags: tuple[str, ...] = without_flag((), METHOD)
    """Those of Mammoth's own flags that affect the results, such as `--alpha=0.3`, sorted."""

    tags: dict[str, Any] | None = without_flag(None, METHOD)
    """A user's own hyperparameters."""

    method_settings: dict[str, Any] | None = without_flag(None, METHOD)
    """The method's own settings that are not at their defaults. Its file declares their flags."""

    classifier: str | None = option(
        None,
        "The classifier with which er_nc, er_keep or frozen predicts, in place of its own: "
        f"{', '.join(CLASSIFIERS)}.",
    )
    first_task_classes: int | None = option(
        None,
        "The number of classes in the first task. The other tasks share the remaining classes.",
        DATA,
        least=1,
    )
    resize_to: int | None = option(
        None,
        "Resize each image to this side, keeping its proportions, and then crop the network's "
        "input from its centre.",
        METHOD,
        least=1,
        most=4096,
    )
    interpolation: Literal["bilinear", "bicubic"] = option(
        "bilinear",
        "How images are resized. `bicubic` gives Pillow's pixels, to within one level.",
        METHOD,
    )
    normalize: bool = option(
        True, "Whether to normalise the pixels. With `off` they stay between 0 and 1.", METHOD
    )
    wandb_project: str | None = option(
        None, "Also log every value to this Weights & Biases project.", HARDWARE
    )
    freeze_after: int | None = option(
        None,
        "Train the features on this many tasks, and afterwards only the head. BatchNorm's "
        "statistics are frozen too. With 0 the features are never trained.",
        least=0,
        ours=True,
    )

    model_code: str | None = without_flag(None, METHOD)
    """A digest of the code of one of Mammoth's models, so that an edited model is another run."""

    def __post_init__(self) -> None:
        if self.readouts:  # in any order, they are one run
            object.__setattr__(self, "readouts", ",".join(sorted(set(listed_names(self.readouts)))))
        changed = self.method_settings and changed_options(self.model, self.method_settings)
        object.__setattr__(self, "method_settings", changed or None)
        check_values(self)
        self._check_combinations()
        self._check_freezing()
        for name in beyond_the_paper(vars(self)):
            check_trained_by_us(self.model, f"--{name}")
        if self.is_ours:
            self._check_method()

    def _check_method(self) -> None:
        if shared := sorted(method_fields(self.model).keys() & vars(self).keys()):
            raise InputError(f"{self.model}'s {shared[0]} is a shared setting already; rename it")
        method_class(self.model).check(self, method_options(self.model, self.method_settings))

    def _check_freezing(self) -> None:
        if (self.freeze_after or 0) > self.n_tasks:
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
        if self.classifier is not None:
            check_classifier(self.model, self.classifier)
        if self.precision == "auto" and trains(self.model):
            raise InputError("--precision auto is for a frozen backbone; give fp32 or bf16")
        if self.holdout >= 100:
            raise InputError("--holdout leaves no training data; give a percentage below 100")
        if self.seed >= 2**32:
            raise InputError(f"--seed {self.seed} is too large; give one below 2**32")
        if self.dataset == "custom" and self.data_path is None:
            raise InputError("--dataset custom needs --data_path; give an image folder or a file")
        if self.dataset != "custom" and self.data_path is not None:
            raise InputError(
                "--data_path goes with --dataset custom; for another dataset, give its parent "
                "folder as --data_root"
            )
        tracks = self.track_population or self.track_accuracy
        if (self.readouts or self.layers) and not self.measure:
            raise InputError("--readouts and --layers need --measure on")
        if (self.corrected_head or tracks or self.save_features != "none") and not self.measure:
            raise InputError(
                "--corrected_head, --track_accuracy, --track_population and --save_features need "
                "--measure on"
            )

    @property
    def replays(self) -> bool:
        return bool(self.buffer_size or self.buffer_percent)

    @property
    def is_ours(self) -> bool:
        """Whether the model is one of our own methods, and not one of Mammoth's or a user's."""
        return self.model in OUR_MODELS

    @property
    def backbone_is_ours(self) -> bool:
        """Whether we build the backbone, ourselves or with timm, and Mammoth or a user does not."""
        return self.backbone in OUR_BACKBONES or self.backbone.startswith("timm:")

    @property
    def further_readouts(self) -> tuple[str, ...]:
        return (*listed_names(self.readouts), *(["corrected"] if self.corrected_head else []))

    @property
    def layer_names(self) -> tuple[str, ...]:
        return listed_names(self.layers)

    def steps_per_task(self, first_task_size: int) -> int:
        steps = self.n_iters or (self.n_epochs or 1) * math.ceil(first_task_size / self.batch_size)
        if steps * self.batch_size > MAX_SAMPLES_PER_TASK:
            raise InputError(
                f"{steps:,} steps of {self.batch_size:,} samples are over the limit of "
                f"{MAX_SAMPLES_PER_TASK:,} per task; lower --n_iters, --n_epochs or --batch_size"
            )
        return steps


def listed_names(text: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for name in (text or "").split(",") if name.strip())


def settings_with(**about: Any) -> tuple[str, ...]:
    """Name the settings that are declared in this way.

    >>> settings_with(role=Role.MEASURING, scores=True)
    ('probe', 'probe_classes')
    """
    return tuple(item.name for item in fields(Settings) if about.items() <= item.metadata.items())


def beyond_the_paper(values: Mapping[str, Any]) -> list[str]:
    """Name the settings by which these values take our training away from the paper's protocol.

    >>> beyond_the_paper({"lr": 1.0, "mirror": False, "freeze_after": 0})
    ['freeze_after']
    """
    defaults = {name: getattr(Settings, name) for name in settings_with(ours=True)}
    return [name for name, default in defaults.items() if values.get(name) not in (None, default)]
