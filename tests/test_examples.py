import json
import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import ROOT, metrics, summary

from nc_extension import load_runs
from nc_extension.report.runs.study import Study
from nc_extension.report.tables.final_values import headline_table


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_pytorch_loop_gives_the_same_values_live_and_afterwards(monkeypatch):
    monkeypatch.setattr("nc_extension.store.board.Board.pictures", lambda *_: None)  # for speed
    monkeypatch.setattr("nc_extension.store.board.Board.diagnose", lambda *_: None)  # for speed
    out = run_example("pytorch_loop.py")["OUT"]
    runs = load_runs(out).set_index("tags.from")
    names = ["shallow_forgetting", "deep_forgetting", "mean_gap", "nc1_ratio", "cka"]
    assert runs.loc["training", names].tolist() == runs.loc["checkpoints", names].tolist()
    assert runs.shallow_forgetting.min() > runs.deep_forgetting.max() + 20
    study = Study.load(out)
    table = headline_table(study, study.groups).to_string()
    assert table.count(f"{runs.shallow_forgetting.iloc[0]:.1f}") == 2


def test_the_loop_with_no_buffer_keeps_its_old_classes_and_its_classifier():
    names = run_example("own_loop_no_buffer.py")
    assert names["accuracy"]["corrected classifier"] > 80 > 25 > names["accuracy"]["trained head"]
    features = names["body"](names["x"])
    assert torch.equal(names["loaded"](features), names["classifier"](features))


@pytest.mark.skipif(not find_spec("avalanche"), reason="needs avalanche-lib")
def test_the_avalanche_plugin():
    names, folder = run_example("avalanche_plugin.py"), Path("runs/avalanche")
    found, rows, model = summary(folder), metrics(folder), names["model"].eval()
    for task, own in enumerate(names["benchmark"].test_stream):
        x, y, _ = next(iter(torch.utils.data.DataLoader(own.dataset, len(own.dataset))))
        right = 100 * (model(x).argmax(1) == y).double().mean()
        assert found["accuracy"]["head"][-1][task] == pytest.approx(float(right))
    assert found["shallow_forgetting"] > found["deep_forgetting"]
    assert rows.step.max() == names["strategy"].clock.train_iterations
    assert 0 < load_runs(folder).cov_rank_observed[0] < 5  # 20 stored samples, of 8 classes


@pytest.fixture
def tiny_encoder(monkeypatch):
    transformers = pytest.importorskip("transformers", reason="needs the extra `transformers`")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    Path("tiny").mkdir()
    Path("tiny/vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=16, **sizes)
    transformers.BertModel(config).save_pretrained("tiny")
    queries = [
        [f"{intent} " * n + "e f"[: n % 4], intent] for intent in "abcd" for n in range(1, 9)
    ]
    Path("data.json").write_text(json.dumps({"train": queries, "test": queries}))
    monkeypatch.setattr("sys.argv", ["example", "data.json", "--encoder=tiny", "--n_tasks=2"])


def test_the_text_example_without_a_buffer_keeps_its_first_task(tiny_encoder, capsys):
    run_example("text_no_buffer.py")
    frozen, tuned = map(float, re.findall(r": ([\d.]+)%", capsys.readouterr().out))
    assert min(frozen, tuned) > 75  # with only the last task's intents, it would be 50


def test_the_text_example_on_a_tiny_encoder(tiny_encoder, monkeypatch, capsys, no_pictures):
    monkeypatch.setattr("nc_extension.errors.raise_on_signals", lambda: None)
    run_example("text_intents.py")
    results, printed = summary(Path("runs/intents/kept2-seed0")), capsys.readouterr().out
    gain = results["pooled"]["corrected"][-1] - results["pooled"]["head"][-1]
    assert "Report: " in printed and f"a gain of {gain:.1f} points" in printed.splitlines()[-1]
