"""Running a grid to its end: skipping what is done, and naming what fails."""

from collections.abc import Callable, Iterator

from nc_extension.config.presets import DATASETS
from nc_extension.data.catalog import load_dataset
from nc_extension.errors import RunError
from nc_extension.hosts.mammoth.model_code import kept_note
from nc_extension.monitor.console import say
from nc_extension.nets.pretrained import fetch_weights
from nc_extension.sweep.local import Outcome
from nc_extension.sweep.plan import Job


def run_sweep(jobs: list[Job], execute: Callable[[list[Job]], Iterator[Outcome]]) -> None:
    """Pass the unfinished jobs to `execute`, and raise at the end if any failed or is damaged."""
    states = [job.state for job in jobs]
    say(f"{len(jobs)} runs, of which {states.count('complete')} are already complete.")
    pending, failed = [], []
    for job, state in zip(jobs, states, strict=True):
        if state == "damaged":
            say(f"{job.label}: DAMAGED: {job.damage}")
            failed.append(job.label)
        elif state == "to run":
            pending.append(job)
            if earlier := job.of_other_code():
                say(f"{job.label}: {kept_note(earlier[0], job.settings)}")
        else:
            job.summarise()
    _fetch(pending)
    for count, (job, failure) in enumerate(execute(pending) if pending else (), 1):
        say(f"[{count}/{len(pending)}] {job.label}: {f'FAILED: {failure}' if failure else 'done'}")
        if failure:
            failed.append(job.label)
        else:
            job.summarise()
    if failed:
        raise RunError(f"{len(failed)} of {len(jobs)} runs failed: {'; '.join(failed)}")


def _fetch(jobs: list[Job]) -> None:
    """Download the datasets and weights before any run starts.

    Compute nodes are often offline, and a missing file then fails once and not in every run.
    """
    ours = [job.settings for job in jobs if job.settings.dataset in DATASETS]
    for settings in {(s.dataset, s.data_root, s.data_path): s for s in ours}.values():
        load_dataset(settings)
    for backbone in {s.backbone for s in ours if s.weights == "pretrained"}:
        if backbone.startswith("timm:"):
            fetch_weights(backbone.removeprefix("timm:"))
