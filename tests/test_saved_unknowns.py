"""What saved features do not say is never assumed: which rows were replayed, and which pair up."""

import json
import math

import numpy as np
import pytest
from helpers import blobs, config, metrics, run
from pytest import approx

from nc_extension import analyze, analyze_tasks

pytestmark = pytest.mark.usefixtures("no_pictures")
ARRAYS = {k: v for k, v in blobs(n_tasks=2, per_task=2, n=8, d=6).items() if k != "observed"}
FILES = [ARRAYS | {"current_task": task} for task in range(2)]
ONLY_CURRENT = ARRAYS["train_tasks"] == 1


def final(folder, metric):
    rows = metrics(folder)
    return rows[(rows.metric == metric) & rows.task.isna()].value.iloc[-1]


def test_one_file_of_several_tasks_without_observed_has_an_unknown_buffer():
    found, known = analyze(**ARRAYS), analyze(**ARRAYS, observed=ONLY_CURRENT)
    for name in ("nc1_ratio", "nc3_cos", "mean_gap", "lda_buffer"):
        assert math.isnan(found[name, None])
        assert "`observed`" in found[name, None].reason
        assert "buffer_size=0" in found[name, None].reason
    for name in ("probe_accuracy", "head_accuracy", "snr"):
        assert found[name, None] == approx(known[name, None])
    assert math.isnan(analyze(**ARRAYS, buffer_size=5)["nc1_ratio", None])


def test_a_first_or_only_task_has_no_buffer_to_know_of():
    first = analyze(**FILES[0], observed=~ONLY_CURRENT)
    assert analyze(**FILES[0]) == approx(first, nan_ok=True)
    alone = {key: ARRAYS[key] for key in ("train_features", "train_labels")}
    assert analyze(**alone) == approx(analyze(**alone, observed=np.ones(32)), nan_ok=True)


@pytest.mark.parametrize("size", ["buffer_size", "buffer_percent"])
def test_with_no_buffer_only_the_current_task_is_observed(cli, size):
    expected = analyze(**ARRAYS, observed=ONLY_CURRENT)
    ratio = approx(expected["nc1_ratio", None])
    assert final(analyze_tasks(FILES, "run", **{size: 0}).path, "nc1_ratio") == ratio
    assert analyze(**ARRAYS, **{size: 0}) == approx(expected, nan_ok=True)
    np.savez("f.npz", **ARRAYS)
    assert json.loads(cli("analyze", "f.npz", f"--{size}=0", "--json").out)["nc1_ratio"] == ratio


def test_a_series_without_observed_has_its_forgetting_and_an_unknown_buffer(capsys):
    found = analyze_tasks(FILES, "run", buffer_size=5).summary
    assert "`observed`" in found["undefined"].get("nc1_ratio", "")
    assert found["deep_forgetting"] is not None
    assert capsys.readouterr().err == ""


def test_the_probe_is_the_converged_one_unless_the_files_name_another():
    for named in ({}, {"probe": "paper"}):
        folder = analyze_tasks([own | named for own in FILES], f"run{len(named)}").path
        assert config(folder)["settings"]["probe"] == named.get("probe", "converged")
    tiny = ARRAYS | {key: ARRAYS[key] / 1e4 for key in ("train_features", "test_features")}
    by_name = {name: analyze(**tiny, probe=name) for name in ("converged", "paper")}
    assert analyze(**tiny) == approx(by_name["converged"], nan_ok=True)
    assert by_name["paper"]["probe_accuracy", None] < by_name["converged"]["probe_accuracy", None]


def in_order(arrays, rows):
    return arrays | {key: arrays[key][rows] for key in arrays if key.startswith("test_")}


@pytest.mark.parametrize("more", [{}, {"probe": "paper", "probe_classes": "seen"}])
@pytest.mark.parametrize("swapped", [[0, 4], [0, 4, 8, 12, 16, 20]])
def test_rows_that_swap_within_a_class_give_a_cka_of_one_or_none(swapped, more):
    rows = np.arange(32).reshape(4, 8).T.flatten()  # the classes take turns
    later = rows.copy()
    later[swapped] = rows[swapped[::-1]]
    more = more | {"test_predictions": ARRAYS["test_labels"]}

    def files(**ids):
        return [in_order(FILES[0] | more | ids, rows), in_order(FILES[1] | more | ids, later)]

    assert "test_ids" in analyze_tasks(files(), "plain").summary["undefined"].get("cka", "")
    assert final(analyze_tasks(files(test_ids=np.arange(32)), "ids").path, "cka") == approx(1)


def test_a_runs_own_files_keep_their_cka_in_any_order(tmp_path):
    live = run(tmp_path / "live", n_classes=4, n_tasks=2, n_iters=10, save_features="all")
    last = dict(np.load(live / "features.npz"))
    rows = np.arange(len(last["test_labels"]))
    own = last["test_labels"] == 0
    rows[own] = rows[own][::-1]
    np.savez("features.npz", **in_order(last, rows))
    again = analyze_tasks([live / "features-task0.npz", "features.npz"], "again").path
    assert final(again, "cka") == approx(final(live, "cka"))


def test_entropies_need_the_logits_if_the_heads_weights_do_not_give_the_predictions():
    weight = ARRAYS["head_weight"] * np.array([[1], [30], [1], [0.1]])
    arrays = ARRAYS | {"head_weight": weight, "observed": np.ones(32)}
    directions = weight / np.linalg.norm(weight, axis=1, keepdims=True)
    by_cosine, linear = ((arrays["test_features"] @ w.T).argmax(1) for w in (directions, weight))
    found, expected = analyze(**arrays, test_predictions=by_cosine), analyze(**arrays)
    assert math.isnan(found["entropy_past", None])
    assert "train_logits" in found["entropy_past", None].reason
    assert found["nc3_cos", None] == expected["nc3_cos", None]
    assert analyze(**arrays, test_predictions=linear) == approx(expected, nan_ok=True)
