"""A measured loop that resumes. With --crash, it kills itself after its third task.

It never calls `monitor.step`, so each task counts as one step.
"""

import os
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import nc_extension as nc

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16).float(), torch.tensor(labels)
train = x[:1300], y[:1300], y[:1300] // 2  # inputs, labels and tasks
test = x[1300:], y[1300:], y[1300:] // 2
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

checkpoint, next_task = Path("checkpoint.pt"), 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    next_task = saved["next_task"]

options = {"buffer_size": 0, "start_task": next_task}  # this loop replays nothing
with nc.attach(model, model[-1], train, test, "runs/resumable", **options) as monitor:
    for task in range(next_task, 5):
        rows = train[2] == task
        for _ in range(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(train[0][rows]), train[1][rows]).backward()
            optimizer.step()
        monitor.end_task()
        torch.save({"model": model.state_dict(), "next_task": task + 1}, checkpoint)
        if task == 2 and "--crash" in sys.argv:
            os._exit(1)

print("Tasks measured:", len(monitor.results["accuracy"]["head"]))
