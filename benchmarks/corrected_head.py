"""python -m benchmarks.corrected_head DIR: the corrected head beside simpler remedies.

DIR is a sweep with --corrected_head on --save_features final. For its CIL runs at 1% and 5%, this
fits the other readouts to the saved features, and trains plain replay with the corrected head's
extra bytes spent on a larger buffer, in DIR-larger-buffer.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from nc_extension.config import Settings
from nc_extension.config.identity import run_name
from nc_extension.inputs.features_file import read_features
from nc_extension.inputs.from_arrays import to_snapshot
from nc_extension.measure.linear import Linear
from nc_extension.measure.samples import Samples
from nc_extension.measure.snapshot import Snapshot
from nc_extension.readouts.probes import converged_probe
from nc_extension.report.runs.load import RunRecord, find_runs
from nc_extension.store.checkpoint import Checkpoint
from nc_extension.sweep import local
from nc_extension.sweep.plan import Job
from nc_extension.sweep.sweep import run_sweep


def main(folder: Path) -> None:
    runs = [
        run
        for run in find_runs(folder)
        if run.settings["scenario"] == "cil" and run.settings["buffer_percent"] in (1, 5)
    ]
    larger = folder.with_name(f"{folder.name}-larger-buffer")
    jobs = [_larger_buffer(run, larger) for run in runs]
    workers, gpus = local.default_workers(), torch.cuda.device_count()
    run_sweep(
        list({job.folder: job for job in jobs}.values()),
        lambda todo: local.run_locally(todo, workers, gpus),
    )
    table = pd.DataFrame(
        {"buffer": run.settings["buffer_percent"]}
        | _readouts(run)
        | {"larger buffer": find_runs(job.folder)[0].final["head_accuracy"]}
        | {"extra kB": _extra_bytes(run) / 1000, "extra images": _extra_images(run)}
        for run, job in zip(runs, jobs, strict=True)
    ).groupby("buffer")
    means = table.mean()
    shown = table.agg(lambda values: f"{values.mean():.1f} ± {values.std():.1f}")
    shown["gap closed, %"] = (
        100 * (means["corrected"] - means["head"]) / (means["probe"] - means["head"])
    ).round()
    print(shown.T.to_string())


def _readouts(run: RunRecord) -> dict[str, float]:
    snapshot = to_snapshot(read_features(run.path / "features.npz"))
    train, test = snapshot.train, snapshot.test
    assert test is not None and isinstance(snapshot.observed, torch.Tensor)

    def accuracy(classifier: Linear) -> float:
        hits = (classifier.predict(test.features) == test.labels).double()
        return (
            100
            * float(sum(hits[test.tasks == t].mean() for t in snapshot.seen_tasks))
            / len(snapshot.seen_tasks)
        )

    return {
        "head": run.final["head_accuracy"],
        "probe": accuracy(converged_probe(train.features, train.labels)),
        "corrected": run.final["corrected_accuracy"],
        "nearest mean": run.final["lda_buffer_means"],
        "weight alignment": accuracy(_aligned(snapshot)),
        "refitted head": accuracy(_refitted(train[snapshot.observed])),
    }


def _aligned(snapshot: Snapshot) -> Linear:
    """Scale the last task's logits so that its rows have the earlier rows' mean norm."""
    assert isinstance(snapshot.head_weight, torch.Tensor) and snapshot.head_bias is not None
    norms, new = snapshot.head_weight.norm(dim=1), snapshot.cells.tasks == snapshot.current_task
    scale = torch.where(new, norms[~new].mean() / norms[new].mean(), 1)
    return Linear(
        snapshot.head_weight * scale[:, None],
        (snapshot.head_bias * scale).float(),
        snapshot.cells.labels,
    )


def _refitted(observed: Samples) -> Linear:
    """Fit the converged probe to the buffer and the current task, with the classes balanced."""
    by_class = [(observed.labels == c).nonzero()[:, 0] for c in observed.labels.unique()]
    turns = torch.arange(max(map(len, by_class)))
    rows = torch.cat([own[turns % len(own)] for own in by_class])
    return converged_probe(observed.features[rows], observed.labels[rows])


def _extra_bytes(run: RunRecord) -> int:
    """Count the classifier's state, and one copy of the network, from which the drift follows."""
    parts = Checkpoint.load(run.path / "checkpoint.safetensors").parts
    return sum(tensor.nbytes for name in ("corrected", "net") for tensor in parts[name].values())


def _extra_images(run: RunRecord) -> int:
    recipe = run.config["recipe"]
    return _extra_bytes(run) // (len(recipe["mean"]) * math.prod(recipe["crop"]))


def _larger_buffer(run: RunRecord, out: Path) -> Job:
    settings = Settings(**run.config["settings"] | {"mammoth_flags": ()})
    n_train, n_tasks = run.config["n_train"], settings.n_tasks
    # The last task's share of a buffer is never replayed, so the extra images all go to the others.
    extra = 100 * _extra_images(run) / (n_train * (n_tasks - 1) / n_tasks)
    percent = min(100.0, round(run.settings["buffer_percent"] + extra, 2))
    settings = replace(
        settings,
        buffer_percent=percent,
        corrected_head=False,
        save_features="none",
        nc_every=0,
        device=None,
        threads=None,
    )
    name = run_name(settings)
    return Job(replace(settings, run_dir=str(out / name)), name, None)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
