"""Every metric at once, under the changes that must leave it alone."""

import math

import numpy as np
import pytest
from helpers import blobs
from pytest import approx
from scipy.stats import ortho_group

from nc_extension import Undefined, analyze

FEATURES = ("train_features", "test_features")
SCENARIOS = ("cil", "til", "dil")
DEGREE = {"nc1_within": 2, "cov_gap": 2, "mean_gap": 1, "mean_norm": 1, "projection_norm": 1}


@pytest.fixture(params=[(scenario, seed) for scenario in SCENARIOS for seed in (0, 1)], ids=str)
def arrays(request):
    scenario, seed = request.param
    return blobs(seed, scenario=scenario) | {"probe": "converged"}


def assert_same(before, after, skip=(), scale=1):
    assert before.keys() == after.keys()
    for (name, task), value in before.items():
        if not name.startswith(skip):
            degree = next((d for start, d in DEGREE.items() if name.startswith(start)), 0)
            expected = approx(value * scale**degree, rel=1e-6, abs=1e-12, nan_ok=True)
            assert after[name, task] == expected, (name, task)


def test_rotation(arrays):
    rotation = ortho_group.rvs(12, random_state=0)
    turned = {key: arrays[key] @ rotation for key in (*FEATURES, "head_weight")}
    assert_same(analyze(**arrays), analyze(**arrays | turned))


def test_translation(arrays):
    offset = np.linspace(-40, 40, 12)
    moved = {key: arrays[key] + offset for key in FEATURES} | {
        "head_bias": -arrays["head_weight"] @ offset
    }
    assert_same(analyze(**arrays), analyze(**arrays | moved), skip=("nc5",))  # it is uncentred


@pytest.mark.parametrize("scale", [1e-3, 50])
def test_scale(arrays, scale):
    scaled = {key: arrays[key] * scale for key in FEATURES}
    scaled["head_weight"] = arrays["head_weight"] / scale  # the same logits, so the same entropy
    assert_same(analyze(**arrays), analyze(**arrays | scaled), scale=scale)


def test_row_order(arrays):
    order = np.random.default_rng(0).permutation(len(arrays["observed"]))
    rows = [key for key in arrays if key.startswith(("train", "test", "observed"))]
    assert_same(analyze(**arrays), analyze(**arrays | {key: arrays[key][order] for key in rows}))


def test_class_renaming(arrays):
    names = np.random.default_rng(0).permutation(list("zyxwvutsr"))[: len(arrays["head_weight"])]
    renamed = {key: names[arrays[key]] for key in ("train_labels", "test_labels")}
    renamed["head_weight"] = arrays["head_weight"][names.argsort()]
    assert_same(analyze(**arrays), analyze(**arrays | renamed))


DEGENERATE = {
    "empty buffer": ({"stored": 0}, {"mean_gap", "cov_gap", "mixture_weight", "cov_rank_observed"}),
    "one stored": ({"stored": 1}, {"cov_gap", "cov_rank_observed"}),
    "one sample": ({"n": 1}, {"nc1_within", "nc1_papyan", "snr", "lda_population", "lda_buffer"}),
    "d < K": ({"d": 2}, {"inactive_ratio"}),
    "one class per task": ({"per_task": 1}, {"snr", "mixture_weight"}),
    "one task": ({"n_tasks": 1}, {"snr", "mean_gap", "projection_norm_past"}),
}


def assert_undefined(found, names):
    for key, value in found.items():
        assert math.isfinite(value) or (isinstance(value, Undefined) and value.reason), key
    assert all(math.isnan(found[name, None]) for name in names)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_data_is_undefined_with_a_reason(case, scenario):
    options, names = DEGENERATE[case]
    if (case, scenario) == ("one sample", "dil"):
        names = {"snr"}  # a label has a sample from each task, and only its cells have one
    assert_undefined(analyze(**blobs(scenario=scenario, **options)), names)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("level", [0.0, 0.1])
@pytest.mark.parametrize("probe", ["paper", "converged"])
def test_dead_features(scenario, level, probe):
    arrays = blobs(scenario=scenario)
    found = analyze(
        **arrays | {key: np.full_like(arrays[key], level) for key in FEATURES}, probe=probe
    )
    assert_undefined(
        found,
        {
            "nc1_ratio",
            "nc2_cos_mean",
            "nc3_cos",
            "nc4_agreement",
            "snr",
            "lda_buffer",
            "projection_norm",
        },
    )
    assert found["nc1_within", None] == found["means_rank", None] == 0


def test_some_dead_units_change_nothing():
    arrays = blobs() | {"probe": "converged"}
    padded = {key: np.pad(arrays[key], ((0, 0), (0, 5))) for key in (*FEATURES, "head_weight")}
    assert_same(
        analyze(**arrays), analyze(**arrays | padded), skip=("lda_buffer",)
    )  # it shrinks by d
