"""Changes a Mammoth model as the advice says, with scikit-learn and none of our own code.

After the last task, the model replaces its head by the advised classifier.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

Rows = tuple[np.ndarray, np.ndarray]
"""A linear head's weight and bias."""


def nearest_mean(features: np.ndarray, labels: np.ndarray) -> Rows:
    means = _means(features, labels)
    return means, -(means**2).sum(1) / 2


def lda(features: np.ndarray, labels: np.ndarray) -> Rows:
    """Every class counts equally in the shared covariance, however few of its samples are kept."""
    means, sizes = _means(features, labels), np.bincount(labels)
    scale = np.sqrt(sizes.mean() / sizes)[labels, None]
    covariance, _ = ledoit_wolf(scale * (features - means[labels]), assume_centered=True)
    weight = np.linalg.solve(covariance, means.T).T
    return weight, -(weight * means).sum(1) / 2


def refitted_head(features: np.ndarray, labels: np.ndarray) -> Rows:
    centre = features.mean(0)
    scale = np.sqrt(((features - centre) ** 2).sum(1).mean())
    fitted = LogisticRegression(C=100, max_iter=2000).fit((features - centre) / scale, labels)
    weight = fitted.coef_ / scale
    return weight, fitted.intercept_ - weight @ centre


CHANGES: dict[str, Callable[[np.ndarray, np.ndarray], Rows]] = {
    "lda_buffer": lda,
    "lda_buffer_means": nearest_mean,
    "probe_accuracy": refitted_head,
}
"""The changes that can be followed here, by the metric that the advice quotes."""


def follow(model_class: Any, change: str) -> None:
    """Extend a model's `end_task`. Only the refitted head gets the data of the past tasks."""
    end_task, tasks = model_class.end_task, list[tuple[Tensor, Tensor]]()

    def ending(model: Any, dataset: Any) -> None:
        own = dataset.train_loader.dataset
        tasks.append((torch.as_tensor(own.data).permute(0, 3, 1, 2) / 255, own.targets))
        if len(tasks) < dataset.N_TASKS:
            end_task(model, dataset)
            return
        data = tasks if change == "probe_accuracy" else [_replayed(model), tasks[-1]]
        images, labels = (torch.cat(part) for part in zip(*data, strict=True))
        end_task(model, dataset)
        _replace_head(model, CHANGES[change], images, labels)

    model_class.end_task = ending


def _replayed(model: Any) -> tuple[Tensor, Tensor]:
    images, labels, *_ = model.buffer.get_all_data()
    is_past = labels < model.n_past_classes
    return images[is_past], labels[is_past]


@torch.no_grad()
def _replace_head(model: Any, fit: Callable[..., Rows], images: Tensor, labels: Tensor) -> None:
    net = model.net.eval()
    batches = (model.normalization_transform(batch) for batch in images.split(256))
    features = torch.cat([net(batch, returnt="features") for batch in batches])
    weight, bias = fit(features.double().numpy(), labels.numpy())
    net.classifier = nn.Linear(*weight.T.shape)
    net.classifier.weight.copy_(torch.from_numpy(weight))
    net.classifier.bias.copy_(torch.from_numpy(bias))


def _means(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.stack([features[labels == label].mean(0) for label in range(labels.max() + 1)])
