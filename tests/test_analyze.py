import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import BETWEEN_STEPS, ROOT, blobs, metrics, run
from pytest import approx
from safetensors.torch import save_file
from scipy.io import savemat

from nc_extension import InputError, analyze
from nc_extension.inputs.from_arrays import to_snapshot
from nc_extension.readouts import lda, pictures
from nc_extension.readouts.base import Context


@pytest.mark.parametrize("scenario", ["cil", "til", "dil"])
@pytest.mark.parametrize("probe", ["paper", "converged"])
def test_saved_features_give_the_runs_own_numbers(tmp_path, scenario, probe):
    folder = run(
        tmp_path / "run", scenario=scenario, probe=probe, probe_classes="all", save_features="all"
    )
    rows = metrics(folder)
    for name, step in (("features.npz", 150), ("features-task1.npz", 60)):
        of_a_run = f"forgetting|loss|incremental|cka|learning|debias|{BETWEEN_STEPS}"
        own = rows[(rows.step == step) & ~rows.metric.str.contains(of_a_run)]
        expected = {
            (r.metric, None if math.isnan(r.task) else r.task): r.value for r in own.itertuples()
        }
        assert analyze(folder / name) == approx(expected, rel=1e-9, nan_ok=True)


def test_table_and_json(cli):
    np.savez("f.npz", **blobs(stored=1))
    table, flat = cli("analyze", "f.npz"), cli("analyze", "f.npz", "--json", "--scenario", "til")
    assert "task 2" in table.out
    assert "Undefined where a covariance needs two samples: cov_gap" in table.out
    values = json.loads(flat.out, parse_constant=pytest.fail)
    assert values["cov_gap"] is None
    assert values["means_rank"] == 6
    assert "cov_gap is undefined: a covariance" in flat.err


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y + 1,
        lambda y: 10 * y - 20,
        lambda y: y[:, None],
        lambda y: y.astype(np.float32),
        lambda y: np.array([f"é {c}" for c in y]),
        lambda y: y.astype("S"),
        lambda y: pd.Series([f"class {c}" for c in y]),
        torch.tensor,
    ],
)
def test_labels_and_tasks_in_any_form(form):
    arrays = blobs()
    changed = {
        key: form(value) for key, value in arrays.items() if key.endswith(("labels", "tasks"))
    }
    assert analyze(**arrays | changed) == approx(analyze(**arrays), nan_ok=True)


def test_what_can_be_inferred():
    arrays = blobs(scenario="til")
    expected = approx(analyze(**arrays), nan_ok=True)
    local = {key: arrays[key] % 3 for key in ("train_labels", "test_labels")}
    assert analyze(**arrays | local) == expected
    assert analyze(**arrays | {"test_tasks": None}) == expected
    wider = {key: arrays[key] + 2 for key in local} | {
        "head_weight": np.pad(arrays["head_weight"], ((2, 3), (0, 0)))
    }
    assert analyze(**arrays | wider) == expected


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("train_features", lambda x: x * np.nan),
        ("train_features", lambda x: x.reshape(-1, 3, 2, 2)),
        ("train_features", lambda x: x * 1e200),
        ("test_features", lambda x: x * 1e-200),
        ("head_weight", lambda w: w * 1e200),
        ("train_labels", lambda y: y * 1e200),
        ("train_labels", lambda y: np.eye(9)[y] * 0.9),
        ("test_features", lambda x: x[:, :3]),
        ("train_labels", lambda y: y[:-1]),
        ("train_labels", lambda y: y + 0.5),
        ("train_labels", lambda y: y.astype(object)),
        ("test_labels", lambda y: y + 1),
        ("test_tasks", lambda t: t[::-1]),
        ("observed", lambda mask: mask.nonzero()[0]),
        ("observed", np.zeros_like),
        ("head_weight", lambda w: w[:4]),
        ("scenario", lambda _: "other"),
    ],
)
def test_bad_arrays_are_refused_by_key(cli, key, change):
    arrays = blobs()
    np.savez("f.npz", **arrays | {key: change(arrays[key])})
    result = cli("analyze", "f.npz")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert key in result.err


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"train_logits": np.zeros((5, 9))}, "train_logits"),
        ({"train_logits": np.zeros((270, 4))}, "train_logits is for 4 classes"),
        ({"train_logits": np.full((270, 9), np.nan)}, "train_logits holds NaN"),
        ({"observed_unknown": "lost"}, "both are given"),
        ({"head_labels": np.arange(9) + 1}, "head_labels lacks '0'"),
        ({"head_labels": np.zeros(9)}, "head_labels needs"),
        ({"train_labels": ["a", None] * 135}, "train_labels must be values of one kind"),
        ({"observed": [None] * 270}, "observed must be values of one kind"),
        ({"train_features": [[1, 2], [3]]}, "train_features must be values of one kind"),
        ({"train_task": np.zeros(270)}, "Did you mean 'train_tasks'"),
        ({"readouts": "svm"}, "svm is unknown"),
    ],
)
def test_bad_keywords(given, cause):
    with pytest.raises(InputError, match=cause):
        analyze(**blobs() | given)


def test_bad_files(tmp_path):
    (tmp_path / "text.npz").write_text("no archive")
    np.savez("other.npz", np.eye(2), np.arange(2))
    for name, cause in {
        "absent": "not a file",
        "text": "not a complete",
        "other": "train_features is missing: other.npz holds 'arr_0', 'arr_1'",
    }.items():
        with pytest.raises(InputError, match=cause):
            analyze(f"{name}.npz")
    with pytest.raises(InputError, match="--scenario dil"):
        analyze(**blobs(scenario="dil") | {"scenario": "cil"})


def fitted(**shape):
    """Make blobs with a head that classifies them well, so that a misplaced row shows."""
    arrays = blobs(**shape)
    x, y = arrays["train_features"], arrays["train_labels"]
    means = np.stack([x[y == label].mean(0) for label in range(y.max() + 1)])
    return arrays | {"head_weight": means, "head_bias": -(means**2).sum(1) / 2}


def renamed(arrays, part, names):
    keys = (f"train_{part}", f"test_{part}")
    return arrays | {key: np.asarray(names)[arrays[key]] for key in keys}


def test_numbers_as_text_count_as_numbers():
    arrays = fitted(n_tasks=12, per_task=2, n=6)
    expected = analyze(**arrays)
    assert expected["head_accuracy", None] > 75
    text = renamed(arrays, "labels", [str(label) for label in range(24)])
    text = renamed(text, "tasks", [f"task{task}" for task in range(12)])
    assert analyze(**text) == approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ([f"c{5 + i}" for i in range(9)], "as"),
        ([3, 5, 7, 2, 6, 8, 0, 1, 4], "as they were learned"),
    ],
)
def test_a_head_in_another_order_is_refused_or_named(names, order):
    arrays = fitted()
    expected, other = analyze(**arrays), renamed(arrays, "labels", names)
    with pytest.raises(InputError, match=f"seem to be in order {order}.*head_labels"):
        analyze(**other)
    by_letter = {key: arrays[key][np.argsort(names)] for key in ("head_weight", "head_bias")}
    for found in (analyze(**other, head_labels=names), analyze(**other | by_letter)):
        for name in ("head_accuracy", "nc3_distance", "entropy_past"):
            assert found[name, None] == approx(expected[name, None])


@pytest.mark.parametrize("names", [list("abcdefghi"), np.arange(1, 10), np.arange(9) * 10])
def test_predictions_are_labels_and_never_rows(names):
    arrays = blobs()
    rows, named = arrays["test_labels"], renamed(arrays, "labels", names)
    assert analyze(**named, test_predictions=named["test_labels"])["head_accuracy", None] == 100
    with pytest.raises(InputError, match=r"test_predictions holds .* not rows"):
        analyze(**named, test_predictions=rows)


def test_predictions_within_each_head_need_labels_that_start_again():
    arrays = blobs(scenario="til")
    local = {key: arrays[key] % 3 for key in ("train_labels", "test_labels")}
    given = {"test_predictions": local["test_labels"]}
    assert analyze(**arrays | local | given)["head_accuracy", None] == 100
    with pytest.raises(InputError, match="test_predictions starts again"):
        analyze(**arrays | given)


def test_a_prediction_of_a_class_that_the_file_lacks_is_wrong():
    arrays = blobs()
    given = np.where(arrays["test_tasks"] == 0, 50, arrays["test_labels"])
    found = analyze(**arrays, test_predictions=given)
    assert [found["head_accuracy", task] for task in range(3)] == [0, 100, 100]


def test_a_stray_key_is_named_with_the_nearest(cli):
    arrays = blobs()
    arrays |= {"train_task": arrays["train_tasks"], "buffer": arrays.pop("observed")}
    np.savez("f.npz", **arrays, epoch=np.array([{}], object))
    result = cli("analyze", "f.npz")
    assert result.status == 0
    assert result.err.splitlines() == [
        "f.npz has the key 'train_task', which is ignored. Did you mean 'train_tasks'?",
        "f.npz has the key 'buffer', which is ignored. Did you mean 'observed'?",
        "f.npz has the key 'epoch', which is ignored. docs/saved-features.md lists the keys.",
    ]


@pytest.mark.parametrize(("key", "written"), [("head_bias", "bias"), ("train_tasks", "train_task")])
def test_a_misspelt_key_whose_absence_would_change_the_numbers_is_refused(key, written):
    arrays = fitted()
    arrays[written] = arrays.pop(key)
    del arrays["test_tasks"]
    np.savez("f.npz", **arrays)
    with pytest.raises(InputError, match=f"has the key '{written}' and no '{key}'"):
        analyze("f.npz")


def test_a_head_whose_order_is_in_doubt_gives_no_numbers():
    learned = renamed(fitted(), "labels", [3, 5, 7, 2, 6, 8, 0, 1, 4])
    found = analyze(**learned, test_predictions=learned["test_labels"])
    assert found["head_accuracy", None] == 100
    for name in ("nc3_cos", "entropy_past"):
        assert "head_labels" in found[name, None].reason
    weak = renamed(
        fitted() | {"head_bias": 1e3 * np.eye(9)[0]}, "labels", [f"c{5 + i}" for i in range(9)]
    )
    assert "head_labels" in analyze(**weak)["head_accuracy", None].reason


def test_every_kind_of_file_gives_the_same_values(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    arrays = blobs(scenario="til")
    tensors = {k: torch.tensor(v) for k, v in arrays.items() if k != "scenario"}
    for split in ("train", "test"):
        rounded = tensors[f"{split}_features"].bfloat16()
        arrays[f"{split}_features"] = rounded.float().numpy()
        tensors[f"{split}_features"] = rounded[:, :, None, None]
        tensors[f"{split}_labels"] = torch.eye(9)[tensors[f"{split}_labels"]]
    save_file(tensors, "f.safetensors", {"scenario": "TIL", "format": "pt"})
    text = {"train_tasks": arrays["train_tasks"].astype(str), "scenario": "til", "head_bias": None}
    weight = {"head_weight": torch.nn.Parameter(tensors["head_weight"])}
    torch.save(tensors | text | weight | {"observed": arrays["observed"].tolist()}, "f.PTH")
    np.savez_compressed("f.npz", **arrays)
    for name in ("f.safetensors", "f.PTH", "f.npz"):
        assert analyze(f"~/{name}") == approx(analyze(**arrays), nan_ok=True)
        Path(name).write_bytes(Path(name).read_bytes()[:-50])
        with pytest.raises(InputError, match=name):
            analyze(name)
    for content, cause in ((torch.eye(2), "holds a Tensor"), ({"a": Path()}, "than plain data")):
        torch.save(content, "g.pt")
        with pytest.raises(InputError, match=cause):
            analyze("g.pt")


def test_a_released_file_without_its_buffer_has_an_unknown_one():
    (path,) = (ROOT / "tests/released/runs").glob("*-cil-*/features.npz")
    arrays = dict(np.load(path))
    observed, known = arrays.pop("observed"), analyze(path)
    np.savez("unlisted.npz", **arrays)
    found = analyze("unlisted.npz")
    assert known["mean_gap", None] > 0
    assert "add the mask `observed`" in found["mean_gap", None].reason
    assert found["probe_accuracy", None] == known["probe_accuracy", None]
    assert analyze("unlisted.npz", observed=observed) == approx(known, nan_ok=True)


@pytest.mark.parametrize("scale", [1e-28, 1e28])
def test_values_at_the_limits(scale):
    arrays = blobs() | {"probe": "converged", "readouts": "knn"}
    scaled = {key: np.float32(arrays[key] * scale) for key in ("train_features", "test_features")}
    expected, found = analyze(**arrays), analyze(**arrays | scaled)
    for name in ("snr", "nc1_papyan", "probe_accuracy", "knn_accuracy", "lda_buffer", "means_rank"):
        assert found[name, None] == approx(expected[name, None])
    assert found["cov_gap", None] / scale**2 == approx(expected["cov_gap", None])


def test_row_ids_in_place_of_labels_are_refused_at_once():
    with pytest.raises(InputError, match=r"train_labels holds 30,000 .* limit of 25,000"):
        analyze(train_features=np.ones((30_000, 1)), train_labels=np.arange(30_000))


def test_few_wide_rows_give_the_same_classifiers_within_their_span(monkeypatch):
    snapshot = to_snapshot({key: np.asarray(value) for key, value in blobs(n=4, d=60).items()})

    def fitted_classifiers():
        context, test = Context("cil", 2, "paper"), snapshot.test.features
        fits = [lda.with_covariance(context, snapshot.train, ledoit_wolf=s) for s in (False, True)]
        return [fit.scores(test) for fit in fits], pictures.pictures_of(snapshot)["plane_points"]

    expected = fitted_classifiers()
    for module in (lda, pictures):
        monkeypatch.setattr(module, "WIDE", 10)
    torch.testing.assert_close(fitted_classifiers(), expected)


def test_50_000_dimensions_need_no_square_matrix():
    """A 50,000 × 50,000 matrix would take 20 GB."""
    labels = np.arange(12) % 2
    x = np.random.default_rng(0).normal(size=(12, 50_000)) + labels[:, None]
    arrays = {"train_features": x, "train_labels": labels, "test_features": x[:4]}
    arrays["test_labels"] = labels[:4]
    assert analyze(**arrays)["lda_buffer", None] == 100
    assert pictures.pictures_of(to_snapshot(arrays))["plane_points"].shape == (12, 2)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", np.save),
        ("x.mat", lambda name, rows: savemat(name, {"train_features": rows})),
        ("x.csv", np.savetxt),
    ],
)
@pytest.mark.parametrize("command", [["analyze"], ["train", "--data_path"]])
def test_a_format_that_is_not_read_is_named_with_those_that_are(cli, command, name, save):
    save(name, np.eye(3))
    result = cli(*command, name)
    _, cause = result.err.split(f"{name} is ")
    assert result.status == 2
    assert all(suffix in cause for suffix in (name[1:], ".npz", ".pt", ".safetensors"))
