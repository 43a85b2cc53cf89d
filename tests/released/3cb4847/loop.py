"""A user's loop with replay, which continues after the last task whose weights it saved."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import nc_extension as nc


def learn(run_dir, saved, after_task=lambda task: None, **options):
    images, labels = map(torch.tensor, load_digits(n_class=6, return_X_y=True))
    data = images.float() / 16, labels, labels // 2
    train, test = (tuple(part[half::2] for part in data) for half in (0, 1))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 6))
    start = 0
    if Path(saved).exists():
        start, weights = torch.load(saved)
        model.load_state_dict(weights)

    options |= {"corrected_head": True, "nc_every": 10, "seed": 0, "start_task": start}
    with nc.attach(model, "2", train, test, run_dir, **options) as monitor:
        for task in range(start, 3):
            buffer = (train[2] < task) & (torch.arange(len(train[2])) < 18)
            rows = buffer | (train[2] == task)
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            for _ in range(20):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(train[0][rows]), train[1][rows]).backward()
                optimizer.step()
                monitor.step(buffer)
            monitor.end_task(buffer)
            torch.save((task + 1, model.state_dict()), saved)
            after_task(task)
    return monitor
