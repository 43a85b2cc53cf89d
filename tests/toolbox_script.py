"""Run a real toolbox's own entry point on a small subset of CIFAR-100, measured or not.

toolbox_script.py TOOLBOX_FOLDER CIFAR_FOLDER METHOD RUNS_FOLDER|- [the toolbox's own settings]
"""

import json
import os
import random
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import torch
import torchvision
from PIL import Image

toolbox, cifar, method, runs, *settings = sys.argv[1:]
toolbox, cifar = Path(toolbox), Path(cifar)
N_CLASSES, SIZES = (
    15,
    {"train": 6, "test": 4} if "PILOT" in toolbox.name else {"train": 30, "test": 10},
)
OPTIONS = {"corrected_head": True, "save_features": "final"}


def small_subset(_root, train, download):
    split = "train" if train else "test"
    folders = sorted((cifar / split).iterdir())[:N_CLASSES]
    paths = [path for folder in folders for path in sorted(folder.iterdir())[: SIZES[split]]]
    images = np.stack([Image.open(path).convert("RGB") for path in paths])
    return SimpleNamespace(data=images, targets=[i // SIZES[split] for i in range(len(paths))])


def measuring(name):
    if runs == "-":
        return nullcontext()
    if "MEASURING_FAILS" in os.environ:
        import_module("nc_extension.hosts.attached").stream_of = Mock(side_effect=MemoryError)
    return import_module(f"nc_extension.integrations.{name}").measuring(runs, **OPTIONS)


def run_facil():
    sys.path.insert(0, str(toolbox / "src"))
    import main_incremental

    flags = "--datasets cifar100 --network resnet32 --num-tasks 3 --nepochs 5 --num-workers 0"
    flags += " --lr 0.01 --batch-size 15"
    with measuring("facil"):
        main_incremental.main(
            [*flags.split(), "--results-path=out", "--approach", method, *settings]
        )


def run_avalanche():
    from avalanche import training
    from avalanche.benchmarks import nc_benchmark
    from avalanche.models import SimpleCNN

    from nc_extension.integrations.avalanche import ForgettingPlugin

    def dataset(train):
        subset = small_subset("", train, False)
        images = torch.tensor(subset.data).permute(0, 3, 1, 2).contiguous() / 64 - 2
        data = torch.utils.data.TensorDataset(images, torch.tensor(subset.targets))
        data.targets = subset.targets
        return data

    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    flip = torchvision.transforms.RandomHorizontalFlip()
    benchmark = nc_benchmark(dataset(True), dataset(False), 3, False, seed=0, train_transform=flip)
    model = SimpleCNN(N_CLASSES)
    strategy = getattr(training, method)(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        criterion=torch.nn.CrossEntropyLoss(),
        mem_size=30,
        train_mb_size=16,
        train_epochs=4,
    )
    if runs != "-":
        strategy.plugins.append(ForgettingPlugin(benchmark, Path(runs, "replay"), nc_every=30))
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])


def shallow_vit(create):
    """Make timm build two blocks with random weights, which need no download and no GPU."""

    def create_model(name, pretrained=False, **options):
        model = create(name, **options)
        if hasattr(model, "blocks"):
            model.blocks = model.blocks[:2]
        return model

    return create_model


def run_pycil():
    sys.path.insert(0, str(toolbox))
    config = json.loads((toolbox / "exps" / f"{method}.json").read_text())
    config |= {"device": [-1], "init_cls": 5, "increment": 5, "shuffle": True, "seed": [1993]}
    config |= {"memory_size": min(config["memory_size"], 30), "memory_per_class": 2}
    config |= {key: 1 for key in config if "epoch" in key}
    config |= {"batch_size": 10} if "batch_size" in config else {}
    config |= json.loads(settings[0]) if settings else {}
    Path("config.json").write_text(json.dumps(config))
    if "PILOT" in toolbox.name:
        import timm

        timm.create_model = shallow_vit(timm.create_model)
    learner = import_module(f"models.{config['model_name']}")
    vars(learner).update(
        init_epoch=6, epochs=4, init_lr=0.01, lrate=0.003, num_workers=0, batch_size=16
    )
    vars(import_module("models.base"))["DataLoader"] = lambda data, **options: (
        torch.utils.data.DataLoader(data, **options | {"num_workers": 0})
    )
    sys.argv[1:] = ["--config", "config.json"]
    with measuring("pilot" if "PILOT" in toolbox.name else "pycil"):
        import_module("main").main()


torch.set_num_threads(1)
torchvision.datasets.CIFAR100 = torchvision.datasets.cifar.CIFAR100 = small_subset
{"FACIL": run_facil, "avalanche": run_avalanche}.get(toolbox.name, run_pycil)()
print("Random stream:", torch.rand(1).item(), np.random.rand())
