"""A plain PyTorch loop that learns digits in five tasks and stores no sample.

It adds the two parts of er_keep: the recovery loss, and the corrected classifier.

python examples/own_loop_no_buffer.py
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

import nc_extension as nc

N_TASKS, STEPS, N_FEATURES = 5, 200, 128

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16).float(), torch.tensor(digits)
is_test = torch.arange(len(y)) % 4 == 0

body = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, N_FEATURES), nn.ReLU())
head = nn.Linear(N_FEATURES, 10)
classifier = nc.CorrectedClassifier(N_FEATURES)

for task in range(N_TASKS):
    rows = ~is_test & (y // 2 == task)
    inputs, labels = x[rows], y[rows]
    previous = copy.deepcopy(body).eval().requires_grad_(False)
    recovery = nc.RecoveryLoss(N_FEATURES)  # a new one for each task, trained with the network
    parameters = [*body.parameters(), *head.parameters(), *recovery.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1)

    body.train()
    for _ in range(STEPS):
        batch = torch.randint(len(labels), (64,))
        features = body(inputs[batch])
        loss = nn.functional.cross_entropy(head(features), labels[batch])
        if task > 0:
            loss = loss + recovery(features, previous(inputs[batch]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    body.eval()
    with torch.no_grad():
        classifier.update(body(inputs), labels, previous(inputs))

torch.save(classifier.state_dict(), "classifier.pt")
loaded = nc.CorrectedClassifier(N_FEATURES)
loaded.load_state_dict(torch.load("classifier.pt"))

accuracy = {}
for name, predictor in {"trained head": head, "corrected classifier": loaded}.items():
    right = predictor(body(x[is_test])).argmax(1) == y[is_test]
    accuracy[name] = 100 * right.float().mean().item()
    print(f"Accuracy of the {name}: {accuracy[name]:.1f}%")
