"""The callback in a real Trainer, on tiny models whose output changes if padding is not masked."""

import pytest
import torch
from helpers import metrics, summary
from pytest import approx
from torch.nn.utils.rnn import pad_sequence

transformers = pytest.importorskip("transformers", reason="needs the extra `transformers`")
from nc_extension.integrations.transformers import ForgettingCallback  # noqa: E402

pytestmark = pytest.mark.usefixtures("no_pictures")
SHARED = {"vocab_size": 30, "num_labels": 4, "pad_token_id": 0, "initializer_range": 0.2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(**SHARED, **LAYERS, intermediate_size=32),
    "roberta": lambda: transformers.RobertaConfig(**SHARED, **LAYERS, intermediate_size=32),
    "gpt2": lambda: transformers.GPT2Config(**SHARED, **LAYERS, bos_token_id=1, eos_token_id=1),
}


def intents(seed):
    """Two tasks of two classes. A sentence has 2 to 20 words, and a column that is not used."""
    rng, tasks = torch.Generator().manual_seed(seed), [[], []]
    for label in torch.arange(4).repeat(30).tolist():
        length = int(torch.randint(2, 21, (), generator=rng))
        words = 2 + 5 * label + torch.randint(12, (length,), generator=rng)
        tasks[label // 2].append({"input_ids": words.tolist(), "label": label, "text": "unused"})
    return tasks


def collate(items):
    assert "text" not in items[0]
    ids = pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
    labels = torch.tensor([item["label"] for item in items])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


TRAIN, TEST = intents(0), intents(1)


def learn(kind, callbacks, model=None, tasks=(0, 1)):
    transformers.set_seed(0)
    model = model or transformers.AutoModelForSequenceClassification.from_config(CONFIGS[kind]())
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", learning_rate=0.01, max_steps=20, **quiet)
    for task in tasks:
        data = TRAIN[task] + TRAIN[0][: 6 * task]
        trainer = transformers.Trainer(
            model, arguments, data_collator=collate, train_dataset=data, callbacks=callbacks
        )
        trainer.train()
    return trainer


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_head_has_the_trainers_own_accuracy(kind, tmp_path, capsys):
    callback = ForgettingCallback(TRAIN, TEST, "run", nc_every=10, probe="converged")
    trainer = learn(kind, [callback])
    assert "The " not in capsys.readouterr().err  # no warning of ours
    results = summary(tmp_path / "run")
    assert results["status"] == "complete" and "nc3_cos" not in results["undefined"]
    for task, data in enumerate(TEST):
        output = trainer.predict(data)
        own = 100 * (output.predictions.argmax(1) == output.label_ids).mean()
        assert results["accuracy"]["head"][-1][task] == approx(own)
    rows = metrics(tmp_path / "run")
    assert rows.step.unique().tolist() == [10, 20, 30, 40]
    assert rows[rows.metric == "cov_rank_observed"].value.iloc[-1] == 2  # three of each old class


def test_padding_matters_and_training_is_the_same_without_the_callback():
    model = learn("bert", [ForgettingCallback(TRAIN, TEST, "run", nc_every=7)]).model.eval()
    torch.testing.assert_close(
        model.state_dict(), learn("bert", []).model.state_dict(), rtol=0, atol=0
    )
    batch = collate([{"input_ids": item["input_ids"], "label": 0} for item in TEST[0]])
    masked, unmasked = model(**batch).logits, model(batch["input_ids"]).logits
    assert (masked.argmax(1) != unmasked.argmax(1)).sum() >= 3


def test_a_second_script_continues_the_run():
    whole = ForgettingCallback(TRAIN, TEST, "whole", corrected_head=True)
    learn("bert", [whole])
    first = ForgettingCallback(TRAIN, TEST, "run", corrected_head=True)
    model = learn("bert", [first], tasks=[0]).model
    first.close()
    second = ForgettingCallback(TRAIN, TEST, "run", corrected_head=True, start_task=1)
    learn("bert", [second], model, tasks=[1])
    assert second.results["accuracy"] == whole.results["accuracy"]
