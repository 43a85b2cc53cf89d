"""`nc-extension compare` on language models' folders, a Trainer's output and files of text."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from tiny_language import (
    N_TOKENS,
    NEW,
    OLD,
    WORDS,
    adapted,
    fine_tuned,
    own_loss,
    peft,
    pretrained,
    scored_rows,
    texts,
    tokenizer,
    transformers,
)

from nc_extension import InputError
from nc_extension.comparison.from_files.language_models import LanguageLoader
from nc_extension.data.texts import read_documents

DATA = ("--old", "old.txt", "--new", "new.jsonl", "--tolerance", "10%", "--out", "out")
IN_A_NEW_PROCESS = """
import sys
import peft, torch, transformers

model, words = eval(sys.argv[1]), transformers.AutoTokenizer.from_pretrained("out/repaired")
batch = words(sys.argv[2:], padding=True, return_tensors="pt", return_token_type_ids=False)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
print("loss", model(**batch, labels=labels).loss.item())
made = model.generate(input_ids=batch.input_ids[:1, :3], min_new_tokens=5, max_new_tokens=5)
print("text", words.decode(made[0]))
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nc_extension.comparison.language.distillation.FEWEST_STEPS", 5)
    monkeypatch.setattr("nc_extension.comparison.page.repairs_figure", lambda *_: None)
    save(pretrained("llama"), "before")
    Path("old.txt").write_text("\n".join(OLD), encoding="utf-8")
    write_lines("new.jsonl", [{"text": text} for text in NEW])


def save(model, folder, words=None):
    model.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)


def write_lines(name, records):
    Path(name).write_text("".join(f"{json.dumps(own)}\n" for own in records), encoding="utf-8")


def written(result):
    assert result.status == 0, result.err
    samples = pd.read_csv("out/samples.csv")
    return json.loads(Path("out/summary.json").read_text()), samples.assign(row=samples.row - 1)


def base():
    return transformers.AutoModelForCausalLM.from_pretrained("before")


def test_the_saved_model_gives_the_losses_in_a_new_process(cli, launch):
    save(fine_tuned("llama"), "after")
    result = cli("compare", "before", "after", *DATA)
    summary, samples = written(result)
    Path("load.py").write_text(IN_A_NEW_PROCESS)
    scored = [OLD[row] for row in scored_rows(samples)]
    loaded = launch("load.py", result.out.splitlines()[-1].strip(), *scored)
    said = dict(line.partition(" ")[::2] for line in loaded.out.splitlines())
    assert float(said["loss"]) == approx(summary["old_repaired"], abs=1e-5)
    assert len(said["text"].split()) == 8 and set(said["text"].split()) <= set(WORDS)
    assert "lm_head.weight" not in load_file("out/repaired/model.safetensors")

    page = Path("out/index.html").read_text(encoding="utf-8")
    assert "&lt;b&gt; =sum" in page and "<b> =sum" not in page
    assert not pd.read_csv("out/lost.csv").passage.str.startswith("=").any()


@pytest.mark.filterwarnings("ignore:.*(tie|save_embedding_layers|unexpected adapter keys)")
@pytest.mark.parametrize("n_added", [0, 2])
def test_an_adapter_gives_a_repaired_adapter(cli, n_added):
    model, words = base(), tokenizer()
    model.resize_token_embeddings(N_TOKENS + n_added, mean_resizing=False)
    words.add_tokens(["one", "two"][:n_added])
    after = adapted(model, modules_to_save=["embed_tokens", "lm_head"] if n_added else None)
    save(after, "after", words)
    result = cli("compare", "before", "after", *DATA)
    summary, samples = written(result)
    assert Path("out/repaired/adapter_config.json").exists()
    repaired = eval(result.out.splitlines()[-1].strip(), {"peft": peft})
    for name, own in (("before", base()), ("after", after), ("repaired", repaired)):
        assert summary[f"old_{name}"] == approx(own_loss(own, OLD, scored_rows(samples)), abs=1e-5)


def test_an_adapter_is_loaded_over_the_weights_of_before():
    save(adapted(base(), steps=1), "after")
    loader = LanguageLoader("before", torch.device("cpu"))
    earlier, later = (own.weights.tensors for own in (loader.earlier, loader.load("after")))
    assert [own.data_ptr() for own in later.values()] == [
        own.data_ptr() for own in earlier.values()
    ]


def test_an_adapter_that_changes_its_base_leaves_before_alone(cli):
    after = adapted(base(), init_lora_weights="olora")
    save(after, "after")
    summary, samples = written(cli("compare", "before", "after", *DATA))
    repaired = transformers.AutoModelForCausalLM.from_pretrained("out/repaired")
    for name, own in (("before", base()), ("after", after), ("repaired", repaired)):
        assert summary[f"old_{name}"] == approx(own_loss(own, OLD, scored_rows(samples)), abs=1e-4)


def test_a_trainers_folder_gives_every_checkpoint_and_the_one_to_take(cli):
    words = tokenizer()
    options = {"max_steps": 30, "save_steps": 6, "learning_rate": 0.005, "save_only_model": True}
    arguments = transformers.TrainingArguments("run", report_to=[], use_cpu=True, **options)
    data = [{"input_ids": ids} for ids in words(texts(2, 240, seed=1)).input_ids]
    collate = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    trainer = transformers.Trainer(base(), arguments, collate, data)
    trainer.train()
    trainer.save_model()
    diverged = load_file(file := "run/checkpoint-12/model.safetensors")
    save_file({name: value * torch.nan for name, value in diverged.items()}, file, {"format": "pt"})

    result = cli("compare", "before", "run", *DATA)
    summary, samples = written(result)
    table = pd.read_csv("out/by_checkpoint.csv").set_index("step")
    assert [*table.index] == [6, 12, 18, 24, 30] and "NaN" in table.why_no_scores[12]
    for row in table.drop(12).itertuples():
        model = transformers.AutoModelForCausalLM.from_pretrained(row.checkpoint)
        assert row.old_after == approx(own_loss(model, OLD, scored_rows(samples)), abs=1e-5)
        assert row.new_after == approx(own_loss(model, NEW, scored_rows(samples, "new")), abs=1e-5)
        assert row.recoverable == approx(1 - row.forgetting_deep / row.forgetting)
    assert summary["new_limit"] == approx(1.1 * table.new_choosing.min())
    assert [*table.allowed] == [
        *(table.new_choosing <= summary["new_limit"])
    ] and not table.allowed[6]
    (chosen,) = table[table.chosen & table.allowed].checkpoint
    assert summary["checkpoint"] == chosen and f"take {chosen}." in result.out
    assert "Over training" in Path("out/index.html").read_text(encoding="utf-8")

    shutil.rmtree("run/checkpoint-30")  # the folder's own model is now one more
    result = cli(
        "compare", "before", "run", *DATA[:2], *DATA[-2:], "--no_repair", "--fail_above", 0
    )
    assert result.status == 1 and "run forgot" in result.err and "the last one, run." in result.out


def test_several_files_are_several_rows_and_chats_use_the_later_template(cli):
    plain = tokenizer()
    plain.chat_template = None
    shutil.rmtree("before")
    save(pretrained("llama"), "before", plain)
    save(fine_tuned("llama"), "after")
    chats = [[{"role": "user", "content": "w3"}, {"role": "assistant", "content": t}] for t in OLD]
    write_lines("chats.jsonl", [{"messages": chat} for chat in chats])
    files = ("--old", "old.txt", "--old", "chats.jsonl", "--out", "out")
    _, samples = written(cli("compare", "before", "after", *files, "--no_repair"))
    assert set(pd.read_csv("out/by_class.csv")["class"]) == {"old.txt", "chats.jsonl"}
    scored = samples[samples["class"] == "chats.jsonl"].dropna()
    assert [*scored.tokens] == [len(OLD[row].split()) + 1 for row in scored.row]


def test_what_does_not_fit_is_refused(cli):
    save(fine_tuned("llama"), "other", tokenizer(WORDS[::-1]))
    save(fine_tuned("llama"), "cut", words := tokenizer())
    from tokenizers.pre_tokenizers import Whitespace

    words.backend_tokenizer.pre_tokenizer = Whitespace()
    words.save_pretrained("cut")
    save(transformers.LlamaForSequenceClassification(base().config), "classifier")
    for after, flags, message in (
        ("other", (), "different tokenizers"),
        ("cut", (), "different tokenizers"),
        ("classifier", (), "not a causal language model"),
        ("./missing", (), "does not exist"),
        ("before", ("--head", "lm_head"), "--head has no meaning"),
        ("before", ("--old", "before"), "give a .txt, .csv or .jsonl"),
    ):
        result = cli("compare", "before", after, *DATA, *flags)
        assert result.status == 2 and message in result.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.TXT", "\ufeffone, two\r\n\r\nthree\r\n"),
        ("a.txt", "one, two\rthree"),
        ("a.csv", '\ufeffText\r\n"one, two"\r\n\r\n""\r\nthree\r\n'),
        ("a.csv", "id;text;source\n1;one, two;a\n;;\n2;;a\n3;three;b"),
        ("a.csv", "\n\nid\ttext\n1\tone, two\n2\tthree"),
        ("a.jsonl", '\ufeff{"text": "one, two"}\r\n\r\n{"text": " "}\r\n{"text": "three"}'),
    ],
)
def test_files_as_people_save_them_give_the_same_documents(name, content):
    Path(name).write_bytes(content.encode())
    assert [*read_documents(Path(name)).values()] == ["one, two", "three"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"My texts\nid,text\n1,one", "start the file with the columns' names"),
        ("a.csv", b"My texts,\nid,text\n1,one", "'my texts'.*in its first line"),
        ("a.txt", "one\ntwo".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'{"question": "a", "answer": "b"}', "name the one with the documents"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', "line 2 of a.jsonl has no text"),
        ("a.jsonl", b'{"messages": "hello"}', "not a JSON list"),
    ],
)
def test_an_unclear_file_is_refused(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_documents(Path(name))
