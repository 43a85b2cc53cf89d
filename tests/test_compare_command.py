"""`nc-extension compare`, on tiny timm, Transformers and PEFT models."""

import json
import re
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from fine_tuned import trained
from PIL import Image
from pytest import approx
from timm.models._hub import save_for_hf
from torch.nn.functional import cross_entropy

from nc_extension import InputError
from nc_extension.comparison.from_files.class_names import outputs_of
from nc_extension.comparison.libraries import label_names
from nc_extension.data.texts import read_texts

transformers = pytest.importorskip("transformers", reason="needs the extra `transformers`")
peft = pytest.importorskip("peft", reason="needs the extra `transformers`")

OLD_CLASSES, NEW_CLASSES = ["sea", "<b>grass", "=sand"], ["dusk", "night"]
WORDS = [f"w{number}" for number in range(30)]


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr("nc_extension.comparison.repairs.distillation.FEWEST_STEPS", 10)
    monkeypatch.setattr("nc_extension.comparison.page.repairs_figure", lambda *_: None)


def write_images(folder, classes, seed):
    """Each class has a colour of its own. Return the files and their labels."""
    draws, found = np.random.default_rng(seed), []
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        colour = draws.integers(60, 200, 3)
        for number in range(20):
            pixels = (colour + draws.integers(-50, 50, (20, 20, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(file := folder / name / f"{number}.png")
            found.append((file, label))
    return found


def prepared(model, files):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([transform(Image.open(file)) for file, _ in files])
    return inputs, torch.tensor([label for _, label in files])


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A timm model's folder, its fine-tuned weights with a new head, and both tasks' images."""
    root = tmp_path_factory.mktemp("images")
    torch.manual_seed(0)
    small = {"input_size": (3, 16, 16)}
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=small)
    trained(model, prepared(model, write_images(root / "old", OLD_CLASSES, 0)), steps=25)
    save_for_hf(model, root / "before", {"label_names": OLD_CLASSES}, safe_serialization=True)
    model.reset_classifier(2)
    trained(model, prepared(model, write_images(root / "new", NEW_CLASSES, 1)), steps=25)
    torch.save({"state_dict": model.state_dict(), "epoch": 3}, root / "after.pt")
    return root


def sentences(first_word, seed):
    draws = np.random.default_rng(seed)
    labels = np.arange(90) % 3
    own = [WORDS[first_word + 4 * label :][:5] for label in labels]
    texts = [" ".join(draws.choice(words, draws.integers(4, 9))) for words in own]
    return pd.DataFrame({"text": texts, "label": labels})


def train_on_text(model, tokenizer, table):
    inputs = tokenizer([*table.text], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(25):
        optimizer.zero_grad()
        cross_entropy(model(**inputs).logits, torch.tensor([*table.label])).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """A BERT's folder, a LoRA adapter that gives its labels to other words, and both tasks."""
    root = tmp_path_factory.mktemp("texts")
    (root / "before").mkdir()
    (root / "before/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS]))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(root / "before")
    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    size["initializer_range"] = 0.3  # from smaller weights, training at this rate diverges
    config = transformers.BertConfig(vocab_size=40, num_labels=3, num_hidden_layers=2, **size)
    model = transformers.BertForSequenceClassification(config).eval()
    old, new = sentences(0, seed=0), sentences(15, seed=1)
    train_on_text(model, tokenizer, old).save_pretrained(root / "before")
    tokenizer.save_pretrained(root / "before")
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value", "dense"])
    adapted = peft.get_peft_model(deepcopy(model), lora)
    train_on_text(adapted, tokenizer, new).save_pretrained(root / "adapter")
    old.to_csv(root / "old.csv", index=False)
    new.to_json(root / "new.jsonl", orient="records", lines=True)
    return root


def summary():
    return json.loads(Path("out/summary.json").read_text())


EVALUATION = """
import sys, pandas, torch
samples = pandas.read_csv("out/samples.csv").query("split == 'score'")
for data, model in dict(old={old}, new={new}).items():
    own = samples[samples.data == data]
    right = [answer(model.eval(), x) == label for x, label in zip(own["sample"], own.label)]
    print("score", 100 * sum(right) / len(right))
"""
ON_IMAGES = """
import timm, PIL.Image
def answer(model, file):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return int(model(transform(PIL.Image.open(file))[None]).argmax())
"""
ON_TEXTS = """
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("out/repaired")
def answer(model, text):
    return int(model(**tokenizer(text, return_tensors="pt")).logits.argmax())
"""


def plain_scores(launch, answering, printed):
    """Load the models by the printed lines, in another process that imports nothing of ours."""
    lines = re.findall(r"(?m)^    (.+)$", printed)
    Path("plain.py").write_text(answering + EVALUATION.format(new=lines[0], old=lines[-1]))
    result = launch("plain.py")
    assert result.status == 0, result.out
    return [float(score) for score in re.findall(r"score (\S+)", result.out)]


def compare_images(cli, root, *flags, after="after.pt", old="old"):
    return cli(
        "compare", root / "before", root / after, "--old", root / old, "--out", "out", *flags
    )


def test_timm_loads_the_repair_and_gives_the_reported_scores(cli, launch, images):
    result = compare_images(cli, images, "--new", images / "new")
    assert result.status == 0, result.err
    assert summary()["head"] == "replaced"
    assert summary()["old_repaired"] > summary()["old_after"]
    assert "timm.create_model" in result.out
    reported = [summary()["old_repaired"], summary()["new_repaired"]]
    assert plain_scores(launch, ON_IMAGES, result.out) == approx(reported)
    page = Path("out/index.html").read_text()
    assert "<b>grass" not in page
    assert "&lt;b&gt;grass" in page or "grass" not in Path("out/lost.csv").read_text()
    assert "'=sand" in Path("out/by_class.csv").read_text()


def test_transformers_loads_the_repair_of_an_adapter(cli, launch, texts):
    data = ("--old", texts / "old.csv", "--new", texts / "new.jsonl", "--tolerance", "10")
    result = cli("compare", texts / "before", texts / "adapter", *data, "--out", "out")
    assert result.status == 0, result.err
    assert summary()["head"] == "kept"
    assert summary()["new_after"] > 80
    assert summary()["old_repaired"] > summary()["old_after"]
    reported = [summary()["old_repaired"], summary()["new_repaired"]]
    assert plain_scores(launch, ON_TEXTS, result.out) == approx(reported)


def test_a_saved_models_own_weights_file_stands_for_its_folder(cli, texts):
    found = []
    for models in (
        ["before", "adapter"],
        ["before/model.safetensors", "adapter/adapter_model.safetensors"],
    ):
        flags = ("--old", texts / "old.csv", "--no_repair", "--out", "out")
        assert cli("compare", *(texts / name for name in models), *flags).status == 0
        found.append(summary())
    assert found[0] == found[1]


def test_fail_above_sets_the_exit_status(cli, images):
    assert compare_images(cli, images, "--no_repair", "--fail_above", "100").status == 0
    shutil.rmtree("out")
    result = compare_images(cli, images, "--no_repair", "--fail_above", "0.5")
    assert result.status == 1
    assert f"forgot {summary()['forgetting']:.2f} points" in result.err


def test_folders_by_index_and_an_npz_score_as_folders_by_name_do(cli, images, tmp_path):
    pixels = []
    for index, name in enumerate(OLD_CLASSES):
        shutil.copytree(images / "old" / name, f"numbered/{index:02}")
        pixels += [np.array(Image.open(file)) for file in (images / "old" / name).iterdir()]
    np.savez("old.npz", x=np.stack(pixels), y=np.arange(3).repeat(20))
    found = []
    for old in ("old", tmp_path / "numbered", tmp_path / "old.npz"):
        assert compare_images(cli, images, "--no_repair", old=old).status == 0
        found.append((summary(), Path("out/by_class.csv").read_text()))
    assert found[0] == found[1] == found[2]


class Runs:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_bad_files_are_named_and_none_of_their_code_runs(cli, images, texts, tmp_path):
    torch.save({"state_dict": Runs()}, "pickled.pt")
    torch.save(timm.create_model("test_byobnet").state_dict(), "other.pt")
    Path("remote").mkdir()
    Path("remote/own.py").write_text("open('ran', 'w')")
    Path("remote/config.json").write_text(
        '{"model_type": "x", "auto_map": {"AutoConfig": "own.C"}}'
    )
    shutil.copytree(images / "old/sea", "few/sea")
    refused = {
        "pickled.pt": {"after": tmp_path / "pickled.pt"},
        "can't load .*remote": {"after": tmp_path / "remote"},
        "does not have the backbone": {"after": tmp_path / "other.pt"},
        "'dusk', 'night' of --old .* can't be matched": {"old": "new"},
        "20 different samples": {"old": tmp_path / "few"},
        "give a folder or an .npz": {"old": texts / "old.csv"},
        "missing does not exist": {"old": "missing"},
    }
    for message, change in refused.items():
        result = compare_images(cli, images, **change)
        assert (result.status, bool(re.search(message, result.err))) == (2, True), result.err
    assert not Path("ran").exists()
    assert not Path("out").exists()


def test_imagenets_classes_are_matched_by_name_wordnet_id_or_index():
    with torch.device("meta"):
        names = label_names(timm.create_model("resnet18"))
    for labels in (["Tench", "great_white_shark"], ["n01440764", "n01484850-shark"], ["0", "002"]):
        assert outputs_of(labels, names, 1000, "old", "before") == {labels[0]: 0, labels[1]: 2}
    dog_and_jacket = {"Cardigan": 264, "cardigan": 474}
    assert outputs_of(dog_and_jacket, names, 1000, "old", "before") == dog_and_jacket
    with pytest.raises(InputError, match="'crane' of old could be any of the outputs '134', '517'"):
        outputs_of(["crane"], names, 1000, "old", "before")


SAME_TEXTS = {
    "plain.csv": 'text,label\n"a, b",yes\nNA,no\n',
    "excel.csv": "\ufeffLabel;Text\r\nyes;a, b\r\nno;NA\r\n;\r\n",
    "indexed.tsv": "\tsentence\tlabel\n0\ta, b\tyes\n1\tNA\tno",
    "lines.jsonl": '{"text": "a, b", "label": "yes"}\n\n{"label": "no", "text": "NA"}\n',
}


@pytest.mark.parametrize("name", SAME_TEXTS)
def test_a_table_as_people_save_it_gives_the_same_texts(name):
    Path(name).write_bytes(SAME_TEXTS[name].encode())
    found = read_texts(Path(name))
    assert (found.texts, found.labels) == ([("a, b",), ("NA",)], ["yes", "no"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,label\na, b,yes\n", "line 2 .* has 3 fields"),
        (b"text,topic\na,b\n", "no column `label`"),
        (b"text,label\na,\n", "line 2 .* no single label"),
        (b"text,label\ncaf\xe9,a\n", "not UTF-8"),
    ],
)
def test_an_unclear_table_is_refused(content, message):
    Path("texts.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_texts(Path("texts.csv"))
