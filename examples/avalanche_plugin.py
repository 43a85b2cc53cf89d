"""Avalanche's Replay on digits, with its shallow and deep forgetting measured.

pip install avalanche-lib
python examples/avalanche_plugin.py
nc-extension report runs/avalanche
"""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import SimpleMLP
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from nc_extension.integrations.avalanche import ForgettingPlugin


def digits(rows: slice) -> TensorDataset:
    pixels, labels = (torch.tensor(part[rows]) for part in load_digits(return_X_y=True))
    dataset = TensorDataset(pixels.float() / 16, labels)
    dataset.targets = labels.tolist()
    return dataset


torch.manual_seed(0)
benchmark = nc_benchmark(digits(slice(1300)), digits(slice(1300, None)), 5, False, seed=0)
model = SimpleMLP(num_classes=10, input_size=64, hidden_size=64)
plugin = ForgettingPlugin(benchmark, "runs/avalanche")
strategy = Replay(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    criterion=torch.nn.CrossEntropyLoss(),
    mem_size=20,
    train_mb_size=32,
    train_epochs=5,
    plugins=[plugin],
    evaluator=EvaluationPlugin(loggers=[]),
)
strategy.train(benchmark.train_stream)

print({name: plugin.results[name] for name in ("shallow_forgetting", "deep_forgetting")})
