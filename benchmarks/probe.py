"""The converged probe against scikit-learn run to convergence, on the same objective.

For real features in place of synthetic ones, give the benchmark --features RUN/features.npz after:

nc-extension train --preset cifar100 --backbone timm:resnet18.a1_in1k --image_size 32 \\
    --n_tasks 1 --n_iters 1 --lr 0 --save_features final --run_dir RUN

For ten classes, use --preset fashion-mnist with only the last two of those flags.
"""

import statistics
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from benchmarks import Clock, Row, ratio, synthetic
from nc_extension.classifiers import large_probe, logistic
from nc_extension.inputs.features_file import read_features
from nc_extension.inputs.from_arrays import to_snapshot
from nc_extension.measure.linear import Linear
from nc_extension.readouts.probes import C, converged_probe, paper_probe


def compare(path: Path | None, clock: Clock, rounds: int) -> Iterator[Row]:
    if path is None:
        features, labels = synthetic.features(50_000, 512, 100)
        test = synthetic.features(10_000, 512, 100, seed=1)[0]
    else:
        snapshot = to_snapshot(read_features(path))
        features, labels = snapshot.train.features, snapshot.train.labels
        test = (snapshot.test or snapshot.train).features
    origin, scale = features.mean(0), features.var(0, correction=0).sum().sqrt()
    scaled, test = (features - origin) / scale, (test - origin) / scale
    name = f"probe, {'real' if path else 'synthetic'} {len(labels):,} × {features.shape[1]}"
    on_device = scaled.to(clock.device)
    converged_probe(on_device[::23], labels[::23])  # to warm up

    theirs: list[float] = []
    ours: list[float] = []
    for _ in range(rounds):
        with clock.timing(ours):
            probe = converged_probe(on_device, labels)
        with clock.timing(theirs):
            model = LogisticRegression(C=C, max_iter=100_000).fit(scaled.numpy(), labels.numpy())
    raw = f"{statistics.median(theirs):.1f} s / {statistics.median(ours):.1f} s"
    yield f"{name}: scikit-learn / converged", ratio(theirs, ours), raw

    weight, bias = (torch.tensor(v).double() for v in (model.coef_, model.intercept_))
    their_probe = Linear(weight, bias, probe.labels)
    iterations = _iterations_to(_objective(their_probe, scaled, labels)[0], on_device, labels)
    stopped: list[float] = []
    for _ in range(rounds):
        with clock.timing(stopped), _stopping_after(iterations):
            converged_probe(on_device, labels)
    raw = f"{statistics.median(theirs):.1f} s / {statistics.median(stopped):.1f} s"
    what = f"{name}: scikit-learn / ours, stopped at the same objective"
    yield what, ratio(theirs, stopped), f"{raw}, after {iterations} iterations"

    exact = _minimum(on_device, labels)
    probes = {"converged": probe, "scikit-learn": their_probe, "exact": exact}
    for who, classifier in probes.items():
        share = 100 * (classifier.predict(test) == exact.predict(test)).double().mean()
        what = f"{name}: {who}, test predictions equal to the exact minimum's"
        value, steepest = _objective(classifier, scaled, labels)
        yield what, f"{share:.2f}%", f"objective {value:.6f}, largest gradient {steepest:.0e}"

    paper: list[float] = []
    with clock.timing(paper):
        state = "converged" if paper_probe(features, labels).converged else "unconverged"
    times = f"{paper[0] / statistics.median(ours):.2f}×"
    yield f"{name}: paper / converged", times, f"{paper[0]:.1f} s, {state}"


def _stopping_after(iterations: int) -> AbstractContextManager[object]:
    return patch.object(logistic, "solve", partial(logistic.solve, max_iter=iterations))


def _iterations_to(target: float, scaled: Tensor, labels: Tensor) -> int:
    """Find the fewest iterations that bring our probe's objective down to `target`."""

    def is_enough(iterations: int) -> bool:
        with _stopping_after(iterations):
            probe = converged_probe(scaled, labels)
        return _objective(probe, scaled.cpu(), labels)[0] <= target

    most = next(2**power for power in range(12) if is_enough(2**power))
    return bisect_left(range(most), True, lo=most // 2, key=is_enough)


def _minimum(scaled: Tensor, labels: Tensor) -> Linear:
    """Find the exact minimum in float64. `_objective` checks it by an independent gradient."""
    ids, inputs = labels.unique(), pad(scaled.double(), (0, 1), value=1.0)
    classes, penalty = labels.to(inputs.device), 1 / (C * len(labels))
    found = logistic.solve(inputs, classes, len(ids), penalty, method=large_probe.BY_CLASS)
    parameters = found.parameters.cpu()
    return Linear(parameters[:, :-1], parameters[:, -1], ids)


def _objective(classifier: Linear, scaled: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the objective, and the largest entry of its gradient."""
    weight, bias = (v.clone().requires_grad_() for v in (classifier.weight, classifier.bias))
    loss = cross_entropy(scaled.double() @ weight.T + bias, labels)
    value = loss + weight.square().sum() / (2 * C * len(labels))
    steepest = max(float(g.abs().max()) for g in torch.autograd.grad(value, (weight, bias)))
    return value.item(), steepest
