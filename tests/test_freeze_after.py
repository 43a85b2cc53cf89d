import pytest
import torch
from helpers import MAIN, flags, printed, quick, run, same_run, same_tensors, summary

from nc_extension import InputError
from nc_extension.hosts.setup import Setup

SMALL = {"backbone": "small-cnn", "n_classes": 6, "n_tasks": 3, "n_iters": 4, "batch_size": 16}
SMALL |= {"bottleneck_dim": 8, "nc_every": 0}


def snapshots(folder, stop=None, **options):
    """Return the (features, head) weights at the start and after each task's steps."""
    setup = Setup.load(quick(run_dir=str(folder), checkpoint_every=0, **SMALL | options))
    net, taken = setup.network(), []

    def take():
        state = {name: value.clone() for name, value in net.state_dict().items()}
        features = {k: v for k, v in state.items() if not k.startswith("classifier")}
        taken.append((features, state["classifier.weight"]))

    with setup.trainer(net) as active:
        take()
        while active.task < 3:
            active.begin_task()
            while active.steps_left:
                active.take_step()
                if active.recorder.steps == stop:
                    return taken
            take()
            active.end_task()
    return taken


@pytest.mark.parametrize(("model", "after"), [("er_nc", 0), ("er_nc", 1), ("er_keep", 2)])
def test_the_features_stop_with_their_batch_statistics_and_the_head_trains(tmp_path, model, after):
    taken = snapshots(tmp_path, model=model, freeze_after=after, optim_wd=0.01)
    assert any("running_mean" in name for name in taken[0][0])
    for task in range(3):
        (features, head), (later_features, later_head) = taken[task : task + 2]
        assert same_tensors(features, later_features) == (task >= after)
        assert not torch.equal(head, later_head)


def test_freezing_after_the_last_task_changes_nothing(tmp_path):
    options = SMALL | {"measure": False}
    frozen = run(tmp_path / "frozen", freeze_after=3, **options)
    assert same_run(frozen, run(tmp_path / "free", **options))


def test_a_frozen_task_resumes_exactly(tmp_path):
    options = {"freeze_after": 1, "classifier": "gaussian", "optimizer": "adamw", "measure": False}
    snapshots(tmp_path / "broken", stop=6, **options)
    whole = run(tmp_path / "whole", **SMALL | options)
    assert same_run(run(tmp_path / "broken", **SMALL | options), whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze_after": 6}, "more than the run's 5 tasks"),
        ({"freeze_after": -1}, "0 or more"),
        ({"freeze_after": 1, "model": "frozen"}, "is for er_nc and er_keep, not frozen"),
        ({"freeze_after": 1, "model": "der"}, "is for er_nc and er_keep, not der"),
    ],
)
def test_what_cannot_be_frozen_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        quick(**options)


@pytest.mark.mammoth
def test_mammoth_leaves_the_features_frozen(launch, tmp_path):
    options, folder = SMALL | {"freeze_after": 1, "classifier": "gaussian"}, tmp_path / "run"
    arguments = flags(model="er_nc", run_dir=folder, **options)
    result = launch(MAIN, *arguments, f"--base_path={tmp_path / 'base'}")
    assert result.status == 0, result.out
    assert same_run(folder, run(tmp_path / "builtin", **options))
    assert summary(folder)["accuracy"]["head"] == printed(result.out, "cil")
