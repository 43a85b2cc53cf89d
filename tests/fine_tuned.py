"""A small trained classifier, two tasks for it, and copies that were fine-tuned or damaged."""

from collections import OrderedDict
from copy import deepcopy
from functools import cache

import torch
from torch import nn
from torch.nn.functional import cross_entropy

WIDTH, N_CLASSES = 16, 4


def task(number, n=600, seed=0, first_label=0):
    """Each class is two opposite clusters, so no linear map of the inputs can tell the classes."""
    centres = torch.randn(N_CLASSES + 1, WIDTH, generator=torch.Generator().manual_seed(number))
    draws = torch.Generator().manual_seed(100 + 10 * number + seed)
    labels = torch.arange(n) % N_CLASSES
    signs = 2 * torch.randint(2, (n, 1), generator=draws) - 1
    noise = 0.3 * torch.randn(n, WIDTH, generator=draws)
    return centres[-1] + signs * centres[labels] + noise, labels + first_label


def trained(model, data, steps=60, lr=0.02):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
    return model.eval()


@cache
def _before():
    torch.manual_seed(0)
    layers = OrderedDict(
        early=nn.Linear(WIDTH, 48),
        norm=nn.BatchNorm1d(48),
        first=nn.ReLU(),
        middle=nn.Linear(48, 48),
        second=nn.ReLU(),
        last=nn.Linear(48, 12),
        head=nn.Linear(12, N_CLASSES),
    )
    return trained(nn.Sequential(layers), task(0, 200, seed=1))


def before():
    return deepcopy(_before())


def planted(fault):
    model, draws = before(), torch.Generator().manual_seed(0)
    with torch.no_grad():
        if fault == "head":
            model.head.bias[0] += 100
        elif fault == "statistics":
            model.norm.running_mean += 3 * torch.randn(48, generator=draws)
        elif fault == "drift":
            rotation = torch.linalg.qr(torch.randn(12, 12, generator=draws)).Q
            model.last.weight.copy_(rotation @ model.last.weight)
        else:
            model.early.weight.mul_(1e-30)  # BatchNorm's epsilon keeps this from being undone
    return model


def new_task(head, n=600, seed=0):
    return task(1, n, seed, first_label=N_CLASSES if head == "widened" else 0)


@cache
def _after(head):
    model = before()
    torch.manual_seed(1)
    if head != "kept":
        old, model.head = model.head, nn.Linear(12, N_CLASSES * (2 if head == "widened" else 1))
    if head == "widened":
        model.head.weight.data[:N_CLASSES] = old.weight.data
        model.head.bias.data[:N_CLASSES] = old.bias.data
    return trained(model, new_task(head, 200, seed=1))


def after(head):
    return deepcopy(_after(head))


def scored(result, data):
    """The rows of the old or the new data that were only scored."""
    return result.samples.query(f"data == '{data}' and split == 'score'").row.tolist()


@torch.no_grad()
def accuracy(model, data, rows):
    return 100 * float((model(data[0][rows]).argmax(1) == data[1][rows]).double().mean())
