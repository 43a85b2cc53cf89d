"""Which runs a report takes, and which it averages."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from made_up import write_run
from pytest import approx

from nc_extension import InputError, load_metrics, load_runs
from nc_extension.report.findings import caveats
from nc_extension.report.runs.study import Study
from nc_extension.store.summaries import summary_path, write_run_summary


def said(study):
    return "\n".join(caveats.in_words([*study.left_out, *caveats.left_out_in_part(study)]))


def names(study):
    return [study.method(group).name for group in study.groups]


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def drop_last_rows(count):
    return lambda data: b"".join(data.splitlines(keepends=True)[:-count])


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("metrics.csv", lambda data: data[: len(data) // 2]),
        ("metrics.csv", lambda data: data[:-2]),
        ("metrics.csv", drop_last_rows(1)),
        ("metrics.csv", drop_last_rows(10)),
        ("metrics.csv", lambda data: b""),
        ("metrics.csv", lambda data: data.splitlines(keepends=True)[0]),
        ("metrics.csv", lambda data: data.replace(b",", b";")),
        ("metrics.csv", lambda data: data.replace(b"ting,,30.0", b"ting,,31.0")),
        ("metrics.csv", lambda data: b"\xff\x00" * 50 + b"\n"),
        ("metrics.csv", None),
        ("summary.json", lambda data: data[:40]),
        ("summary.json", lambda data: b"[]"),
        ("summary.json", lambda data: b'{"status": "complete"}'),
        ("summary.json", None),
        ("config.json", lambda data: data[:40]),
        ("config.json", lambda data: data.replace(b'"format": 2', b'"format": 3')),
        ("config.json", lambda data: data.replace(b'"n_train"', b'"other"')),
        ("config.json", None),
    ],
)
def test_a_damaged_run_is_named_with_its_file_and_stops_nothing(tmp_path, file, change):
    write_run(tmp_path / "good", seed=1)
    path = write_run(tmp_path / "bad", {"head_accuracy": 10}, seed=2) / file
    edit(path, change) if change else path.unlink()
    study = Study.load(tmp_path)
    assert f"Left out of the report: bad ({file} " in said(study)
    assert [group.final("head_accuracy").mean for group in study.groups] == [40]
    with pytest.warns(UserWarning, match=f"bad is damaged: {file}"):
        assert load_runs(tmp_path).head_accuracy.dropna().tolist() == [40]
        assert set(load_metrics(tmp_path).run) == {str(tmp_path / "good")}


def test_a_real_run_truncated_at_any_row_never_gives_other_final_values(tmp_path):
    (source,) = (ROOT / "tests/released/runs").glob("*-cil-*")
    folder = shutil.copytree(source, tmp_path / "run")
    lines = (folder / "metrics.csv").read_bytes().splitlines(keepends=True)
    for count in (*np.random.default_rng(0).integers(len(lines), size=8), *range(-4, 0)):
        (folder / "metrics.csv").write_bytes(b"".join(lines[:count]))
        with pytest.raises(InputError, match=r"run: metrics\.csv"):
            Study.load(tmp_path)


def test_files_that_an_editor_saved_again_give_the_same_values(tmp_path):
    folder = write_run(tmp_path / "run", {"snr": 1 / 3})
    clean = load_runs(tmp_path)
    for name in ("metrics.csv", "summary.json", "config.json"):
        edit(folder / name, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    pd.testing.assert_frame_equal(load_runs(tmp_path), clean)


def test_unfinished_runs_have_no_final_value_and_say_why(tmp_path):
    write_run(tmp_path / "done", seed=1)
    write_run(tmp_path / "plain", seed=2, measure=False)
    for name, summary in {
        "a": {"status": "running"},
        "b": {"status": "failed", "error": "NaN"},
    }.items():
        (write_run(tmp_path / name) / "summary.json").write_text(json.dumps(summary))
    text = said(Study.load(tmp_path))
    assert "a (it is still running, or was killed)" in text
    assert "b (it failed: NaN)" in text
    assert "plain (it ran with --measure off)" in text
    assert load_runs(tmp_path).head_accuracy.isna().tolist() == [True, True, False, False]


def test_a_truncated_picture_costs_only_the_pictures(tmp_path):
    folder = write_run(tmp_path / "run")
    np.savez(folder / "pictures-task1.npz", gram=np.eye(6))
    edit(folder / "pictures-task1.npz", lambda data: data[:-30])
    study = Study.load(tmp_path)
    assert "Left out of the pictures: run (pictures-task1.npz can't be read)" in said(study)
    assert study.groups[0].trials[0].pictures(1) == {}


def test_a_seed_counts_once_and_the_other_run_is_named(tmp_path):
    shutil.copytree(write_run(tmp_path / "a"), tmp_path / "copy")
    write_run(tmp_path / "other", {"head_accuracy": 10})
    study = Study.load(tmp_path)
    assert "copy (it repeats a, with the same results)" in said(study)
    assert "other (it has the settings and seed of a, but other results; if it" in said(study)
    assert [(len(g.trials), g.final("head_accuracy").mean) for g in study.groups] == [(1, 40)]


def test_runs_that_differ_only_in_measuring_pool_their_metrics(tmp_path):
    write_run(tmp_path / "a", {"snr": 2, "nc1_ratio": 5}, nc_every=0)
    write_run(tmp_path / "b", {"nc1_ratio": lambda step: 5}, nc_every=10)
    write_run(tmp_path / "c", {"nc1_ratio": 7}, seed=2000, nc_every=0)
    write_run(tmp_path / "d", probe_classes="all")
    study = Study.load(tmp_path)
    _, group = study.groups
    assert not study.left_out
    assert list(study.benchmarks) == [
        "digits, probe on all classes",
        "digits, probe on seen classes",
    ]
    assert (group.trials[0]["snr"], len(group.trials[0].curve("nc1_ratio"))) == (2, 12)
    assert group.curve("nc1_ratio")["mean"].to_dict() == {40: 6, 80: 6, 120: 6}


def test_other_images_under_one_name_are_never_averaged(tmp_path):
    write_run(tmp_path / "old", seed=1)
    write_run(tmp_path / "a", seed=2, config={"data_digest": "aaaa"})
    assert len(Study.load(tmp_path).groups) == 1
    write_run(tmp_path / "b", seed=3, config={"data_digest": "bbbb"})
    assert len(Study.load(tmp_path).benchmarks) == 3


def test_cropped_photos_are_another_method_and_undigested_ones_other_data(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed, digest in enumerate(["aaaa", "aaaa-cropped", None]):
        config = {"data_digest": digest} if digest else {"format": 1}
        settings = {"preset": "custom", "data_path": str(tmp_path / "photos"), "seed": seed}
        write_run(tmp_path / "runs" / str(seed), config=config, **settings)
    study = Study.load(tmp_path / "runs")
    assert [len(groups) for groups in study.benchmarks.values()] == [2, 1]
    assert names(study)[:2] == ["er_nc", "er_nc, photos cropped"]


def test_a_summary_keeps_its_probe_and_probes_are_never_averaged(tmp_path):
    for seed, probe in enumerate(["paper", "converged"]):
        folder = write_run(tmp_path / "out" / probe, seed=seed, probe=probe)
        write_run_summary(folder, summary_path(folder, tmp_path / "kept"))
    assert 'probe":' not in (tmp_path / "kept/paper.summary.json").read_text().split("\n")[2]
    for study in (Study.load(tmp_path / "out"), Study.load(tmp_path / "none", tmp_path / "kept")):
        assert list(study.benchmarks) == ["digits, converged probe", "digits, paper probe"]


def test_a_models_code_is_named_only_where_nothing_else_tells_runs_apart(tmp_path):
    variants = [("der", "a" * 16, 0.1), ("der", None, 0.1), ("der", "b" * 16, 0.2)]
    for index, (model, code, lr) in enumerate([*variants, ("er", "c" * 16, 0.1)]):
        write_run(tmp_path / str(index), model=model, model_code=code, lr=lr)
    study = Study.load(tmp_path)
    assert sorted(names(study)) == [
        *("der, learning rate 0.1, code aaaaaa", "der, learning rate 0.1, code not recorded"),
        *("der, learning rate 0.2", "er"),
    ]
    assert "code" not in str(list(study.unsaid(study.groups).values()))


@pytest.mark.parametrize("summarised", [False, True])
def test_a_runs_warning_stands_beside_its_numbers_as_text(cli, tmp_path, no_pictures, summarised):
    write_run(tmp_path / "out" / "quiet", model="der")
    folder = write_run(tmp_path / "out" / "loud")
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(summary | {"warnings": ["<b>Its head</b>."]}))
    write_run_summary(folder, summary_path(folder, tmp_path / "kept"))
    if summarised:
        shutil.rmtree(folder)
    table = cli("report", "out", "--summaries", "kept").out.split("\n\n")[0]
    assert table.endswith("Warning from 'loud': <b>Its head</b>.")
    _, ours, other = (tmp_path / "out/report/index.html").read_text().split('class="diagnosis"')
    assert "&lt;b&gt;Its head&lt;/b&gt;." in ours and "Its head" not in other


def test_methods_are_named_in_words_by_what_differs(tmp_path):
    variants = [{}, {"optim_wd": 0}, {"bottleneck_dim": 2}, {"head_init": "norm_matched"}]
    variants += [{"model": "der", "mammoth_flags": (f"--alpha={a}",)} for a in (10, 0.3, 2)]
    for index, settings in enumerate(reversed(variants)):
        write_run(tmp_path / str(index), **settings)
    study = Study.load(tmp_path)
    assert names(study) == [
        *("er_nc", "er_nc, weight decay 0", "er_nc, norm-matched heads", "er_nc, bottleneck 2"),
        *("der, alpha 0.3", "der, alpha 2", "der, alpha 10"),
    ]
    assert "learning rate 0.03" in study.unsaid(study.groups)[study.method(study.groups[-1])]
    write_run(tmp_path / "other", preset="cifar100-cpu")
    assert names(Study.load(tmp_path))[:2] == ["er_nc", "er_nc"]


def test_a_users_loop_shows_only_what_the_user_gave(tmp_path):
    for name, tags in {"a": {"lr": 1}, "b": {"lr": 1}, "c": {"lr": 2}}.items():
        write_run(tmp_path / name, {"head_accuracy": ord(name) - 90}, own={"tags": tags})
    study = Study.load(tmp_path)
    assert names(study) == ["own_loop, lr 1", "own_loop, lr 2"]
    assert study.groups[0].final("head_accuracy").mean == 7.5  # with no seed, both are kept
    assert study.groups[0].buffer.label == "not given"
    table = load_runs(tmp_path)
    assert table[["lr", "seed", "buffer_percent", "preset"]].isna().all(axis=None)
    assert table["tags.lr"].tolist() == [1, 1, 2]


def test_a_tag_named_seed_is_the_seed_and_a_gap_in_one_seed_keeps_the_curve(tmp_path):
    for seed, snr in {1: [1, 2, 3], 2: [3, np.nan, np.nan]}.items():
        write_run(tmp_path / str(seed), {"snr": snr}, own={"tags": {"seed": seed}})
    (group,) = Study.load(tmp_path).groups
    assert [trial.seed for trial in group.trials] == [1, 2]
    assert group.curve("snr")["mean"].tolist() == [2, 2, 3]
    assert group.curve("snr")["margin"].isna().tolist() == [False, True, True]


def test_a_released_loop_that_counted_no_steps(tmp_path):
    values = {"snr": [1, 2, 3], "nc2_cos_std": [0, 0.2, 0.1]}
    folder = write_run(tmp_path / "run", values, lr=0.5, config={"host": "attached", "format": 1})
    config = json.loads((folder / "config.json").read_text())
    config["settings"].pop("tags", None)
    (folder / "config.json").write_text(json.dumps(config))
    pd.read_csv(folder / "metrics.csv").assign(step=0).to_csv(folder / "metrics.csv", index=False)
    (group,) = Study.load(tmp_path).groups
    assert (group["lr"], group["optim_wd"], group.trials[0].seed) == (0.5, None, None)
    assert group.curve("snr")["mean"].to_dict() == {1: 1, 2: 2, 3: 3}
    assert group.final("snr").mean == 3
    assert group.curve("nc2_cos_std")["mean"].to_dict() == approx({2: 0.2, 3: 0.1})


def test_linked_runs_are_found_once_and_other_programs_files_are_not(tmp_path):
    write_run(tmp_path / "elsewhere" / "run")
    (tmp_path / "here" / "lightning").mkdir(parents=True)
    (tmp_path / "here" / "lightning" / "metrics.csv").write_text("epoch,loss\n")
    for name, target in {"a": "elsewhere/run", "b": "elsewhere/run", "loop": "here"}.items():
        (tmp_path / "here" / name).symlink_to(tmp_path / target)
    assert load_runs("here").run.tolist() == ["here/a"]


def test_no_runs(cli):
    result = cli("report", ".")
    assert (result.status, "holds no run" in result.err) == (2, True)
