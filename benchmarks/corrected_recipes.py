"""Held-out accuracy of both recipes of `CorrectedClassifier`, from which its default follows.

python -m benchmarks.corrected_recipes oos-eval/data/data_full.json cifar100/train

It downloads two small pretrained networks, and takes about seven minutes on one core. It reads no
test data. Both recipes are given the same features of 60 intents or 20 classes, in five tasks.
Frozen features are a network's embeddings, or their leading principal components. Drifting ones
come from an MLP that is trained on the embeddings, task by task, with the recovery loss.
"""

import argparse
import copy
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from nc_extension import CorrectedClassifier, RecoveryLoss

N_INTENTS, N_CLASSES, N_TASKS, STEPS = 60, 20, 5, 60
WIDTHS = (2, 4, 8, 10, 16, 32, 64, 128)
PER_CLASS = {"clinc": (5, 20, 70), "cifar100": (5, 20, 400)}
"""The samples that a class learns from. Those beyond the largest number are held out."""
STORED = {"frozen": 0, "drifting": 0, "drifting with a buffer": 2}
"""The samples that are stored of each class."""


@dataclass(frozen=True)
class Features:
    updates: Sequence[tuple[Tensor, Tensor, Tensor | None]]
    """Each task's features, labels and previous features."""
    held_out: Tensor  # (classes, n, d), after the last task


@torch.no_grad()
def embed_intents(path: Path) -> Tensor:
    """Return MiniLM's (classes, 100, 384) embeddings of some intents' training queries."""
    from transformers import AutoModel, AutoTokenizer

    name, queries = "sentence-transformers/all-MiniLM-L6-v2", json.loads(path.read_bytes())["train"]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    intents, embeddings = sorted({intent for _, intent in queries}), []
    for intent in random.Random(0).sample(intents, N_INTENTS):
        texts = [text for text, own in queries if own == intent]
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        embeddings.append((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.stack(embeddings)


@torch.no_grad()
def embed_images(path: Path) -> Tensor:
    """Return ResNet-18's (classes, 500, 512) embeddings of training images, at 64 pixels."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    embeddings = []
    for folder in random.Random(0).sample(sorted(path.iterdir()), N_CLASSES):
        images = [Image.open(file).resize((64, 64)) for file in sorted(folder.iterdir())]
        pixels = (torch.tensor(np.array(images)) / 255 - mean) / std
        embeddings.append(torch.cat([model(part) for part in pixels.permute(0, 3, 1, 2).split(50)]))
    return torch.stack(embeddings)


def frozen(train: Tensor, held_out: Tensor, width: int) -> Features:
    centred = train.flatten(0, 1) - train.mean((0, 1))
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -width:]
    updates = [(inputs @ axes, labels, None) for inputs, labels in _tasks(train, n_stored=0)]
    return Features(updates, held_out @ axes)


def drifting(train: Tensor, held_out: Tensor, width: int, n_stored: int) -> Features:
    hidden = max(128, width)
    body = nn.Sequential(nn.Linear(train.shape[2], hidden), nn.ReLU(), nn.Linear(hidden, width))
    head, updates = nn.Linear(width, len(train)), []
    for task, (inputs, labels) in enumerate(_tasks(train, n_stored)):
        previous, recovery = copy.deepcopy(body), RecoveryLoss(width)
        parameters = [*body.parameters(), *head.parameters(), *recovery.parameters()]
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        for batch in torch.randint(len(labels), (STEPS, 32)):
            features = body(inputs[batch])
            loss = F.cross_entropy(head(features), labels[batch])
            if task > 0:
                loss = loss + recovery(features, previous(inputs[batch]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        updates.append((body(inputs).detach(), labels, previous(inputs).detach()))
    return Features(updates, body(held_out).detach())


def _tasks(train: Tensor, n_stored: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each task's inputs and labels, followed by those of the stored samples."""
    labels = torch.arange(len(train))[:, None].expand(train.shape[:2])
    for new in torch.arange(len(train)).chunk(N_TASKS):
        is_stored = (labels < new[0]) & (torch.arange(train.shape[1]) < n_stored)
        is_observed = torch.isin(labels, new) | is_stored
        yield train[is_observed], labels[is_observed]


def accuracy(features: Features, recipe: int) -> float:
    classifier = CorrectedClassifier(recipe=recipe)
    # Each update fits the rows anew, so all but the last may take the quick closed form.
    with patch("nc_extension.classifiers.fitting.MOST_CELLS_TO_SAMPLE", 0):
        for update in features.updates[:-1]:
            classifier.update(*update)
    classifier.update(*features.updates[-1])
    n_classes, n, _ = features.held_out.shape
    predicted = classifier(features.held_out.flatten(0, 1)).argmax(1)
    return 100 * float((predicted == torch.arange(n_classes).repeat_interleave(n)).double().mean())


def scores(data: str, embeddings: Tensor) -> Iterator[dict[str, object]]:
    """Yield a row of the table for each kind of features, width and number of samples."""
    embeddings = embeddings / embeddings.std()
    held_out = embeddings[:, max(PER_CLASS[data]) :]
    widths = (*WIDTHS, embeddings.shape[2])
    for kind, width, per_class in product(STORED, widths, PER_CLASS[data]):
        torch.manual_seed(0)
        train = embeddings[:, :per_class]
        if kind == "frozen":
            features = frozen(train, held_out, width)
        else:
            features = drifting(train, held_out, width, STORED[kind])
        case = {"data": data, "features": kind, "width": width, "per_class": per_class}
        yield case | {f"recipe_{recipe}": round(accuracy(features, recipe), 1) for recipe in (1, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clinc", type=Path, help="CLINC150's data_full.json")
    parser.add_argument("cifar100", type=Path, help="CIFAR-100's training images, a folder a class")
    paths = parser.parse_args()
    rows = [*scores("clinc", embed_intents(paths.clinc))]
    rows += scores("cifar100", embed_images(paths.cifar100))
    table = pd.DataFrame(rows)
    table.to_csv(Path(__file__).with_suffix(".csv"), index=False)
    table["lead"] = table.recipe_2 - table.recipe_1
    print("The points by which recipe 2 leads, as the mean over the numbers of samples:")
    print(table.pivot_table("lead", ["data", "features"], "width").round(1).to_string())


if __name__ == "__main__":
    main()
