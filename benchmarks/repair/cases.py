"""The fine-tunings. Each is made once, and kept in the work folder."""

import random
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.repair import tasks
from benchmarks.repair.tasks import Item, Task
from nc_extension.inputs.model_inputs import call_with

SIDE = 128
STEPS, BATCH, HEAD_LR = 200, 32, 3e-3
RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CONVNEXT, E5 = "convnext_atto.d2_in1k", "intfloat/e5-small-v2"


@dataclass(frozen=True)
class Case:
    model: str
    old: Callable[[Path], Task]
    new: Callable[[Path], Task]
    head: str
    """Whether the head is kept, widened or replaced."""
    lr: float
    lora: tuple[str, ...] = ()
    """The layers that get a LoRA adapter. Without any, all weights are trained."""

    @property
    def reads_text(self) -> bool:
        return "/" in self.model


def _intents(start: int, stop: int, first_label: int, n_classes: int) -> Callable[[Path], Task]:
    classes = range(start, stop)
    return partial(tasks.intents, classes=classes, first_label=first_label, n_classes=n_classes)


FIRST_INTENTS = _intents(0, 75, 0, 75)
TUNED_ON = {
    "resnet-harsh": Case(RESNET, tasks.imagenet, tasks.cifar100, "replaced", 1e-3),
    "resnet-mild": Case(RESNET, tasks.imagenet, tasks.tiny_imagenet, "kept", 1e-4),
    "vit-full": Case(VIT, tasks.imagenet, tasks.cifar100, "replaced", 2e-4),
    "vit-lora": Case(VIT, tasks.imagenet, tasks.tiny_imagenet, "kept", 1e-3, ("qkv", "fc1", "fc2")),
    "text-full": Case(MINILM, FIRST_INTENTS, _intents(75, 150, 75, 150), "widened", 1e-4),
    "text-lora": Case(
        MINILM,
        FIRST_INTENTS,
        _intents(75, 125, 0, 50),
        "replaced",
        3e-3,
        ("query", "value", "dense"),
    ),
}
UNSEEN = {
    "convnext-full": Case(CONVNEXT, tasks.imagenet, tasks.fashion_mnist, "replaced", 3e-4),
    "text-kept": Case(E5, _intents(110, 150, 0, 40), _intents(0, 40, 0, 40), "kept", 1e-4),
}
"""No setting of the repair was chosen on these. In `text-kept`, each label gets a second intent."""
CASES = TUNED_ON | UNSEEN


@dataclass(frozen=True)
class FineTuning:
    before: nn.Module
    after: nn.Module
    old: DataLoader
    new: DataLoader


def fine_tuning(name: str, data_root: Path, work: Path) -> FineTuning:
    """Return a case's two models, with loaders of held-out samples of both tasks."""
    case = CASES[name]
    old, new = case.old(data_root), case.new(data_root)
    torch.manual_seed(0)
    before = _pretrained(case, old.n_classes)
    collate = _collator(case, before)
    if case.reads_text:  # an encoder first has to learn the old task
        file = work / f"{case.model.replace('/', '-')}-{old.n_classes}.pt"
        _train_once(before, old, collate, 1e-4, file)

    torch.manual_seed(0)
    after = _with_head_for(case, deepcopy(before), new.n_classes)
    if case.lora:
        head = "classifier" if case.reads_text else "head"
        config = LoraConfig(r=8, lora_alpha=16, target_modules=[*case.lora], modules_to_save=[head])
        after = get_peft_model(after, config)  # type: ignore[arg-type]
    _train_once(after, new, collate, case.lr, work / f"{name}.pt")
    loaders = (_loader(case, task.held_out, collate) for task in (old, new))
    return FineTuning(before.eval(), after.eval(), *loaders)


def logits_of(model: nn.Module, inputs: Any) -> Tensor:
    output = call_with(model, inputs)
    return output if isinstance(output, Tensor) else output.logits


def _pretrained(case: Case, n_classes: int) -> nn.Module:
    if case.reads_text:
        return AutoModelForSequenceClassification.from_pretrained(case.model, num_labels=n_classes)
    options: dict[str, Any] = {"img_size": SIDE} if case.model.startswith("vit") else {}
    model = timm.create_model(case.model, pretrained=True, **options)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _with_head_for(case: Case, model: Any, n_classes: int) -> nn.Module:
    if case.head == "kept":
        return model
    if not case.reads_text:
        model.reset_classifier(n_classes)
        return model
    old, model.classifier = model.classifier, nn.Linear(model.classifier.in_features, n_classes)
    model.config.num_labels = n_classes
    if case.head == "widened":
        model.classifier.weight.data[: old.out_features] = old.weight.data
        model.classifier.bias.data[: old.out_features] = old.bias.data
    return model


def _collator(case: Case, model: nn.Module) -> Callable[[list[Item]], tuple[Any, Tensor]]:
    if case.reads_text:
        tokenizer = AutoTokenizer.from_pretrained(case.model)

        def prepare(inputs: list[Any]) -> Any:
            return dict(tokenizer(inputs, padding=True, return_tensors="pt"))
    else:
        config = timm.data.resolve_data_config({"input_size": (3, SIDE, SIDE)}, model=model)
        transform = timm.data.create_transform(**config)

        def prepare(inputs: list[Any]) -> Any:
            return torch.stack([transform(open_image().convert("RGB")) for open_image in inputs])

    def collate(items: list[Item]) -> tuple[Any, Tensor]:
        inputs, labels = zip(*items, strict=True)
        return prepare([*inputs]), torch.tensor(labels)

    return collate


def _loader(case: Case, items: list[Item], collate: Any) -> DataLoader:
    """Images are decoded beforehand, so that the timings are those of the models."""
    if case.reads_text:
        return DataLoader(items, BATCH, collate_fn=collate)  # type: ignore[arg-type]
    return DataLoader(torch.utils.data.TensorDataset(*collate(items)), BATCH)


def _train_once(model: nn.Module, task: Task, collate: Any, lr: float, file: Path) -> None:
    """Train with AdamW at a rate that falls to 0, or load the weights if that was done before."""
    if file.exists():
        model.load_state_dict(torch.load(file, weights_only=True))
        return
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    body, head = trained[:-2], trained[-2:]
    groups: list[dict[str, Any]] = [{"params": body}, {"params": head, "lr": HEAD_LR}]
    optimizer = torch.optim.AdamW(groups, lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [lr, HEAD_LR], STEPS, pct_start=0.1, anneal_strategy="linear"
    )
    draws = random.Random(0)
    model.train()
    for _ in range(STEPS):
        inputs, labels = collate(draws.sample(task.train, BATCH))
        optimizer.zero_grad()
        cross_entropy(logits_of(model, inputs), labels).backward()
        optimizer.step()
        schedule.step()
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), file)
